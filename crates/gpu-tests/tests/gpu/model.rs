//! Making one call on the host's memory and on the GPU's, and comparing all of both.

use hccl::cuda::{Buffer, Stream};
use hccl::{Blocks, Communicator, DataType, Operands, Reduction, Transfer};

use crate::values::Random;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    AllGatherV,
    ReduceScatter,
    ReduceScatterV,
    Scatter,
    Gather,
    AlltoAll,
    AlltoAllV,
    AlltoAllVC,
    Ring,
}

use Op::*;

#[rustfmt::skip]
pub const OPS: [Op; 13] = [
    AllReduce, Broadcast, Reduce, AllGather, AllGatherV, ReduceScatter, ReduceScatterV, Scatter,
    Gather, AlltoAll, AlltoAllV, AlltoAllVC, Ring,
];

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub op: Op,
    pub data_type: DataType,
    pub reduction: Reduction,
    /// Of a block. An uneven one has none, half or all of it.
    pub count: usize,
    pub in_place: bool,
}

impl Case {
    pub fn of(op: Op, count: usize) -> Self {
        Self { op, data_type: DataType::F32, reduction: Reduction::Sum, count, in_place: false }
    }

    /// The host's call must be in strict mode, unless the GPU's goes through the host.
    pub fn check(self, world: &Communicator, stream: &Stream) {
        let blocks =
            if let AllReduce | Broadcast | Reduce | Ring = self.op { 1 } else { world.size() };
        let (count, mut random) = (2 * blocks * self.count, Random::new(world.rank() + self.count));
        let bytes = count * self.data_type.size();
        let folds = hcomm::cuda::Stream::can_fold(self.data_type);
        let mut expected =
            match folds && self.reduction.applies_to(self.data_type) && count < 10_000 {
                true => random.elements(self.data_type, count),
                false => random.bytes(bytes),
            };
        let buffer = Buffer::from_slice(stream, &expected).unwrap();

        let (base, Self { data_type, .. }) = (expected.as_mut_ptr(), self);
        // SAFETY: each side has room for all blocks, and the call blocks.
        self.call(world, bytes / 2, |input, output, count| unsafe {
            Operands::raw(base.add(input), base.add(output), count, data_type, None)
        });
        let at = |offset| buffer.address() + offset as u64;
        // SAFETY: as above, and reading the buffer waits for the call.
        self.call(world, bytes / 2, |input, output, count| unsafe {
            stream.with_raw(at(input), at(output), count, data_type)
        });
        assert!(buffer.to_vec(stream).unwrap() == expected, "rank {}: {self:?}", world.rank());
    }

    /// `data` takes two offsets in bytes, and a count. The input is at 0, and the output at `half`.
    fn call<'a>(
        self,
        world: &Communicator,
        half: usize,
        data: impl Fn(usize, usize, usize) -> Operands<'a>,
    ) {
        let Self { op, reduction, count, in_place, .. } = self;
        let (rank, ranks, root) = (world.rank(), world.size(), (count + 1) % world.size());
        let between = |a: usize, b: usize| (a + b + 1) % 3 * count / 2;
        let matrix = Vec::from_iter((0..ranks * ranks).map(|at| between(at / ranks, at % ranks)));
        let (shared, own) = (&matrix[..ranks], &matrix[rank * ranks..][..ranks]);
        let backwards = Vec::from_iter((0..ranks).rev().map(|place| place * count));
        let displaced = |counts| Blocks::displaced(counts, &backwards);

        let output =
            |in_place_at| if in_place { in_place_at * self.data_type.size() } else { half };
        let whole = || data(0, output(0), count);
        let gathering = |at, count| data(output(at), 0, count);
        let scattering = |at, count| data(0, output(at), count);
        let result = match op {
            AllReduce => world.all_reduce(whole(), reduction),
            Broadcast => world.broadcast(data(0, 0, count), root),
            Reduce => world.reduce(whole(), reduction, root),
            AllGather => world.all_gather(gathering(rank * count, count)),
            AllGatherV => {
                world.all_gather_v(gathering(backwards[rank], shared[rank]), displaced(shared))
            }
            ReduceScatter => world.reduce_scatter(scattering(rank * count, count), reduction),
            ReduceScatterV => {
                let data = scattering(backwards[rank], shared[rank]);
                world.reduce_scatter_v(data, displaced(shared), reduction)
            }
            Scatter => world.scatter(scattering(rank * count, count), root),
            Gather => world.gather(gathering(rank * count, count), root),
            AlltoAll => world.all_to_all(whole()),
            AlltoAllV => {
                let received = if in_place { displaced(own) } else { Blocks::packed(own) };
                world.all_to_all_v(whole(), displaced(own), received)
            }
            AlltoAllVC => world.all_to_all_vc(whole(), &matrix),
            Ring => world.batch_send_recv([
                Transfer::recv(data(half, half, count), (rank + ranks - 1) % ranks),
                Transfer::send(data(0, 0, count), (rank + 1) % ranks),
            ]),
        };
        result.unwrap();
    }
}

/// Every operation, with each of these `counts`, in place and not.
pub fn check_all(world: &Communicator, stream: &Stream, counts: &[usize]) {
    for (op, &count) in OPS.into_iter().flat_map(|op| counts.iter().map(move |it| (op, it))) {
        for in_place in [false, true] {
            Case { in_place, ..Case::of(op, count) }.check(world, stream);
        }
    }
}
