//! The algorithms by name, and the way from a choice to a schedule.

use std::fmt;

use crate::algorithms::{Cut, Seat, mesh, rhd, ring};
use crate::schedule::{Collective, Schedule};

/// The pattern in which ranks exchange data.
///
/// All give the same results, except that floating-point reductions round differently in each.
#[non_exhaustive]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// Every rank exchanges directly with every other, in one or two steps. Best for the few ranks
    /// of one server. It reduces in rank order.
    Mesh,
    /// Data passes from each rank to the next. It takes a step or two for every rank, and loads all
    /// links evenly, so it suits large data.
    Ring,
    /// Recursive halving and doubling: steps and links grow with the logarithm of the number of
    /// ranks. It moves extra data when that number is not a power of two.
    Rhd,
}

impl Algorithm {
    /// Every algorithm.
    pub const ALL: &[Algorithm] = &[Self::Mesh, Self::Ring, Self::Rhd];
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Mesh => "mesh",
            Self::Ring => "ring",
            Self::Rhd => "rhd",
        })
    }
}

/// How to run a call. With the collective and the number of ranks, it fixes every rank's schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    pub(crate) algorithm: Algorithm,
    pub(crate) cut: Cut,
}

impl Plan {
    /// The part that `rank` plays.
    ///
    /// # Panics
    /// If `rank` or the collective's root is not below `ranks`.
    pub fn schedule(self, collective: Collective, ranks: usize, rank: usize) -> Schedule {
        assert!(rank < ranks, "there is no rank {rank} among {ranks}");
        assert!(collective.root().is_none_or(|root| root < ranks), "no root for {collective:?}");
        let me = Seat { rank, ranks };
        match self.algorithm {
            // A lone rank has no neighbours: it only copies, as a mesh of one does.
            _ if ranks == 1 => mesh::schedule(collective, self.cut, me),
            Algorithm::Mesh => mesh::schedule(collective, self.cut, me),
            Algorithm::Ring => ring::schedule(collective, self.cut, me),
            Algorithm::Rhd => rhd::schedule(collective, self.cut, me),
        }
    }

    /// The algorithm that the plan follows.
    pub fn algorithm(self) -> Algorithm {
        self.algorithm
    }
}
