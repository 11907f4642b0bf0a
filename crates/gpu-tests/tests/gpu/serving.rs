//! Where ranks share a GPU, one rank's kernels serve all.

use std::thread;
use std::time::Duration;

use hccl::Config;
use hccl::ErrorKind::{Aborted, System};
use hccl::Reduction::{Average, Sum};
use hccl::cuda::{Buffer, Device};

use crate::harness::{
    Gate, Job, below, eventually, fails, has_faulted, host_copies, is_simulated, kernels,
};
use crate::model::{Case, OPS, Op, check_all};

fn mapping_buffers(processes: usize, threads: usize) -> Job {
    Job::new(processes, threads).variable("HCCL_CUDA_MAP_BUFFERS", 1)
}

#[test]
fn among_threads_an_all_reduce_of_any_size_is_one_kernel_and_its_guard() {
    Job::new(1, 3).run(|rank| {
        let (world, stream) = rank.start();
        Case { reduction: Average, ..Case::of(Op::AllReduce, 300_001) }.check(&world, &stream);
        assert!(kernels().is_none_or(|kernels| kernels == 2));
    });
}

#[test]
fn among_processes_the_driver_copies_and_rank_0_reduces() {
    Job::new(3, 1).run(|rank| {
        let (world, stream) = rank.start();
        for op in [Op::AllReduce, Op::Broadcast, Op::AllGather, Op::AlltoAll, Op::Ring] {
            Case::of(op, 515).check(&world, &stream);
        }
        assert!(kernels().is_none_or(|kernels| kernels == u64::from(rank.index == 0)));
    });
}

#[test]
fn processes_that_map_their_buffers_leave_every_collective_to_rank_0() {
    mapping_buffers(3, 1).on_one_queue().simulating("reused-addresses").run(|rank| {
        let (world, stream) = rank.start();
        for op in OPS.into_iter().filter(|&op| op != Op::Ring) {
            let before = kernels();
            Case::of(op, 515).check(&world, &stream);
            assert_eq!(kernels() > before, is_simulated() && rank.index == 0, "{op:?}");
        }
        check_all(&world, &stream, &[0, 1, 515]);
        assert!(host_copies().is_none_or(|copies| copies == 0));
        // Each rank's slot, and the last of each peer's buffers. The simulated memory is made of files.
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(maps.matches("memfd:gpu").count() <= 8, "{maps}");
    });
}

#[test]
fn processes_of_threads_that_map_their_buffers() {
    mapping_buffers(2, 2).on_one_queue().run(|rank| {
        let (world, stream) = rank.start();
        check_all(&world, &stream, &[515]);
    });
}

#[test]
fn a_rank_that_has_given_up_has_shut_the_leader_out() {
    mapping_buffers(2, 1).run(|rank| {
        let ((world, stream), gate) = (rank.start(), Gate::new());
        let numbers = Buffer::from_slice(&stream, &[1_u32; 8]).unwrap();
        // Mapping a buffer may wait for the device, so that is done first.
        world.all_reduce(stream.with(&numbers), Sum).unwrap();
        stream.synchronize().unwrap();
        if rank.index == 0 {
            gate.hold(&stream);
        }
        world.all_reduce(stream.with(&numbers), Sum).unwrap();
        rank.meet("queued");
        if rank.index == 1 {
            world.abort();
        } else {
            rank.wait_until(1, "freed");
            gate.open();
        }
        fails(stream.synchronize(), Aborted, "rank 1 aborted");
        rank.meet("freed");
        assert_eq!(numbers.to_vec(&stream).unwrap(), [2; 8]);
    });
}

#[test]
fn a_rank_that_gives_up_waits_for_kernels_that_have_begun_until_their_gpu_has_failed() {
    mapping_buffers(2, 1).simulating("faulting-kernel").run(|rank| {
        let ((world, stream), gate) = (rank.start(), Gate::new());
        let numbers = Buffer::from_slice(&stream, &[1_u32; 8]).unwrap();
        if is_simulated() && rank.index == 0 {
            gate.hold(&stream);
        }
        world.all_reduce(stream.with(&numbers), Sum).unwrap();
        if !is_simulated() {
            return assert_eq!(numbers.to_vec(&stream).unwrap(), [2; 8]);
        }
        if rank.index == 0 {
            gate.open();
            eventually("the fault", has_faulted);
            rank.meet("faulted");
            rank.wait_until(1, "waited");
            // This is not a call of the communicator, nor a wait for its stream.
            fails(numbers.write(&stream, &[0; 8]), System, "the GPU has failed");
            rank.wait_until(1, "freed");
            fails(stream.synchronize(), System, "cannot finish a stream");
        } else {
            rank.meet("faulted");
            world.abort();
            thread::sleep(Duration::from_millis(100));
            assert!(!below(&stream).is_idle().unwrap());
            rank.reach("waited");
            fails(stream.synchronize(), Aborted, "aborted");
            rank.reach("freed");
        }
        rank.meet("end of test");
    });
}

#[test]
fn a_call_that_finds_its_gpu_failed_fails_the_communicator() {
    // The first process serves itself, while the second has no work on its stream.
    Job::new(2, 1).simulating("faulting-kernel").run(|rank| {
        let (world, stream) = rank.start();
        if !is_simulated() {
            return Case::of(Op::AllReduce, 8).check(&world, &stream);
        }
        if rank.index == 0 {
            let (alone, gate) = (world.subset(&[0], &Config::new()).unwrap(), Gate::new());
            alone.attach(Device::open(0).unwrap()).unwrap();
            let [from, into] = [(); 2].map(|()| Buffer::<u8>::zeroed(&stream, 1).unwrap());
            gate.hold(&stream);
            alone.all_gather(stream.with_pair(&from, &into)).unwrap();
            gate.open();
            eventually("the fault", has_faulted);
        }
        fails(world.barrier_on_gpu(&stream), System, "the GPU has failed");
        assert_eq!(fails(world.check(), System, "the GPU has failed").ranks(), [0]);
        rank.meet("end of test");
    });
}
