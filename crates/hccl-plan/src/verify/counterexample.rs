//! What the verifier finds, in words for the schedule's author.

use std::fmt;

use crate::schedule::{Buffer, Span};

/// Why schedules do not achieve their collective.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{fault}", if *.in_place { "in place, " } else { "" })]
pub struct Counterexample {
    /// What goes wrong.
    pub fault: Fault,
    /// Whether it takes an in-place call to show it.
    pub in_place: bool,
}

impl From<Fault> for Counterexample {
    fn from(fault: Fault) -> Self {
        Self { fault, in_place: false }
    }
}

/// One way for schedules to be wrong.
#[non_exhaustive]
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message explains its variant and its fields")]
pub enum Fault {
    #[error("a collective needs at least one rank")]
    NoRanks,
    #[error("the root is {root}, but there are only {ranks} ranks")]
    NoSuchRoot { root: usize, ranks: usize },
    #[error("{ranks} ranks with {blocks} blocks each are too many to verify")]
    TooLarge { ranks: usize, blocks: usize },
    #[error("the schedules have more than {limit} rounds and transfers, too many to verify")]
    TooLong { limit: usize },
    #[error("{at}: sends rank {peer} more than the {limit} blocks that one call can number")]
    TooManyMessages { at: Site, peer: usize, limit: usize },
    #[error("rank {rank} has {peer} as a neighbour, which is not the number of a rank")]
    NoSuchNeighbour { rank: usize, peer: usize },
    #[error("rank {rank} cuts the data into {blocks} blocks, but must cut it into {expected}")]
    BlockCount { rank: usize, blocks: usize, expected: usize },
    #[error("{at}: {peer} is not the number of another rank")]
    NoSuchPeer { at: Site, peer: usize },
    #[error("{at}: {span:?} does not fit in {blocks} blocks")]
    OutOfRange { at: Site, span: Span, blocks: usize },
    #[error("{at}: {span:?} repeats one block; give it a stride of 1 or more")]
    NoStride { at: Site, span: Span },
    #[error("{at}: this rank has no {block} in this collective")]
    Absent { at: Site, block: Block },
    #[error("{at}: writes {block}, which is the caller's input")]
    InputWritten { at: Site, block: Block },
    #[error("{at}: a fold has no operands")]
    NoOperands { at: Site },
    #[error("{at}: an operand has {operand} blocks, but its fold writes {into}")]
    SpanMismatch { at: Site, into: usize, operand: usize },
    #[error("{at}: a fold needs two blocks from rank {peer} at once, but they come one by one")]
    RepeatedPeer { at: Site, peer: usize },
    #[error("{at}: waits for {block} from rank {peer}, which sends nothing more")]
    NeverSent { at: Site, block: Block, peer: usize },
    #[error("{at}: sends {block} to rank {peer}, which never takes it")]
    NeverTaken { at: Site, block: Block, peer: usize },
    #[error("{at}: {into} gets {block} of {from}, whose length may differ")]
    WrongBlock { at: Site, into: Block, from: Site, block: Block },
    #[error("deadlock: {}", waits(.cycle))]
    Deadlock { cycle: Vec<Site> },
    #[error("{at}: reads {block} before it is written")]
    Undefined { at: Site, block: Block },
    #[error("{at}: one fold writes {block} while another uses it")]
    Conflict { at: Site, block: Block },
    #[error("{at}: {block} gets the input of rank {share} twice")]
    CountedTwice { at: Site, block: Block, share: usize },
    #[error("{at}: the fold into {block} must have `completes` set to {expected}")]
    Completes { at: Site, block: Block, expected: bool },
    #[error("rank {rank} never writes {block}")]
    NeverWritten { rank: usize, block: Block },
    #[error("rank {rank} ends without the input of rank {share} in {block}")]
    MissingShare { rank: usize, block: Block, share: usize },
    #[error("rank {rank} ends with some input missing from {block}, or counted twice")]
    WrongSum { rank: usize, block: Block },
    #[error("{at}: reads {block} after its output is written")]
    Overwritten { at: Site, block: Block },
    #[error("ranks 0 and {rank} reduce {block} in different orders, so their bits may differ")]
    DifferentBits { rank: usize, block: Block },
}

fn waits(cycle: &[Site]) -> String {
    let awaited = cycle.iter().cycle().skip(1);
    let wait = |(at, next): (&Site, &Site)| format!("{at} waits for rank {}", next.rank);
    cycle.iter().zip(awaited).map(wait).collect::<Vec<_>>().join("; ")
}

/// One round of one rank's schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    /// Whose schedule it is.
    pub rank: usize,
    /// The round's index, from 0.
    pub round: usize,
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} in round {}", self.rank, self.round)
    }
}

/// One block of one buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Where it lies.
    pub buffer: Buffer,
    /// Its number.
    pub index: usize,
}

impl Block {
    /// The `k`th block of `span`.
    pub(super) fn of(span: Span, k: usize) -> Self {
        Self { buffer: span.buffer, index: span.nth(k) }
    }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let buffer = match self.buffer {
            Buffer::Input => "input",
            Buffer::Output => "output",
            Buffer::Scratch => "scratch",
        };
        write!(f, "{buffer} block {}", self.index)
    }
}
