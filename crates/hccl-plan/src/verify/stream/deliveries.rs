//! The ledger of an all-to-all. Its blocks travel directly, so it is enough to know which have come.

use super::{Ledger, Receipt};
use crate::player::Source;
use crate::schedule::{Buffer, Span};
use crate::verify::{Block, Contract, Counterexample, Fault, Site};

pub(super) struct Deliveries {
    ranks: usize,
    /// A bit for each output block of each rank.
    written: Vec<u64>,
}

impl Deliveries {
    pub fn new(contract: Contract<'_>) -> Self {
        Self {
            ranks: contract.ranks,
            written: vec![0; (contract.ranks * contract.ranks).div_ceil(64)],
        }
    }

    /// A block's word and bit.
    fn position(&self, rank: usize, index: usize) -> (usize, u64) {
        let number = rank * self.ranks + index;
        (number / 64, 1 << (number % 64))
    }

    fn is_written(&self, rank: usize, index: usize) -> bool {
        let (word, bit) = self.position(rank, index);
        self.written[word] & bit != 0
    }

    pub fn judge(&self, contract: Contract<'_>) -> Result<(), Fault> {
        for rank in 0..self.ranks {
            if let Some(index) = contract.due(rank).find(|&index| !self.is_written(rank, index)) {
                return Err(Fault::NeverWritten {
                    rank,
                    block: Block { buffer: Buffer::Output, index },
                });
            }
        }
        Ok(())
    }
}

impl Ledger for Deliveries {
    fn send(&mut self, at: Site, _: usize, blocks: Span) -> Result<(), Counterexample> {
        let block = Block::of(blocks, 0);
        if block.buffer == Buffer::Input && self.is_written(at.rank, block.index) {
            return Err(Counterexample { fault: Fault::Overwritten { at, block }, in_place: true });
        }
        Ok(())
    }

    fn fold(
        &mut self,
        at: Site,
        into: Span,
        sources: &[Source<Receipt>],
        completes: bool,
    ) -> Result<(), Counterexample> {
        let block = Block::of(into, 0);
        if sources.len() > 1 {
            return Err(Fault::CountedTwice { at, block, share: block.index }.into());
        }
        if completes {
            return Err(Fault::Completes { at, block, expected: false }.into());
        }
        let (word, bit) = self.position(at.rank, block.index);
        self.written[word] |= bit;
        Ok(())
    }
}
