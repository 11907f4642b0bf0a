//! A wait that lasts too long names the rank that is really at fault.

use std::process::Command;
use std::thread;
use std::time::Duration;

use hccl::internal::StreamExt;
use hccl::{Communicator, Config, DataType, ErrorKind, Operands, Reduction, Stream};

use crate::harness::{Job, assert_error, eventually, set_variable};
use crate::streams::filled;

/// A rank that does not answer within half of this counts as stopped, so it cannot be much less.
const TIMEOUT: Duration = Duration::from_secs(3);

fn impatient() -> Config {
    Config::new().timeout(TIMEOUT)
}

#[test]
fn the_late_rank_at_the_end_of_a_chain_is_named() {
    Job::processes(5).run(|rank| {
        // Only the rank furthest from the culprit gives up.
        let world = rank.join_with(&if rank.index == 0 { impatient() } else { Config::new() });
        world.barrier().unwrap();
        if rank.index < 4 {
            let result = world.recv(&mut [0_u8], rank.index + 1);
            let words = ["rank 3, which waits in Recv #0", "rank 4, which is alive but late"];
            assert_eq!(assert_error(result, ErrorKind::Timeout, &words).ranks(), [4]);
        }
        rank.meet();
    });
}

#[test]
fn a_chain_is_followed_from_a_subset_into_its_parent() {
    Job::threads(4).run(|rank| {
        let world = rank.join();
        match rank.index {
            3 => {
                let result = world.subset(&[3, 2], &impatient()).unwrap().barrier();
                assert_error(result, ErrorKind::Timeout, &["rank 0 of the first", "late"]);
                rank.reach("timeout");
            }
            2 => world.recv(&mut [0_u8], 0).unwrap(),
            0 => {
                rank.wait_until(3, "timeout");
                world.send(&[0_u8], 2).unwrap();
            }
            _ => {}
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_stopped_rank_is_named_and_learns_of_it_on_resuming() {
    Job::processes(5).run(|rank| {
        let world = rank.join_with(&impatient().algorithm(hccl::Algorithm::Ring));
        rank.meet();
        match rank.index {
            0 => {
                rank.stop(2);
                rank.reach("stop");
            }
            _ => rank.wait_until(0, "stop"),
        }
        let result = world.all_reduce(&mut vec![1_u32; 100_000], Reduction::Sum);
        let error = assert_error(result, ErrorKind::Timeout, &["rank 2, which is unresponsive"]);
        assert_eq!(error.ranks(), [2]);
        if rank.index == 0 {
            rank.resume(2);
        }
    });
}

#[test]
fn every_rank_of_a_cycle_is_named_but_not_one_that_waits_for_it() {
    Job::processes(4).run(|rank| {
        let world = rank.join_with(&impatient());
        rank.meet();
        let result = world.recv(&mut [0_u8], [1, 2, 3, 1][rank.index]);
        assert_eq!(assert_error(result, ErrorKind::Timeout, &["cycle"]).ranks(), [1, 2, 3]);
    });
}

#[test]
fn two_communicators_used_in_opposite_orders_are_a_cycle() {
    for (shares_links, is_queued) in [(true, false), (false, false), (false, true)] {
        let job = if is_queued { Job::threads(2) } else { Job::processes(2) };
        job.run(move |rank| {
            let first = rank.join_with(&impatient().name("first"));
            let second = match shares_links {
                true => first.subset(&[0, 1], &Config::new().name("second")).unwrap(),
                false => rank.join_with(&impatient().name("second")),
            };
            let order = if rank.index == 0 { [&first, &second] } else { [&second, &first] };
            let stream = Stream::new();
            let call = |world: &Communicator| match is_queued {
                true => world.barrier_on(&stream),
                false => world.barrier(),
            };
            rank.meet();
            let result = order.into_iter().try_for_each(call).and_then(|()| stream.synchronize());
            // A stream goes on after a failure. So if the peer gives up first, it enters both
            // barriers, which may end before the news of its failure has come.
            let result = result.and_then(|()| order[1].barrier());
            let words = [
                r#"waits in Barrier #0 of "first" for rank 1"#,
                r#"waits in Barrier #0 of "second" for rank 0"#,
                "cycle",
            ];
            assert_eq!(assert_error(result, ErrorKind::Timeout, &words).ranks(), [0, 1]);
        });
    }
}

#[test]
fn a_rank_whose_network_is_cut_is_unresponsive() {
    Job::on_servers(&[0, 0, 1, 2]).run(|rank| {
        let world = rank.join_with(&impatient());
        world.barrier().unwrap();
        rank.meet();
        if rank.index == 2 {
            let cut = Command::new("ip").args(["link", "set", "eth0", "down"]).status();
            assert!(cut.unwrap().success());
            // Closing would wait for the network to return.
            world.abort();
            return rank.meet();
        }
        rank.meet();
        let words = ["rank 2, which is unresponsive (host server1"];
        let result = world.all_reduce(&mut vec![1_u32; 100_000], Reduction::Sum);
        assert_eq!(assert_error(result, ErrorKind::Timeout, &words).ranks(), [2]);
        assert_eq!(world.lost_ranks(), [2]);
        (0..2).chain([3]).for_each(|peer| (rank.reach("seen"), rank.wait_until(peer, "seen")).1);
    });
}

#[test]
fn a_send_does_not_match_a_send_or_a_collective() {
    Job::threads(2).run(|rank| {
        let worlds = [rank.join_with(&impatient()), rank.join_with(&impatient())];
        // More than any link takes unasked.
        let (data, streams) = (filled(1, 4 << 20), [Stream::new(), Stream::new()]);
        worlds[0].send(streams[0].with(&data), 1 - rank.index).unwrap();
        let got = filled(0, 1);
        match rank.index {
            0 => worlds[1].broadcast(streams[1].with(&got), 1).unwrap(),
            _ => worlds[1].recv(streams[1].with(&got), 0).unwrap(),
        }
        let calls = [["Send #0 to rank 0", "Send #0 to rank 1"], ["Broadcast #0", "Recv #0"]];
        let results = thread::scope(|scope| {
            let waiters = streams.each_ref().map(|stream| scope.spawn(|| stream.synchronize()));
            waiters.map(|waiter| waiter.join().unwrap())
        });
        for (result, words) in results.into_iter().zip(calls) {
            assert_eq!(assert_error(result, ErrorKind::Timeout, &words).ranks(), [0, 1]);
        }
    });
}

#[test]
fn time_spent_behind_other_calls_on_a_stream_does_not_count() {
    Job::threads(2).run(|rank| {
        let (patient, hasty) = (rank.join(), rank.join_with(&impatient()));
        let (stream, buffer) = (Stream::new(), filled(1, 10));
        if rank.index == 1 {
            thread::sleep(TIMEOUT + TIMEOUT / 10);
        }
        patient.barrier_on(&stream).unwrap();
        hasty.all_reduce(stream.with(&buffer), Reduction::Sum).unwrap();
        stream.synchronize().unwrap();
        assert_eq!(buffer.read().unwrap()[0], 2);
    });
}

#[test]
fn a_transfers_clock_runs_only_while_a_thread_waits() {
    let config = Config::new().timeout(TIMEOUT / 3).stall_warning(TIMEOUT / 6);
    Job::processes(2).run(move |rank| {
        let (world, streams) = (rank.join_with(&config), [(); 3].map(|()| Stream::new()));
        let (stops, large) = ([(); 3].map(|()| filled(0, 1)), filled(1, 4 << 20));
        if rank.index == 0 {
            stops[..2].iter().for_each(|it| world.lane(1).recv(streams[0].with(it), 1).unwrap());
            world.lane(2).send(streams[1].with(&large), 1).unwrap();
            // A task for the stream's worker comes first.
            streams[2].call(|| thread::sleep(TIMEOUT / 300)).unwrap();
            world.lane(3).recv_any(streams[2].with(&stops[2])).unwrap();
            streams.iter().for_each(Stream::start);
            assert!(!streams[0].synchronize_within(TIMEOUT / 30).unwrap());
        }
        rank.meet();
        thread::sleep(TIMEOUT);
        assert_eq!((world.check(), rank.log()), (Ok(()), String::new()));
        rank.meet();
        if rank.index == 1 {
            (0..2).for_each(|_| world.lane(1).send(&[7_u32], 0).unwrap());
            world.lane(2).recv(&mut large.write().unwrap(), 0).unwrap();
            return rank.meet();
        }
        streams[..2].iter().for_each(|stream| stream.synchronize().unwrap());
        assert_eq!(stops[1].read().unwrap()[0], 7);
        // In turns, as Python waits.
        let mut turns = std::iter::repeat_with(|| streams[2].synchronize_within(TIMEOUT / 60));
        let error = turns.find(|it| *it != Ok(false)).unwrap();
        assert_error(error, ErrorKind::Timeout, &["rank 1, which is"]);
        rank.meet();
    });
}

#[test]
fn a_posted_receive_prompts_a_send_that_nobody_drives() {
    Job::processes(2).run(|rank| {
        let (world, stream, mut data) =
            (rank.join(), Stream::new(), vec![rank.index as u8; 1 << 20]);
        let start = data.as_mut_ptr();
        // SAFETY: `data` is left alone until the call is over.
        let operands = unsafe { Operands::raw(start, start, 1 << 20, DataType::U8, Some(&stream)) };
        if rank.index == 0 {
            world.recv(operands, 1).unwrap();
            stream.start();
            rank.reach("posted");
            eventually("the data", || stream.pending().is_finished());
            assert!(data.iter().all(|&byte| byte == 1));
        } else {
            rank.wait_until(0, "posted");
            world.send(operands, 0).unwrap();
        }
        rank.meet();
    });
}

#[test]
fn the_advice_names_the_limit_that_was_in_force() {
    Job::processes(2).run(|rank| {
        set_variable("HCCL_EXEC_TIMEOUT", 2);
        let limit = Duration::from_secs(2);
        let cases = [
            (Config::new(), None, "raise HCCL_EXEC_TIMEOUT"),
            (Config::new(), Some(limit), "raise this call's timeout"),
            (Config::new().timeout(limit), None, "raise the communicator's timeout"),
            (Config::new().variable("HCCL_EXEC_TIMEOUT", 2), None, "raise the communicator's"),
        ];
        let cases = cases.map(|(config, own, advice)| (rank.join_with(&config), own, advice));
        thread::scope(|scope| {
            for (world, own, advice) in cases.iter().filter(|_| rank.index == 0) {
                scope.spawn(move || {
                    let stream = Stream::new();
                    stream.set_timeout(*own);
                    world.barrier_on(&stream).unwrap();
                    assert_error(stream.synchronize(), ErrorKind::Timeout, &[advice]);
                });
            }
        });
        rank.meet();
    });
}

/// It wakes with its peer's buffer lent, or with only part of the message on its way.
#[test]
fn a_frozen_rank_gets_an_error_and_never_what_was_written_since() {
    const LEN: usize = 4 << 20;
    Job::processes(2).run(|rank| {
        let (world, stream) = (rank.join_with(&impatient()), Stream::new());
        let buffer = filled(1 - rank.index as u32, LEN);
        world.barrier().unwrap();
        if rank.index == 1 {
            rank.reach("ready");
            let result = world.recv(stream.with(&buffer), 0).and_then(|()| stream.synchronize());
            assert!(result.is_err() && !buffer.read().unwrap().contains(&2));
            return rank.meet();
        }
        rank.wait_until(1, "ready");
        rank.stop(1);
        world.send(stream.with(&buffer), 1).unwrap();
        assert_error(stream.synchronize(), ErrorKind::Timeout, &["rank 1, which is unresponsive"]);
        buffer.write().unwrap().fill(2);
        rank.resume(1);
        rank.meet();
    });
}
