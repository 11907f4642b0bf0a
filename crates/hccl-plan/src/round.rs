//! A round, packed into words.
//!
//! A ring among 32,000 ranks has 64,000 rounds, and touching fresh memory is most of what it costs
//! to make them. Packed, a round of that shape takes 32 bytes and allocates nothing.

use std::{fmt, iter};

use smallvec::SmallVec;

use crate::schedule::{Buffer, Fold, Operand, Send, Span};

/// Transfers that run together. All of them read blocks as they were when the round began, and no
/// fold may read or write a block that another one writes. A transfer of no blocks is left out.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Round {
    /// A send is `SEND` and a span. A fold is `FOLD` or `LAST_FOLD`, a span, and then a span or a
    /// `PEER` for each operand. A span is its first block, and unless that is all, two `EXTENT`s.
    words: SmallVec<[Word; 6]>,
}

/// A kind and a number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Word(u32);

/// The kinds below these are the buffers, in this order.
const BUFFERS: [Buffer; 3] = [Buffer::Input, Buffer::Output, Buffer::Scratch];
const EXTENT: u32 = 3;
const PEER: u32 = 4;
const SEND: u32 = 5;
const FOLD: u32 = 6;
const LAST_FOLD: u32 = 7;

impl Word {
    const NUMBER_BITS: u32 = 29;
    /// A larger number is kept as this one, which the verifier finds just as far out of range.
    const LARGEST: u32 = (1 << Self::NUMBER_BITS) - 1;

    fn new(kind: u32, number: usize) -> Self {
        Self(kind << Self::NUMBER_BITS | number.min(Self::LARGEST as usize) as u32)
    }

    fn kind(self) -> u32 {
        self.0 >> Self::NUMBER_BITS
    }

    fn number(self) -> usize {
        (self.0 & Self::LARGEST) as usize
    }
}

impl Round {
    /// A round that does nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sends `blocks` to rank `to`, which takes them in the order in which they are sent.
    pub fn send(mut self, to: usize, blocks: Span) -> Self {
        self.push_send(to, blocks);
        self
    }

    /// Sends each span to the rank beside it.
    pub fn send_each(mut self, sends: impl IntoIterator<Item = (usize, Span)>) -> Self {
        sends.into_iter().for_each(|(to, blocks)| self.push_send(to, blocks));
        self
    }

    /// Stores what rank `from` sends.
    pub fn recv(self, from: usize, into: Span) -> Self {
        self.reduce(into, [Operand::Peer(from)])
    }

    /// Stores in each span what the rank beside it sends.
    pub fn recv_each(mut self, receives: impl IntoIterator<Item = (usize, Span)>) -> Self {
        for (from, into) in receives {
            self.push_fold(into, [Operand::Peer(from)], false);
        }
        self
    }

    /// Copies blocks within this rank.
    pub fn copy(self, from: Span, into: Span) -> Self {
        self.reduce(into, [Operand::Local(from)])
    }

    /// Puts `blocks` in the output, unless that is where they are.
    pub fn keep(self, blocks: Span) -> Self {
        match blocks.buffer {
            Buffer::Output => self,
            _ => self.copy(blocks, blocks.within(Buffer::Output)),
        }
    }

    /// Stores a partial reduction.
    pub fn reduce(self, into: Span, operands: impl IntoIterator<Item = Operand>) -> Self {
        self.fold(into, operands, false)
    }

    /// Stores `operands` reduced from left to right and rounded once. It `completes` if that brings
    /// in the last rank's share, which is where an average divides.
    pub fn fold(
        mut self,
        into: Span,
        operands: impl IntoIterator<Item = Operand>,
        completes: bool,
    ) -> Self {
        self.push_fold(into, operands, completes);
        self
    }

    pub(crate) fn push_send(&mut self, to: usize, blocks: Span) {
        if blocks.count > 0 {
            self.words.push(Word::new(SEND, to));
            self.push_span(blocks);
        }
    }

    pub(crate) fn push_fold(
        &mut self,
        into: Span,
        operands: impl IntoIterator<Item = Operand>,
        completes: bool,
    ) {
        if into.count == 0 {
            return;
        }
        self.words.push(Word::new(if completes { LAST_FOLD } else { FOLD }, 0));
        self.push_span(into);
        for operand in operands {
            match operand {
                Operand::Local(span) => self.push_span(span),
                Operand::Peer(peer) => self.words.push(Word::new(PEER, peer)),
            }
        }
    }

    #[inline]
    fn push_span(&mut self, Span { buffer, first, count, stride }: Span) {
        self.words.push(Word::new(buffer as u32, first));
        if count != 1 {
            self.words.extend_from_slice(&[count, stride].map(|number| Word::new(EXTENT, number)));
        }
    }

    /// Adds what `other` does, to the blocks that lie `offset` further on.
    pub(crate) fn push_shifted(&mut self, other: &Self, offset: usize) {
        self.words.extend(other.words.iter().map(|&word| match word.kind() {
            buffer @ ..EXTENT => Word::new(buffer, word.number() + offset),
            _ => word,
        }));
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.words.is_empty()
    }

    /// Its sends and its operands, and 1 for itself: a measure of the work to play it.
    pub(crate) fn size(&self) -> usize {
        let count = |is_counted: fn(u32) -> bool| {
            self.words.iter().filter(|word| is_counted(word.kind())).count()
        };
        1 + count(|kind| kind < EXTENT || kind == PEER) - count(|kind| kind >= FOLD)
    }

    /// Its sends, in order. For the executor: users of `hccl` only build rounds.
    #[doc(hidden)]
    pub fn sends(&self) -> impl Iterator<Item = Send> {
        let sends = self.transfers().filter(|(head, _)| head.kind() == SEND);
        sends.map(|(head, mut rest)| Send { to: head.number(), blocks: take_span(&mut rest) })
    }

    /// Its folds, in order.
    #[doc(hidden)]
    pub fn folds(&self) -> impl Iterator<Item = Fold> {
        self.transfers().filter(|(head, _)| head.kind() != SEND).map(|(head, mut rest)| {
            let into = take_span(&mut rest);
            let operands = iter::from_fn(|| match rest.first()?.kind() {
                PEER => rest.split_off_first().map(|peer| Operand::Peer(peer.number())),
                _ => Some(Operand::Local(take_span(&mut rest))),
            });
            Fold { into, operands: operands.collect(), completes: head.kind() == LAST_FOLD }
        })
    }

    /// Each send's or fold's first word, and the rest of them.
    fn transfers(&self) -> impl Iterator<Item = (Word, &[Word])> {
        self.words.chunk_by(|_, next| next.kind() < SEND).map(|words| (words[0], &words[1..]))
    }
}

fn take_span(words: &mut &[Word]) -> Span {
    let first = words[0];
    let (count, stride, rest) = match &words[1..] {
        [count, stride, rest @ ..] if count.kind() == EXTENT => {
            (count.number(), stride.number(), rest)
        }
        rest => (1, 1, rest),
    };
    *words = rest;
    Span { buffer: BUFFERS[first.kind() as usize], first: first.number(), count, stride }
}

impl fmt::Debug for Round {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.sends()).entries(self.folds()).finish()
    }
}

/// A round's transfers, unpacked.
#[derive(Clone, Debug, Default)]
pub struct Transfers {
    /// What the rank gives.
    pub sends: Vec<Send>,
    /// What it writes.
    pub folds: Vec<Fold>,
}

impl Transfers {
    /// Replaces these with `round`'s, in the same memory.
    pub fn unpack(&mut self, round: &Round) {
        self.sends.clear();
        self.sends.extend(round.sends());
        self.folds.clear();
        self.folds.extend(round.folds());
    }

    /// Changes `round` through its transfers.
    pub fn edit(round: &mut Round, change: impl FnOnce(&mut Self)) {
        let mut transfers = Self::default();
        transfers.unpack(&std::mem::take(round));
        change(&mut transfers);
        transfers.sends.into_iter().for_each(|Send { to, blocks }| round.push_send(to, blocks));
        for Fold { into, operands, completes } in transfers.folds {
            round.push_fold(into, operands, completes);
        }
    }
}
