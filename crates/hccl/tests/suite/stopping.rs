//! Giving up on queued calls: time limits, cancelling, stopping at a failure, and closing.

use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use hccl::ErrorKind::{Aborted, PeerLost};
use hccl::Reduction::Sum;
use hccl::Stream;
use hccl::internal::StreamExt;

use crate::events::{assert_held, hold, release};
use crate::harness::{Job, assert_error};
use crate::streams::{LENGTHS, assert_filled, filled};

#[test]
fn calls_go_on_after_a_wait_for_them_runs_out() {
    Job::processes(2).run(|rank| {
        let (world, stream) = (rank.join(), Stream::new());
        for len in LENGTHS {
            let buffer = filled(1, len);
            if rank.index == 0 {
                world.all_reduce(stream.with(&buffer), Sum).unwrap();
                assert_eq!(stream.synchronize_within(Duration::ZERO), Ok(false));
                assert_held(&stream);
            }
            rank.meet();
            if rank.index == 1 {
                world.all_reduce(&mut buffer.write().unwrap(), Sum).unwrap();
            }
            assert_eq!(stream.synchronize_within(Duration::MAX), Ok(true));
            assert_filled(&buffer, 2);
        }
    });
}

#[test]
fn cancelling_frees_a_waiter_and_fails_only_the_streams_communicators() {
    Job::processes(2).run(|rank| {
        let (doomed, healthy, stream) = (rank.join(), rank.join(), Stream::new());
        let buffer = filled(1, 200_000);
        if rank.index == 0 {
            doomed.recv(stream.with(&buffer), 1).unwrap();
            stream.copy(&filled(5, 200_000), &buffer).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| assert_error(stream.synchronize(), Aborted, &["stopped"]));
                rank.wait_until(1, "joined");
                stream.cancel();
            });
        } else {
            rank.reach("joined");
            assert_error(doomed.barrier(), Aborted, &["rank 0 stopped a stream"]);
        }
        healthy.all_reduce(stream.with(&buffer), Sum).unwrap();
        assert_filled(&buffer, 2);
    });
}

#[test]
fn a_stream_that_stops_on_failure_runs_nothing_behind_it() {
    Job::threads(1).run(|rank| {
        let (doomed, later, stream) = (rank.join(), rank.join(), Stream::new());
        let (buffer, (sender, seen)) = (filled(1, 10), channel());
        stream.stop_on_failure(true);
        doomed.recv(stream.with(&filled(0, 1)), 0).unwrap();
        stream.copy(&filled(2, 10), &buffer).unwrap();
        stream.call(move || sender.send(()).unwrap()).unwrap();
        later.barrier_on(&stream).unwrap();
        doomed.abort();
        for _ in 0..2 {
            assert_error(stream.synchronize(), Aborted, &["Recv #0"]);
            assert_error(stream.call(|| ()), Aborted, &["Recv #0"]);
        }
        assert!(seen.recv().is_err(), "the callback ran");
        assert_error(later.check(), Aborted, &["stopped a stream", "Recv #0"]);

        stream.stop_on_failure(false);
        assert_error(stream.synchronize(), Aborted, &["Recv #0"]);
        assert_filled(&buffer, 1);
    });
}

#[test]
fn a_forgotten_stream_keeps_its_buffers_until_its_calls_end() {
    Job::processes(2).run(|rank| {
        let (world, stream, sum) = (rank.join(), Stream::new(), filled(0, 200_000));
        let latch = hold(&stream);
        world.all_reduce(stream.with_pair(&filled(3, 200_000), &sum), Sum).unwrap();
        std::mem::forget(stream);
        let _in_its_place = filled(100, 200_000);
        release(&latch);
        assert_filled(&sum, 6);
    });
}

#[test]
fn closing_ends_every_clone_and_fails_only_the_peers_that_need_the_rank() {
    Job::processes(3).run(|rank| {
        let world = rank.join();
        world.barrier().unwrap();
        if rank.index == 0 {
            world.clone().close().unwrap();
            world.close().unwrap();
            assert_error(world.barrier(), Aborted, &["is closed"]);
        }
        rank.meet();
        let mut data = [rank.index as u32];
        match rank.index {
            1 => world.send(&data, 2).unwrap(),
            2 => {
                world.recv(&mut data, 1).unwrap();
                assert_eq!(data, [1]);
                assert_eq!(assert_error(world.recv(&mut data, 0), PeerLost, &[]).ranks(), [0]);
            }
            _ => {}
        }
        rank.meet();
    });
}

#[test]
fn closing_with_calls_unfinished_is_an_abort() {
    Job::processes(2).run(|rank| {
        let (world, stream) = (rank.join(), Stream::new());
        world.recv(stream.with(&filled(0, 1)), 1 - rank.index).unwrap();
        rank.meet();
        if rank.index == 0 {
            world.close().unwrap();
        }
        assert_error(stream.synchronize(), Aborted, &["rank 0 closed", "unfinished"]);
        rank.meet();
    });
}
