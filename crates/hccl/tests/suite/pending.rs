//! What bindings need of streams: waiting for one call, timeouts of their own, and raw memory.

use std::time::Duration;

use hccl::internal::StreamExt;
use hccl::{Config, DataType, ErrorKind, Stream};

use crate::harness::{Job, assert_error, eventually};
use crate::streams::{assert_filled, filled};

#[test]
fn one_call_is_waited_for_and_a_later_failure_is_not_its_own() {
    Job::threads(2).run(|rank| {
        let (world, stream) = (rank.join(), Stream::new());
        if rank.index == 1 {
            rank.wait_until(0, "queued");
            world.barrier().unwrap();
            return rank.wait_until(0, "done");
        }
        world.barrier_on(&stream).unwrap();
        let first = stream.pending();
        world.barrier_on(&stream).unwrap();
        let second = stream.pending();
        assert!(!first.wait_within(Duration::from_millis(10)).unwrap());
        rank.reach("queued");
        assert!(first.wait_within(Duration::MAX).unwrap() && !second.is_finished());
        world.abort();
        assert_error(second.wait_within(Duration::MAX), ErrorKind::Aborted, &["Barrier #1"]);
        assert!(first.wait_within(Duration::ZERO).unwrap());
        rank.reach("done");
    });
}

#[test]
fn a_started_stream_finishes_though_nobody_waits() {
    Job::threads(2).run(|rank| {
        let (world, stream, data) = (rank.join(), Stream::new(), filled(1, 100_000));
        world.all_reduce(stream.with(&data), hccl::Reduction::Sum).unwrap();
        stream.start();
        let call = stream.pending();
        eventually("the call", || call.is_finished());
        assert_filled(&data, 2);
    });
}

#[test]
fn a_streams_timeout_replaces_its_communicators() {
    Job::threads(2).run(|rank| {
        let world = rank.join();
        let hasty =
            world.subset(&[0, 1], &Config::new().timeout(Duration::from_millis(1))).unwrap();
        if rank.index == 0 {
            let stream = Stream::new();
            stream.set_timeout(Some(Duration::MAX));
            hasty.barrier_on(&stream).unwrap();
            stream.set_timeout(None);
            hasty.barrier_on(&stream).unwrap();
            assert!(!stream.synchronize_within(Duration::from_millis(200)).unwrap());
            rank.reach("waited");
            assert_error(stream.synchronize(), ErrorKind::Timeout, &["Barrier #1"]);

            stream.set_timeout(Some(Duration::from_millis(50)));
            world.barrier_on(&stream).unwrap();
            assert_eq!(assert_error(stream.synchronize(), ErrorKind::Timeout, &[]).ranks(), [1]);
        } else {
            rank.wait_until(0, "waited");
            let stream = Stream::new();
            stream.set_timeout(Some(Duration::MAX));
            hasty.barrier_on(&stream).unwrap();
            stream.synchronize().unwrap();
        }
        rank.meet();
    });
}

#[test]
fn a_rank_that_leaves_with_calls_unfinished_fails_only_those_that_need_it() {
    Job::threads(3).run(|rank| {
        let (world, stream, never) = (rank.join(), Stream::new(), filled(0, 1));
        if rank.index == 0 {
            world.recv(stream.with(&never), 1).unwrap();
            hccl::internal::leave(&world).unwrap();
            assert_error(stream.synchronize(), ErrorKind::Aborted, &["closed"]);
        }
        rank.meet();
        match rank.index {
            1 => world.send(&[1_u8], 2).unwrap(),
            2 => {
                world.recv(&mut [0_u8], 1).unwrap();
                let error = assert_error(world.recv(&mut [0_u8], 0), ErrorKind::PeerLost, &[]);
                assert_eq!(error.ranks(), [0]);
            }
            _ => {}
        }
        rank.meet();
    });
}

#[test]
fn raw_parts_have_their_lengths_checked() {
    Job::threads(2).run(|rank| {
        let (world, mine, mut all) = (rank.join(), [rank.index as u8 + 1], [0_u8; 3]);
        let gather = |input, output| {
            // SAFETY: the call blocks, and no length exceeds its array's.
            world
                .all_gather(unsafe { hccl::internal::raw_parts(input, output, DataType::U8, None) })
        };
        let (input, start) = (Some((mine.as_ptr(), 1)), all.as_mut_ptr());
        assert_error(gather(input, (start, 3)), ErrorKind::InvalidArgument, &["has 3 elements"]);
        gather(input, (start, 2)).unwrap();
        gather(None, (start, 2)).unwrap();
        assert_eq!(all, [1, 2, 0]);
    });
}
