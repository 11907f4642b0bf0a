//! Several ports, and ports and paths that fail.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use hccl::ErrorKind::{PeerLost, RetryFailed};
use hccl::{Buffer, Communicator, Config, Stream};

use super::{MIB, counter_of, join_and_log, let_grants_arrive, lines_with, loopback_bytes};
use crate::collectives::check_every_operation;
use crate::failures::assert_works;
use crate::harness::{Job, Random, Rank, assert_error, assert_same, eventually, pattern};

const BYTES: usize = 2 * MIB;

/// Rank 0 changes the guest, and both go on once it has.
fn change(rank: &Rank, script: &str) {
    rank.alone(0, || shell(script));
}

fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

fn on(devices: &str, link: &str) -> Config {
    let config = Config::new().variable("HCCL_RDMA_DEVICE", devices).variable("HCCL_LINK", link);
    config.variable("HCCL_INTRA_ROCE_ENABLE", 1)
}

/// Rank 0 sends rank 1 one message that is written in place, and one that is copied. `meanwhile`
/// runs while the first is under way.
fn exchange(rank: &Rank, world: &Communicator, key: usize, meanwhile: impl FnOnce()) {
    let (expected, stream) = (pattern(key, BYTES / 8), Stream::new());
    let mut plain = pattern(key + rank.index, BYTES / 8);
    let buffer = Buffer::from_slice(&plain).unwrap();
    if rank.index == 1 {
        world.recv(stream.with(&buffer), 0).unwrap();
    }
    let_grants_arrive(world, &stream);
    meanwhile();
    if rank.index == 0 {
        world.send(stream.with(&buffer), 1).unwrap();
    }
    stream.synchronize().unwrap();
    world.broadcast(&mut plain, 0).unwrap();
    assert_same(&buffer.read().unwrap(), &expected, "the buffer");
    assert_same(&plain, &expected, "the copy");
}

/// Which of `rxe1`, `rxe2` and TCP carry a good part of an exchange.
fn carriers(rank: &Rank, world: &Communicator) -> [bool; 3] {
    let bytes_of = |device| counter_of(device, "sent_pkts") * 4096;
    let count =
        || (rank.meet(), [bytes_of("rxe1"), bytes_of("rxe2"), loopback_bytes()], rank.meet()).1;
    let before = count();
    exchange(rank, world, 0, || {});
    let after = count();
    [0, 1, 2].map(|index| after[index] - before[index] > BYTES / 4)
}

#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn every_port_is_used_while_it_is_up_and_tcp_while_none_is() {
    Job::processes(2).run(|rank| {
        let world = join_and_log(rank, &on("rxe1,rxe2", ""));
        assert_works(&world);
        eventually("both rails", || lines_with(rank, &["using RDMA to rank"]) == 2);
        assert_eq!(carriers(rank, &world), [true, true, false]);

        exchange(rank, &world, 1, || change(rank, "ip link set fabric1 down"));
        rank.wait_for_line(&["RDMA on rxe1 port 1", "is down"]);
        assert_eq!(carriers(rank, &world), [false, true, false]);
        exchange(rank, &world, 2, || change(rank, "ip link set fabric2 down"));
        rank.wait_for_line(&["RDMA on rxe2 port 1", "is down"]);
        assert_eq!(carriers(rank, &world), [false, false, true]);

        change(rank, "ip link set fabric1 up; ip link set fabric2 up");
        eventually("both rails again", || lines_with(rank, &["using RDMA to rank"]) == 4);
        assert_eq!(carriers(rank, &world), [true, true, false]);
        assert_eq!(["is down;", "is back"].map(|it| lines_with(rank, &["RDMA on", it])), [2, 2]);
        rank.meet();
    });
}

#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn where_rdma_is_required_messages_wait_for_it_as_long_as_the_settings_say() {
    Job::processes(2).run(|rank| {
        let lose_port = |config: Config| {
            let world = rank.join_with(&config);
            assert_works(&world);
            let before = lines_with(rank, &["RDMA on rxe2", "is down"]);
            change(rank, "ip link set fabric2 down");
            eventually("the event", || lines_with(rank, &["RDMA on rxe2", "is down"]) > before);
            rank.meet();
            world
        };
        let (world, required) = (lose_port(on("rxe2", "roce")), || on("rxe2", "roce"));
        let before = loopback_bytes();
        thread::scope(|scope| {
            let call = scope.spawn(|| world.broadcast(&mut vec![0_u8; BYTES], 0).unwrap());
            change(rank, "sleep 1; ip link set fabric2 up");
            call.join().unwrap();
            assert!(loopback_bytes() - before < BYTES / 8);
        });
        drop(world);

        let counted = required().variable("HCCL_OP_RETRY_ENABLE", "L1:1");
        let counted =
            counted.variable("HCCL_OP_RETRY_PARAMS", "MaxCnt:2,HoldTime:0,IntervalTime:100");
        for (config, kind, limit) in [
            (counted, RetryFailed, "in 2 attempts"),
            (required().variable("HCCL_LINK_TIMEOUT", 4), PeerLost, "within 4s"),
        ] {
            let world = lose_port(config);
            let words = ["the RDMA connection between", "rxe2 port 1", "the port is down", limit];
            assert_eq!(assert_error(world.barrier(), kind, &words).ranks(), [0, 1]);
            assert!(world.lost_ranks().is_empty());
            change(rank, "ip link set fabric2 up");
        }
    });
}

#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn ports_that_fail_in_mid_call_change_no_result() {
    const FLAP: &str = "for step in '1 down' '2 down' '1 up' '2 up' '2 down' '2 up'; do
        ip link set fabric$step; sleep 0.3
    done";
    for link in ["", "roce"] {
        Job::processes(3).run(move |rank| {
            let (world, is_over) = (rank.join_with(&on("rxe1,rxe2", link)), AtomicBool::new(false));
            let mut random = Random::new(&[link.len(), 0]);
            assert_works(&world);
            rank.meet();
            thread::scope(|scope| {
                if rank.index == 0 {
                    scope.spawn(|| (shell(FLAP), is_over.store(true, Relaxed)));
                }
                for key in 0.. {
                    let data = |index| pattern(key + 7 * index, BYTES / 8);
                    let buffer = Buffer::from_slice(&data(rank.index)).unwrap();
                    world.broadcast(&mut buffer.write().unwrap(), key % 3).unwrap();
                    assert_same(&buffer.read().unwrap(), &data(key % 3), "the buffer");
                    check_every_operation(&world, &mut random, 300 << 10);
                    let mut stops = [u8::from(is_over.load(Relaxed))];
                    world.broadcast(&mut stops, 0).unwrap();
                    if stops == [1] {
                        break;
                    }
                }
            });
            rank.wait_for_line(&["RDMA on rxe2 port 1", "is back"]);
        });
    }
}

/// Gives rank 0 the device `end0` and rank 1 `end1`, with a switch between them whose ports are
/// `port0` and `port1`.
const WIRE: &str = "ip link add switch up type bridge
    for i in 0 1; do
        ip link add wire$i mtu 9000 up type veth peer name port$i mtu 9000
        ip link set port$i master switch up
        ip address add 198.18.0.1$i/24 dev wire$i
        echo 1 >/proc/sys/net/ipv4/conf/wire$i/accept_local
        echo 1 >/proc/sys/net/ipv4/conf/wire$i/arp_ignore
        rdma link add end$i type rxe netdev wire$i
    done";
const UNWIRE: &str = "for i in 0 1; do rdma link delete end$i; ip link delete wire$i; done
    ip link delete switch";

#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn a_path_that_drops_packets_is_left_until_it_works() {
    const CUT: &str = "ip link set port1 nomaster";
    const MEND: &str = "ip link set port1 master switch";
    Job::processes(2).run(|rank| {
        change(rank, WIRE);
        let wired =
            |link| on(&format!("end{}", rank.index), link).variable("HCCL_RDMA_TIMEOUT", 15);
        // With the default retry count, the library gives a write up before the device does.
        let world = join_and_log(rank, &wired(""));
        assert_works(&world);
        rank.wait_for_line(&["using RDMA to rank", "MTU 4096"]);
        exchange(rank, &world, 1, || change(rank, CUT));
        change(rank, MEND);
        rank.wait_for_line(&["by RDMA", "is back"]);
        assert_eq!(lines_with(rank, &["is down, so TCP carries", "no path between them"]), 1);
        let before = counter_of("end0", "sent_pkts");
        exchange(rank, &world, 2, || {});
        assert!(counter_of("end0", "sent_pkts") - before >= BYTES / 4096);
        rank.meet();
        drop(world);

        for (retries, cause) in [(2, "retry counter exceeded"), (7, "had no answer in 4.1s")] {
            let config = wired("roce").variable("HCCL_RDMA_RETRY_CNT", retries);
            let world = rank.join_with(&config.variable("HCCL_OP_RETRY_ENABLE", "L1:0"));
            world.barrier().unwrap();
            change(rank, CUT);
            let words = ["forbids healing", cause, "198.18.0.10", "198.18.0.11"];
            // What was under way may yet come by TCP.
            let result = world.barrier().and_then(|()| world.barrier());
            assert_eq!(assert_error(result, PeerLost, &words).ranks(), [0, 1]);
            change(rank, MEND);
        }

        // A bucket of tokens drops what is longer than itself, and tells nobody. The short frames of
        // ranks that wait still pass, and must not hide that a direct write does not.
        const NARROW: &str = "tc qdisc add dev port0 root tbf rate 1gbit burst 1600 limit 4m";
        let openings = lines_with(rank, &["using RDMA to rank"]);
        let world = join_and_log(rank, &wired(""));
        assert_works(&world);
        eventually("the rail", || lines_with(rank, &["using RDMA to rank"]) > openings);
        exchange(rank, &world, 3, || {});
        exchange(rank, &world, 4, || change(rank, NARROW));
        rank.meet();
        drop(world);

        let warnings = || lines_with(rank, &["drops large packets", "an MTU of 1024"]);
        let before = warnings();
        let world = rank.join_with(&wired("roce").variable("HCCL_RDMA_RETRY_CNT", 2));
        exchange(rank, &world, 3, || {});
        assert_eq!(warnings(), before + 1);
        rank.meet();
        drop(world);
        change(rank, UNWIRE);
    });
}
