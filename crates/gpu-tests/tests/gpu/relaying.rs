//! Where ranks cannot reach one another's device memory, calls go through the host.

use hccl::ErrorKind::{Mismatch, PeerLost};
use hccl::Reduction::{Average, Sum};
use hccl::cuda::{Buffer, Device, Stream};
use hccl::{Communicator, Compression, Config, DataType};

use crate::harness::{Gate, Job, Log, Rank, attached, below, fails, host_copies, is_simulated};
use crate::model::{Case, OPS, Op, check_all};

/// So many `f32`s make more pieces of a block than the ring has room for, among 4 ranks.
const LAPS: usize = 7 * (8 << 10) + 5;

/// Long calls, and then a send to `peer`, which must not leave the device. A process has two ranks.
fn check_long_calls_and_a_mate(rank: &Rank, world: &Communicator, stream: &Stream, peer: usize) {
    for (index, op) in OPS.into_iter().enumerate() {
        let count = if let Op::AllReduce | Op::Reduce | Op::Ring = op { 4 * LAPS } else { LAPS };
        Case { in_place: index % 2 == 0, ..Case::of(op, count) }.check(world, stream);
    }
    rank.meet("relayed");
    let (before, number) =
        (host_copies(), Buffer::from_slice(stream, &[rank.index as u8]).unwrap());
    match rank.index < peer {
        true => world.send(stream.with(&number), peer).unwrap(),
        false => world.recv(stream.with(&number), peer).unwrap(),
    }
    assert_eq!(number.to_vec(stream).unwrap(), [rank.index.min(peer) as u8]);
    assert_eq!(host_copies(), before);
    assert_ne!(before, Some(0));
}

#[test]
fn between_servers_with_the_hosts_algorithms() {
    Job::new(2, 2).with_a_server_for_each_process().on_one_queue().run(|rank| {
        let (world, stream) = attached(rank.join(&Config::new()), Device::open(0).unwrap());
        assert_eq!(world.servers(), [0, 0, 1, 1]);
        check_all(&world, &stream, &[0, 515]);
        check_long_calls_and_a_mate(rank, &world, &stream, rank.index ^ 1);

        // These work in scratch memory, and convert each chunk on its way in and out.
        let compressing = Config::new().compress(Some(Compression::Bf16));
        let subset = world.subset(&[0, 1, 2, 3], &compressing).unwrap();
        subset.attach(Device::open(0).unwrap()).unwrap();
        let long = Case::of(Op::ReduceScatter, LAPS);
        long.check(&subset, &stream);
        Case { data_type: DataType::I32, reduction: Average, ..long }.check(&world, &stream);
    });
}

#[test]
fn between_gpus_without_peer_access() {
    Job::new(2, 2).simulating("no-peer-access").run(|rank| {
        let device = Device::open(rank.index % Device::count().unwrap()).unwrap();
        let (world, stream) = attached(rank.join(&Config::new().strict(true)), device);
        check_long_calls_and_a_mate(rank, &world, &stream, rank.index ^ 2);
    });
}

#[test]
fn between_processes_without_ipc() {
    Job::new(2, 1).simulating("no-ipc").run(|rank| {
        let (world, stream) = rank.start();
        check_all(&world, &stream, &[515]);
        assert_ne!(host_copies(), Some(0));
    });
}

#[test]
fn without_stream_memory_operations_after_a_warning() {
    Job::new(2, 1).simulating("no-memory-operations").run(|rank| {
        let (log, (world, stream)) = (Log::start(), rank.start());
        let warning = "calls go through the host, which is slower: cannot queue a signal";
        assert_eq!(log.text().contains(warning), is_simulated(), "{}", log.text());
        check_all(&world, &stream, &[515]);
    });
}

#[test]
fn among_more_ranks_than_a_fold_can_read() {
    Job::new(1, 33).run(|rank| {
        let (world, stream) = rank.start();
        Case::of(Op::AllReduce, 5).check(&world, &stream);
    });
}

#[test]
fn a_call_follows_its_stream_and_fails_as_on_the_host() {
    Job::new(2, 1).variable("HCCL_LINK", "tcp").losing(1).run(|rank| {
        let ((world, stream), gate) = (rank.start(), Gate::new());
        let numbers = Buffer::from_slice(&stream, &[0_u32, 1]).unwrap();
        let first = numbers.slice(0..1).unwrap();
        gate.hold(&stream);
        // SAFETY: these are the halves of a buffer, whose dropping waits for the device.
        unsafe { below(&stream).copy(first.address(), first.address() + 4, 4) }.unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(std::time::Duration::from_millis(50));
                gate.open();
            });
            world.all_reduce(stream.with(&first), Sum).unwrap();
        });
        assert_eq!(numbers.to_vec(&stream).unwrap(), [2, 1]);

        let subset = world.subset(&[0, 1], &Config::new()).unwrap();
        subset.attach(Device::open(0).unwrap()).unwrap();
        rank.meet("attached");
        let uneven = numbers.slice(0..1 + rank.index).unwrap();
        fails(subset.all_reduce(stream.with(&uneven), Sum), Mismatch, "the count is");
        rank.meet("mismatched");
        if rank.index == 1 {
            rank.die();
        }
        fails(world.all_reduce(stream.with(&numbers), Sum), PeerLost, "rank 1 has exited");
    });
}
