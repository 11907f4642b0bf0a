//! What all ranks agree on about one call.

use hccl::{DataType, Reduction};

use super::Values;
use crate::harness::Random;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    AllReduce,
    Reduce,
    ReduceScatter,
    ReduceScatterV,
    Broadcast,
    AllGather,
    AllGatherV,
    Scatter,
    Gather,
    AlltoAll,
    AlltoAllV,
    AlltoAllVC,
    /// From the root to the next rank.
    SendRecv,
}

impl Op {
    pub const REDUCING: [Self; 4] =
        [Self::AllReduce, Self::Reduce, Self::ReduceScatter, Self::ReduceScatterV];
    pub const MOVING: [Self; 9] = [
        Self::Broadcast,
        Self::AllGather,
        Self::AllGatherV,
        Self::Scatter,
        Self::Gather,
        Self::AlltoAll,
        Self::AlltoAllV,
        Self::AlltoAllVC,
        Self::SendRecv,
    ];

    pub fn all() -> impl Iterator<Item = Self> {
        Self::REDUCING.into_iter().chain(Self::MOVING)
    }

    /// Whether the count is that of one rank's block.
    pub fn has_blocks(self) -> bool {
        !matches!(self, Self::AllReduce | Self::Reduce | Self::Broadcast | Self::SendRecv)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub op: Op,
    pub data_type: DataType,
    pub reduction: Reduction,
    pub values: Values,
    pub ranks: usize,
    pub root: usize,
    /// In the uneven operations, the most that a block has.
    pub count: usize,
    /// Whether each pair of an uneven all-to-all trades equal amounts, which in place it must.
    pub symmetric: bool,
    /// Decides the data and the uneven counts.
    pub seed: usize,
}

impl Case {
    pub const REDUCIBLE: &[DataType] = {
        use DataType::*;
        &[I8, U8, I16, U16, I32, U32, I64, U64, I128, F8E4M3, F8E5M2, F16, Bf16, F32, F64]
    };

    pub fn reductions(data_type: DataType) -> Vec<Reduction> {
        Reduction::ALL.iter().copied().filter(|reduction| reduction.applies_to(data_type)).collect()
    }

    /// Any call of `op` in which no rank's buffer has many more than `most_bytes`.
    pub fn random(random: &mut Random, op: Op, ranks: usize, most_bytes: usize) -> Self {
        let reduces = Op::REDUCING.contains(&op);
        let data_type = random.pick(if reduces { Self::REDUCIBLE } else { DataType::ALL });
        // An operation without blocks may still be cut into one for each rank.
        let blocks = if op.has_blocks() || random.one_in(2) { ranks } else { 1 };
        let mut count = interesting_count(random, data_type.size(), most_bytes / blocks);
        if !op.has_blocks() {
            count = count * blocks + random.below(blocks);
        }
        Self {
            op,
            data_type,
            reduction: random.pick(&Self::reductions(if reduces {
                data_type
            } else {
                DataType::U8
            })),
            values: Values::Exact,
            ranks,
            root: random.below(ranks),
            count,
            symmetric: random.one_in(2),
            seed: random.below(1 << 32),
        }
    }

    /// The length of the block that rank `from` has for rank `to`.
    pub(super) fn count_between(&self, from: usize, to: usize) -> usize {
        let keys = match self.op {
            Op::AllGatherV => [from, 0],
            Op::ReduceScatterV => [to, 0],
            Op::AlltoAllV | Op::AlltoAllVC if self.symmetric => [from.min(to), from.max(to)],
            Op::AlltoAllV | Op::AlltoAllVC => [from, to],
            _ => return self.count,
        };
        let mut random = Random::new(&[self.seed, keys[0], keys[1]]);
        let (any, few) = (random.below(self.count + 1), random.below(self.count.min(9) + 1));
        random.pick(&[0, few, any, self.count, self.count])
    }
}

/// A count of elements of this size, often on or beside a length at which the transport changes.
pub fn interesting_count(random: &mut Random, size: usize, most_bytes: usize) -> usize {
    const EDGES: [usize; 12] = [
        0,
        16,
        64,
        596,
        2 << 10,
        4 << 10,
        16 << 10,
        32 << 10,
        128 << 10,
        1 << 18,
        1 << 19,
        3 << 19,
    ];
    let edge = random.pick(&EDGES[..EDGES.partition_point(|&edge| edge <= most_bytes)]) / size;
    match random.below(4) {
        0 => random.below(edge + 1),
        step => (edge + step).saturating_sub(2),
    }
}
