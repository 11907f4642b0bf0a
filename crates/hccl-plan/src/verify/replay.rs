//! Runs events on expressions, and judges the outputs.

use super::expression::{Expression, Expressions};
use super::unroll::{Action, Event, EventId, Source};
use super::{Block, Contract, Fault, Proof, Site};
use crate::schedule::Buffer;

pub(super) fn replay(
    contract: Contract<'_>,
    events: &[Event],
    order: &[EventId],
    in_place: bool,
) -> Result<Proof, Fault> {
    let mut machine = Machine::new(contract, events.len(), in_place);
    for &id in order {
        let Event { at, action, .. } = &events[id];
        match action {
            Action::Begin { sends } => machine.begin(id, *at, sends)?,
            Action::Fold { into, sources, completes } => {
                machine.fold(*at, *into, sources, *completes)?;
            }
            Action::End => {}
        }
    }
    machine.judge()
}

/// One block of memory, and the last rounds in which folds used it.
#[derive(Clone, Copy, Default)]
struct Cell {
    value: Option<Expression>,
    read_in: Option<usize>,
    written_in: Option<usize>,
}

struct Machine<'a> {
    contract: Contract<'a>,
    in_place: bool,
    expressions: Expressions,
    /// The three buffers' cells, by rank and then by block.
    memory: Vec<[Cell; 3]>,
    /// What each round sends, by the event that begins it.
    sent: Vec<Vec<Expression>>,
}

impl<'a> Machine<'a> {
    fn new(contract: Contract<'a>, events: usize, in_place: bool) -> Self {
        let mut machine = Self {
            contract,
            in_place,
            expressions: Expressions::new(contract.ranks),
            memory: vec![Default::default(); contract.ranks * contract.blocks],
            sent: vec![Vec::new(); events],
        };
        for (rank, block) in inputs(contract) {
            machine.cell(rank, block).value = Some(Expression::input_of(rank));
        }
        machine
    }

    fn cell(&mut self, rank: usize, block: Block) -> &mut Cell {
        let [input, output, scratch] = &mut self.memory[rank * self.contract.blocks + block.index];
        match block.buffer {
            Buffer::Input => input,
            Buffer::Output if self.in_place => input,
            Buffer::Output => output,
            Buffer::Scratch => scratch,
        }
    }

    fn read(&mut self, at: Site, block: Block) -> Result<Expression, Fault> {
        let cell = self.cell(at.rank, block);
        if cell.written_in == Some(at.round) {
            return Err(Fault::Conflict { at, block });
        }
        let value = cell.value.ok_or(Fault::Undefined { at, block })?;
        // Such a read differs in place, and two of them could cancel out only while all ranks are.
        if block.buffer == Buffer::Input && value != Expression::input_of(at.rank) {
            return Err(Fault::Overwritten { at, block });
        }
        Ok(value)
    }

    fn write(&mut self, at: Site, block: Block, value: Expression) -> Result<(), Fault> {
        let cell = self.cell(at.rank, block);
        if [cell.read_in, cell.written_in].contains(&Some(at.round)) {
            return Err(Fault::Conflict { at, block });
        }
        (cell.value, cell.written_in) = (Some(value), Some(at.round));
        Ok(())
    }

    fn begin(&mut self, id: EventId, at: Site, sends: &[Block]) -> Result<(), Fault> {
        self.sent[id] =
            sends.iter().map(|&block| self.read(at, block)).collect::<Result<_, _>>()?;
        Ok(())
    }

    fn fold(
        &mut self,
        at: Site,
        block: Block,
        sources: &[Source],
        completes: bool,
    ) -> Result<(), Fault> {
        let operand = |source: &Source| match *source {
            Source::Local(block) => self.read(at, block),
            Source::Sent { begin, nth } => Ok(self.sent[begin][nth]),
        };
        let operands: Vec<_> = sources.iter().map(operand).collect::<Result<_, _>>()?;
        let counted_twice = |share| Fault::CountedTwice { at, block, share };
        let value = self.expressions.fold(&operands).map_err(counted_twice)?;
        let full = self.expressions.count_shares(value) == self.contract.ranks;
        let expected = full && operands.len() > 1;
        if completes != expected {
            return Err(Fault::Completes { at, block, expected });
        }
        self.write(at, block, value)?;
        // Noted after the write, since a fold may overwrite its own operand.
        for source in sources {
            if let Source::Local(operand) = *source {
                self.cell(at.rank, operand).read_in = Some(at.round);
            }
        }
        Ok(())
    }

    /// No output can hold a share too many: a reduction wants them all, and elsewhere only one
    /// rank's input can reach a block.
    fn judge(mut self) -> Result<Proof, Fault> {
        let contract = self.contract;
        let inputs: Vec<_> = (0..contract.ranks).map(Expression::input_of).collect();
        let in_rank_order = self.expressions.fold(&inputs);
        let mut strict = true;
        let due = |rank| contract.due(rank).map(move |index| (rank, index));
        for (rank, index) in (0..contract.ranks).flat_map(due) {
            let block = Block { buffer: Buffer::Output, index };
            let value = self.cell(rank, block).value.ok_or(Fault::NeverWritten { rank, block })?;
            let shares = contract.shares(block.index);
            if let Some(share) = shares.clone().find(|&of| !self.expressions.holds(value, of)) {
                return Err(Fault::MissingShare { rank, block, share });
            }
            if contract.needs_same_bits() && self.cell(0, block).value != Some(value) {
                return Err(Fault::DifferentBits { rank, block });
            }
            strict &= shares.len() == 1 || in_rank_order == Ok(value);
        }
        Ok(Proof { strict })
    }
}

/// Every rank's input blocks.
fn inputs(contract: Contract<'_>) -> impl Iterator<Item = (usize, Block)> {
    let buffer = Buffer::Input;
    let blocks = move |rank| (0..contract.blocks).map(move |index| (rank, Block { buffer, index }));
    (0..contract.ranks).flat_map(blocks).filter(move |&(rank, block)| contract.has(rank, block))
}
