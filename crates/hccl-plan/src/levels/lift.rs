//! From a team's flat schedule to real ranks and blocks.

use smallvec::SmallVec;

use crate::schedule::{Buffer, Operand, Round, Span};

/// Block numbers in order, gathered into few spans. Their buffer means nothing.
#[derive(Default)]
pub(super) struct Lot(SmallVec<[Span; 2]>);

impl Lot {
    pub fn add(&mut self, block: usize) {
        self.add_every(block, 1, 1);
    }

    pub fn add_every(&mut self, first: usize, stride: usize, count: usize) {
        if let Some(last) = self.0.last_mut().filter(|last| last.first < first) {
            let step = if last.count == 1 { first - last.first } else { last.stride };
            if last.first + last.count * step == first && (count == 1 || stride == step) {
                (last.count, last.stride) = (last.count + count, step);
                return;
            }
        }
        self.0.push(Span { buffer: Buffer::Input, first, count, stride });
    }
}

/// The real buffers that play a flat schedule's three.
#[derive(Clone, Copy)]
pub(super) struct Roles {
    pub input: Buffer,
    pub scratch: Buffer,
    pub output: Buffer,
    /// Whether the team's total is that of all ranks.
    pub completes: bool,
}

impl Roles {
    /// For a team that only moves data, which starts in `input`.
    pub fn spreading(input: Buffer) -> Self {
        Self { input, scratch: Buffer::Scratch, output: Buffer::Output, completes: false }
    }

    /// For a team below the top, whose results are still partial.
    pub fn partial(input: Buffer, partials: Buffer) -> Self {
        Self { input, scratch: partials, output: partials, completes: false }
    }

    fn of(self, buffer: Buffer) -> Buffer {
        match buffer {
            Buffer::Input => self.input,
            Buffer::Scratch => self.scratch,
            Buffer::Output => self.output,
        }
    }
}

impl Round {
    /// Adds what `flat` does, with `member` giving each seat's rank and `lot` each span's blocks.
    pub(super) fn lift(
        &mut self,
        flat: &Round,
        roles: Roles,
        member: impl Fn(usize) -> usize,
        lot: impl Fn(Span, &mut Lot),
    ) {
        let real = |span: Span| {
            let mut blocks = Lot::default();
            lot(span, &mut blocks);
            blocks.0.into_iter().map(move |blocks| blocks.within(roles.of(span.buffer)))
        };
        for send in flat.sends() {
            let to = member(send.to);
            real(send.blocks).for_each(|blocks| self.push_send(to, blocks));
        }
        for fold in flat.folds() {
            if let [Operand::Local(from)] = fold.operands[..]
                && roles.of(from.buffer) == roles.of(fold.into.buffer)
            {
                continue;
            }
            for into in real(fold.into) {
                let operands = fold.operands.iter().map(|operand| match *operand {
                    Operand::Local(own) => Operand::Local(into.within(roles.of(own.buffer))),
                    Operand::Peer(seat) => Operand::Peer(member(seat)),
                });
                self.push_fold(into, operands, fold.completes && roles.completes);
            }
        }
    }
}
