//! Steps through one rank's folds as their messages come in, whole spans at a time.

use std::collections::VecDeque;

use crate::round::Transfers;
use crate::schedule::{Operand, Round, Span};

/// Blocks that a peer has sent, with whatever the caller attaches to them.
#[derive(Clone, Copy)]
pub(crate) struct Letter<Cargo> {
    pub from: usize,
    /// Those not yet taken, as the sender names them.
    pub blocks: Span,
    pub taken: usize,
    pub cargo: Cargo,
}

/// One operand of a piece of a fold.
#[derive(Clone, Copy)]
pub(crate) enum Source<Cargo> {
    Local(Span),
    Sent(Letter<Cargo>),
}

pub(crate) enum Next {
    /// As many blocks of a fold as every operand has ready.
    Piece {
        into: Span,
        completes: bool,
    },
    Waiting,
    FoldsDone,
}

/// Takes a round's folds in order, which asks more than the executor does and so hides no deadlock.
pub(crate) struct Player<Cargo> {
    pub round: Transfers,
    /// The peer that the current fold lacks a message from.
    pub awaited: Option<usize>,
    inbox: VecDeque<Letter<Cargo>>,
    fold: usize,
    blocks_done: usize,
    operands_ready: usize,
}

impl<Cargo: Copy> Player<Cargo> {
    pub fn new() -> Self {
        let (round, inbox) = (Transfers::default(), VecDeque::new());
        Self { round, awaited: None, inbox, fold: 0, blocks_done: 0, operands_ready: 0 }
    }

    pub fn begin(&mut self, round: &Round) {
        self.round.unpack(round);
        self.fold = 0;
    }

    /// Tells whether this is the letter that the player waits for.
    pub fn deliver(&mut self, from: usize, blocks: Span, cargo: Cargo) -> bool {
        self.inbox.push_back(Letter { from, blocks, taken: 0, cargo });
        self.awaited.take_if(|peer| *peer == from).is_some()
    }

    pub fn letter_from(&self, peer: usize) -> Option<&Letter<Cargo>> {
        self.inbox.iter().find(|letter| letter.from == peer)
    }

    /// What the current fold has still to write.
    pub fn unwritten(&self) -> Span {
        self.round.folds[self.fold].into.after(self.blocks_done)
    }

    /// Leaves a piece's operands in `sources`. No fold may name a peer twice.
    pub fn next(&mut self, sources: &mut Vec<Source<Cargo>>) -> Next {
        let Some(fold) = self.round.folds.get(self.fold) else { return Next::FoldsDone };
        for operand in &fold.operands[self.operands_ready..] {
            if let Operand::Peer(peer) = *operand
                && self.letter_from(peer).is_none()
            {
                self.awaited = Some(peer);
                return Next::Waiting;
            }
            self.operands_ready += 1;
        }
        let mut into = self.unwritten();
        sources.clear();
        for operand in &fold.operands {
            sources.extend(match *operand {
                Operand::Local(span) => Some(Source::Local(span.after(self.blocks_done))),
                Operand::Peer(peer) => self.letter_from(peer).map(|&letter| {
                    into.count = into.count.min(letter.blocks.count);
                    Source::Sent(letter)
                }),
            });
        }
        for source in sources {
            match source {
                Source::Local(span) => span.count = into.count,
                Source::Sent(letter) => {
                    letter.blocks.count = into.count;
                    take(&mut self.inbox, letter.from, into.count);
                }
            }
        }
        (self.blocks_done, self.operands_ready) = (self.blocks_done + into.count, 0);
        if self.blocks_done == fold.into.count {
            (self.fold, self.blocks_done) = (self.fold + 1, 0);
        }
        Next::Piece { into, completes: fold.completes }
    }
}

fn take<Cargo>(inbox: &mut VecDeque<Letter<Cargo>>, from: usize, count: usize) {
    let Some(position) = inbox.iter().position(|letter| letter.from == from) else { return };
    let letter = &mut inbox[position];
    if count < letter.blocks.count {
        (letter.blocks, letter.taken) = (letter.blocks.after(count), letter.taken + count);
    } else {
        inbox.remove(position);
    }
}
