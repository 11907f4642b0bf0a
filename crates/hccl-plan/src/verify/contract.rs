//! What each collective gives a schedule, and what it demands.

use std::ops::Range;

use super::{Block, Fault};
use crate::schedule::Buffer::{Input, Output, Scratch};
use crate::schedule::Collective::{self, *};
use crate::schedule::Schedule;

/// The most blocks, over all ranks, that the verifier holds in memory.
const MAX_BLOCKS: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(super) struct Contract {
    collective: Collective,
    pub ranks: usize,
    pub blocks: usize,
}

impl Contract {
    /// Refuses a call for which no schedules should even be asked for.
    pub fn check_call(collective: Collective, ranks: usize) -> Result<(), Fault> {
        match collective.root() {
            _ if ranks == 0 => Err(Fault::NoRanks),
            Some(root) if root >= ranks => Err(Fault::NoSuchRoot { root, ranks }),
            _ => check_size(ranks, ranks),
        }
    }

    pub fn new(collective: Collective, schedules: &[Schedule]) -> Result<Self, Fault> {
        let ranks = schedules.len();
        let expected = match collective {
            AllReduce | Broadcast { .. } | Reduce { .. } => schedules[0].blocks.max(1),
            Barrier => 1,
            AllGather | ReduceScatter | Scatter { .. } | Gather { .. } | AllToAll => ranks,
        };
        if let Some(rank) = schedules.iter().position(|schedule| schedule.blocks != expected) {
            return Err(Fault::BlockCount { rank, blocks: schedules[rank].blocks, expected });
        }
        check_size(ranks, expected)?;
        Ok(Self { collective, ranks, blocks: expected })
    }

    /// Whether `rank` has the memory for `block`.
    pub fn has(self, rank: usize, block: Block) -> bool {
        match (block.buffer, self.collective) {
            (Input, AllGather | Gather { .. }) => block.index == rank,
            (Input, Broadcast { root } | Scatter { root }) => rank == root,
            (Output, ReduceScatter | Scatter { .. }) => block.index == rank,
            (Output, Reduce { root } | Gather { root }) => rank == root,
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
}

fn check_size(ranks: usize, blocks: usize) -> Result<(), Fault> {
    if ranks.saturating_mul(blocks) > MAX_BLOCKS {
        return Err(Fault::TooLarge { ranks, blocks });
    }
    Ok(())
}
