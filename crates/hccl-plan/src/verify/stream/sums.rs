//! The ledger of a window of blocks, in which each rank's input is a hash and every fold adds.

use std::ops::Range;

use super::{Ledger, Receipt};
use crate::dice;
use crate::player::Source;
use crate::schedule::Buffer::{Input, Output, Scratch};
use crate::schedule::{Send, Span};
use crate::verify::{Block, Contract, Counterexample, Fault, Site};

/// The low bits of a sum count its inputs, so only a block that was never written is zero.
const COUNT_MASK: u64 = (1 << 24) - 1;
const UNDEFINED: u64 = 0;

/// A hash, over a count of one.
fn input_of(rank: usize) -> u64 {
    dice::roll(rank as u64) & !COUNT_MASK | 1
}

/// A rank's cells in the window. A buffer stays empty until it is written.
#[derive(Clone, Default)]
struct Memory {
    output: Vec<u64>,
    scratch: Vec<u64>,
    /// What its current round sends, as it was when the round began.
    sent: Vec<u64>,
}

pub(super) struct Sums<'a> {
    contract: Contract<'a>,
    window: Range<usize>,
    ranks: Vec<Memory>,
    /// The sums of the fold in progress, and its latest local operand.
    totals: Vec<u64>,
    operand: Vec<u64>,
}

impl<'a> Sums<'a> {
    pub fn new(contract: Contract<'a>) -> Self {
        let ranks = vec![Memory::default(); contract.ranks];
        Self { contract, window: 0..0, ranks, totals: Vec::new(), operand: Vec::new() }
    }

    pub fn restart(&mut self, window: Range<usize>) {
        for (rank, memory) in self.ranks.iter_mut().enumerate() {
            memory.output.clear();
            memory.scratch.clear();
            // A broadcast's root has its input in its output.
            if !self.contract.may_write(rank, Block { buffer: Output, index: 0 }) {
                memory.output.resize(window.len(), input_of(rank));
            }
        }
        self.window = window;
    }

    /// The part of `span` that is in the window, and how many of its blocks come before that.
    fn clip(&self, span: Span) -> Option<(Span, usize)> {
        if span.first >= self.window.end || span.nth(span.count - 1) < self.window.start {
            return None;
        }
        if span.count == 1 {
            return Some((span, 0));
        }
        let stride = span.stride.max(1);
        let before =
            |bound: usize| bound.saturating_sub(span.first).div_ceil(stride).min(span.count);
        let (skipped, end) = (before(self.window.start), before(self.window.end));
        (skipped < end)
            .then(|| (Span { count: end - skipped, stride, ..span.after(skipped) }, skipped))
    }

    /// Copies blocks of the window to `self.operand`.
    fn read(&mut self, at: Site, span: Span) -> Result<(), Counterexample> {
        let (memory, own) = (&self.ranks[at.rank], input_of(at.rank));
        let cells = if span.buffer == Scratch { &memory.scratch } else { &memory.output };
        let first = span.first - self.window.start;
        self.operand.clear();
        if cells.is_empty() {
            self.operand.resize(span.count, UNDEFINED);
        } else {
            self.operand.extend((0..span.count).map(|k| cells[first + k * span.stride]));
        }
        if span.buffer != Input {
            return match self.operand.iter().position(|&sum| sum == UNDEFINED) {
                Some(k) => Err(Fault::Undefined { at, block: Block::of(span, k) }.into()),
                None => Ok(()),
            };
        }
        // In place, an input lasts until its output is written. If none is read after that, a call
        // gives the same results either way.
        if let Some(k) = self.operand.iter().position(|&sum| sum != UNDEFINED && sum != own) {
            let fault = Fault::Overwritten { at, block: Block::of(span, k) };
            return Err(Counterexample { fault, in_place: true });
        }
        self.operand.fill(own);
        Ok(())
    }

    fn write(&mut self, rank: usize, into: Span) {
        let memory = &mut self.ranks[rank];
        let cells = if into.buffer == Scratch { &mut memory.scratch } else { &mut memory.output };
        cells.resize(self.window.len(), UNDEFINED);
        let first = into.first - self.window.start;
        self.totals.iter().enumerate().for_each(|(k, &sum)| cells[first + k * into.stride] = sum);
    }

    pub fn judge(&self) -> Result<(), Fault> {
        let total = (0..self.contract.ranks).map(input_of).fold(0, u64::wrapping_add);
        let expected = self.window.clone().map(|index| match self.contract.shares(index) {
            shares if shares.len() == 1 => input_of(shares.start),
            _ => total,
        });
        let expected: Vec<_> = expected.collect();
        for (rank, memory) in
            self.ranks.iter().enumerate().filter(|(_, memory)| memory.output != expected)
        {
            let outputs = self.contract.outputs(rank);
            for index in outputs.start.max(self.window.start)..outputs.end.min(self.window.end) {
                let (block, cell) = (Block { buffer: Output, index }, index - self.window.start);
                match memory.output.get(cell).copied().unwrap_or(UNDEFINED) {
                    UNDEFINED => return Err(Fault::NeverWritten { rank, block }),
                    sum if sum != expected[cell] => return Err(Fault::WrongSum { rank, block }),
                    _ => {}
                }
            }
        }
        Ok(())
    }
}

impl Ledger for Sums<'_> {
    fn begin(&mut self, rank: usize) {
        self.ranks[rank].sent.clear();
    }

    /// The receipt is where the span's first block would be in `sent`, were it in the window.
    fn send(&mut self, at: Site, send: Send) -> Result<usize, Counterexample> {
        let Some((blocks, skipped)) = self.clip(send.blocks) else { return Ok(0) };
        self.read(at, blocks)?;
        let sent = &mut self.ranks[at.rank].sent;
        let receipt = sent.len().wrapping_sub(skipped);
        sent.extend_from_slice(&self.operand);
        Ok(receipt)
    }

    fn fold(
        &mut self,
        at: Site,
        into: Span,
        sources: &[Source<Receipt>],
        completes: bool,
    ) -> Result<(), Counterexample> {
        let Some((into, skipped)) = self.clip(into) else { return Ok(()) };
        self.totals.clear();
        self.totals.resize(into.count, 0);
        for source in sources {
            let operand = match *source {
                Source::Local(span) => {
                    self.read(at, into.within(span.buffer)).map(|()| &self.operand[..])?
                }
                Source::Sent(letter) => {
                    &self.ranks[letter.from].sent
                        [letter.cargo.number.wrapping_add(letter.taken + skipped)..]
                }
            };
            self.totals
                .iter_mut()
                .zip(operand)
                .for_each(|(sum, more)| *sum = sum.wrapping_add(*more));
        }
        let is_last =
            |sum: &u64| sources.len() > 1 && sum & COUNT_MASK >= self.contract.ranks as u64;
        if let Some(k) = self.totals.iter().position(|sum| is_last(sum) != completes) {
            return Err(
                Fault::Completes { at, block: Block::of(into, k), expected: !completes }.into()
            );
        }
        self.write(at.rank, into);
        Ok(())
    }
}
