//! A repeated small call allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use hccl::Reduction::{Max, Sum};
use hccl::{Blocks, Buffer, Communicator, Config, Result, Stream, Transfer};

use crate::harness::Job;
use crate::streams::filled;

thread_local!(static ALLOCATED: Cell<usize> = const { Cell::new(0) });
thread_local!(static FREED: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system allocator does all the work, and counting does not allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        FREED.set(FREED.get() + layout.size());
        // SAFETY: the caller's.
        unsafe { System.dealloc(pointer, layout) }
    }

    // Not the default, which would touch every page of the huge tests' vectors twice.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller's.
        unsafe { System.alloc_zeroed(layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The bytes that `work` allocates on this thread, freed again or not.
pub fn allocated_by(work: impl FnOnce()) -> usize {
    let before = ALLOCATED.get();
    work();
    ALLOCATED.get() - before
}

/// The bytes that `work` allocates on this thread, less those that it frees.
pub fn kept_by(work: impl FnOnce()) -> usize {
    let before = FREED.get();
    allocated_by(work).saturating_sub(FREED.get() - before)
}

/// A wait that lasts asks the peers, which does allocate, and this machine can stall at any time.
/// So this repeats until every rank has had one clean run. A call that always allocates has none.
pub fn assert_allocates_nothing(
    world: &Communicator,
    name: &str,
    mut call: impl FnMut() -> Result<()>,
) {
    let mut least = usize::MAX;
    for _ in 0..5000 {
        least = least.min(allocated_by(|| (0..20).for_each(|_| call().unwrap())));
        let mut worst = [least as u64];
        world.all_reduce(&mut worst, Max).unwrap();
        if worst == [0] {
            break;
        }
    }
    assert_eq!(least, 0, "bytes allocated by 20 of {name}");
}

/// In a cell, and in a slot.
const LENGTHS: [usize; 2] = [2, 256];

#[test]
fn repeated_blocking_calls_allocate_nothing() {
    Job::processes(2).run(|rank| {
        let (world, peer) = (rank.join(), 1 - rank.index);
        for len in LENGTHS {
            let (input, mut output, counts) = (vec![0_u32; len], vec![0_u32; len], [len / 2; 4]);
            let blocks = Blocks::packed(&counts[..2]);
            assert_allocates_nothing(&world, "Barrier", || world.barrier());
            assert_allocates_nothing(&world, "AllReduce", || {
                world.lane(3).all_reduce(&mut output, Sum)
            });
            assert_allocates_nothing(&world, "AllGather", || world.all_gather(&mut output));
            assert_allocates_nothing(&world, "ReduceScatter", || {
                world.reduce_scatter(&mut output, Sum)
            });
            assert_allocates_nothing(&world, "Broadcast", || world.broadcast(&mut output, 0));
            assert_allocates_nothing(&world, "Reduce", || world.reduce(&mut output, Sum, 1));
            assert_allocates_nothing(&world, "AllGatherV", || {
                world.all_gather_v(&mut output, blocks)
            });
            assert_allocates_nothing(&world, "AlltoAllV", || {
                world.all_to_all_v(&mut output, blocks, blocks)
            });
            assert_allocates_nothing(&world, "AlltoAllVC", || {
                world.all_to_all_vc(&mut output, &counts)
            });
            assert_allocates_nothing(&world, "Send and Recv", || {
                world.send(&input, peer).and_then(|()| world.recv(&mut output, peer))
            });
        }
    });
}

#[test]
fn repeated_batches_allocate_nothing() {
    Job::processes(2).run(|rank| {
        let (world, stream, peer) = (rank.join(), Stream::new(), 1 - rank.index);
        let (input, mut output) = ([0_u32; 2], [0_u32; 2]);
        assert_allocates_nothing(&world, "a batch", || {
            world.batch_send_recv([Transfer::send(&input, peer), Transfer::recv(&mut output, peer)])
        });
        let buffers = [(); 4].map(|()| filled(0, 2));
        assert_allocates_nothing(&world, "a queued batch", || {
            let sends = buffers[..2].iter().map(|from| Transfer::send(stream.with(from), peer));
            let receives = buffers[2..].iter().map(|into| Transfer::recv(stream.with(into), peer));
            world.batch_send_recv(sends.chain(receives)).and_then(|()| stream.synchronize())
        });
    });
}

/// One thread plays all ranks, so nothing ever waits and not one allocation is excused.
#[test]
fn repeated_queued_calls_allocate_nothing() {
    Job::threads(1).run(|_| {
        let worlds = Communicator::for_threads(4, &Config::new()).unwrap();
        for len in LENGTHS {
            let ranks = [(); 4].map(|()| (Stream::new(), Buffer::<u32>::zeroed(len).unwrap()));
            let round = |_| {
                for (world, (stream, buffer)) in worlds.iter().zip(&ranks) {
                    world.all_reduce(stream.with(buffer), Sum).unwrap();
                }
                ranks.iter().for_each(|(stream, _)| stream.synchronize().unwrap());
            };
            (0..100).for_each(round);
            assert_eq!(allocated_by(|| (0..1000).for_each(round)), 0);
        }
    });
}
