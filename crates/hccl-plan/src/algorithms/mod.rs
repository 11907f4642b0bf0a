//! The algorithms, and the few words that they share.
//!
//! Phases compose through their [`Buffer`] arguments, which say where the previous phase left the
//! data or where the next one expects it.

mod cube;
pub(crate) mod mesh;
pub(crate) mod rhd;
pub(crate) mod ring;
#[cfg(test)]
mod tests;
mod tree;

use crate::schedule::{Buffer, Operand, Round, Schedule, Span};

/// How a collective that may choose its blocks cuts the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cut {
    /// One block: the fewest steps.
    Whole,
    /// About a block for each rank: the fewest bytes.
    Split,
}

/// The rank that a schedule is for, among `ranks` that stand in a circle.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Seat {
    pub rank: usize,
    pub ranks: usize,
}

impl Seat {
    fn ahead(self, hops: usize) -> usize {
        (self.rank + hops) % self.ranks
    }

    fn behind(self, hops: usize) -> usize {
        self.ahead(self.ranks - hops)
    }

    fn hops_from(self, origin: usize) -> usize {
        self.behind(origin)
    }

    /// The other ranks, starting with the next, so that no two ranks begin with the same peer.
    fn others(self) -> impl Iterator<Item = usize> {
        (1..self.ranks).map(move |hops| self.ahead(hops))
    }

    /// Where a rooted collective collects blocks: only the root has an output.
    fn collects_in(self, root: usize) -> Buffer {
        if self.rank == root { Buffer::Output } else { Buffer::Scratch }
    }

    /// A schedule over one block for each rank.
    fn split(self, rounds: impl IntoIterator<Item = Round>) -> Schedule {
        cut_into(self.ranks, rounds)
    }
}

/// A schedule over a single block.
fn whole(rounds: impl IntoIterator<Item = Round>) -> Schedule {
    cut_into(1, rounds)
}

/// Drops empty spans and idle rounds, so that algorithms need no cases for leaves and ends.
fn cut_into(blocks: usize, rounds: impl IntoIterator<Item = Round>) -> Schedule {
    let mut rounds: Vec<Round> = rounds.into_iter().collect();
    rounds.retain_mut(|round| {
        round.sends.retain(|send| send.blocks.count > 0);
        round.folds.retain(|fold| fold.into.count > 0);
        !(round.sends.is_empty() && round.folds.is_empty())
    });
    Schedule { blocks, rounds }
}

impl Round {
    fn send_each(self, sends: impl IntoIterator<Item = (usize, Span)>) -> Self {
        sends.into_iter().fold(self, |round, (to, blocks)| round.send(to, blocks))
    }

    fn recv_each(self, receives: impl IntoIterator<Item = (usize, Span)>) -> Self {
        receives.into_iter().fold(self, |round, (from, into)| round.recv(from, into))
    }

    /// Puts `blocks` in the output, unless that is where they are.
    fn keep(self, blocks: Span) -> Self {
        match blocks.buffer {
            Buffer::Output => self,
            _ => self.copy(blocks, Span { buffer: Buffer::Output, ..blocks }),
        }
    }

    /// Swaps all-to-all blocks with `peer`. The block that arrives replaces the one that leaves,
    /// which makes the exchange safe in place.
    fn swap(me: Seat, peer: usize) -> Self {
        if peer == me.rank {
            return Self::new().keep(Buffer::Input.block(peer));
        }
        Self::new().send(peer, Buffer::Input.block(peer)).recv(peer, Buffer::Output.block(peer))
    }
}

/// The shares of `ranks` in the order given, this rank's being `own`.
fn shares(
    me: Seat,
    own: Span,
    ranks: impl IntoIterator<Item = usize>,
) -> impl Iterator<Item = Operand> {
    let share = move |rank| if rank == me.rank { Operand::Local(own) } else { Operand::Peer(rank) };
    ranks.into_iter().map(share)
}
