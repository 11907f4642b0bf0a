use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{MILLISECOND, Network, SECOND};
use crate::health::{Exits, Message, Outbox, ShrinkError, Shrinks};

const LINEAGE: u64 = 0;
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// It starts to shrink at this time.
    Failing(Duration),
    Shrinking,
    /// In the communicator with this context, since this time.
    Working(u64, Duration),
    LeftBehind,
    Outvoted,
    Frozen,
    Dead,
}

struct Rank {
    phase: Phase,
    shrinks: Shrinks,
    exits: Exits,
    excluded: BTreeSet<usize>,
    failures: Vec<ShrinkError>,
}

/// Ranks that exclude whomever an error names, and try again.
struct Job {
    network: Network<Message>,
    ranks: Vec<Rank>,
    disowned: BTreeSet<u64>,
    /// The ranks beyond a cut, and the messages that wait for it to heal.
    far_side: BTreeSet<usize>,
    delayed: Vec<(usize, usize, Message)>,
}

impl Job {
    fn new(seed: u64, loss: u64, size: usize) -> Self {
        let mut network = Network::new(seed, loss);
        let rank = |index| Rank {
            phase: Phase::Failing(network.within(300 * MILLISECOND)),
            shrinks: Shrinks::new(index),
            exits: Exits::new(index, size),
            excluded: BTreeSet::new(),
            failures: Vec::new(),
        };
        let (disowned, far_side, delayed) = Default::default();
        Self { ranks: (0..size).map(rank).collect(), network, disowned, far_side, delayed }
    }

    /// Replaces any earlier cut.
    fn cut(&mut self, far_side: impl IntoIterator<Item = usize>) {
        self.far_side = far_side.into_iter().collect();
        for (from, to, message) in std::mem::take(&mut self.delayed) {
            self.deliver(from, to, message);
        }
    }

    fn is_cut(&self, one: usize, other: usize) -> bool {
        self.far_side.contains(&one) != self.far_side.contains(&other)
    }

    /// The ranks of each communicator that is in use.
    fn working(&self) -> Vec<Vec<usize>> {
        let mut by_context = BTreeMap::<u64, Vec<usize>>::new();
        for (index, rank) in self.ranks.iter().enumerate() {
            match rank.phase {
                Phase::Working(context, _) => by_context.entry(context).or_default().push(index),
                Phase::Failing(_) | Phase::Shrinking => panic!("rank {index} is undecided"),
                _ => {}
            }
        }
        by_context.into_values().collect()
    }

    fn kill(&mut self, victim: usize) {
        self.ranks[victim].phase = Phase::Dead;
        for neighbour in hcomm::overlay::neighbours(victim, self.ranks.len()) {
            self.act(neighbour, |rank, out| rank.exits.note(victim, out));
        }
    }

    fn run_for(&mut self, span: Duration) {
        let end = self.network.now + span;
        while self.network.now < end {
            let tick = self.network.now + 25 * MILLISECOND;
            while let Some((from, to, message)) = self.network.next(tick) {
                self.deliver(from, to, message);
            }
            (0..self.ranks.len()).for_each(|index| self.step(index));
        }
    }

    fn deliver(&mut self, from: usize, to: usize, message: Message) {
        if self.is_cut(from, to) {
            return self.delayed.push((from, to, message));
        }
        if self.ranks[to].phase == Phase::Dead {
            return self.act(from, |rank, out| rank.exits.note(to, out));
        }
        let mut disowned = None;
        self.act(to, |rank, out| match message {
            Message::Exit(endpoint) => rank.exits.note(endpoint, out),
            Message::Shrink(message) => {
                disowned = rank.shrinks.hear(from, message, &rank.exits, out)
            }
            _ => unreachable!(),
        });
        self.disowned.extend(disowned);
        if self.ranks[to].phase == Phase::Shrinking {
            self.step(to);
        }
    }

    fn act(&mut self, index: usize, action: impl FnOnce(&mut Rank, &mut Outbox)) {
        if !matches!(self.ranks[index].phase, Phase::Dead | Phase::Frozen) {
            let mut out = Outbox::new();
            action(&mut self.ranks[index], &mut out);
            out.into_iter().for_each(|(to, message)| self.network.send(index, to, message));
        }
    }

    fn survivors(&self, index: usize) -> Vec<usize> {
        (0..self.ranks.len()).filter(|other| !self.ranks[index].excluded.contains(other)).collect()
    }

    fn step(&mut self, index: usize) {
        let now = self.network.now;
        match self.ranks[index].phase {
            Phase::Failing(time) if time <= now => {
                let (all, rank) = (Vec::from_iter(0..self.ranks.len()), &mut self.ranks[index]);
                let lists = (&all[..], rank.excluded.iter().copied().collect());
                assert!(rank.shrinks.begin(LINEAGE, lists, TIMEOUT, now));
                rank.phase = Phase::Shrinking;
            }
            Phase::Shrinking => self.act(index, |rank, out| {
                match rank.shrinks.poll(LINEAGE, now, &rank.exits, out) {
                    Ok(Ok(context)) => rank.phase = Phase::Working(context, now),
                    Ok(Err(failure)) => rank.suffer(index, failure, now),
                    Err(_) => {}
                }
            }),
            // Its first call takes a while to fail.
            Phase::Working(context, since) if now > since + SECOND / 4 => {
                let mut lost = self.survivors(index);
                lost.retain(|&it| {
                    use Phase::{Dead, Frozen, LeftBehind, Outvoted};
                    matches!(self.ranks[it].phase, Dead | Frozen | LeftBehind | Outvoted)
                        || self.is_cut(index, it)
                });
                if !lost.is_empty() || self.disowned.contains(&context) {
                    self.ranks[index].excluded.extend(lost.first());
                    self.ranks[index].phase = Phase::Failing(now);
                }
            }
            _ => {}
        }
    }

    /// All but the `lost` are in one communicator, of just themselves.
    #[track_caller]
    fn assert_regrouped(&self, lost: &BTreeSet<usize>) {
        let seed = self.network.seed;
        let mut contexts = BTreeSet::new();
        for (index, rank) in self.ranks.iter().enumerate().filter(|(it, _)| !lost.contains(it)) {
            let Phase::Working(context, _) = rank.phase else {
                panic!("seed {seed}: rank {index} is {:?} after {:?}", rank.phase, rank.failures)
            };
            assert_eq!(&rank.excluded, lost, "seed {seed}, rank {index}: {:?}", rank.failures);
            contexts.insert(context);
        }
        assert!(contexts.len() == 1 && contexts.is_disjoint(&self.disowned), "seed {seed}");
    }
}

impl Rank {
    fn suffer(&mut self, index: usize, failure: ShrinkError, now: Duration) {
        if let ShrinkError::Gone(named) | ShrinkError::Missing(named) = &failure {
            self.excluded.extend(named);
        }
        if let ShrinkError::Excluded { endpoints, .. } = &failure {
            self.excluded.extend(endpoints);
        }
        self.phase = match failure {
            ShrinkError::NoQuorum(_) => Phase::Outvoted,
            _ if self.excluded.contains(&index) => Phase::LeftBehind,
            _ => Phase::Failing(now),
        };
        self.failures.push(failure);
    }
}

#[test]
fn survivors_regroup_whoever_dies_or_freezes_at_whatever_moment() {
    for seed in 0..400 {
        let size = [4, 5, 9, 40][seed as usize % 4];
        let (mut job, mut lost) = (Job::new(seed, seed % 3 * 5, size), BTreeSet::new());
        for _ in 0..3 {
            let (victim, pause) =
                (job.network.below(size as u64) as usize, job.network.within(SECOND / 3));
            job.run_for(pause);
            match job.network.below(3) {
                _ if !lost.insert(victim) => {}
                0 => job.ranks[victim].phase = Phase::Frozen,
                _ => job.kill(victim),
            }
        }
        job.run_for(4 * TIMEOUT);
        let running = Vec::from_iter((0..size).filter(|&it| job.ranks[it].phase != Phase::Dead));
        let (twice_healthy, has_first) = (2 * (size - lost.len()), !lost.contains(&running[0]));
        if twice_healthy > running.len() || twice_healthy == running.len() && has_first {
            job.assert_regrouped(&lost);
        } else {
            // They may have got there in steps, each with a quorum of the last.
            assert!(job.working().len() <= 1, "seed {seed}");
        }
    }
}

#[test]
fn the_larger_side_of_a_cut_goes_on_and_of_two_halves_the_first() {
    for size in 2..=6 {
        for mask in 1..(1 << (size - 1)) {
            let (far, near): (Vec<_>, Vec<_>) = (0..size).partition(|it| mask << 1 >> it & 1 == 1);
            let mut job = Job::new(mask, 0, size);
            job.cut(far.clone());
            job.run_for(6 * TIMEOUT);
            assert_eq!(job.working(), [if far.len() > near.len() { far } else { near }]);
        }
    }
}

#[test]
fn cuts_that_move_in_mid_shrink_never_leave_two_sides_working() {
    for seed in 0..600 {
        let (size, mut job) = (5, Job::new(seed, 0, 5));
        for _ in 0..3 {
            let mask = job.network.below(1 << size);
            job.cut((0..size).filter(|it| mask >> it & 1 == 1));
            // A program may give up on whom it cannot reach now, and on nobody else.
            for index in 0..size {
                let unreachable = (0..size).filter(|&other| job.is_cut(index, other)).collect();
                job.act(index, |rank, out| {
                    rank.shrinks.abort(LINEAGE, out);
                    _ = rank.shrinks.poll(LINEAGE, Duration::ZERO, &rank.exits, out);
                    (rank.excluded, rank.phase) = (unreachable, Phase::Failing(Duration::ZERO));
                });
            }
            (0..2).for_each(|_| (0..size).for_each(|index| job.step(index)));
            let moment = job.network.now + job.network.within(6 * MILLISECOND);
            while let Some((from, to, message)) = job.network.next(moment) {
                job.deliver(from, to, message);
            }
        }
        job.run_for(4 * TIMEOUT);
        assert!(job.working().len() <= 1, "seed {seed}: {:?}", job.working());
    }
}

#[test]
fn the_side_that_lost_does_not_take_over_when_the_other_has_finished() {
    let mut job = Job::new(0, 0, 40);
    job.cut(21..40);
    job.run_for(30 * TIMEOUT);
    assert_eq!(job.working(), [Vec::from_iter(0..21)]);
    job.cut([]);
    (0..21).for_each(|index| job.kill(index));
    job.run_for(SECOND);
    job.ranks[21..].iter_mut().for_each(|rank| rank.phase = Phase::Failing(Duration::ZERO));
    job.run_for(SECOND);
    assert!(job.ranks[21..].iter().all(|rank| rank.phase == Phase::LeftBehind));
}

#[test]
fn one_rank_goes_on_after_exits_that_no_neighbour_lived_to_report() {
    let mut job = Job::new(0, 0, 200);
    job.ranks[..199].iter_mut().for_each(|rank| rank.phase = Phase::Dead);
    job.ranks[199].excluded.extend(0..199);
    job.run_for(SECOND);
    job.assert_regrouped(&(0..199).collect());
}

#[test]
fn differing_lists_grow_into_their_union_without_a_timeout() {
    for seed in 0..50 {
        let (mut job, lost) = (Job::new(seed, 0, 30), BTreeSet::from([0, 7, 29]));
        for &victim in &lost {
            job.ranks[victim].phase = Phase::Frozen;
            // With rank 0 away, the others' tree is in pieces until they hear of that.
            let witness = 1 + job.network.below(6) as usize;
            job.ranks[witness].excluded.extend([0, victim]);
        }
        job.run_for(TIMEOUT / 2);
        job.assert_regrouped(&lost);
    }
}

#[test]
fn every_rank_names_just_those_that_are_missing() {
    let mut job = Job::new(0, 0, 300);
    job.ranks[40].phase = Phase::Frozen;
    job.ranks[299].phase = Phase::Failing(2 * TIMEOUT);
    job.run_for(3 * TIMEOUT);
    job.assert_regrouped(&BTreeSet::from([40, 299]));
    assert!(job.ranks[..40].iter().all(|it| it.failures == [ShrinkError::Missing(vec![40, 299])]));
    assert_eq!(job.ranks[299].phase, Phase::LeftBehind);
}

#[test]
fn a_rank_that_gives_up_as_the_rest_succeed_is_not_left_out() {
    let mut disowned = 0;
    for seed in 0..200 {
        let mut job = Job::new(seed, 0, 3);
        job.ranks.iter_mut().for_each(|rank| rank.phase = Phase::Failing(Duration::ZERO));
        (0..2).for_each(|_| (0..3).for_each(|index| job.step(index)));
        let moment = job.network.within(4 * MILLISECOND);
        while let Some((from, to, message)) = job.network.next(moment) {
            job.deliver(from, to, message);
        }
        job.act(2, |rank, out| rank.shrinks.abort(LINEAGE, out));
        job.run_for(TIMEOUT / 2);
        job.assert_regrouped(&BTreeSet::new());
        disowned += job.disowned.len();
    }
    assert!(disowned > 0, "no run met the race");
}

#[test]
fn a_death_becomes_known_everywhere_but_a_jobs_end_floods_nothing() {
    let mut job = Job::new(0, 0, 1000);
    job.ranks.iter_mut().for_each(|rank| rank.phase = Phase::LeftBehind);
    job.kill(0);
    job.run_for(SECOND / 10);
    assert!(job.ranks[1..].iter().all(|rank| rank.exits.contains(0)));
    for victim in 1..1000 {
        job.kill(victim);
        job.run_for(MILLISECOND);
    }
    assert!(job.network.sent < 1000 * 64 * 5, "{} messages", job.network.sent);
}
