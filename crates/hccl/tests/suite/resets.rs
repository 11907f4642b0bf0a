//! TCP connections that are reset while both of their ranks live.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use hccl::primitives::{Channel, Thread};
use hccl::{Algorithm, Buffer, Communicator, Config, ErrorKind, Reduction, Result, Stream};
use test_servers::faults::{Connection, Firewall, Nic};
use test_servers::{Servers, ipv4};

use crate::collectives::check_in_any_style;
use crate::failures::assert_works;
use crate::harness::{
    Job, Random, Rank, assert_error, assert_same, eventually, pattern, set_variable,
};
use crate::model::{Case, Op};

/// Where a rank that has a server to itself listens, after [`fix_port`].
pub const PORT: u16 = 61_001;

/// Ranks 1 and 2 are neighbours in the ring, and the others must hear from them.
const LAYOUT: &[usize] = &[0, 1, 2, 0];

const HEALED: [&str; 2] = ["was reset", "healed"];

pub fn fix_port() {
    set_variable("HCCL_HOST_SOCKET_PORT_RANGE", format!("{}-{PORT}", PORT - 9));
}

pub fn join(rank: &Rank, variables: &[(&str, &str)]) -> Communicator {
    fix_port();
    variables.iter().for_each(|(name, value)| set_variable(name, value));
    let world = rank.join_with(&Config::new().algorithm(Algorithm::Ring));
    world.barrier().unwrap();
    world
}

/// This rank's connections with ranks that listen on [`PORT`], and not with the root.
pub fn connections() -> Vec<Connection> {
    let is_of_link = |it: &Connection| it.local.port() == PORT || it.peer.port() == PORT;
    Connection::all().into_iter().filter(is_of_link).collect()
}

/// The connection that this rank made to a server's rank, or else the one that it accepted from it.
fn connection(server: usize, is_outgoing: bool) -> Option<Connection> {
    let is_wanted =
        |it: &Connection| it.peer.ip() == ipv4(server) && (it.peer.port() == PORT) == is_outgoing;
    connections().into_iter().find(is_wanted)
}

fn reset(server: usize, is_outgoing: bool) {
    eventually("a connection", || connection(server, is_outgoing).is_some());
    connection(server, is_outgoing).unwrap().reset();
}

/// Answers this server's packets to the port of server 2 with resets, and tells that nothing.
fn raise_firewall() -> Firewall {
    let rule = format!("ip daddr {} tcp dport {PORT} reject with tcp reset", ipv4(2));
    Firewall::raise("filter hook output", &rule)
}

/// So that a call of some megabytes lasts long enough to be struck.
pub fn slow_down(servers: &Servers) {
    servers.shape(0, "400mbit").unwrap();
}

/// An AllReduce in place, whose result is checked.
pub fn sum(world: &Communicator, bytes: usize) -> Result<()> {
    let mut data = pattern(world.rank(), bytes / 4);
    world.all_reduce(&mut data, Reduction::Sum)?;
    let add = |total: Vec<u32>, share: Vec<u32>| {
        total.iter().zip(share).map(|(total, share)| total.wrapping_add(share)).collect()
    };
    let expected = (0..world.size()).map(|rank| pattern(rank, bytes / 4)).reduce(add);
    assert_same(&data, &expected.unwrap(), "the sum");
    Ok(())
}

pub fn keep_summing(world: &Communicator) -> Result<()> {
    loop {
        sum(world, 400_000)?;
    }
}

pub fn stay_idle(world: &Communicator) -> Result<()> {
    eventually("the failure", || world.check().is_err());
    world.check()
}

/// A long call, in which rank 1 will `strike` once `nic` has carried some of it.
pub fn sum_and_strike(world: &Communicator, nic: Nic, strike: impl FnOnce() + Send) -> Result<()> {
    let start = nic.sent();
    thread::scope(|scope| {
        if world.rank() == 1 {
            scope.spawn(|| {
                eventually("the call to start", || nic.sent() > start + (1 << 20));
                strike();
            });
        }
        sum(world, 8 << 20)
    })
}

/// Does `work`, and resets some of this rank's connections each time that it has sent a little more.
fn under_resets(rank: &Rank, work: impl FnOnce()) {
    let is_over = AtomicBool::new(false);
    let strike = || {
        let mut random = Random::new(&[rank.index]);
        while !is_over.load(Relaxed) {
            let due = Nic(0).sent() + random.below(3 << 20);
            eventually("more bytes", || Nic(0).sent() > due || is_over.load(Relaxed));
            connections().iter().filter(|_| !random.one_in(3)).for_each(Connection::reset);
        }
    };
    thread::scope(|scope| {
        scope.spawn(strike);
        let _stop = scopeguard::guard((), |()| is_over.store(true, Relaxed));
        work();
    });
    rank.wait_for_line(&HEALED);
    rank.meet();
}

#[test]
fn one_reset_costs_one_warning_on_busy_and_idle_ranks() {
    for (is_busy, is_outgoing) in [(true, true), (true, false), (false, true), (false, false)] {
        Job::on_servers(LAYOUT).after(slow_down).run(move |rank| {
            let world = join(rank, &[]);
            if is_busy {
                sum_and_strike(&world, Nic(0), || reset(2, is_outgoing)).unwrap();
            } else {
                rank.alone(1, || reset(2, is_outgoing));
            }
            let has_dialled = rank.index == if is_outgoing { 1 } else { 2 };
            if has_dialled {
                rank.wait_for_line(&HEALED);
            }
            rank.meet();
            sum(&world, 400_000).unwrap();
            assert_eq!(rank.log().lines().count(), usize::from(has_dialled), "{}", rank.log());
            rank.meet();
        });
    }
}

#[test]
fn every_operation_survives_resets_in_place_or_not() {
    Job::on_servers(&[0, 1, 2]).after(slow_down).run(|rank| {
        let (ring, mut random) = (join(rank, &[]), Random::new(&[16]));
        let mesh = ring.subset(&[0, 1, 2], &Config::new().algorithm(Algorithm::Mesh)).unwrap();
        under_resets(rank, || {
            for (op, world) in Op::all().flat_map(|op| [(op, &ring), (op, &mesh)]) {
                let any = Case::random(&mut random, op, rank.size, 0);
                let bytes = if op.has_blocks() { 400_000 } else { 1_200_000 };
                check_in_any_style(world, &Case { count: bytes / any.data_type.size(), ..any });
            }
        });
    });
}

#[test]
fn resets_neither_lose_nor_repeat_a_send() {
    Job::on_servers(&[0, 1]).after(slow_down).run(|rank| {
        let (world, mut random) = (join(rank, &[]), Random::new(&[17]));
        under_resets(rank, || {
            for key in 0..400 {
                let len = random.below(1 << 18) >> random.below(16);
                let (sent, mut got) = (pattern(key, len), vec![0; len]);
                if key / 50 % 2 == rank.index {
                    world.send(&sent, 1 - rank.index).unwrap();
                } else {
                    world.recv(&mut got, 1 - rank.index).unwrap();
                    assert_same(&got, &sent, &format!("message {key}"));
                }
            }
        });
    });
}

#[test]
fn resets_neither_lose_nor_repeat_a_step_of_a_custom_operator() {
    const LEN: usize = 100_003;
    const ROUNDS: u32 = 30;
    Job::on_servers(&[0, 1]).after(slow_down).run(|rank| {
        let (world, stream) = (join(rank, &[]), Stream::new());
        let channel = &Channel::open(&world, &[1 - rank.index]).unwrap()[0];
        let (main, ones) = (Thread::on_stream(&world, &stream), pattern(0, LEN));
        let rounds = || -> Result<()> {
            let (share, seen) = (Buffer::from_slice(&ones)?, Buffer::<u32>::zeroed(LEN)?);
            let theirs = channel.window::<u32>().slice(0..LEN)?;
            for round in 1..=ROUNDS {
                main.write_reduce(channel, &share, &theirs, Reduction::Sum)?;
                main.notify_peer(channel, 0)?;
                main.wait_for_peer(channel, 0, Duration::MAX)?;
                main.read(channel, &theirs, &seen)?;
                let expected = Vec::from_iter(ones.iter().map(|it| it.wrapping_mul(round)));
                assert_same(&seen.read()?, &expected, "the peer's window");
            }
            stream.synchronize()
        };
        under_resets(rank, || rounds().unwrap());
    });
}

/// The other ranks are in no call, so only the control overlay can tell them.
#[test]
fn an_abort_that_a_reset_has_thrown_away_still_reaches_every_rank() {
    Job::on_servers(LAYOUT).run(|rank| {
        let world = join(rank, &[]);
        rank.alone(1, || {
            Nic(0).set_cut(true);
            world.abort();
            connections().iter().for_each(Connection::reset);
            Nic(0).set_cut(false);
        });
        assert_eq!(assert_error(stay_idle(&world), ErrorKind::Aborted, &[]).ranks(), [1]);
        rank.meet();
    });
}

#[test]
fn resets_heal_over_ipv6() {
    Job::on_servers(&[0, 1]).after(Servers::use_only_ipv6).run(|rank| {
        let world = join(rank, &[]);
        rank.alone(0, || connections().iter().for_each(Connection::reset));
        sum(&world, 400_000).unwrap();
        rank.wait_for_line(&HEALED);
        rank.meet();
    });
}

#[test]
fn a_send_that_follows_a_reset_survives_the_senders_exit() {
    Job::on_servers(&[0, 1]).losing(0).run(|rank| {
        let (world, mut got) = (join(rank, &[]), vec![0; 10_000]);
        rank.alone(0, || connections().iter().for_each(Connection::reset));
        if rank.index == 0 {
            world.send(&pattern(1, got.len()), 1).unwrap();
            // SAFETY: it only ends the process.
            unsafe { libc::_exit(0) }
        }
        rank.outlive(0);
        world.recv(&mut got, 0).unwrap();
        assert_same(&got, &pattern(1, got.len()), "the message");
    });
}

#[test]
fn a_firewall_that_resets_one_end_is_outlasted_and_not_taken_for_a_death() {
    if !Firewall::available() {
        return;
    }
    Job::on_servers(LAYOUT).after(slow_down).run(|rank| {
        let world = join(rank, &[]);
        let strike = || {
            let firewall = raise_firewall();
            eventually("the reset", || connection(2, true).is_none());
            // A death would be named by now.
            thread::sleep(Duration::from_millis(1500));
            firewall.lift();
        };
        sum_and_strike(&world, Nic(0), strike).unwrap();
        assert!(world.lost_ranks().is_empty());
        rank.meet();
    });
}

#[test]
fn a_death_during_healing_is_named() {
    Job::on_servers(LAYOUT).losing(2).run(|rank| {
        let world = join(rank, &[]);
        rank.meet();
        if rank.index == 1 {
            rank.stop(2);
            let old = connection(2, true);
            connections().iter().for_each(Connection::reset);
            eventually("a new connection", || ![None, old].contains(&connection(2, true)));
            rank.kill(2);
        }
        let error = assert_error(keep_summing(&world), ErrorKind::PeerLost, &["rank 2 has exited"]);
        assert_eq!((error.ranks(), world.lost_ranks()), (&[2][..], vec![2]));
        rank.reach("end");
        [0, 1, 3].into_iter().for_each(|peer| rank.wait_until(peer, "end"));
    });
}

const RETRY_OFF: (&str, &str) = ("HCCL_OP_RETRY_ENABLE", "L1:0");

/// Has rank 1 `strike` at its link with rank 2, with retry off.
fn assert_names_both_ends(strike: fn(), meet_error: fn(&Communicator) -> Result<()>) {
    Job::on_servers(LAYOUT).run(move |rank| {
        let world = join(rank, &[RETRY_OFF]);
        rank.alone(1, strike);
        let words = ["rank 1 (host server1)", "rank 2 (host server2)", "was reset"];
        assert_eq!(assert_error(meet_error(&world), ErrorKind::PeerLost, &words).ranks(), [1, 2]);
        assert!(world.lost_ranks().is_empty());
        rank.meet();
        if rank.index != 2 {
            assert_works(&world.shrink(&[2]).unwrap());
        }
        rank.meet();
    });
}

#[test]
fn with_retry_off_a_reset_is_named_on_busy_and_idle_ranks() {
    for meet_error in [keep_summing, stay_idle] {
        assert_names_both_ends(|| reset(2, true), meet_error);
        assert_names_both_ends(|| reset(2, false), meet_error);
    }
}

#[test]
fn with_retry_off_the_end_that_exits_first_is_not_blamed_for_that() {
    Job::on_servers(&[0, 1]).run(|rank| {
        let world = join(rank, &[RETRY_OFF]);
        rank.meet();
        if rank.index == 0 {
            rank.stop(1);
            connections().iter().for_each(Connection::reset);
            rank.resume(1);
        }
        assert_error(stay_idle(&world), ErrorKind::PeerLost, &["was reset"]);
    });
}

#[test]
fn with_retry_off_a_reset_that_only_the_sender_sees_is_not_taken_for_a_death() {
    if Firewall::available() {
        assert_names_both_ends(|| _ = raise_firewall(), keep_summing);
    }
}

#[test]
fn with_retry_off_and_no_third_rank_the_end_that_was_not_told_learns_of_it_too() {
    if !Firewall::available() {
        return;
    }
    Job::on_servers(&[1, 2]).run(|rank| {
        let world = join(rank, &[RETRY_OFF]);
        rank.alone(0, raise_firewall);
        let result = world.barrier().and_then(|()| world.barrier());
        assert_eq!(assert_error(result, ErrorKind::PeerLost, &["was reset"]).ranks(), [0, 1]);
        rank.meet();
    });
}

#[test]
fn retry_is_switched_off_between_super_pods_alone() {
    Job::on_servers(&[0, 1, 2]).run(|rank| {
        let pod = ("HCCL_LOGIC_SUPERPOD_ID", if rank.index < 2 { "west" } else { "east" });
        let world = join(rank, &[("HCCL_OP_RETRY_ENABLE", "L1:1,L2:0"), pod]);
        rank.alone(1, || (reset(0, true), rank.wait_for_line(&HEALED)));
        sum(&world, 400_000).unwrap();
        rank.alone(1, || reset(2, true));
        let error = assert_error(stay_idle(&world), ErrorKind::PeerLost, &["was reset"]);
        assert_eq!(error.ranks(), [1, 2]);
        rank.meet();
    });
}

const TWO_ATTEMPTS: (&str, &str) = ("HCCL_OP_RETRY_PARAMS", "MaxCnt:2,HoldTime:50,IntervalTime:50");

#[test]
fn attempts_are_counted_for_each_reset_anew() {
    Job::on_servers(&[0, 1]).run(|rank| {
        let world = join(rank, &[TWO_ATTEMPTS]);
        for _ in 0..4 {
            rank.alone(0, || reset(1, true));
            sum(&world, 400_000).unwrap();
        }
        rank.meet();
    });
}

#[test]
fn attempts_that_are_used_up_fail_as_that() {
    if !Firewall::available() {
        return;
    }
    Job::on_servers(LAYOUT).run(|rank| {
        let world = join(rank, &[TWO_ATTEMPTS]);
        rank.alone(1, raise_firewall);
        let words = ["rank 1 (host server1)", "rank 2 (host server2)", "2 attempts"];
        assert_eq!(assert_error(keep_summing(&world), ErrorKind::RetryFailed, &words).ranks(), [2]);
        if rank.index != 2 {
            assert_works(&world.shrink(&world.lost_ranks()).unwrap());
        }
        rank.meet();
    });
}

#[test]
fn with_no_third_rank_the_end_that_has_given_up_says_so_to_the_other() {
    if !Firewall::available() {
        return;
    }
    Job::on_servers(&[2, 1]).run(|rank| {
        let variables = [&[("HCCL_LINK_TIMEOUT", "0")][..], &[TWO_ATTEMPTS]][rank.index];
        let world = join(rank, variables);
        rank.alone(1, raise_firewall);
        match rank.index {
            0 => assert_error(keep_summing(&world), ErrorKind::PeerLost, &["given this link up"]),
            _ => assert_error(keep_summing(&world), ErrorKind::RetryFailed, &["2 attempts"]),
        };
        rank.meet();
    });
}
