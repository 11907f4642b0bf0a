//! Calls whose results are checked.

use fastrand::Rng;
use hccl::{Blocks, Buffer, Communicator, DataMut, Reduction, Result, Stream};

const MOST_PER_RANK: usize = 1 << 17;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    AllReduce,
    ReduceScatter,
    AllGather,
    AllToAll,
    AllToAllV,
    Broadcast,
    Reduce,
    /// From the root to the next rank.
    Send,
}

const COLLECTIVES: [Op; 7] = {
    use Op::*;
    [AllReduce, ReduceScatter, AllGather, AllToAll, AllToAllV, Broadcast, Reduce]
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    pub op: Op,
    pub count: usize,
    pub root: usize,
    pub takes_max: bool,
    /// On buffers and a stream, rather than on slices.
    pub is_queued: bool,
    /// With `i32` elements, which only slices have here.
    pub is_signed: bool,
}

impl Step {
    pub fn random(random: &mut Rng, size: usize) -> Self {
        let most = MOST_PER_RANK >> random.u32(..17);
        Self {
            op: COLLECTIVES.get(random.usize(..8)).copied().unwrap_or(Op::Send),
            count: random.usize(..most),
            root: random.usize(..size),
            takes_max: random.bool(),
            is_queued: random.bool(),
            is_signed: false,
        }
    }

    /// A step that disagrees with this one, which is first made one that every rank takes part in
    /// unless it has two.
    pub fn altered(&mut self, random: &mut Rng, size: usize) -> Self {
        if self.op == Op::Send && size > 2 {
            self.op = Op::Broadcast;
        }
        let (op, mut other) = (self.op, *self);
        match random.u8(..5) {
            0 if op != Op::Send => {
                let others = COLLECTIVES.into_iter().filter(|&other| other != op);
                other.op = random.choice(Vec::from_iter(others)).unwrap_or(op);
            }
            1 if matches!(op, Op::Broadcast | Op::Reduce) => other.root = (self.root + 1) % size,
            2 if matches!(op, Op::AllReduce | Op::ReduceScatter | Op::Reduce) => {
                other.takes_max ^= true
            }
            3 => (other.is_signed, other.is_queued) = (true, false),
            _ => other.count += 1,
        }
        other
    }

    /// The lengths of the input and the output.
    fn lengths(&self, size: usize) -> (usize, usize) {
        let (one, all) = (self.count, self.count * size);
        match self.op {
            Op::AllReduce | Op::Broadcast | Op::Reduce | Op::Send => (one, one),
            Op::ReduceScatter => (all, one),
            Op::AllGather => (one, all),
            Op::AllToAll | Op::AllToAllV => (all, all),
        }
    }

    fn call<'a>(
        &self,
        world: &Communicator,
        data: impl DataMut<'a>,
        counts: &'a [usize],
    ) -> Result<()> {
        let reduction = if self.takes_max { Reduction::Max } else { Reduction::Sum };
        let next = (self.root + 1) % world.size();
        match self.op {
            Op::AllReduce => world.all_reduce(data, reduction),
            Op::ReduceScatter => world.reduce_scatter(data, reduction),
            Op::AllGather => world.all_gather(data),
            Op::AllToAll => world.all_to_all(data),
            Op::AllToAllV => {
                world.all_to_all_v(data, Blocks::packed(counts), Blocks::packed(counts))
            }
            Op::Broadcast => world.broadcast(data, self.root),
            Op::Reduce => world.reduce(data, reduction, self.root),
            Op::Send if world.rank() == self.root => world.send(data, next),
            Op::Send if world.rank() == next => world.recv(data, self.root),
            Op::Send => Ok(()),
        }
    }

    /// Makes the call, which is the job's `number`th, and returns the first wrong index, if any.
    /// However it ends, its memory is then overwritten, which no peer may see.
    pub fn perform(&self, world: &Communicator, number: usize) -> Result<Option<usize>> {
        let (rank, size) = (world.rank(), world.size());
        let ((taken, given), counts) = (self.lengths(size), vec![self.count; size]);
        let mut input: Vec<_> = (0..taken).map(|index| value(number, rank, index)).collect();
        let is_in_place = matches!(self.op, Op::Broadcast | Op::Send);
        let mut output = if is_in_place { input.clone() } else { vec![0; given] };
        let result = if self.is_queued {
            let (stream, from, into) =
                (Stream::new(), Buffer::from_slice(&input)?, Buffer::from_slice(&output)?);
            let result = match is_in_place {
                true => self.call(world, stream.with(&into), &counts),
                false => self.call(world, stream.with_pair(&from, &into), &counts),
            };
            let result = result.and_then(|()| stream.synchronize());
            result.and_then(|()| into.read().map(|got| output.copy_from_slice(&got))).and(
                [from, into].iter().try_for_each(|buffer| buffer.write().map(|mut it| it.fill(!0))),
            )
        } else if self.is_signed {
            let into = bytemuck::cast_slice_mut::<_, i32>(&mut output);
            match is_in_place {
                true => self.call(world, into, &counts),
                false => self.call(world, (bytemuck::cast_slice::<_, i32>(&input), into), &counts),
            }
        } else if is_in_place {
            self.call(world, &mut output, &counts)
        } else {
            self.call(world, (&input, &mut output), &counts)
        };
        input.fill(!0);
        let is_wrong = |&index: &usize| {
            self.expected((rank, size), number, index).is_some_and(|due| output[index] != due)
        };
        result.map(|()| (0..given).find(is_wrong))
    }

    fn expected(&self, (rank, size): (usize, usize), number: usize, index: usize) -> Option<u32> {
        let reduced = |index| {
            let values = (0..size).map(|rank| value(number, rank, index));
            if self.takes_max { values.max() } else { Some(values.sum()) }
        };
        let (block, offset) = (index / self.count, index % self.count);
        match self.op {
            Op::AllReduce => reduced(index),
            Op::Reduce => reduced(index).filter(|_| rank == self.root),
            Op::ReduceScatter => reduced(rank * self.count + index),
            Op::AllGather => Some(value(number, block, offset)),
            Op::AllToAll | Op::AllToAllV => Some(value(number, block, rank * self.count + offset)),
            Op::Send if rank != (self.root + 1) % size => None,
            Op::Broadcast | Op::Send => Some(value(number, self.root, index)),
        }
    }
}

/// Small enough to sum, whether signed or not.
fn value(number: usize, rank: usize, index: usize) -> u32 {
    ((number << 8 | rank) as u32 + 1).wrapping_mul(0x9e37_79b9).wrapping_add(index as u32)
        % (1 << 26)
}
