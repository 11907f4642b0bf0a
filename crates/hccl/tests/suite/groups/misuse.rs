//! Each mistake is an error, after which the library works as before.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;

use hccl::ErrorKind::{Busy, InvalidArgument};
use hccl::Reduction::Sum;
use hccl::internal::{group_end, group_start};
use hccl::{Communicator, Config, Joining, Stream, Transfer, group};

use crate::harness::{Job, assert_error};
use crate::streams::{assert_filled, filled};

/// Only rank 0 errs, so anything that its mistake sent or numbered would show in what follows.
fn survives(mistake: fn(&Communicator, &Stream)) {
    for job in [Job::processes(2), Job::threads(2)] {
        job.run(move |rank| {
            let (world, stream, peer) = (rank.join(), Stream::new(), 1 - rank.index);
            if rank.index == 0 {
                mistake(&world, &stream);
            }
            let (mine, theirs) = (filled(10 + rank.index as u32, 5), filled(0, 5));
            group_start();
            world.send(stream.with(&mine), peer).unwrap();
            world.recv(stream.with(&theirs), peer).unwrap();
            group_end().unwrap();
            assert_filled(&theirs, 10 + peer as u32);
            world.all_reduce(&mut theirs.write().unwrap(), Sum).unwrap();
            assert_filled(&theirs, 21);
        });
    }
}

#[test]
fn an_end_without_a_start() {
    survives(|_, _| {
        assert_error(group_end(), InvalidArgument, &["no group to end"]);
        group_start();
        let elsewhere = thread::spawn(group_end).join().unwrap();
        assert_error(elsewhere, InvalidArgument, &["no group to end"]);
        group_end().unwrap();
    });
}

#[test]
fn mixing_kinds() {
    survives(|world, stream| {
        let (alone, into) = (world.subset(&[0], &Config::new()).unwrap(), filled(0, 1));
        let send = || world.send(stream.with(&filled(1, 1)), 1);
        group_start();
        alone.barrier_on(stream).unwrap();
        assert_error(send(), InvalidArgument, &["holds collectives", "sends and receives"]);
        assert_error(world.close(), InvalidArgument, &["holds collectives"]);
        group_end().unwrap();

        group_start();
        world.send(stream.with(&filled(7, 1)), 0).unwrap();
        assert_error(group(|| world.barrier_on(stream)), InvalidArgument, &["holds sends"]);
        let root = hccl::RootInfo::new().unwrap();
        assert_error(
            Joining::start(&root, 0, 1, &Config::new()),
            InvalidArgument,
            &["holds sends"],
        );
        world.recv(stream.with(&into), 0).unwrap();
        group_end().unwrap();
        assert_filled(&into, 7);

        group_start();
        alone.close().unwrap();
        assert_error(send(), InvalidArgument, &["make or close"]);
        assert_error(world.barrier_on(stream), InvalidArgument, &["make or close"]);
        group_end().unwrap();
    });
}

#[test]
fn a_batch_or_a_call_that_blocks() {
    survives(|world, stream| {
        group_start();
        let batch = world.batch_send_recv([Transfer::send(stream.with(&filled(1, 1)), 1)]);
        assert_error(batch, InvalidArgument, &["BatchSendRecv", "part of a group"]);
        assert_error(world.barrier(), InvalidArgument, &["blocks"]);
        assert_error(world.send(&[1_u32], 1), InvalidArgument, &["blocks"]);
        assert_error(Communicator::from_env(), InvalidArgument, &["blocks"]);
        assert_error(world.send(stream.with(&filled(1, 1)), 2), InvalidArgument, &["destination"]);
        group_end().unwrap();
    });
}

#[test]
fn a_receive_that_overlaps_another_transfer() {
    survives(|world, stream| {
        let buffer = filled(1, 10);
        for other in [stream, &Stream::new()] {
            let ended = group(|| {
                world.send(stream.with(&buffer), 1)?;
                world.recv(other.with(&buffer.slice(9..10)?), 1)
            });
            assert_error(ended, InvalidArgument, &["ending a group", "overlap"]);
        }
    });
}

#[test]
fn a_guard_or_a_dropped_stream_at_the_end() {
    survives(|world, stream| {
        let (buffer, other) = (filled(1, 10), Stream::new());
        let send_and_receive = |other: &Stream| {
            world.send(stream.with(&filled(1, 5)), 1)?;
            world.recv(other.with(&buffer), 1)
        };
        let ended = group(|| send_and_receive(&other).and(buffer.read()));
        assert_error(ended, Busy, &["guard"]);
        let ended = group(|| send_and_receive(&Stream::new()));
        assert_error(ended, InvalidArgument, &["streams is gone"]);
    });
}

#[test]
fn a_panic_inside() {
    survives(|world, stream| {
        let calls = || -> hccl::Result<()> {
            world.send(stream.with(&filled(1, 5)), 1)?;
            resume_unwind(Box::new(()))
        };
        assert!(catch_unwind(AssertUnwindSafe(|| group(|| group(calls)))).is_err());
    });
}
