use std::time::Duration;

use super::{MILLISECOND, Network, SECOND};
use crate::health::{Blame, Cause, Message, Node, Outbox, Stopwatch, Wait, WaitEdge, Warnings};

const JOB: u64 = 7;

enum Control {
    Question(u64),
    Health(Message),
}

#[derive(Default)]
struct Rank {
    /// From when it waits, and for whom.
    plan: Option<(Duration, usize)>,
    frozen_from: Option<Duration>,
    wait: Option<(Wait, Stopwatch, Duration)>,
    warnings: Warnings,
    has_settled: bool,
}

/// Ranks that use their waits as an engine does.
struct Job {
    network: Network<Control>,
    ranks: Vec<Rank>,
    /// Both the timeout and the time until the warning.
    limit: Duration,
    episode: u64,
    /// Each rank's first.
    verdicts: Vec<Option<Blame>>,
    warned: Vec<usize>,
}

impl Job {
    /// The waits start at random within 200 ms.
    fn new(seed: u64, loss: u64, size: usize, peer_of: impl Fn(usize) -> Option<usize>) -> Self {
        let mut network = Network::new(seed, loss);
        let rank = |index| {
            let plan = peer_of(index).map(|peer| (network.within(200 * MILLISECOND), peer));
            Rank { plan, ..Rank::default() }
        };
        let (ranks, verdicts) = ((0..size).map(rank).collect(), vec![None; size]);
        Self { network, ranks, limit: 2 * SECOND, episode: 1, verdicts, warned: Vec::new() }
    }

    fn run_for(&mut self, span: Duration) {
        let end = self.network.now + span;
        while self.network.now < end {
            let tick = self.network.now + 10 * MILLISECOND;
            while let Some((from, to, control)) = self.network.next(tick) {
                self.act(to, |job, out| job.read(from, to, control, out));
            }
            (0..self.ranks.len())
                .for_each(|index| self.act(index, |job, out| job.review(index, out)));
        }
    }

    fn act(&mut self, index: usize, action: impl FnOnce(&mut Self, &mut Outbox)) {
        if self.ranks[index].frozen_from.is_none_or(|time| self.network.now < time) {
            let mut out = Outbox::new();
            action(self, &mut out);
            for (to, message) in out {
                self.network.send(index, to, Control::Health(message));
            }
        }
    }

    fn read(&mut self, from: usize, to: usize, control: Control, out: &mut Outbox) {
        let rank = &mut self.ranks[to];
        match (control, &mut rank.wait) {
            (Control::Question(number), Some((wait, ..))) => wait.explain(from, number, out),
            (Control::Question(number), None) => {
                let late = Blame::new("here", Cause::Late { last_call: None });
                out.push((from, Message::Answer(number, late)));
            }
            (Control::Health(Message::Answer(_, blame)), Some((wait, ..))) => {
                wait.hear(from, blame, out);
            }
            (Control::Health(Message::Warning(message)), _) => {
                rank.warnings.hear(from, message, out)
            }
            _ => {}
        }
    }

    fn review(&mut self, index: usize, out: &mut Outbox) {
        let (now, size, number) = (self.network.now, self.ranks.len(), self.episode);
        let rank = &mut self.ranks[index];
        let Some((_, peer)) = rank.plan.filter(|plan| plan.0 <= now) else { return };
        let (wait, stopwatch, next) = rank.wait.get_or_insert_with(|| {
            let (waiter, call) = (Node { job: JOB, endpoint: index }, "Recv #0".to_owned());
            let link = WaitEdge { waiter, number, call, communicator: None, peer };
            (Wait::new(link, "there"), Stopwatch::start(now), Duration::ZERO)
        });
        let waited = stopwatch.read(now);
        if waited >= *next {
            *next = waited + waited.min(self.limit / 16);
            wait.note_question(waited, out);
            self.network.send(index, peer, Control::Question(number));
        }
        if rank.has_settled {
            return;
        }
        let Some(blame) = wait.verdict(self.limit) else { return };
        let origin = blame.origin().unwrap();
        let silent = matches!(blame.cause, Cause::Silent { .. }).then_some(origin.endpoint);
        rank.warnings.claim(number, origin, (index, size), |judge| Some(judge) == silent);
        if let Some(is_chosen) = rank.warnings.pursue(number, waited, out) {
            rank.has_settled = true;
            self.warned.extend(is_chosen.then_some(index));
        }
        self.verdicts[index].get_or_insert(blame);
    }

    /// Ends every wait, and has it start again in 100 ms.
    fn repeat(&mut self) {
        for index in 0..self.ranks.len() {
            self.act(index, |job, out| {
                let (rank, again) = (&mut job.ranks[index], job.network.now + 100 * MILLISECOND);
                rank.warnings.release(job.episode, out);
                (rank.wait, rank.has_settled) = (None, false);
                rank.plan = rank.plan.map(|(_, peer)| (again, peer));
            });
        }
        self.episode += 1;
    }

    #[track_caller]
    fn assert_blame(&self, waiters: impl Iterator<Item = usize>, culprits: &[usize], words: &str) {
        for waiter in waiters {
            let blame = self.verdicts[waiter].as_ref().expect("every waiter gives up");
            let text = blame.describe(JOB, |rank| format!("rank {rank}"));
            let mut found = blame.culprits(JOB);
            found.sort_unstable();
            found.dedup();
            assert!(
                found == culprits && text.contains(words),
                "seed {}: {text}",
                self.network.seed
            );
        }
    }
}

#[test]
fn the_end_of_a_long_chain_is_named_by_every_rank_in_it() {
    for (seed, frozen_from, words) in [
        (0, None, "rank 300, which is alive but late"),
        (1, Some(Duration::ZERO), "rank 300, which is unresponsive"),
    ] {
        let mut job = Job::new(seed, 0, 301, |rank| (rank < 300).then_some(rank + 1));
        job.ranks[300].frozen_from = frozen_from;
        job.run_for(4 * SECOND);
        job.assert_blame(0..300, &[300], words);
        let longest = job.verdicts[0].as_ref().unwrap();
        let text = longest.describe(JOB, |rank| format!("rank {rank}"));
        assert!(text.starts_with("rank 0 waits") && text.contains("through further ranks"));
        assert!(text.len().max(postcard::to_stdvec(longest).unwrap().len()) < 14 << 10);
    }
}

#[test]
fn a_rank_that_freezes_while_it_waits_takes_the_blame_from_the_late_one() {
    for seed in 0..20 {
        let mut job = Job::new(seed, 5, 9, |rank| (rank < 8).then_some(rank + 1));
        job.ranks[5].frozen_from = Some(400 * MILLISECOND);
        job.run_for(4 * SECOND);
        job.assert_blame(0..5, &[5], "unresponsive (host there; its last known call was Recv #0");
        job.assert_blame(6..8, &[8], "late");
    }
}

#[test]
fn a_rank_that_has_only_just_been_asked_is_not_called_unresponsive() {
    for seed in 0..50 {
        let mut job = Job::new(seed, 0, 3, |rank| (rank < 2).then_some(rank + 1));
        // Rank 1 is late itself until about when rank 0 gives up, and rank 2 is slow to answer.
        job.ranks[1].plan = Some((2 * SECOND, 2));
        job.ranks[2].frozen_from = Some(Duration::ZERO);
        job.run_for(2500 * MILLISECOND);
        job.ranks[2].frozen_from = None;
        job.run_for(SECOND);
        let cause = &job.verdicts[0].as_ref().unwrap().cause;
        assert!(matches!(cause, Cause::Late { .. }), "seed {seed}: {cause:?}");
    }
}

#[test]
fn a_whole_cycle_is_named_without_the_ranks_that_wait_for_it() {
    for (seed, members) in [2, 3, 17, 100].into_iter().enumerate() {
        let peer_of = |rank| Some(if rank < members { (rank + 1) % members } else { rank - 1 });
        let mut job = Job::new(seed as u64, 0, members + 5, peer_of);
        job.run_for(3 * SECOND);
        job.assert_blame(0..members + 5, &Vec::from_iter(0..members), "cycle");
        assert_eq!(job.warned.len(), 1, "{members} members");
    }
}

#[test]
fn time_for_which_the_whole_job_was_stopped_does_not_count() {
    let mut job = Job::new(0, 0, 2, |rank| (rank == 0).then_some(1));
    job.run_for(SECOND);
    job.ranks.iter_mut().for_each(|rank| rank.frozen_from = Some(Duration::ZERO));
    job.run_for(60 * SECOND);
    job.ranks.iter_mut().for_each(|rank| rank.frozen_from = None);
    job.run_for(SECOND / 2);
    assert!(job.verdicts[0].is_none());
    job.run_for(SECOND);
    job.assert_blame(0..1, &[1], "late");
}

#[test]
fn each_stall_has_one_warning_however_many_ranks_it_holds_up() {
    for (seed, culprit) in [0, 1, 2, 57, 0, 1, 2, 57].into_iter().enumerate() {
        let mut job = Job::new(seed as u64, 0, 200, |rank| (rank != culprit).then_some(culprit));
        job.ranks[culprit].frozen_from = (seed >= 4).then_some(Duration::ZERO);
        for stalls in 1..=2 {
            job.run_for(3 * SECOND);
            assert_eq!(job.warned.len(), stalls, "seed {seed}: {:?}", job.warned);
            job.repeat();
        }
    }
}

#[test]
fn a_warning_comes_even_if_the_judges_are_cut_off_too() {
    let mut job = Job::new(0, 0, 32, |rank| (rank >= 8).then_some(0));
    job.ranks[..8].iter_mut().for_each(|rank| rank.frozen_from = Some(Duration::ZERO));
    job.run_for(8 * SECOND);
    assert!(!job.warned.is_empty());
}
