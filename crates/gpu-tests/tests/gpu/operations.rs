//! Every operation gives the bits that it gives on the host in strict mode.

use hccl::cuda::{Buffer, Device, Stream};
use hccl::{Config, DataType, Reduction, Transfer};

use crate::harness::{Gate, Job, Rank, attached, host_copies, is_simulated};
use crate::model::{Case, OPS, Op, check_all};

/// The `f32`s of a staging buffer.
const STAGED: usize = 1 << 18;

fn every_operation(rank: &Rank) {
    let (world, stream) = rank.start();
    check_all(&world, &stream, &[0, 1, 515]);
}

#[test]
fn one_rank() {
    Job::alone().run(every_operation);
}

#[test]
fn processes() {
    Job::new(3, 1).on_one_queue().run(every_operation);
}

#[test]
fn threads() {
    Job::new(1, 3).run(every_operation);
}

#[test]
fn threads_on_one_queue() {
    Job::new(1, 4).on_one_queue().run(every_operation);
}

#[test]
fn processes_of_threads_on_one_queue() {
    Job::new(2, 2).on_one_queue().run(every_operation);
}

#[test]
fn ranks_on_all_gpus() {
    Job::new(2, 2).run(|rank| {
        let device = Device::open(rank.index % Device::count().unwrap()).unwrap();
        let (world, stream) = attached(rank.join(&Config::new().strict(true)), device);
        check_all(&world, &stream, &[515]);
        assert!(host_copies().is_none_or(|copies| copies == 0));
    });
}

#[test]
fn blocks_that_outgrow_the_staging_buffer() {
    Job::new(3, 1).run(|rank| {
        let (world, stream) = rank.start();
        for (index, op) in OPS.into_iter().enumerate() {
            let is_whole = matches!(op, Op::AllReduce | Op::Broadcast | Op::Reduce);
            let count = if is_whole { STAGED + 7 } else { STAGED / 2 + 7 };
            Case { in_place: index % 2 == 0, ..Case::of(op, count) }.check(&world, &stream);
        }
    });
}

#[test]
fn an_all_reduce_that_is_cut_among_the_ranks() {
    Job::new(2, 2).on_one_queue().run(|rank| {
        let device = Device::open(rank.index % Device::count().unwrap()).unwrap();
        let (world, stream) = attached(rank.join(&Config::new().strict(true)), device);
        let case =
            Case { reduction: Reduction::Average, ..Case::of(Op::AllReduce, 6 * STAGED + 3) };
        Case { in_place: rank.index % 2 == 0, ..case }.check(&world, &stream);
    });
}

#[test]
fn every_type_and_reduction() {
    Job::new(1, 3).run(|rank| {
        let (world, stream) = rank.start();
        for &data_type in DataType::ALL {
            Case { data_type, ..Case::of(Op::AlltoAllV, 37) }.check(&world, &stream);
            for &reduction in Reduction::ALL.iter().filter(|it| it.applies_to(data_type)) {
                let case = Case::of(Op::ReduceScatter, 37);
                Case { data_type, reduction, ..case }.check(&world, &stream);
            }
        }
    });
}

#[test]
fn a_call_does_not_wait_for_the_gpu_and_follows_the_last_on_any_stream() {
    Job::new(2, 1).run(|rank| {
        let (world, first) = rank.start();
        let (second, gate) = (Stream::new(Device::open(0).unwrap()).unwrap(), Gate::new());
        // SAFETY: it is dropped before `second`.
        let second = unsafe { Stream::from_raw(Device::open(0).unwrap(), second.as_raw()) };
        let numbers = Buffer::from_slice(&first, &[rank.index as i32 + 1; 100]).unwrap();
        let gathered = Buffer::zeroed(&first, 2).unwrap();
        gate.hold(&first);
        for _ in 0..10 {
            world.all_reduce(first.with(&numbers), Reduction::Sum).unwrap();
        }
        world.all_gather(second.with_pair(&numbers.slice(99..100).unwrap(), &gathered)).unwrap();
        rank.meet("queued");
        gate.open();
        assert_eq!(gathered.to_vec(&second).unwrap(), [3 << 9; 2]);
    });
}

#[test]
fn a_barrier_holds_every_stream_until_all_have_come() {
    Job::new(2, 1).run(|rank| {
        let ((world, stream), gate) = (rank.start(), Gate::new());
        if rank.index == 1 {
            gate.hold(&stream);
        }
        world.barrier_on_gpu(&stream).unwrap();
        if rank.index == 0 {
            gate.open_from(&stream);
            std::thread::sleep(std::time::Duration::from_millis(100));
            assert!(!gate.is_open());
        }
        rank.meet("looked");
        gate.open();
        stream.synchronize().unwrap();
    });
}

#[test]
fn the_transfers_of_a_batch_do_not_wait_for_one_another() {
    Job::new(3, 1).on_one_queue().run(|rank| {
        let (world, stream) = rank.start();
        let filled = |at| Buffer::from_slice(&stream, &vec![10 * rank.index as u32 + at; STAGED]);
        let buffers = [0, 1, 2].map(|at| filled(at).unwrap());
        let data = |at: usize| stream.with(&buffers[at]);
        // Rank 0's first receive can end only after its other two.
        let expected = match rank.index {
            0 => {
                let transfers =
                    [(0, 2), (1, 1), (2, 1)].map(|(at, from)| Transfer::recv(data(at), from));
                world.batch_send_recv(transfers).map(|()| [12, 10, 11])
            }
            1 => {
                let mut sends = [(0, 0), (1, 0), (2, 2)].into_iter();
                sends.try_for_each(|(at, to)| world.send(data(at), to)).map(|()| [10, 11, 12])
            }
            _ => {
                world.recv(data(0), 1).and_then(|()| world.send(data(0), 0)).map(|()| [12, 21, 22])
            }
        };
        for (buffer, value) in buffers.iter().zip(expected.unwrap()) {
            assert!(buffer.to_vec(&stream).unwrap() == vec![value; STAGED]);
        }
    });
}

#[test]
fn a_later_communicator_takes_over_the_staging_buffer() {
    Job::new(2, 1).run(|rank| {
        let (world, device) = (rank.join(&Config::new().strict(true)), Device::open(0).unwrap());
        for count in 1..4 {
            let (subset, stream) = attached(world.subset(&[1, 0], &Config::new()).unwrap(), device);
            Case::of(Op::AllReduce, count).check(&subset, &stream);
        }
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        // The simulated driver's memory is made of files.
        assert_eq!(maps.matches("memfd:gpu").count(), usize::from(is_simulated()), "{maps}");
    });
}
