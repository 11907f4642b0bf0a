//! What only the RoCE link can get wrong. `cargo xtask test-roce` runs the ignored tests one at a
//! time, with `HCCL_LINK=roce`, in a guest whose devices `rxe0` to `rxe2` cannot reach each other.
//! `HCCL_RDMA_DEVICE` is `rxe0` there.

mod healing;

use std::time::Duration;
use std::{fs, thread};

use hccl::ErrorKind::{Aborted, PeerLost, Unsupported};
use hccl::internal::StreamExt;
use hccl::{Buffer, Communicator, Config, Stream};

use crate::collectives::{check_every_algorithm, check_every_operation};
use crate::failures::assert_works;
use crate::harness::{
    Job, Random, Rank, assert_error, assert_same, machine, pattern, set_variable,
};
use crate::streams::{assert_filled, filled};

const MIB: usize = 1 << 20;

fn counter(name: &str) -> usize {
    counter_of("rxe0", name)
}

fn counter_of(device: &str, name: &str) -> usize {
    // The kernel keeps a reading for 10 ms.
    thread::sleep(Duration::from_millis(50));
    let file = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/{name}");
    fs::read_to_string(file).unwrap().trim().parse().unwrap()
}

fn loopback_bytes() -> usize {
    fs::read_to_string("/sys/class/net/lo/statistics/tx_bytes").unwrap().trim().parse().unwrap()
}

fn pinned_bytes() -> usize {
    machine::size("/proc/self/status", "VmPin")
}

fn join_and_log(rank: &Rank, config: &Config) -> Communicator {
    set_variable("ASCEND_GLOBAL_LOG_LEVEL", 1);
    rank.join_with(config)
}

fn lines_with(rank: &Rank, words: &[&str]) -> usize {
    rank.log().lines().filter(|line| words.iter().all(|word| line.contains(word))).count()
}

#[track_caller]
fn assert_logged(rank: &Rank, words: &[&str]) {
    assert!(lines_with(rank, words) > 0, "no line has {words:?}:\n{}", rank.log());
}

/// How many bytes this rank's closed link wrote straight to their destination.
fn bytes_in_place(rank: &Rank) -> usize {
    let log = rank.log();
    log.split_once(" bytes in place").unwrap().0.rsplit(' ').next().unwrap().parse().unwrap()
}

/// Has rank 0 `send` once rank 1 is waiting, and has said where the message goes.
fn pass(rank: &Rank, world: &Communicator, into: &Buffer<u32>, send: impl FnOnce(&Stream)) {
    let stream = Stream::new();
    if rank.index == 1 {
        world.recv(stream.with(into), 0).unwrap();
    }
    let_grants_arrive(world, &stream);
    if rank.index == 0 {
        send(&stream);
    }
    stream.synchronize().unwrap();
}

/// The first round opens the link, the next two connect the pairs, and the last brings the grants.
/// This thread polls in each, since one in the background might not run before the round ends.
fn let_grants_arrive(world: &Communicator, stream: &Stream) {
    for _ in 0..4 {
        stream.pending().wait_within(Duration::ZERO).unwrap();
        world.lane(99).barrier().unwrap();
    }
}

#[test]
fn requiring_a_device_that_is_not_there_is_an_error() {
    let absent = Config::new().variable("HCCL_RDMA_DEVICE", "absent");
    let joined = Communicator::for_threads(1, &absent.clone().variable("HCCL_LINK", "roce"));
    assert_error(joined, Unsupported, &["HCCL_LINK is roce, but", "RDMA"]);

    let within = absent.variable("HCCL_LINK", "").variable("HCCL_INTRA_ROCE_ENABLE", 1);
    assert_eq!(Communicator::for_threads(2, &within).unwrap()[0].servers(), [0, 0]);
}

#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn every_operation_and_algorithm_matches_the_reference() {
    check_every_algorithm(Job::processes(2), 1, 2 * MIB);
    check_every_algorithm(Job::threads(5), 1, 100 << 10);
    assert_eq!(counter("send_rnr_err") + counter("rcvd_rnr_err"), 0);
}

#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn the_devices_counters_show_that_it_carries_the_bytes() {
    const BYTES: usize = 8 * MIB;
    for (link, mtu) in [("roce", 4096), ("roce", 1024), ("tcp", 4096)] {
        Job::processes(2).run(move |rank| {
            let config = Config::new().variable("HCCL_LINK", link).variable("HCCL_RDMA_MTU", mtu);
            let (world, before) =
                (rank.join_with(&config), (counter("sent_pkts"), loopback_bytes()));
            rank.meet();
            let mut data = pattern(rank.index, BYTES / 4);
            world.broadcast(&mut data, 0).unwrap();
            assert_same(&data, &pattern(0, BYTES / 4), "the data");
            rank.meet();
            let (packets, by_tcp) = (counter("sent_pkts") - before.0, loopback_bytes() - before.1);
            match link {
                "roce" => {
                    assert!(packets >= BYTES / mtu && by_tcp < BYTES / 50, "{packets}, {by_tcp}")
                }
                _ => assert!(packets == 0 && by_tcp >= BYTES, "{packets}, {by_tcp}"),
            }
            rank.meet();
        });
    }
}

#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn large_messages_land_in_place_and_registrations_end_with_their_memory() {
    const LEN: usize = MIB + 5;
    Job::processes(2).run(|rank| {
        let world = join_and_log(rank, &Config::new());
        // Each buffer is likely to have the address of the one before.
        for key in 0..3 {
            let (data, is_plain) = (pattern(key, LEN), key == 2);
            let buffer = Buffer::from_slice(&pattern(key + 7 * rank.index, LEN)).unwrap();
            pass(rank, &world, &buffer, |stream| match is_plain {
                true => world.send(&data, 1).unwrap(),
                false => world.send(stream.with(&buffer), 1).unwrap(),
            });
            assert_same(&buffer.read().unwrap(), &data, "the message");
            let pinned = pinned_bytes();
            drop(buffer);
            assert_eq!(pinned - pinned_bytes() >= 4 * LEN, !is_plain || rank.index == 1);
        }
        let kept = filled(0, LEN);
        pass(rank, &world, &kept, |stream| world.send(stream.with(&kept), 1).unwrap());
        drop(world);
        assert_eq!(pinned_bytes(), 0);
        assert_eq!(bytes_in_place(rank), if rank.index == 0 { 4 * 4 * LEN } else { 0 });
    });
}

#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn a_failed_call_takes_its_buffer_back_and_spares_the_others() {
    const ROUNDS: usize = 6;
    Job::processes(2).run(|rank| {
        // The sender is not told of the failure, so it goes on writing.
        let config = Config::new().variable("HCCL_DFS_CONFIG", "cluster_heartbeat:off");
        let parent = join_and_log(rank, &config);
        for round in 0..ROUNDS {
            let (doomed, quitter) = (parent.subset(&[0, 1], &Config::new()).unwrap(), round % 2);
            let [lost, kept] = [1, 2].map(|it| filled(it * (1 - rank.index as u32), MIB));
            let (first, second) = (Stream::new(), Stream::new());
            if rank.index == 1 {
                doomed.recv(first.with(&lost), 0).unwrap();
                parent.recv(second.with(&kept), 0).unwrap();
            }
            let_grants_arrive(&parent, &first);
            let_grants_arrive(&parent, &second);
            if rank.index == 0 {
                doomed.send(first.with(&lost), 1).unwrap();
                parent.send(second.with(&kept), 1).unwrap();
            }
            rank.meet();
            if rank.index == quitter {
                doomed.abort();
                assert!(first.synchronize().err().is_none_or(|error| error.kind() == Aborted));
                lost.write().unwrap().fill(7);
            }
            second.synchronize().unwrap();
            assert_filled(&kept, 2);
            parent.barrier().unwrap();
            doomed.abort();
            drop(first.synchronize());
            assert!(lost.read().unwrap().iter().all(|&it| (it == 7) == (rank.index == quitter)));
        }
        let buffer = filled(3 * (1 - rank.index as u32), MIB);
        pass(rank, &parent, &buffer, |stream| parent.send(stream.with(&buffer), 1).unwrap());
        assert_filled(&buffer, 3);
        drop(parent);
        assert!(rank.index == 1 || bytes_in_place(rank) >= 4 * MIB);
    });
}

#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn a_receive_from_any_rank_leaves_its_buffer_to_no_other_sender() {
    const LEN: usize = MIB / 4;
    Job::processes(3).run(|rank| {
        let (world, stream) = (rank.join(), Stream::new());
        let [first, second] = [(); 2].map(|()| filled(rank.index as u32, LEN));
        if rank.index == 0 {
            world.recv_any(stream.with(&first)).unwrap();
        }
        for sender in [1, 2] {
            let_grants_arrive(&world, &stream);
            if rank.index == sender {
                world.send(stream.with(&first), 0).unwrap();
            } else if (rank.index, sender) == (0, 2) {
                world.recv(stream.with(&second), 2).unwrap();
            }
            stream.synchronize().unwrap();
            world.barrier().unwrap();
        }
        if rank.index == 0 {
            assert_filled(&first, 1);
            assert_filled(&second, 2);
        }
    });
}

#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn a_peer_killed_while_it_is_written_to_is_named() {
    Job::processes(3).losing(2).run(|rank| {
        let (world, buffer) = (rank.join(), filled(1, MIB / 2));
        let result = (0..).try_for_each(|round| {
            if (round, rank.index) == (3, 1) {
                rank.kill(2);
            }
            world.broadcast(&mut buffer.write()?, 0)
        });
        assert_eq!(assert_error(result, PeerLost, &["rank 2"]).ranks(), [2]);
    });
}

#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn a_waiting_rank_sleeps() {
    const WAIT: Duration = Duration::from_secs(3);
    Job::processes(2).run(|rank| {
        let world = rank.join();
        world.barrier().unwrap();
        let before = machine::cpu_time();
        if rank.index == 0 {
            thread::sleep(WAIT);
        }
        world.barrier().unwrap();
        assert!(machine::cpu_time() - before < WAIT / 4);
    });
}

#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn settings_reach_the_queue_pair() {
    Job::processes(2).run(|rank| {
        assert_works(&join_and_log(rank, &Config::new()));
        let defaults = "MTU 4096, traffic class 132, service level 4, timeout 20, retry count 7";
        assert_logged(rank, &["using RDMA", "rxe0 port 1, GID 1 (::ffff:192.0.2.1)", defaults]);

        let variables = [("TC", 64), ("SL", 2), ("TIMEOUT", 18), ("RETRY_CNT", 5), ("MTU", 512)];
        variables
            .iter()
            .for_each(|(name, value)| set_variable(&format!("HCCL_RDMA_{name}"), value));
        set_variable("HCCL_RDMA_DEVICE", "rxe1:1");
        set_variable("HCCL_RDMA_GID_INDEX", 1);
        assert_works(&rank.join());
        let chosen = "MTU 512, traffic class 64, service level 2, timeout 18, retry count 5";
        assert_logged(rank, &["using RDMA", "rxe1 port 1, GID 1 (::ffff:198.51.100.1)", chosen]);
    });
}

#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn it_is_chosen_for_the_pairs_that_can_use_it() {
    Job::on_servers(&[0, 0, 1, 2, 3]).run(|rank| {
        let device = ["rxe0", "rxe0", "rxe0", "absent", "rxe1"][rank.index];
        let config = Config::new().variable("HCCL_LINK", "").variable("HCCL_RDMA_DEVICE", device);
        let world = join_and_log(rank, &config.variable("HCCL_RDMA_TIMEOUT", 17));
        check_every_operation(&world, &mut Random::new(&[8]), 600 << 10);
        match rank.index {
            3 => assert_logged(rank, &["using TCP between servers", "HCCL_RDMA_DEVICE"]),
            0 => {
                rank.wait_for_line(&["using RDMA to rank 2"]);
                assert_logged(rank, &["using TCP to rank 3", "on rank 3, no RDMA port"]);
                rank.wait_for_line(&["using TCP to rank 4", "no path between them"]);
            }
            _ => {}
        }
        rank.meet();
    });
    Job::processes(2).run(|rank| {
        let config = Config::new().variable("HCCL_LINK", "").variable("HCCL_INTRA_ROCE_ENABLE", 1);
        let world = join_and_log(rank, &config);
        assert_works(&world);
        rank.wait_for_line(&["using RDMA to rank", &hccl::internal::rdma_port(&world).unwrap()]);
        rank.meet();
    });
}

#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn asking_for_encryption_keeps_it_out_of_use() {
    Job::on_servers(&[0, 0, 1]).run(|rank| {
        let config = Config::new().variable("HCCL_LINK", "").variable("HCCL_ENCRYPT", 1);
        let before = counter("sent_pkts");
        let world = rank.join_with(&config.variable("HCCL_INTRA_ROCE_ENABLE", 1));
        assert_works(&world);
        assert_eq!(world.servers(), [0, 0, 1]);
        assert_eq!((counter("sent_pkts"), pinned_bytes()), (before, 0));
        assert_eq!(hccl::internal::rdma_port(&world), None);
    });
}

/// On a server, a rank lacks the privilege to exceed the limit.
#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn a_low_limit_on_locked_memory_is_explained() {
    Job::on_servers(&[0, 1]).run(|rank| {
        let limit = |bytes: usize| {
            if rank.index == 1 {
                machine::limit(libc::RLIMIT_MEMLOCK, bytes as u64);
            }
        };
        let words = ["on rank 1", "rxe0", "`ulimit -l` allows 64 KiB"];
        limit(64 << 10);
        assert_error(
            rank.join().barrier(),
            PeerLost,
            &[&words[..], &["HCCL_LINK is roce"]].concat(),
        );
        let world = join_and_log(rank, &Config::new().variable("HCCL_LINK", ""));
        assert_works(&world);
        rank.wait_for_line(&[&words[..], &["using TCP"]].concat());
        rank.meet();
        drop(world);

        limit(3 * MIB);
        let (world, buffer) = (rank.join(), filled(1 - rank.index as u32, MIB));
        pass(rank, &world, &buffer, |stream| world.send(stream.with(&buffer), 1).unwrap());
        assert_filled(&buffer, 1);
        if rank.index == 1 {
            assert_logged(rank, &["will copy some buffers", "`ulimit -l` allows 3072 KiB"]);
        }
    });
}

#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn a_failed_completion_names_both_ends_the_device_and_the_cause() {
    Job::processes(2).run(|rank| {
        set_variable("HCCL_RDMA_TIMEOUT", 15);
        set_variable("HCCL_RDMA_RETRY_CNT", 2);
        set_variable("HCCL_RDMA_DEVICE", format!("rxe{}", rank.index));
        let world = rank.join();
        let words = [
            "rank 1 (host guest)",
            "port 1, GID 1",
            "::ffff:192.0.2.1",
            "::ffff:198.51.100.1",
            "retry counter exceeded",
            "no path between them",
        ];
        assert_eq!(assert_error(world.barrier(), PeerLost, &words).ranks(), [0, 1]);
        assert!(world.lost_ranks().is_empty());
        rank.meet();
    });
}
