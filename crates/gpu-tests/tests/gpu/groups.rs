//! Calls that do not wait for one another: in groups, and on lanes.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;

use hccl::ErrorKind::{Aborted, InvalidArgument};
use hccl::Reduction::Sum;
use hccl::cuda::{Buffer, Device, Stream};
use hccl::{Communicator, Config, group};

use crate::harness::{Gate, Job, attached, fails, is_simulated};

/// Ranks of this process, on each GPU in turn.
fn ranks(count: usize) -> Vec<(Communicator, Stream)> {
    thread::scope(|scope| {
        let worlds = Communicator::for_threads(count, &Config::new()).unwrap();
        let threads = Vec::from_iter(worlds.into_iter().map(|world| {
            let device = Device::open(world.rank() % Device::count().unwrap()).unwrap();
            scope.spawn(move || attached(world, device))
        }));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn one_thread_makes_the_calls_of_all_ranks() {
    Job::alone().on_one_queue().run(|_| {
        let ranks = ranks(3);
        let filled = |stream, value: usize| Buffer::from_slice(stream, &[value as u64; 4]).unwrap();
        let totals = Vec::from_iter(ranks.iter().map(|(_, stream)| filled(stream, 0)));
        group(|| {
            ranks.iter().zip(&totals).try_for_each(|((world, stream), total)| {
                // The group keeps this buffer, and its stream keeps the order of the calls.
                let input = filled(stream, world.rank() + 1);
                world.all_reduce(stream.with_pair(&input, total), Sum)?;
                world.lane(5).all_reduce(stream.with(total), Sum)
            })
        })
        .unwrap();
        for ((_, stream), total) in ranks.iter().zip(&totals) {
            assert_eq!(total.to_vec(stream).unwrap(), [18; 4]);
        }

        group(|| {
            for ((world, stream), total) in ranks.iter().zip(&totals) {
                for peer in 0..3 {
                    let own = filled(stream, 10 * world.rank() + peer).slice(0..1)?;
                    world.send(stream.with(&own), peer)?;
                    world.recv(stream.with(&total.slice(peer..peer + 1)?), peer)?;
                }
            }
            Ok(())
        })
        .unwrap();
        for (rank, ((_, stream), total)) in (0..).zip(ranks.iter().zip(&totals)) {
            assert_eq!(total.to_vec(stream).unwrap(), [rank, 10 + rank, 20 + rank, 18]);
        }

        let ((world, stream), total) = (&ranks[0], &totals[0]);
        let overlapping = || (1..3).try_for_each(|peer| world.recv(stream.with(total), peer));
        fails(group(overlapping), InvalidArgument, "overlap");
        world.check().unwrap();
        let panicking = || -> hccl::Result<()> {
            world.all_reduce(stream.with(total), Sum)?;
            resume_unwind(Box::new(()))
        };
        assert!(catch_unwind(AssertUnwindSafe(|| group(panicking))).is_err());
        fails(ranks[1].0.barrier_on_gpu(&ranks[1].1), Aborted, "rank 0 panicked");
    });
}

#[test]
fn a_group_has_more_lanes_than_a_rank_has_slots_and_a_send_of_the_hosts() {
    const LANES: usize = 300;
    Job::new(2, 1).on_one_queue().run(|rank| {
        let ((world, stream), peer) = (rank.start(), 1 - rank.index);
        let of = |rank| Vec::from_iter((0..LANES).map(|lane| (2 * lane + rank) as u32));
        let ours = Buffer::from_slice(&stream, &of(rank.index)).unwrap();
        let theirs = Buffer::<u32>::zeroed(&stream, LANES).unwrap();
        let (on_host, word) = (hccl::Stream::new(), hccl::Buffer::from_slice(&[9_u8]).unwrap());
        if rank.index == 1 {
            // It comes from the group, which cannot end before this rank has joined in.
            world.recv(&mut [0_u8], 0).unwrap();
        }
        group(|| {
            for (early, late) in (0..LANES).zip((0..LANES).rev()) {
                world.lane(early as u64).send(stream.with(&ours.slice(early..early + 1)?), peer)?;
                world.lane(late as u64).recv(stream.with(&theirs.slice(late..late + 1)?), peer)?;
            }
            if rank.index == 0 { world.send(on_host.with(&word), 1) } else { Ok(()) }
        })
        .unwrap();
        assert_eq!(theirs.to_vec(&stream).unwrap(), of(peer));
        on_host.synchronize().unwrap();
    });
}

#[test]
fn a_lane_holds_up_no_other_on_the_host_or_on_the_gpu() {
    Job::new(2, 1).run(|rank| {
        let ((world, first), gate) = (rank.start(), Gate::new());
        let second = Stream::new(Device::open(0).unwrap()).unwrap();
        let numbers = Buffer::from_slice(&first, &[1_u32, 10]).unwrap();
        let add = |lane: usize, stream: &Stream| {
            let number = numbers.slice(lane..lane + 1).unwrap();
            world.lane(lane as u64).all_reduce(stream.with(&number), Sum).unwrap();
        };
        thread::scope(|scope| match rank.index {
            0 => {
                scope.spawn(|| add(0, &first));
                add(1, &second);
            }
            _ => {
                add(1, &second);
                add(0, &first);
            }
        });
        assert_eq!(first.synchronize().and(numbers.to_vec(&second)).unwrap(), [2, 20]);

        // Making a slot may wait for the device, so two are made before the gate is shut.
        group(|| {
            add(0, &first);
            add(1, &second);
            Ok(())
        })
        .unwrap();
        first.synchronize().and(second.synchronize()).unwrap();
        gate.hold(&first);
        add(0, &first);
        add(1, &second);
        assert_eq!(numbers.to_vec(&second).unwrap(), [4, 80]);
        gate.open();
        assert_eq!(numbers.to_vec(&first).unwrap(), [8, 80]);
    });
}

#[test]
fn lanes_share_a_slot_if_there_is_no_memory_for_another() {
    Job::new(2, 1).simulating("scarce-memory").run(|rank| {
        let ((world, first), gate) = (rank.start(), Gate::new());
        let second = Stream::new(Device::open(0).unwrap()).unwrap();
        let numbers = Buffer::from_slice(&first, &[1_u32, 10]).unwrap();
        // A real driver makes the slot, and may wait for the device to do so.
        if is_simulated() {
            gate.hold(&first);
        }
        for (lane, stream) in [&first, &second].into_iter().enumerate() {
            let number = numbers.slice(lane..lane + 1).unwrap();
            world.lane(lane as u64).all_reduce(stream.with(&number), Sum).unwrap();
        }
        gate.open();
        assert_eq!(first.synchronize().and(numbers.to_vec(&second)).unwrap(), [2, 20]);
    });
}
