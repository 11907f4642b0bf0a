//! The language that algorithms are written in.
//!
//! A call's data is cut into numbered blocks. Block `i` has the same length in every buffer of
//! every rank (all-to-all aside), and a call is in place when input block `i` and output block `i`
//! are the same memory. Schedules know neither lengths nor addresses.

use std::fmt;

use smallvec::SmallVec;

pub use crate::round::Round;

/// What a schedule must achieve. Uneven ("V") forms differ only in the lengths of their blocks.
#[non_exhaustive]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Collective {
    /// Every output block is the reduction of that input block of all ranks.
    AllReduce,
    /// Every output block is the root's input block. Always in place.
    Broadcast {
        /// The rank that has the data.
        root: usize,
    },
    /// As `AllReduce`, but only the root has an output.
    Reduce {
        /// The rank that gets the result.
        root: usize,
    },
    /// Rank `r` has only input block `r`, which becomes output block `r` of every rank.
    AllGather,
    /// Rank `r` has only output block `r`: the reduction of input block `r` of all ranks.
    ReduceScatter,
    /// Rank `r` has only output block `r`: input block `r` of the root, which alone has an input.
    Scatter {
        /// The rank that has the data.
        root: usize,
    },
    /// As `AllGather`, but only the root has an output.
    Gather {
        /// The rank that gets the data.
        root: usize,
    },
    /// Input block `j` of rank `i` becomes output block `i` of rank `j`. Only those two ranks know
    /// its length, so it travels directly.
    AllToAll,
    /// An `AllReduce` of one empty block: no rank ends before all have begun.
    Barrier,
}

impl Collective {
    /// How many collectives there are, roots aside.
    pub(crate) const KINDS: usize = 9;

    /// A number below [`KINDS`](Self::KINDS), for tables.
    #[inline]
    pub(crate) fn kind(self) -> usize {
        match self {
            Self::AllReduce => 0,
            Self::Broadcast { .. } => 1,
            Self::Reduce { .. } => 2,
            Self::AllGather => 3,
            Self::ReduceScatter => 4,
            Self::Scatter { .. } => 5,
            Self::Gather { .. } => 6,
            Self::AllToAll => 7,
            Self::Barrier => 8,
        }
    }

    /// Whether the data has a block for each rank, and so cannot be cut as an algorithm likes.
    pub fn has_block_per_rank(self) -> bool {
        !matches!(
            self,
            Self::AllReduce | Self::Broadcast { .. } | Self::Reduce { .. } | Self::Barrier
        )
    }

    /// The root, if the collective has one.
    #[inline]
    pub fn root(self) -> Option<usize> {
        match self {
            Self::Broadcast { root }
            | Self::Reduce { root }
            | Self::Scatter { root }
            | Self::Gather { root } => Some(root),
            _ => None,
        }
    }

    /// Whether the collective does arithmetic on data. A barrier has no data.
    #[inline]
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce { .. } | Self::ReduceScatter)
    }
}

/// The name, without the root.
impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::AllReduce => "AllReduce",
            Self::Broadcast { .. } => "Broadcast",
            Self::Reduce { .. } => "Reduce",
            Self::AllGather => "AllGather",
            Self::ReduceScatter => "ReduceScatter",
            Self::Scatter { .. } => "Scatter",
            Self::Gather { .. } => "Gather",
            Self::AllToAll => "AlltoAll",
            Self::Barrier => "Barrier",
        })
    }
}

/// The memory that a block lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Buffer {
    /// The caller's input, which is never written.
    Input,
    /// The caller's output.
    Output,
    /// Room for partial results, undefined until it is written.
    Scratch,
}

impl Buffer {
    /// Block `index` of this buffer.
    pub fn block(self, index: usize) -> Span {
        Span { buffer: self, first: index, count: 1, stride: 1 }
    }

    /// Adjacent blocks of this buffer.
    pub fn blocks(self, range: std::ops::Range<usize>) -> Span {
        Span { buffer: self, first: range.start, count: range.len(), stride: 1 }
    }
}

/// Evenly spaced blocks of one buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    /// Where the blocks lie.
    pub buffer: Buffer,
    /// The first block's number.
    pub first: usize,
    /// How many blocks there are.
    pub count: usize,
    /// The distance from one block's number to the next.
    pub stride: usize,
}

impl Span {
    /// The number of the span's `k`th block.
    pub fn nth(&self, k: usize) -> usize {
        self.first + k * self.stride
    }

    /// The numbers of its blocks.
    pub(crate) fn numbers(self) -> impl Iterator<Item = usize> {
        (0..self.count).map(move |k| self.nth(k))
    }

    /// All but the first `skipped` blocks.
    pub(crate) fn after(self, skipped: usize) -> Self {
        Self { first: self.nth(skipped), count: self.count - skipped, ..self }
    }

    /// The blocks with the same numbers in another buffer.
    pub fn within(self, buffer: Buffer) -> Self {
        Self { buffer, ..self }
    }
}

/// Blocks on their way to a peer. The blocks that one rank sends another arrive in order: each
/// meets the next block that the receiver's schedule takes from that rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Send {
    /// The receiving rank.
    pub to: usize,
    /// What it gets.
    pub blocks: Span,
}

/// One source of a [fold](Round::fold), with as many blocks as the fold writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    /// This rank's own blocks.
    Local(Span),
    /// The next blocks that this peer sends.
    Peer(usize),
}

impl Operand {
    pub(crate) fn peer(self) -> Option<usize> {
        match self {
            Self::Local(_) => None,
            Self::Peer(peer) => Some(peer),
        }
    }
}

/// Writes each block of `into` with its operands reduced from left to right and rounded once.
/// With one operand it is a copy or a plain receive.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fold {
    /// The blocks to write.
    pub into: Span,
    /// What to combine, in order.
    pub operands: SmallVec<[Operand; 2]>,
    /// Whether this fold brings in the last ranks' shares. An average divides here.
    pub completes: bool,
}

/// One rank's part in a collective.
#[non_exhaustive]
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Schedule {
    /// How many blocks the data is cut into: any number for `AllReduce`, `Broadcast` and `Reduce`,
    /// 1 for `Barrier`, and the number of ranks for the rest.
    pub blocks: usize,
    /// What to do, in order. A round may last until its peers have taken all that it sends.
    pub rounds: Vec<Round>,
}

impl Schedule {
    /// These rounds, over data that is cut into this many blocks.
    pub fn new(blocks: usize, rounds: impl IntoIterator<Item = Round>) -> Self {
        Self { blocks, rounds: rounds.into_iter().collect() }
    }
}
