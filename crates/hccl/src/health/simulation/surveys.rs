//! An observer's question, at the largest size and with ranks that are silent.

use std::collections::BTreeSet;
use std::time::Duration;

use rustc_hash::FxHashSet;

use super::{MILLISECOND, Network};
use crate::health::report::{Activity, Awaited, Report, Row, bytes_of};
use crate::health::survey::{DEADLINE, MOST_ASKED, Message, Recipient, Surveys};
use crate::health::{Blame, Cause, Node};

const RANKS: usize = 32_000;

/// What is left of the deadline once an observer has dialled frozen ranks of its own server.
const TIME: Duration = DEADLINE.saturating_sub(Duration::from_millis(200));

#[derive(Clone, Copy, PartialEq)]
enum Health {
    Well,
    Silent,
    Gone,
    /// It reads nothing before this time.
    AsleepUntil(Duration),
}

/// What a survey has cost. Each `most` is one rank's.
#[derive(Debug, Default)]
struct Cost {
    time: Duration,
    messages: usize,
    bytes: usize,
    most_bytes: usize,
    /// Pairs that have talked, and are no neighbours in the overlay.
    new_links: usize,
    most_new_links: usize,
}

/// A rank that waits in a ring, held up by rank 7.
fn waiting(endpoint: usize, call: String) -> Report {
    let activity = Activity {
        call: Some(call.clone()),
        arguments: Some("count 1048576, type f32, sum".into()),
        is_in_call: true,
        waits: vec![(call, Some("process group 0".into()))],
        failure: None,
    };
    let (peer, in_group) = (endpoint + 1, Some((endpoint, endpoint + 1)));
    let waits = vec![Awaited { peer, milliseconds: 100_000, in_group, culprit: Some(7) }];
    let blame = Blame::new("there", Cause::Late { last_call: None });
    let blames = vec![((Node { job: 1, endpoint: 7 }, false), Duration::ZERO, blame)];
    Report { blames, ..Report::of(activity, Row { endpoint, waits }) }
}

fn in_all_reduce(endpoint: usize) -> Report {
    waiting(endpoint, "AllReduce #123456".into())
}

/// Asks `entry`, and checks that the observer hears once of each rank that can answer, in time.
fn survey(
    (entry, ranks): (usize, usize),
    health: impl Fn(usize) -> Health,
    own: fn(usize) -> Report,
) -> Cost {
    let mut surveys = Vec::from_iter((0..ranks).map(|_| Surveys::default()));
    let (mut network, mut timers) = (Network::new(1, 0), BTreeSet::new());
    let (mut due, mut unread) = (vec![Duration::ZERO; ranks], vec![Vec::new(); ranks]);
    let (mut cost, mut bytes, mut links) = (Cost::default(), vec![0; ranks], FxHashSet::default());
    let (mut rows, mut gone, mut blames) = (vec![0; ranks], vec![false; ranks], 0);
    surveys[entry].begin(1, (entry, ranks), own(entry), Duration::ZERO);
    timers.insert((Duration::ZERO, entry));
    while network.now < TIME {
        let next = timers.first().map_or(TIME, |&(due, _)| TIME.min(due));
        let rank = match network.next(next) {
            Some((from, to, message)) => {
                unread[to].push((from, message));
                to
            }
            None if next == TIME => break,
            None => timers.pop_first().unwrap().1,
        };
        let now = network.now;
        match health(rank) {
            Health::Silent | Health::Gone => continue,
            Health::AsleepUntil(time) if now < time => {
                timers.insert((time, rank));
                continue;
            }
            _ => {}
        }
        for message in unread[rank].drain(..) {
            surveys[rank].hear(message, (rank, ranks), || own(rank), now);
        }
        let send = |to, message: &Message| {
            let length = bytes_of(message);
            assert!(length < 15 << 10, "{length} bytes are too many for a control message");
            // A socket that is full now and then.
            if matches!(message, Message::Report(..)) && length > 4096 && network.below(10) == 0 {
                return false;
            }
            (cost.messages, bytes[rank]) = (cost.messages + 1, bytes[rank] + length);
            match (to, message) {
                (Recipient::Endpoint(to), _) => {
                    if !hcomm::overlay::neighbours(rank, ranks).any(|it| it == to) {
                        links.insert((rank.min(to), rank.max(to)));
                    }
                    network.send(rank, to, message.clone());
                }
                (_, Message::Report(_, report)) => {
                    report.rows.iter().flat_map(|it| &it.1).for_each(|it| rows[it.endpoint] += 1);
                    report.gone.iter().for_each(|&it| gone[it] = true);
                    (blames, cost.time) = (blames + report.blames.len(), now);
                }
                (_, Message::Question(..)) => panic!("a question for the observer"),
            }
            true
        };
        let pause = surveys[rank].advance(now, |it| health(it) == Health::Gone, send);
        timers.remove(&(due[rank], rank));
        due[rank] = now + pause.unwrap_or(TIME);
        timers.insert((due[rank], rank));
    }

    let is_wrong = |&rank: &usize| match health(rank) {
        Health::Silent => rows[rank] > 0 || gone[rank],
        Health::Gone => rows[rank] > 0 || !gone[rank],
        _ => rows[rank] != 1 || gone[rank],
    };
    let wrong = Vec::from_iter((0..ranks).filter(is_wrong));
    assert!(wrong.is_empty(), "{} ranks are wrong, from {}: {cost:?}", wrong.len(), wrong[0]);
    assert_eq!(blames, 1);
    let mut links_of = vec![0; ranks];
    links.iter().flat_map(|&(a, b)| [a, b]).for_each(|rank| links_of[rank] += 1);
    (cost.bytes, cost.most_bytes) = (bytes.iter().sum(), bytes.into_iter().max().unwrap());
    (cost.new_links, cost.most_new_links) = (links.len(), links_of.into_iter().max().unwrap());
    if ranks == RANKS {
        println!("{cost:?}");
    }
    cost
}

fn silent_if(is_silent: bool) -> Health {
    if is_silent { Health::Silent } else { Health::Well }
}

#[test]
fn a_question_to_32000_ranks_costs_a_few_messages_each_and_one_link() {
    let cost = survey((12_345, RANKS), |_| Health::Well, in_all_reduce);
    assert!(cost.messages < 4 * RANKS && cost.new_links == 1, "{cost:?}");
    assert!(cost.bytes < 1024 * RANKS && cost.most_bytes < 20 * RANKS, "{cost:?}");
    assert!(cost.time < 250 * MILLISECOND, "{cost:?}");
}

#[test]
fn ranks_that_share_no_state_are_all_heard_of() {
    let own = |rank| waiting(rank, format!("Recv #5 from rank {}", rank + 1));
    let cost = survey((0, RANKS), |_| Health::Well, own);
    assert!(cost.messages < 4 * RANKS && cost.most_bytes < 128 * RANKS, "{cost:?}");
}

#[test]
fn any_two_silent_ranks_hide_nobody() {
    for (ranks, first, second) in [3, 7, 20].into_iter().flat_map(|ranks| {
        (0..ranks).flat_map(move |first| (first..ranks).map(move |second| (ranks, first, second)))
    }) {
        let health = |rank| silent_if(rank == first || rank == second);
        let entry = (0..ranks).rfind(|&rank| health(rank) == Health::Well).unwrap();
        survey((entry, ranks), health, in_all_reduce);
    }
}

#[test]
fn silent_servers_hide_none_of_32000_ranks() {
    let cases: [fn(usize) -> bool; 4] = [
        |rank| rank < 8,
        // The ten top levels of the tree.
        |rank| rank < 1024,
        |rank| rank % 4000 == 2,
        |rank| (rank / 8).is_multiple_of(10),
    ];
    for is_silent in cases {
        let cost = survey((RANKS - 1, RANKS), |rank| silent_if(is_silent(rank)), in_all_reduce);
        assert!(cost.messages < 8 * RANKS && cost.most_new_links < 2 * MOST_ASKED, "{cost:?}");
    }
}

#[test]
fn either_half_of_a_cut_job_is_heard_of() {
    for entry in [5, RANKS - 1] {
        let health = |rank| silent_if((rank < RANKS / 2) != (entry < RANKS / 2));
        survey((entry, RANKS), health, in_all_reduce);
    }
}

#[test]
fn a_rank_that_reaches_nobody_opens_only_so_many_links() {
    let cost = survey((9, RANKS), |rank| silent_if(rank != 9), in_all_reduce);
    assert!(cost.new_links <= MOST_ASKED, "{cost:?}");
}

#[test]
fn slow_ranks_count_once_and_exits_cost_no_time() {
    let slow = |rank| match rank % 7 {
        0 => Health::AsleepUntil(MILLISECOND * (rank as u32 * 37 % 500 + 300)),
        _ => Health::Well,
    };
    survey((1, 1000), slow, in_all_reduce);
    let exited = |rank| if rank % 7 == 0 { Health::Gone } else { Health::Well };
    assert!(survey((1, 1000), exited, in_all_reduce).time < 200 * MILLISECOND);
}
