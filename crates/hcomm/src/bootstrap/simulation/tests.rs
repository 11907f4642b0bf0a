use super::*;
use crate::bootstrap::message::Report;
use crate::bootstrap::{ANSWER_TIME, FANOUT, Roster};

/// Deep enough for ranks that have both a parent and children.
const THREE_LEVELS: usize = 1200;

/// A Unix listener, and one at each of two addresses.
const LISTENERS: usize = 3;

/// The most bytes that any process handles, once every rank has the right roster.
fn busiest(ranks: usize) -> usize {
    let mut job = Job::new(ranks, 8);
    job.run(|_, _| Fault::None);
    let mut loads: Vec<_> =
        job.net.nodes.iter().map(|it| (it.most_conns + LISTENERS, it.bytes)).collect();
    let root = loads.pop().unwrap();
    loads[0] = (loads[0].0 + root.0, loads[0].1 + root.1);
    let sockets = loads.iter().map(|load| load.0).max().unwrap();
    let bytes = loads.iter().map(|load| load.1).max().unwrap();
    println!("{ranks} ranks: at most {sockets} sockets and {bytes} bytes in one process");
    assert!(sockets <= 256);

    let network: Vec<_> = (0..ranks).map(|rank| job.net.address(rank)).collect();
    let spares: Vec<_> = (0..ranks).map(|rank| job.net.spare(rank)).collect();
    let verdicts = job.verdicts();
    let packed = verdicts[0].as_ref().unwrap();
    assert!(verdicts.iter().all(|it| std::sync::Arc::ptr_eq(it.as_ref().unwrap(), packed)));
    let roster = Roster::unpack(packed, &KEY, &registration(0, ranks, 0).terms).unwrap();
    assert_eq!(roster.servers, Vec::from_iter((0..ranks as u32).map(|rank| rank / 8)));
    assert!((0..ranks).all(|rank| roster.spares.of(rank) == [spares[rank]]));
    assert_eq!(roster.spares.lists.len(), ranks / 8);
    assert_eq!((roster.network, roster.ranks_on_machine), (network, 8));
    bytes
}

#[test]
fn thirty_two_thousand_ranks_join_with_few_sockets_and_linear_traffic() {
    let (small, large) = (busiest(4000), busiest(32_000));
    // Larger numbers take a little more room on the wire.
    assert!(large <= 8 * small * 11 / 10, "{small} bytes grew to {large}");
}

#[test]
fn one_server_stays_off_the_network() {
    let mut job = Job::new(THREE_LEVELS, THREE_LEVELS);
    job.run(|_, _| Fault::None);
    assert!(job.net.nodes.iter().all(|node| !node.has_used_tcp && node.most_conns < 128));
    assert!(job.verdicts().iter().all(Result::is_ok));
}

/// Ranks at each level of both trees, with and without children.
const VICTIMS: [usize; 6] = [1, 8, 39, 40, 41, THREE_LEVELS - 1];

/// How long the bootstrap takes, and the other ranks' verdicts.
fn run_without(
    victim: usize,
    state: impl Fn(&Message) -> Fault,
) -> (Duration, Vec<Result<PackedRoster, Refusal>>) {
    let mut job = Job::new(THREE_LEVELS, 8);
    job.run(|rank, message| if rank == victim { state(message) } else { Fault::None });
    let (time, mut verdicts) = (job.net.now, job.verdicts());
    drop(verdicts.remove(victim));
    (time, verdicts)
}

#[test]
fn the_roster_gets_past_a_rank_that_dies_as_it_arrives() {
    for victim in VICTIMS {
        let dies = |it: &Message| {
            if matches!(it, Message::Verdict(_)) { Fault::Dies } else { Fault::None }
        };
        let (time, verdicts) = run_without(victim, dies);
        assert!(time < ANSWER_TIME && verdicts.iter().all(Result::is_ok), "{victim}");
    }
}

#[test]
fn an_earlier_death_is_named_to_all_at_once() {
    let moments: [fn(&Message) -> bool; 2] = [|_| true, |it| matches!(it, Message::Listen { .. })];
    for (victim, is_time) in VICTIMS.into_iter().flat_map(|victim| moments.map(|it| (victim, it))) {
        let (time, verdicts) =
            run_without(victim, |it| if is_time(it) { Fault::Dies } else { Fault::None });
        assert!(time < ANSWER_TIME, "{victim}");
        verdicts.into_iter().for_each(|it| assert_eq!(it, Err(Refusal::Left(member(victim)))));
    }
}

#[test]
fn a_frozen_rank_is_named_by_all_and_without_those_below_it() {
    let freezes = |it: &Message| {
        if matches!(it, Message::Listen { .. }) { Fault::Freezes } else { Fault::None }
    };
    for victim in VICTIMS {
        let expected = Err(Refusal::Unresponsive(vec![member(victim)]));
        run_without(victim, freezes).1.into_iter().for_each(|it| assert_eq!(it, expected));
    }
}

#[test]
fn ranks_that_a_frozen_one_keeps_from_the_roster_name_it() {
    let freezes = |it: &Message| {
        if matches!(it, Message::Verdict(_)) { Fault::Freezes } else { Fault::None }
    };
    let refusals: Vec<_> = run_without(8, freezes).1.into_iter().filter_map(Result::err).collect();
    assert!(refusals.len() > FANOUT, "there must be two levels below it");
    refusals.into_iter().for_each(|it| assert_eq!(it, Refusal::Unresponsive(vec![member(8)])));
}

#[test]
fn a_frozen_root_is_named_by_all() {
    let mut job = Job::new(THREE_LEVELS, 8);
    job.run(|node, message| match message {
        Message::Report(Report::Listening { .. }) if node == THREE_LEVELS => Fault::Freezes,
        _ => Fault::None,
    });
    let expected = Err(Refusal::Unresponsive(vec![member(0)]));
    job.verdicts().into_iter().for_each(|it| assert_eq!(it, expected));
}

#[test]
fn a_rank_that_the_root_has_not_admitted_cannot_wait_at_another() {
    let mut job = Job::new(16, 8);
    job.net.end(15);
    let mut intruder = None;
    while let Some((node, event)) = job.net.next() {
        assert!(!matches!(event, Some(Event::Received(conn, _)) if Some(conn) == intruder));
        if node == 14 && matches!(event, Some(Event::Received(_, Message::Stay))) {
            let contact = Contact::Tcp(job.net.address(8));
            let conn = *intruder.insert(job.net.node(node).dial(contact));
            job.net.node(node).send(conn, &Message::Attach { rank: 15, cookie: [0; 16] });
        }
        match job.peers.get_mut(node) {
            Some(peer) => step(peer, event, job.net.node(node)),
            None => step(&mut job.root, event, job.net.node(node)),
        }
    }
    assert!(intruder.is_some());
}

#[test]
fn the_roots_death_reaches_every_rank() {
    let mut job = Job::new(THREE_LEVELS, 8);
    job.run(|node, message| match message {
        Message::Report(Report::Listening { .. }) if node == THREE_LEVELS => Fault::Dies,
        _ => Fault::None,
    });
    assert!(job.net.now < ANSWER_TIME);
    job.verdicts().into_iter().for_each(|it| assert_eq!(it, Err(Refusal::Left(member(0)))));
}

#[test]
fn a_rank_that_never_starts_is_named_to_all() {
    let mut job = Job::new(THREE_LEVELS, 8);
    job.net.end(777);
    job.run(|_, _| Fault::None);
    let mut verdicts = job.verdicts();
    drop(verdicts.remove(777));
    let missing = Err(Refusal::Missing { ranks: vec![777], timeout: TIMEOUT, turned_away: None });
    assert!(verdicts.iter().all(|verdict| *verdict == missing));
}
