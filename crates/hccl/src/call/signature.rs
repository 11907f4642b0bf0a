//! What ranks must agree on about a call, and how it fits in a fingerprint.

use std::fmt;

use hcomm::Fingerprint;
use hcomm::kernel::{Reducer, Widening};
use strum::VariantArray;

use crate::{DataType, Reduction};

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, VariantArray)]
pub(crate) enum Op {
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
    Barrier,
    /// Both halves, since they must agree.
    SendRecv,
    /// A replay as a whole, and the agreement that the first begins with.
    Graph,
    /// A step of a custom operator. Its root tells which [`Primitive`](super::Primitive) it is.
    Primitive,
}

impl Op {
    fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter | Self::ReduceScatterV)
    }

    /// Whether no rank can finish it before every other has begun.
    pub fn needs_everyone(self) -> bool {
        use Op::*;
        !matches!(self, Broadcast | Reduce | Scatter | Gather | SendRecv | Graph | Primitive)
    }

    /// Whether a message's count is the bytes of its own pair of ranks.
    #[inline]
    pub fn counts_by_pair(self) -> bool {
        self == Self::AlltoAllV
    }
}

/// A call's arguments, which a fingerprint holds in full so that a mismatch can show both sides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signature {
    pub op: Op,
    pub data_type: DataType,
    pub reduction: Option<Reduction>,
    pub root: usize,
    pub count: u64,
}

impl Signature {
    /// The count; then 4 bits of operation, 5 of type, 3 of reduction, 20 of root, and `digest`,
    /// a hash of whatever else must agree.
    #[inline]
    pub fn fingerprint(&self, digest: u32) -> Fingerprint {
        let reduction = self.reduction.map_or(0, |reduction| reduction as u64);
        let kinds = self.op as u64 | (self.data_type as u64) << 4 | reduction << 9;
        [self.count, kinds | (self.root as u64) << 12 | u64::from(digest) << 32]
    }

    /// What folds its own type. An average of integers has none.
    #[inline]
    pub fn reducer(&self) -> Option<Reducer> {
        Reducer::new(self.data_type, self.reduction?)
    }

    /// How the call can be done, if its type cannot hold its partial results.
    #[inline]
    pub fn widening(&self) -> Option<&'static Widening> {
        Widening::of(self.data_type, self.reduction?)
    }

    /// What calls must share to be fused: the operation, type, reduction and root.
    pub fn kind([_, rest]: Fingerprint) -> u32 {
        rest as u32
    }

    pub fn from_fingerprint([count, rest]: Fingerprint) -> Option<Self> {
        let bits = |first: u32, width: u32| (rest >> first) as usize & ((1 << width) - 1);
        let op = *Op::VARIANTS.get(bits(0, 4))?;
        Some(Self {
            op,
            data_type: *DataType::ALL.get(bits(4, 5))?,
            reduction: Reduction::ALL.get(bits(9, 3)).copied().filter(|_| op.reduces()),
            root: bits(12, 20),
            count,
        })
    }

    /// The first argument that differs: its name, and both values.
    pub fn difference(&self, other: &Self) -> Option<(&'static str, String, String)> {
        let fields = |call: &Self| {
            let count =
                if call.op.counts_by_pair() { "this pair's byte count" } else { "the count" };
            [
                ("the operation", call.op.to_string()),
                ("the data type", call.data_type.to_string()),
                ("the reduction", call.reduction.map(|r| r.to_string()).unwrap_or_default()),
                ("the root", call.root.to_string()),
                (count, call.count.to_string()),
            ]
        };
        let mut pairs = fields(self).into_iter().zip(fields(other));
        pairs.find(|(ours, theirs)| ours.1 != theirs.1).map(|(a, b)| (a.0, a.1, b.1))
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "count {}, type {}", self.count, self.data_type)?;
        if let Some(reduction) = self.reduction {
            write!(f, ", {reduction}")?;
        }
        match self.op {
            Op::Broadcast | Op::Reduce | Op::Scatter | Op::Gather => {
                write!(f, ", root {}", self.root)
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_numbers_of_operations_types_and_reductions_are_as_recorded() {
        let ops = Op::VARIANTS.iter().map(|&it| (format!("{it}"), it as u8));
        let types = DataType::ALL.iter().map(|&it| (format!("{it}"), it as u8));
        let reductions = Reduction::ALL.iter().map(|&it| (format!("{it}"), it as u8));
        let all = Vec::from_iter(ops.chain(types).chain(reductions));
        test_golden::bytes("signature", all.iter().map(|(name, code)| (&**name, vec![*code])));
    }

    #[test]
    fn a_fingerprint_holds_every_signature() {
        for (op, &reduction) in
            Reduction::ALL.iter().flat_map(|r| Op::VARIANTS.iter().map(move |&op| (op, r)))
        {
            let reduction = op.reduces().then_some(reduction);
            for &data_type in DataType::ALL {
                let call =
                    Signature { op, data_type, reduction, root: (1 << 20) - 1, count: 1 << 62 };
                assert_eq!(Signature::from_fingerprint(call.fingerprint(u32::MAX)), Some(call));
            }
        }
    }
}
