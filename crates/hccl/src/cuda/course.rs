//! A request's schedule, laid over its memory and the staging buffers. Nothing here has any effect.
//!
//! The schedule is always Mesh's. It has the fewest rounds, each of which costs a turn on a shared
//! GPU, and its one fold takes the ranks in order, so every result has strict mode's bits. A round
//! of it sends each peer at most one block, and no block is sent in two rounds.

use hccl_plan::{
    Algorithm, Buffer, Collective, Operand, Policy, Round, Schedule, Span, Topology, select,
};
use hcomm::cuda::Address;

use super::unsupported;
use crate::call::{Cut, Pattern, Position, Request};
use crate::error::Result;

/// Blocks and slots start this far apart, so that kernels can use vectors.
const ALIGNMENT: usize = 256;

/// While a rank reads no more than this of its peers' data, an all-reduce takes one round instead
/// of two. It is a guess.
const WHOLE_MAX_BYTES: usize = 16 << 20;

/// The schedule runs once in each pass, on one slice of every block.
pub(super) struct Course<'a> {
    pub request: &'a Request<'a>,
    schedule: Schedule,
    slice: usize,
}

/// One pass's part of a block.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub address: Address,
    pub bytes: usize,
    pub block_bytes: usize,
}

impl<'a> Course<'a> {
    /// For staging buffers of `capacity` bytes.
    pub fn new(request: &'a Request<'a>, position: Position, capacity: usize) -> Result<Self> {
        let single = |round| Schedule::new(1, [round]);
        let schedule = match request.pattern {
            Pattern::Collective(collective) => mesh(collective, position, request.shared_bytes),
            Pattern::Send { to } => single(Round::new().send(to, Buffer::Input.block(0))),
            Pattern::Recv { from } => single(Round::new().recv(from, Buffer::Output.block(0))),
            Pattern::RecvAny => {
                return Err(unsupported("a receive from any rank", "name the rank"));
            }
        };
        let slots = if is_by_pair(request.pattern) { position.ranks } else { schedule.blocks };
        Ok(Self { request, schedule, slice: capacity / slots / ALIGNMENT * ALIGNMENT })
    }

    pub fn rounds(&self) -> &[Round] {
        &self.schedule.rounds
    }

    /// Every block that this rank reads or writes.
    pub fn blocks(&self) -> impl Iterator<Item = Span> {
        let local = |operand| if let Operand::Local(span) = operand { Some(span) } else { None };
        let sent = self.rounds().iter().flat_map(Round::sends).map(|send| send.blocks);
        let folds = self.rounds().iter().flat_map(Round::folds);
        sent.chain(
            folds.flat_map(move |it| it.operands.into_iter().filter_map(local).chain([it.into])),
        )
    }

    pub fn passes(&self) -> usize {
        let longest = self.blocks().map(|block| self.place(block).1).max().unwrap_or(0);
        longest.div_ceil(self.slice).max(1)
    }

    /// `None` once the block has ended. The first pass has even an empty block, so that ranks
    /// always compare their lengths, and a barrier holds their streams.
    pub fn piece(&self, block: Span, pass: usize) -> Option<Piece> {
        let ((start, block_bytes), done) = (self.place(block), pass * self.slice);
        let bytes = block_bytes.saturating_sub(done).min(self.slice);
        let address = start.wrapping_add(done) as Address;
        (bytes > 0 || pass == 0).then_some(Piece { address, bytes, block_bytes })
    }

    /// Where in its sender's staging buffer a block's pieces wait for `receiver`.
    pub fn slot(&self, block: Span, receiver: usize) -> Address {
        let slot = if is_by_pair(self.request.pattern) { receiver } else { block.first };
        (slot * self.slice) as Address
    }

    /// A block's address and length.
    fn place(&self, Span { buffer, first: index, .. }: Span) -> (usize, usize) {
        let layout = match buffer {
            Buffer::Input => self.request.input,
            Buffer::Output => self.request.output,
            Buffer::Scratch => unreachable!("only a split reduce has scratch"),
        };
        let range = match layout.cut {
            Cut::Free { bytes } => {
                let unit = bytes.div_ceil(self.schedule.blocks).next_multiple_of(ALIGNMENT);
                bytes.min(index * unit)..bytes.min((index + 1) * unit)
            }
            Cut::Equal { block } => index * block..(index + 1) * block,
            Cut::Uneven { blocks, size } => {
                let elements = blocks.ranges().nth(index).unwrap_or_default();
                elements.start * size..elements.end * size
            }
        };
        (layout.base.addr().wrapping_add(range.start), range.len())
    }
}

/// Whether a block's number differs between its sender and its receiver, or says nothing of them.
fn is_by_pair(pattern: Pattern) -> bool {
    !matches!(pattern, Pattern::Collective(collective) if collective != Collective::AllToAll)
}

fn mesh(collective: Collective, Position { rank, ranks }: Position, bytes: usize) -> Schedule {
    let splits =
        collective == Collective::AllReduce && bytes.saturating_mul(ranks - 1) > WHOLE_MAX_BYTES;
    let (topology, policy) =
        (Topology::one_server(ranks), Policy::new(true, Some(Algorithm::Mesh)));
    // The plan for no data is the uncut one.
    let plan = select(collective, &topology, if splits { bytes } else { 0 }, &policy);
    plan.schedule(collective, &topology, rank)
}
