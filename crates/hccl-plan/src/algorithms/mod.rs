//! The algorithms among equals, and the few words that they share.
//!
//! Phases compose through their [`Buffer`] arguments, which say where the previous phase left the
//! data or where the next one expects it.

mod cube;
mod mesh;
mod nb;
mod nhr;
pub(crate) mod pairwise;
mod rhd;
mod ring;
mod star;
#[cfg(test)]
mod tests;
mod tree;

use crate::plan::Algorithm;
use crate::schedule::{Buffer, Collective, Operand, Round, Schedule, Span};

/// One rank's part when all ranks are equally near.
pub(crate) fn flat(algorithm: Algorithm, collective: Collective, cut: Cut, me: Seat) -> Schedule {
    let schedule = match algorithm {
        // A lone rank has no neighbours: it only copies, as a mesh of one does.
        _ if me.ranks == 1 => mesh::schedule,
        Algorithm::Mesh => mesh::schedule,
        Algorithm::Ring | Algorithm::Pipeline => ring::schedule,
        Algorithm::Rhd => rhd::schedule,
        Algorithm::Nhr | Algorithm::Ahc => nhr::schedule,
        Algorithm::Nb => nb::schedule,
        Algorithm::Pairwise => pairwise::schedule,
        Algorithm::Star => star::schedule,
    };
    schedule(collective, cut, me)
}

/// How many blocks [`flat`] cuts the data into.
pub(crate) fn blocks(
    algorithm: Algorithm,
    collective: Collective,
    cut: Cut,
    ranks: usize,
) -> usize {
    use {Algorithm::*, Collective::*};
    match (algorithm, collective, cut) {
        _ if collective.has_block_per_rank() => ranks,
        (Nb, AllReduce, _) => ranks,
        (_, _, Cut::Whole) | (_, Barrier, _) | (Star, ..) => 1,
        (Ring | Pipeline, Broadcast { .. } | Reduce { .. }, _) => 1,
        (Mesh | Pairwise, Broadcast { .. }, _) => 1,
        (Rhd, AllReduce, _) => 1 << ranks.ilog2(),
        _ => ranks,
    }
}

/// How a collective that may choose its blocks cuts the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cut {
    /// One block: the fewest steps.
    Whole,
    /// About a block for each rank: the fewest bytes.
    Split,
}

/// The rank that a schedule is for, among `ranks` that stand in a circle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seat {
    /// This rank's number.
    pub rank: usize,
    /// How many ranks there are.
    pub ranks: usize,
}

impl Seat {
    /// The rank that is `hops` further round the circle.
    pub fn ahead(self, hops: usize) -> usize {
        let place = self.rank + self.within_a_lap(hops);
        if place < self.ranks { place } else { place - self.ranks }
    }

    /// The rank that is `hops` back round the circle.
    pub fn behind(self, hops: usize) -> usize {
        self.ahead(self.ranks - self.within_a_lap(hops))
    }

    /// Long schedules would spend much of their time dividing.
    fn within_a_lap(self, hops: usize) -> usize {
        if hops <= self.ranks { hops } else { hops % self.ranks }
    }

    fn hops_from(self, origin: usize) -> usize {
        self.behind(origin)
    }

    /// The other ranks, starting with the next, so that no two ranks begin with the same peer.
    pub fn others(self) -> impl Iterator<Item = usize> {
        (1..self.ranks).map(move |hops| self.ahead(hops))
    }

    /// Where a rooted collective collects blocks: only the root has an output.
    fn collects_in(self, root: usize) -> Buffer {
        if self.rank == root { Buffer::Output } else { Buffer::Scratch }
    }

    /// The output blocks of every rank but `rank`.
    fn outputs_but(self, rank: usize) -> [Span; 2] {
        [Buffer::Output.blocks(0..rank), Buffer::Output.blocks(rank + 1..self.ranks)]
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

/// Drops idle rounds, so that algorithms need no cases for leaves and ends.
pub(crate) fn cut_into(blocks: usize, rounds: impl IntoIterator<Item = Round>) -> Schedule {
    let mut schedule = Schedule::new(blocks, rounds);
    schedule.rounds.retain(|round| !round.is_idle());
    schedule
}

impl Round {
    /// Swaps all-to-all blocks with `peer`. The block that arrives replaces the one that leaves,
    /// which makes the exchange safe in place.
    pub(crate) fn swap(rank: usize, peer: usize) -> Self {
        if peer == rank {
            return Self::new().keep(Buffer::Input.block(peer));
        }
        Self::new().send(peer, Buffer::Input.block(peer)).recv(peer, Buffer::Output.block(peer))
    }
}

/// The operands that are the shares of `ranks` in the order given, this rank's being `own`.
pub fn shares(
    me: Seat,
    own: Span,
    ranks: impl IntoIterator<Item = usize>,
) -> impl Iterator<Item = Operand> {
    let share = move |rank| if rank == me.rank { Operand::Local(own) } else { Operand::Peer(rank) };
    ranks.into_iter().map(share)
}
