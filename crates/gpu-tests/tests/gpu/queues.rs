//! Streams share hardware queues, so a wait can hold up the very work that would end it.

use std::thread;
use std::time::Duration;

use hccl::cuda::{Buffer, Device, Stream};
use hccl::{Config, Reduction};

use crate::harness::{Gate, Job, attached, below, eventually};
use crate::model::{Case, OPS};

/// Streams that each have a kernel to run.
struct Crowd(Vec<(Stream, Buffer<u8>)>);

impl Crowd {
    fn new(streams: usize) -> Self {
        let member = |_| {
            let stream = Stream::new(Device::open(0).unwrap()).unwrap();
            let buffer = Buffer::zeroed(&stream, 8192).unwrap();
            (stream, buffer)
        };
        Self((0..streams).map(member).collect())
    }

    fn work(&self) {
        for (stream, buffer) in &self.0 {
            // SAFETY: these are the halves of a buffer, whose dropping waits for the device.
            unsafe { below(stream).copy(buffer.address(), buffer.address() + 4096, 4096) }.unwrap();
        }
    }
}

/// A gate that `waiting` streams wait for, and that a further one is then told to open.
fn gated(waiting: usize, look: impl FnOnce(&Gate)) {
    let (crowd, gate) = (Crowd::new(waiting), Gate::new());
    let opener = Crowd::new(1);
    crowd.0.iter().for_each(|(stream, _)| gate.hold(stream));
    crowd.work();
    opener.work();
    gate.open_from(&opener.0[0].0);
    look(&gate);
    gate.open();
}

fn stays_shut(gate: &Gate) {
    thread::sleep(Duration::from_millis(200));
    assert!(!gate.is_open());
}

/// This and the next are what was measured on an H200. Without them, the rest would prove nothing.
#[test]
fn waiting_for_later_work_deadlocks_among_40_streams() {
    Job::alone().run(|_| {
        gated(1, |gate| eventually("the gate to open", || gate.is_open()));
        gated(40, stays_shut);
    });
}

#[test]
fn waiting_for_later_work_deadlocks_on_one_queue() {
    Job::alone().on_one_queue().run(|_| gated(1, stays_shut));
}

#[test]
fn calls_get_through_40_busy_streams() {
    Job::new(2, 2).run(|rank| {
        let ((world, _), crowd) = (rank.start(), Crowd::new(40));
        for ((stream, _), op) in crowd.0.iter().zip(OPS.into_iter().cycle()) {
            crowd.work();
            Case::of(op, 100).check(&world, stream);
        }
    });
}

#[test]
fn communicators_on_several_threads_share_one_queue() {
    Job::new(2, 1).on_one_queue().run(|rank| {
        let (world, device) = (rank.join(&Config::new()), Device::open(0).unwrap());
        let subset = || attached(world.subset(&[0, 1], &Config::new()).unwrap(), device);
        thread::scope(|scope| {
            for (subset, stream) in [subset(), subset(), subset()] {
                scope.spawn(move || {
                    let numbers = Buffer::from_slice(&stream, &[1_u64; 8]).unwrap();
                    for _ in 0..40 {
                        subset.all_reduce(stream.with(&numbers), Reduction::Sum).unwrap();
                        // Freeing waits for the whole device.
                        drop(Buffer::<u8>::zeroed(&stream, 1).unwrap());
                    }
                    assert_eq!(numbers.to_vec(&stream).unwrap(), [1 << 40; 8]);
                });
            }
        });
    });
}
