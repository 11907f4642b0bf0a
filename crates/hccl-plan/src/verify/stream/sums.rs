//! The ledger of a window of blocks, in which each rank's input is a hash and every fold adds.

use super::cells::{Cells, Spare, Values};
use super::window::{Part, Window};
use super::{Ledger, Receipt};
use crate::dice;
use crate::player::Source;
use crate::schedule::Buffer::{self, Input, Output, Scratch};
use crate::schedule::Span;
use crate::verify::{Block, Contract, Counterexample, Fault, Site};

/// The low bits of a sum count its inputs, so only a block that was never written is zero.
const COUNT_MASK: u64 = (1 << 24) - 1;
const UNDEFINED: u64 = 0;

/// A hash, over a count of one. Where each block has a single source, all ranks may have the same.
fn input_of(contract: Contract<'_>, rank: usize) -> u64 {
    let seed = if contract.shares(0).len() > 1 { rank } else { 0 };
    dice::roll(seed as u64) & !COUNT_MASK | 1
}

/// One operand of a fold, whose blocks have the numbers of those that the fold writes.
#[derive(Clone, Copy)]
pub(super) enum Term {
    Local(Buffer),
    /// All but the first `taken` blocks of a send of that rank's current round.
    Sent {
        from: u32,
        number: u32,
        taken: u32,
    },
}

impl From<&Source<Receipt>> for Term {
    fn from(source: &Source<Receipt>) -> Self {
        match source {
            Source::Local(span) => Self::Local(span.buffer),
            Source::Sent(letter) => Self::Sent {
                from: letter.from as u32,
                number: letter.cargo.number as u32,
                taken: letter.taken as u32,
            },
        }
    }
}

/// A send's part in the window, as it was when the round began.
#[derive(Clone, Copy)]
enum Sent {
    Same(u64),
    /// In `sent_sums`, from `start` on. The rest is as in its [`Part`].
    Each {
        start: usize,
        skipped: u32,
        period: u32,
    },
}

#[derive(Clone, Default)]
struct Memory {
    output: Cells,
    scratch: Cells,
    /// The latest round that sent blocks of the window, and its sends by their numbers.
    round: usize,
    sent: Vec<Sent>,
    sent_sums: Vec<u64>,
}

pub(super) struct Sums<'a> {
    contract: Contract<'a>,
    pub window: Window,
    width: usize,
    ranks: Vec<Memory>,
    spare: Spare,
    /// The sums of the fold in progress, once they differ.
    totals: Vec<u64>,
}

impl<'a> Sums<'a> {
    pub fn new(contract: Contract<'a>) -> Self {
        let (ranks, window) = (vec![Memory::default(); contract.ranks], Window::Adjacent(0..0));
        Self { contract, window, width: 0, ranks, spare: Spare::new(), totals: Vec::new() }
    }

    pub fn restart(&mut self, window: Window) {
        for (rank, memory) in self.ranks.iter_mut().enumerate() {
            // A broadcast's root has its input in its output.
            let is_input = !self.contract.may_write(rank, Block { buffer: Output, index: 0 });
            let output = if is_input { input_of(self.contract, rank) } else { UNDEFINED };
            memory.output.fill(output, &mut self.spare);
            memory.scratch.fill(UNDEFINED, &mut self.spare);
            memory.round = usize::MAX;
        }
        (self.width, self.window) = (window.len(), window);
    }

    pub fn send_part(&mut self, at: Site, number: usize, part: Part) -> Result<(), Counterexample> {
        let Memory { output, scratch, round, sent, sent_sums } = &mut self.ranks[at.rank];
        if std::mem::replace(round, at.round) != at.round {
            sent.clear();
            sent_sums.clear();
        }
        sent.resize(number, Sent::Same(UNDEFINED));
        sent.push(match read(self.contract, at, [output, scratch], part.blocks.buffer, part)? {
            Values::Same(sum) => Sent::Same(sum),
            Values::Each { sums, stride } => {
                let start = sent_sums.len();
                sent_sums.extend(sums.iter().step_by(stride));
                Sent::Each { start, skipped: part.skipped as u32, period: part.period as u32 }
            }
        });
        Ok(())
    }

    pub fn fold_part(
        &mut self,
        at: Site,
        into: Part,
        terms: impl ExactSizeIterator<Item = Term>,
        completes: bool,
    ) -> Result<(), Counterexample> {
        let (adds, mut same) = (terms.len() > 1, 0_u64);
        self.totals.clear();
        for term in terms {
            let values = match term {
                Term::Local(buffer) => {
                    let Memory { output, scratch, .. } = &self.ranks[at.rank];
                    read(self.contract, at, [output, scratch], buffer, into)?
                }
                Term::Sent { from, number, taken } => {
                    self.ranks[from as usize].sent(number as usize, taken as usize + into.skipped)
                }
            };
            match values {
                Values::Same(sum) => same = same.wrapping_add(sum),
                Values::Each { sums, stride } => {
                    self.totals.resize(into.cells.count, 0);
                    let pairs = self.totals.iter_mut().zip(sums.iter().step_by(stride));
                    pairs.for_each(|(sum, more)| *sum = sum.wrapping_add(*more));
                }
            }
        }
        self.totals.iter_mut().for_each(|sum| *sum = sum.wrapping_add(same));
        let totals = match &self.totals[..] {
            [] => Values::Same(same),
            sums => Values::Each { sums, stride: 1 },
        };
        let is_last = |sum: u64| adds && sum & COUNT_MASK >= self.contract.ranks as u64;
        if let Some((k, _)) = totals.position(|sum| is_last(sum) != completes) {
            let block = Block::of(into.blocks, k);
            return Err(Fault::Completes { at, block, expected: !completes }.into());
        }
        let Memory { output, scratch, .. } = &mut self.ranks[at.rank];
        let cells = if into.blocks.buffer == Scratch { scratch } else { output };
        cells.write(into.cells, totals, self.width, &mut self.spare);
        Ok(())
    }

    pub fn judge(&self) -> Result<(), Fault> {
        let inputs = self.contract.shares(0).map(|rank| input_of(self.contract, rank));
        let expected = inputs.fold(0, u64::wrapping_add);
        for (rank, memory) in self.ranks.iter().enumerate() {
            let outputs = Some(self.contract.outputs(rank)).filter(|range| !range.is_empty());
            let Some(part) = outputs.and_then(|range| self.window.clip(Output.blocks(range)))
            else {
                continue;
            };
            if let Some((k, sum)) = memory.output.read(part.cells).position(|sum| sum != expected) {
                let block = Block::of(part.blocks, k);
                return Err(match sum {
                    UNDEFINED => Fault::NeverWritten { rank, block },
                    _ => Fault::WrongSum { rank, block },
                });
            }
        }
        Ok(())
    }
}

impl Memory {
    /// The window's sums in one of its sends, from that span's `k`th block on.
    fn sent(&self, number: usize, k: usize) -> Values<'_> {
        match self.sent.get(number).copied().unwrap_or(Sent::Same(UNDEFINED)) {
            Sent::Same(sum) => Values::Same(sum),
            Sent::Each { start, skipped, period } => {
                let first = start + k.saturating_sub(skipped as usize) / period as usize;
                Values::Each { sums: self.sent_sums.get(first..).unwrap_or_default(), stride: 1 }
            }
        }
    }
}

/// The sums of `part`'s blocks in one of a rank's buffers.
fn read<'a>(
    contract: Contract<'_>,
    at: Site,
    [output, scratch]: [&'a Cells; 2],
    buffer: Buffer,
    part: Part,
) -> Result<Values<'a>, Counterexample> {
    let values = if buffer == Scratch { scratch } else { output }.read(part.cells);
    let block = |k| Block::of(part.blocks.within(buffer), k);
    if buffer != Input {
        return match values.position(|sum| sum == UNDEFINED) {
            Some((k, _)) => Err(Fault::Undefined { at, block: block(k) }.into()),
            None => Ok(values),
        };
    }
    // In place, an input lasts until its output is written. If none is read after that, a call
    // gives the same results either way.
    let own = input_of(contract, at.rank);
    if let Some((k, _)) = values.position(|sum| sum != UNDEFINED && sum != own) {
        let fault = Fault::Overwritten { at, block: block(k) };
        return Err(Counterexample { fault, in_place: true });
    }
    Ok(Values::Same(own))
}

impl Ledger for Sums<'_> {
    fn send(&mut self, at: Site, number: usize, blocks: Span) -> Result<(), Counterexample> {
        self.window.clip(blocks).map_or(Ok(()), |part| self.send_part(at, number, part))
    }

    fn fold(
        &mut self,
        at: Site,
        into: Span,
        sources: &[Source<Receipt>],
        completes: bool,
    ) -> Result<(), Counterexample> {
        let Some(into) = self.window.clip(into) else { return Ok(()) };
        self.fold_part(at, into, sources.iter().map(Term::from), completes)
    }
}
