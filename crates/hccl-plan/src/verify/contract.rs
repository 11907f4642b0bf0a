//! What each collective gives a schedule, and what it demands.

use std::ops::Range;

use super::{Block, Fault, Site};
use crate::ensemble::Ensemble;
use crate::schedule::Buffer::{Input, Output, Scratch};
use crate::schedule::Collective::{self, *};
use crate::schedule::{Fold, Operand, Schedule, Span};

/// The most blocks, over all ranks, that the verifier holds in memory.
const MAX_BLOCKS: usize = 1 << 20;

/// The most rounds, blocks sent and blocks folded, over all ranks, that it unrolls.
const MAX_STEPS: usize = 1 << 24;

#[derive(Clone, Copy)]
pub(super) struct Contract<'a> {
    collective: Collective,
    sources: Option<&'a [Vec<usize>]>,
    pub ranks: usize,
    pub blocks: usize,
}

impl<'a> Contract<'a> {
    /// Refuses a call for which no schedules should even be asked for.
    pub fn check_call(collective: Collective, ranks: usize) -> Result<(), Fault> {
        match collective.root() {
            _ if ranks == 0 => Err(Fault::NoRanks),
            Some(root) if root >= ranks => Err(Fault::NoSuchRoot { root, ranks }),
            _ => Ok(()),
        }
    }

    pub fn new(ensemble: &'a Ensemble) -> Result<Self, Fault> {
        let (collective, ranks, sources) =
            (ensemble.collective, ensemble.ranks, ensemble.sources());
        Self::check_call(collective, ranks)?;
        for (rank, sources) in sources.unwrap_or_default().iter().enumerate() {
            if let Some(&peer) = sources.iter().find(|&&peer| peer >= ranks) {
                return Err(Fault::NoSuchNeighbour { rank, peer });
            }
        }
        let blocks_of = |rank| ensemble.blocks(rank);
        let expected = match collective {
            AllReduce | Broadcast { .. } | Reduce { .. } => blocks_of(0).max(1),
            Barrier => 1,
            AllGather | ReduceScatter | Scatter { .. } | Gather { .. } | AllToAll => ranks,
        };
        if let Some(rank) = (0..ranks).find(|&rank| blocks_of(rank) != expected) {
            return Err(Fault::BlockCount { rank, blocks: blocks_of(rank), expected });
        }
        Ok(Self { collective, sources, ranks, blocks: expected })
    }

    /// The output blocks of `rank`.
    pub fn outputs(self, rank: usize) -> Range<usize> {
        match self.collective {
            ReduceScatter | Scatter { .. } => rank..rank + 1,
            Reduce { root } | Gather { root } if rank != root => 0..0,
            _ => 0..self.blocks,
        }
    }

    /// The output blocks that `rank` must write. Those of ranks that are no neighbours are empty.
    pub fn due(self, rank: usize) -> impl Iterator<Item = usize> {
        let (all, listed) = match self.sources {
            None => (self.outputs(rank), &[][..]),
            Some(sources) => (0..0, &sources[rank][..]),
        };
        all.chain(listed.iter().copied())
    }

    /// Whether `rank` has the memory for `block`.
    pub fn has(self, rank: usize, block: Block) -> bool {
        match (block.buffer, self.collective) {
            (Input, AllGather | Gather { .. }) => block.index == rank,
            (Input, Broadcast { root } | Scatter { root }) => rank == root,
            (Output, _) => self.outputs(rank).contains(&block.index),
            // No rank knows the length of a block between two others.
            (Scratch, AllToAll) => false,
            _ => true,
        }
    }

    /// A broadcast's root has one buffer under two names, and it holds input.
    pub fn may_write(self, rank: usize, block: Block) -> bool {
        match block.buffer {
            Input => false,
            Output => self.collective != Broadcast { root: rank },
            Scratch => true,
        }
    }

    /// Whether two ranks' blocks are sure to have the same length.
    pub fn may_move(self, sender: usize, from: Block, receiver: usize, into: Block) -> bool {
        if self.collective != AllToAll {
            return from.index == into.index;
        }
        from == Block { buffer: Input, index: receiver }
            && into == Block { buffer: Output, index: sender }
    }

    /// The ranks whose inputs make up output block `index`.
    pub fn shares(self, index: usize) -> Range<usize> {
        match self.collective {
            AllReduce | Reduce { .. } | ReduceScatter | Barrier => 0..self.ranks,
            Broadcast { root } | Scatter { root } => root..root + 1,
            AllGather | Gather { .. } | AllToAll => index..index + 1,
        }
    }

    /// Whether all ranks get the same reductions, and so must round them alike.
    pub fn needs_same_bits(self) -> bool {
        self.collective == AllReduce
    }

    pub fn check_fold(self, at: Site, Fold { into, operands, .. }: &Fold) -> Result<(), Fault> {
        self.check_span(at, *into)?;
        if let Some(block) = ends(*into).find(|&block| !self.may_write(at.rank, block)) {
            return Err(Fault::InputWritten { at, block });
        }
        if operands.is_empty() {
            return Err(Fault::NoOperands { at });
        }
        operands.iter().try_for_each(|operand| match *operand {
            Operand::Peer(peer) => self.check_peer(at, peer),
            Operand::Local(span) if span.count == into.count => self.check_span(at, span),
            Operand::Local(span) => {
                Err(Fault::SpanMismatch { at, into: into.count, operand: span.count })
            }
        })
    }

    pub fn check_peer(self, at: Site, peer: usize) -> Result<(), Fault> {
        if peer == at.rank || peer >= self.ranks {
            return Err(Fault::NoSuchPeer { at, peer });
        }
        Ok(())
    }

    pub fn check_span(self, at: Site, span: Span) -> Result<(), Fault> {
        let limit = self.blocks;
        let fits = |k: usize| k.saturating_mul(span.stride).saturating_add(span.first) < limit;
        if span.count > limit || !span.count.checked_sub(1).is_none_or(fits) {
            return Err(Fault::OutOfRange { at, span, blocks: limit });
        }
        if span.stride == 0 && span.count > 1 {
            return Err(Fault::NoStride { at, span });
        }
        match ends(span).find(|&block| !self.has(at.rank, block)) {
            Some(block) => Err(Fault::Absent { at, block }),
            None => Ok(()),
        }
    }

    pub fn check_move(self, from: Site, block: Block, at: Site, into: Block) -> Result<(), Fault> {
        if !self.may_move(from.rank, block, at.rank, into) {
            return Err(Fault::WrongBlock { at, into, from, block });
        }
        Ok(())
    }
}

/// A rank has all of a buffer, one block of it or none, so a span's ends stand for all its blocks.
fn ends(span: Span) -> impl Iterator<Item = Block> {
    span.count
        .checked_sub(1)
        .into_iter()
        .flat_map(move |last| [0, last].map(|k| Block::of(span, k)))
}

/// Refuses what a proof has no room for.
pub(super) fn check_size(ranks: usize, blocks: usize) -> Result<(), Fault> {
    if ranks.saturating_mul(blocks) > MAX_BLOCKS {
        return Err(Fault::TooLarge { ranks, blocks });
    }
    Ok(())
}

/// Refuses what would take too long to unroll: a few short spans can name a great many blocks.
pub(super) fn check_length(schedules: &[Schedule]) -> Result<(), Fault> {
    let mut steps = schedules.iter().flat_map(|schedule| {
        // A span that is longer still is out of range, which says more.
        let length = |span: Span| span.count.min(schedule.blocks);
        schedule.rounds.iter().flat_map(move |round| {
            let sent = round.sends().map(move |send| length(send.blocks));
            let folded = round.folds().map(move |fold| length(fold.into) * fold.operands.len());
            sent.chain(folded).chain([1])
        })
    });
    let room = steps.try_fold(MAX_STEPS, usize::checked_sub);
    room.map(drop).ok_or(Fault::TooLong { limit: MAX_STEPS })
}
