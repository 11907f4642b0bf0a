//! Servers and paths that go silent, and ranks that only seem to.

use std::thread;
use std::time::Duration;

use hccl::{Communicator, ErrorKind, Result};
use test_servers::faults::{Connection, Firewall, Nic};

use crate::failures::assert_works;
use crate::harness::{Job, assert_error, assert_same, eventually, pattern};
use crate::resets::{
    PORT, connections, join, keep_summing, slow_down, stay_idle, sum, sum_and_strike,
};

const SHORTEST: (&str, &str) = ("HCCL_LINK_TIMEOUT", "4");

/// Has server 1 `cut` itself off.
fn assert_names_the_server(
    variables: &'static [(&str, &str)],
    cut: fn(),
    meet_error: fn(&Communicator) -> Result<()>,
    kind: ErrorKind,
) {
    const LAYOUT: &[usize] = &[0, 1, 2, 1, 0];
    Job::on_servers(LAYOUT).run(move |rank| {
        let world = join(rank, variables);
        rank.alone(1, cut);
        let error = assert_error(meet_error(&world), kind, &["has not answered"]);
        if LAYOUT[rank.index] == 1 {
            // Had the others counted as exited, these two would be a quorum.
            assert_error(world.shrink(&[0, 2, 4]), ErrorKind::Aborted, &["too few"]);
        } else {
            assert!(error.to_string().contains("server1"), "{error}");
            assert_eq!(world.lost_ranks(), [1, 3]);
            assert_works(&world.shrink(&[1, 3]).unwrap());
        }
        rank.meet();
    });
}

#[test]
fn a_server_that_is_cut_off_in_a_call_is_named_by_every_rank_and_left_out() {
    assert_names_the_server(
        &[SHORTEST],
        || Nic(0).set_cut(true),
        keep_summing,
        ErrorKind::PeerLost,
    );
}

#[test]
fn a_server_that_is_cut_off_while_all_are_idle_is_named_too() {
    assert_names_the_server(&[SHORTEST], || Nic(0).set_cut(true), stay_idle, ErrorKind::PeerLost);
}

#[test]
fn giving_a_server_up_is_a_failed_retry_where_retries_were_asked_for() {
    let variables = &[SHORTEST, ("HCCL_OP_RETRY_ENABLE", "L1:1")];
    assert_names_the_server(
        variables,
        || Nic(0).set_up(false),
        keep_summing,
        ErrorKind::RetryFailed,
    );
}

/// Rank 1 is frozen with its sockets full, rank 2 is frozen and must be dialled again, and rank 3 is
/// late.
#[test]
fn frozen_and_late_ranks_outlast_the_links_timeout() {
    Job::on_servers(&[0, 1, 2, 3]).run(|rank| {
        let (world, message) = (join(rank, &[SHORTEST]), pattern(1, 4 << 20));
        rank.meet();
        match rank.index {
            0 => {
                rank.wait_until(3, "stop");
                world.send(&message, 1).unwrap();
            }
            1 => {
                let mut got = vec![0; message.len()];
                world.recv(&mut got, 0).unwrap();
                assert_same(&got, &message, "the message");
            }
            2 => {}
            _ => {
                [1, 2].into_iter().for_each(|peer| rank.stop(peer));
                connections().iter().for_each(Connection::reset);
                rank.reach("stop");
                thread::sleep(Duration::from_secs(8));
                [1, 2].into_iter().for_each(|peer| rank.resume(peer));
            }
        }
        sum(&world, 400_000).unwrap();
        assert!(world.lost_ranks().is_empty());
        assert!(rank.log().lines().all(|line| line.contains("was reset")), "{}", rank.log());
        rank.meet();
    });
}

#[test]
fn an_outage_within_the_timeout_is_reported_and_outlasted() {
    Job::on_servers(&[0, 1]).after(slow_down).run(|rank| {
        // One has the default, and the other no limit.
        let world = join(rank, &[("HCCL_LINK_TIMEOUT", ["", "0"][rank.index])]);
        let strike = || {
            Nic(0).set_cut(true);
            rank.wait_for_line(&["is down", "server0"]);
            Nic(0).set_cut(false);
            rank.wait_for_line(&["is back", "server0"]);
        };
        sum_and_strike(&world, Nic(0), strike).unwrap();
        assert!(world.lost_ranks().is_empty() && rank.log().lines().count() <= 2, "{}", rank.log());
        rank.meet();
    });
}

#[test]
fn every_connection_is_kept_alive() {
    let option = |connection: &Connection, level, name| {
        let (mut value, mut len) = (0_i32, 4);
        // SAFETY: the kernel writes at most `len` bytes to `value`.
        let status = unsafe {
            libc::getsockopt(connection.file, level, name, (&raw mut value).cast(), &mut len)
        };
        assert_eq!(status, 0);
        value
    };
    Job::on_servers(&[0, 1]).run(move |rank| {
        let _world = join(rank, &[]);
        rank.meet();
        assert_eq!(connections().len(), 2);
        for connection in connections() {
            assert_eq!(option(&connection, libc::SOL_SOCKET, libc::SO_KEEPALIVE), 1);
            assert!(option(&connection, libc::IPPROTO_TCP, libc::TCP_KEEPIDLE) <= 30);
        }
        rank.meet();
    });
}

#[test]
fn idle_connections_that_a_gateway_has_forgotten_heal() {
    if !Firewall::available() {
        return;
    }
    Job::on_servers(&[0, 1]).run(|rank| {
        let world = join(rank, &[("HCCL_LINK_TIMEOUT", "8")]);
        rank.meet();
        let old = connections();
        let forget = |it: &Connection| {
            format!("tcp sport {} tcp dport {} drop", it.peer.port(), it.local.port())
        };
        Firewall::raise("filter hook input", &Vec::from_iter(old.iter().map(forget)).join("; "));
        let is_new = |it: &Connection| it.peer.port() == PORT && !old.contains(it);
        eventually("a new connection", || connections().iter().any(is_new));
        rank.wait_for_line(&["healed"]);
        sum(&world, 400_000).unwrap();
        rank.meet();
    });
}

#[test]
fn a_path_that_drops_large_packets_is_reported_as_that() {
    Job::on_servers(&[0, 1]).run(|rank| {
        let world = join(rank, &[("HCCL_LINK_TIMEOUT", "6")]);
        Nic(0).drop_longer_than(1280);
        rank.meet();
        sum(&world, 400_000).unwrap();
        rank.wait_for_line(&["drops large packets", "MTU"]);
        assert!(!rank.log().contains("stall warning"), "{}", rank.log());
        rank.meet();
    });
}
