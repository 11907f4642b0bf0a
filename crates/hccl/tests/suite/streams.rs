//! Queued calls: their order, and who moves them along.

use std::thread;

use hccl::{Buffer, Communicator, Config, ErrorKind, Reduction, Stream};

use crate::harness::{Job, assert_error, eventually};

/// Inline, lent, more than queueing may move, and enough to wake the progress thread.
pub const LENGTHS: [usize; 4] = [1, 10_000, 200_000, 1_200_000];

pub fn filled(value: u32, len: usize) -> Buffer<u32> {
    Buffer::from_slice(&vec![value; len]).unwrap()
}

#[track_caller]
pub fn assert_filled(buffer: &Buffer<u32>, value: u32) {
    assert_eq!(buffer.read().unwrap().iter().find(|&&found| found != value), None, "not {value}");
}

#[test]
fn each_call_reads_what_the_one_before_wrote() {
    Job::processes(3).run(|rank| {
        let (world, stream) = (rank.join(), Stream::new());
        for len in [1, 10_000, 100_000] {
            let (whole, shard) = (filled(rank.index as u32, 3 * len), filled(0, len));
            for round in 0..10 {
                world.reduce_scatter(stream.with_pair(&whole, &shard), Reduction::Sum).unwrap();
                world.lane(round).broadcast(stream.with(&shard), round as usize % 3).unwrap();
                world.all_gather(stream.with_pair(&shard, &whole)).unwrap();
            }
            stream.synchronize().unwrap();
            assert_filled(&whole, 3_u32.pow(10));
        }
    });
}

#[test]
fn a_call_does_not_start_before_the_one_ahead_has_finished() {
    Job::threads(2).run(|rank| {
        let (world, stream, buffer) = (rank.join(), Stream::new(), filled(1, 1));
        if rank.index == 0 {
            world.recv(stream.with(&buffer), 1).unwrap();
            world.lane(1).send(stream.with(&buffer), 1).unwrap();
            rank.reach("queued");
            stream.synchronize().unwrap();
        } else {
            rank.wait_until(0, "queued");
            world.send(&[9_u32], 0).unwrap();
            world.lane(1).recv(&mut buffer.write().unwrap(), 0).unwrap();
        }
        assert_filled(&buffer, 9);
    });
}

#[test]
fn queueing_never_waits_for_a_peer() {
    Job::processes(2).run(|rank| {
        let (world, stream) = (rank.join(), Stream::new());
        let buffers = LENGTHS.map(|len| filled(rank.index as u32, len));
        if rank.index == 1 {
            rank.wait_until(0, "queued");
        } else {
            rank.stop(1);
        }
        for buffer in buffers.iter().chain([&buffers[0]; 2000]) {
            world.broadcast(stream.with(buffer), 0).unwrap();
        }
        if rank.index == 0 {
            assert!(!stream.is_idle());
            rank.reach("queued");
            rank.resume(1);
        }
        stream.synchronize().unwrap();
        assert!(stream.is_idle());
        buffers.iter().for_each(|buffer| assert_filled(buffer, 0));
    });
}

#[test]
fn calls_finish_while_their_owner_is_blocked_on_something_else() {
    for job in [Job::processes(2), Job::threads(5)] {
        job.run(|rank| {
            let (first, second, stream) = (rank.join(), rank.join(), Stream::new());
            let third = first.subset(&Vec::from_iter(0..rank.size), &Config::new()).unwrap();
            for len in LENGTHS {
                let buffer = filled(1, len);
                for world in [&first, &second, &third, &second] {
                    world.all_reduce(stream.with(&buffer), Reduction::Sum).unwrap();
                }
                if rank.index == 0 {
                    stream.synchronize().unwrap();
                }
                rank.meet();
                assert_filled(&buffer, rank.size.pow(4) as u32);
            }
        });
    }
}

#[test]
fn a_blocking_call_keeps_its_place_among_queued_ones() {
    Job::processes(3).run(|rank| {
        let (world, stream) = (rank.join(), Stream::new());
        for len in LENGTHS {
            let buffers = [0, 1, 2].map(|call| filled(call, len));
            for (call, buffer) in buffers.iter().enumerate() {
                let result = match call == rank.index {
                    true => world.all_reduce(&mut buffer.write().unwrap(), Reduction::Sum),
                    false => world.all_reduce(stream.with(buffer), Reduction::Sum),
                };
                result.unwrap();
            }
            buffers.iter().zip([0, 3, 6]).for_each(|(buffer, sum)| assert_filled(buffer, sum));
        }
    });
}

#[test]
fn polling_is_idle_is_enough_to_finish_calls() {
    Job::processes(3).run(|rank| {
        let (world, stream) = (rank.join(), Stream::new());
        assert!(stream.is_idle());
        for len in LENGTHS {
            let buffer = filled(1, len);
            world.all_reduce(stream.with(&buffer), Reduction::Sum).unwrap();
            eventually("the stream to be idle", || stream.is_idle());
            // SAFETY: the buffer is this long, and an idle stream has finished with it.
            assert_eq!(unsafe { buffer.as_ptr().add(len - 1).read() }, 3);
        }
    });
}

#[test]
fn ranks_may_synchronize_their_streams_in_different_orders() {
    Job::processes(3).run(|rank| {
        let worlds = [rank.join(), rank.join(), rank.join()];
        for len in LENGTHS {
            let calls = [0, 1, 2].map(|turn| {
                let (stream, which) = (Stream::new(), (turn + rank.index) % 3);
                let buffer = filled(which as u32, len);
                worlds[which].all_reduce(stream.with(&buffer), Reduction::Sum).unwrap();
                (stream, buffer, 3 * which as u32)
            });
            for (stream, buffer, sum) in calls {
                stream.synchronize().unwrap();
                assert_filled(&buffer, sum);
            }
        }
    });
}

#[test]
fn one_thread_can_drive_every_rank() {
    Job::threads(1).run(|_| {
        let worlds = Communicator::for_threads(4, &Config::new()).unwrap();
        for len in LENGTHS {
            let ranks = [1, 2, 3, 4].map(|value| (Stream::new(), filled(value, len)));
            for (world, (stream, buffer)) in worlds.iter().zip(&ranks) {
                world.all_reduce(stream.with(buffer), Reduction::Product).unwrap();
            }
            ranks.iter().for_each(|(_, buffer)| assert_filled(buffer, 24));
        }
    });
}

#[test]
fn threads_may_queue_on_and_synchronize_one_stream_together() {
    Job::threads(2).run(|rank| {
        let (world, stream) = (rank.join(), Stream::new());
        // All calls are alike, so the ranks agree however their threads interleave.
        let work = || {
            for _ in 0..200 {
                let buffer = filled(1, 9000);
                world.all_reduce(stream.with(&buffer), Reduction::Sum).unwrap();
                stream.synchronize().unwrap();
                assert_filled(&buffer, 2);
            }
        };
        thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(work))));
    });
}

#[test]
fn a_failure_is_reported_once_and_spares_other_communicators_calls() {
    Job::threads(2).run(|rank| {
        let (doomed, healthy, stream) = (rank.join(), rank.join(), Stream::new());
        let (spoilt, sound) = (filled(1, 100), filled(1, 100));
        if rank.index == 0 {
            doomed.all_reduce(stream.with(&spoilt), Reduction::Sum).unwrap();
        }
        healthy.all_reduce(stream.with(&sound), Reduction::Sum).unwrap();
        if rank.index == 0 {
            doomed.abort();
            assert_error(spoilt.read(), ErrorKind::Aborted, &["AllReduce #0"]);
            assert_error(stream.synchronize(), ErrorKind::Aborted, &["AllReduce #0"]);
            assert_error(doomed.barrier_on(&stream), ErrorKind::Aborted, &["Barrier"]);
            spoilt.write().unwrap().fill(0);
        }
        stream.synchronize().unwrap();
        assert_filled(&sound, 2);
    });
}
