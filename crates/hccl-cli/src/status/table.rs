//! One job as text: the verdict, and then a line for each state that its ranks are in.

use std::collections::{BTreeMap, BTreeSet};

use hccl::internal::status::{Job, Presence, Rank, Wait};

use crate::lists::{abridged, and_more, counted};

/// How many are spelled out: numbers and ranges in a list, hosts or processes in a cell, and stalls.
const MOST_NUMBERS: usize = 8;
const MOST_IN_CELL: usize = 2;
const MOST_VERDICTS: usize = 4;

/// The job has at least one rank.
pub fn of(job: &Job) -> String {
    let Rank { job: id, name, .. } = &job.ranks[0];
    let name = name.as_ref().map(|name| format!(" {name:?}")).unwrap_or_default();
    let mut lines = verdicts(job);
    lines[0].insert_str(0, &format!("job {id:016x}{name}: "));
    lines.extend(table(job));
    let failure = job.ranks.iter().find_map(|rank| rank.failure.as_ref());
    lines.extend(failure.map(|failure| format!("latest failure: {failure:?}")));
    lines.iter().map(|line| printable(line.trim_end()) + "\n").collect()
}

/// Ranks escape the names in what they send. This holds even for one that does not.
fn printable(line: &str) -> String {
    let escape =
        |it: char| if it.is_control() { it.escape_debug().collect() } else { String::from(it) };
    line.chars().map(escape).collect()
}

fn verdicts(job: &Job) -> Vec<String> {
    let (ranks, size) = (&job.ranks, job.ranks[0].size);
    if ranks[0].presence == Presence::NotAsked {
        let advice = match job.is_in_reach {
            true => "no rank answers; ask on another of its servers, if it has any",
            false => "to ask for all, run this in their network namespace",
        };
        return vec![format!("{} of {size} ranks are here, and {advice}", ranks.len())];
    }
    let (mut lines, shown) = (Vec::new(), &job.verdicts[..job.verdicts.len().min(MOST_VERDICTS)]);
    for verdict in shown {
        lines.push(verdict.sentence.clone());
        let Some(culprit) = verdict.culprit else { continue };
        let is_held = |rank: &&Rank| rank.waits.iter().any(|it| it.culprit == Some(culprit));
        let held = Vec::from_iter(ranks.iter().filter(is_held).map(|rank| rank.global_rank));
        lines.extend(
            (!held.is_empty()).then(|| format!("  that holds up {}", named(&ascending(held)))),
        );
    }
    if shown.len() < job.verdicts.len() {
        lines.push("more ranks hold others up; --json has them".into());
    }
    let silent = Vec::from_iter(ranks.iter().filter(|rank| rank.presence == Presence::Silent));
    if !silent.iter().all(|rank| shown.iter().any(|it| it.culprit == Some(rank.rank))) {
        let (are, they) = if silent.len() == 1 { ("is", "it") } else { ("are", "they") };
        let who = named(&ascending(silent.iter().map(|rank| rank.global_rank)));
        let hosts = some_of(silent.iter().map(|rank| &rank.host), MOST_NUMBERS);
        lines.push(format!(
            "{who} {are} unresponsive (on {hosts}); check whether {they} {are} stopped or cut off"
        ));
    }
    if lines.is_empty() {
        lines.push("no rank is known to hold up another".into());
    }
    let answering = ranks.iter().filter(|rank| rank.presence == Presence::Answering).count();
    let hosts = BTreeSet::from_iter(ranks.iter().map(|rank| &rank.host)).len();
    lines.push(format!("{answering} of {size} ranks on {} answer", counted(hosts, "host")));
    lines
}

fn table(job: &Job) -> Vec<String> {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for rank in &job.ranks {
        let calls = match &rank.waits[..] {
            [] => {
                Vec::from_iter(rank.call.iter().chain(&rank.arguments).map(|it| without_peer(it)))
            }
            waits => waits.iter().map(|wait| without_peer(&wait.call)).collect(),
        };
        let state = (rank.presence, rank.is_stopped, rank.is_known, rank.is_in_call);
        alike.entry((state, rank.waits.len(), calls)).or_default().push(rank);
    }
    let mut alike = Vec::from_iter(alike.into_values());
    alike.iter_mut().for_each(|ranks| ranks.sort_by_key(|rank| rank.global_rank));
    alike.sort_by_key(|ranks| ranks[0].global_rank);

    let mut rows = vec![["ranks", "hosts", "processes", "state"].map(String::from)];
    for ranks in alike {
        let numbers = Vec::from_iter(ranks.iter().map(|rank| rank.global_rank));
        let mut cells = [
            abridged(&numbers, MOST_NUMBERS),
            some_of(ranks.iter().map(|rank| &rank.host), MOST_IN_CELL),
            some_of(ranks.iter().map(|rank| (&rank.host, rank.process)).map(Process), MOST_IN_CELL),
        ];
        for state in states(&ranks, job) {
            let [ranks, hosts, processes] = std::mem::take(&mut cells);
            rows.push([ranks, hosts, processes, state]);
        }
    }
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let [a, b, c] = [0, 1, 2].map(width);
    rows.iter().map(|it| format!("{:a$}  {:b$}  {:c$}  {}", it[0], it[1], it[2], it[3])).collect()
}

/// Processes of different hosts may have the same id.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Process<'a>((&'a String, u32));

impl std::fmt::Display for Process<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.1.fmt(f)
    }
}

/// A line for each wait of these `ranks`, which are in the same state.
fn states(ranks: &[&Rank], job: &Job) -> Vec<String> {
    let first = ranks[0];
    let lead = match first.presence {
        Presence::Exited => return vec!["exited".into()],
        _ if !first.is_known => return vec!["unresponsive".into()],
        _ if first.is_stopped => "stopped; ",
        Presence::Silent => "unresponsive; ",
        Presence::Answering | Presence::NotAsked => "",
    };
    let waiting = |index: usize| {
        let waits = Vec::from_iter(ranks.iter().map(|rank| &rank.waits[index]));
        format!("{lead}{}", waiting(ranks, &waits, job))
    };
    let arguments = first.arguments.as_deref().unwrap_or_default();
    match &shared(ranks.iter().flat_map(|rank| &rank.call)) {
        _ if !first.waits.is_empty() => (0..first.waits.len()).map(waiting).collect(),
        Some(call) if first.is_in_call => vec![format!("{lead}in {call} ({arguments})")],
        Some(call) => vec![format!("{lead}in no call since {call} ({arguments})")],
        None => vec![format!("{lead}in no call so far")],
    }
}

/// Takes one wait of each of the `ranks`. The communicator's own numbers show where they differ.
fn waiting(ranks: &[&Rank], waits: &[&Wait], job: &Job) -> String {
    let is_listed = job.ranks.len() == ranks[0].size;
    let global =
        |rank: usize| job.ranks.get(rank).filter(|_| is_listed).map_or(rank, |it| it.global_rank);
    let own =
        ranks.iter().zip(waits).map(|(rank, it)| (rank.global_rank, it.in_group.map(|it| it.0)));
    let peers = waits.iter().map(|it| (global(it.peer), it.in_group.map(|it| it.1)));
    let (own, peers) = (Vec::from_iter(own), Vec::from_iter(BTreeSet::from_iter(peers)));
    let differ = own.iter().chain(&peers).any(|&(global, it)| it.is_some_and(|it| it != global));
    let in_group =
        |pairs: &[(usize, Option<usize>)]| named(&Vec::from_iter(pairs.iter().flat_map(|it| it.1)));
    let (as_its, its) = match differ {
        true => (format!(" as its {}", in_group(&own)), format!(" (its {})", in_group(&peers))),
        false => Default::default(),
    };
    let call = shared(waits.iter().map(|wait| &wait.call)).unwrap_or_default();
    let longest = waits.iter().map(|wait| wait.lasting).max().unwrap_or_default();
    let peers = named(&Vec::from_iter(peers.iter().map(|it| it.0)));
    format!("in {call}{as_its}, waiting {longest:.1?} for {peers}{its}")
}

/// What calls that differ at most in their peers have in common.
fn shared<'a>(mut calls: impl Iterator<Item = &'a String>) -> Option<String> {
    let first = calls.next()?;
    Some(if calls.all(|call| call == first) { first.clone() } else { without_peer(first) })
}

/// "Recv #0 on lane 7" for "Recv #0 from rank 1 on lane 7", so that a pipeline's ranks share a line.
fn without_peer(call: &str) -> String {
    match &Vec::from_iter(call.splitn(6, ' '))[..] {
        [kind @ ("Send" | "Recv"), number, "to" | "from", "rank", _, rest @ ..] => {
            [&[*kind, *number], rest].concat().join(" ")
        }
        _ => call.to_owned(),
    }
}

fn ascending(numbers: impl IntoIterator<Item = usize>) -> Vec<usize> {
    BTreeSet::from_iter(numbers).into_iter().collect()
}

fn named(ranks: &[usize]) -> String {
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, abridged(ranks, MOST_NUMBERS))
}

/// The first few that differ.
fn some_of<T: Copy + Ord + ToString>(items: impl Iterator<Item = T>, most: usize) -> String {
    let mut seen = BTreeSet::new();
    let distinct = Vec::from_iter(items.filter(|&item| seen.insert(item)));
    let shown = Vec::from_iter(distinct.iter().take(most).map(T::to_string));
    shown.join(", ") + &and_more(distinct.len() - shown.len())
}

#[test]
fn a_stalled_pipeline_of_32000_ranks_takes_seven_lines() {
    use hccl::internal::status::Verdict;

    const SIZE: usize = 32_000;
    let rank = |rank: usize| {
        let (host, process) = (format!("node{}", rank / 8), 100 + rank as u32 % 8);
        let known =
            Rank { rank, global_rank: rank + 1, size: SIZE, host, process, ..Rank::default() };
        if rank < 8 {
            return Rank { presence: Presence::Silent, ..known };
        }
        let wait = Wait {
            call: format!("Recv #3 from rank {} of \"to rank 1\"", rank - 1),
            peer: rank - 1,
            lasting: std::time::Duration::from_secs(9),
            in_group: Some((rank, rank - 1)),
            culprit: Some(7),
            ..Wait::default()
        };
        Rank { presence: Presence::Answering, is_known: true, waits: vec![wait], ..known }
    };
    let verdicts = vec![Verdict { sentence: "the\x1b[2J\nchain".into(), culprit: Some(7) }];
    let job = Job { ranks: (0..SIZE).map(rank).collect(), verdicts, is_in_reach: true };
    let expected = r#"job 0000000000000000: the\u{1b}[2J\nchain
  that holds up ranks 9-32000
ranks 1-8 are unresponsive (on node0); check whether they are stopped or cut off
31992 of 32000 ranks on 4000 hosts answer
ranks    hosts                       processes                state
1-8      node0                       100, 101 and 6 more      unresponsive
9-32000  node1, node2 and 3997 more  100, 101 and 31990 more  in Recv #3 of "to rank 1" as its ranks 8-31999, waiting 9.0s for ranks 8-31999 (its ranks 7-31998)
"#;
    assert_eq!(of(&job), expected);
}
