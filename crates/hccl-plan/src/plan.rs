//! The algorithms by name, and the way from a choice to a schedule.

use std::fmt;

use crate::algorithms::{self, Cut, Seat};
use crate::levels::{lanes, leaders, pipeline, round_robin};
use crate::schedule::{Collective, Schedule};
use crate::topology::Topology;

/// The pattern in which ranks exchange data.
///
/// All give the same results, except that floating-point reductions round differently in each.
/// Where there are several servers, it is the pattern between them.
#[non_exhaustive]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// Every rank exchanges directly with every other, in one or two steps. Best for the few ranks
    /// of one server, where it reduces in rank order.
    Mesh,
    /// Data passes from each rank to the next. It takes a step or two for every rank, and loads all
    /// links evenly, so it suits large data.
    Ring,
    /// Recursive halving and doubling: steps and links grow with the logarithm of the number of
    /// ranks. It moves extra data when that number is not a power of two.
    Rhd,
    /// Nonuniform hierarchical ring: as `Nb`, but small data goes up and down a single tree.
    Nhr,
    /// Nonuniform Bruck: logarithmic steps and no extra data, for any number of ranks.
    Nb,
    /// Each rank has one sender at a time, which spares the network many-to-one bursts.
    Pairwise,
    /// Everything passes through the root, or through the first rank if there is none.
    Star,
    /// A ring between servers that overlaps a mesh inside each. It suits large data. Without those
    /// two levels, or with a root, it is `Ring`.
    Pipeline,
    /// Asymmetric hierarchical concatenate: as `Nhr`, but an all-reduce is cut so that all ranks of
    /// a server, and all servers of a super pod, carry equal parts however unequal those groups are.
    Ahc,
}

impl Algorithm {
    /// Every algorithm.
    pub const ALL: &[Algorithm] = &[
        Self::Mesh,
        Self::Ring,
        Self::Rhd,
        Self::Nhr,
        Self::Nb,
        Self::Pairwise,
        Self::Star,
        Self::Pipeline,
        Self::Ahc,
    ];
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Mesh => "mesh",
            Self::Ring => "ring",
            Self::Rhd => "rhd",
            Self::Nhr => "nhr",
            Self::Nb => "nb",
            Self::Pairwise => "pairwise",
            Self::Star => "star",
            Self::Pipeline => "pipeline",
            Self::Ahc => "ahc",
        })
    }
}

/// Which ranks talk across servers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Route {
    /// Any two, as if there were one server.
    Flat,
    /// One rank of each server: the fewest messages.
    Leaders,
    /// Every rank, for its share of the blocks: the least work for each.
    Lanes,
    /// Every rank, with those of one other server at a time. It is for an all-to-all.
    RoundRobin,
}

/// How to run a call. With the collective and the topology, it fixes every rank's schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    pub(crate) algorithm: Algorithm,
    /// The algorithm of the top level: between super pods, or else the same as `algorithm`.
    pub(crate) top: Algorithm,
    pub(crate) route: Route,
    /// How the top level cuts the data.
    pub(crate) cut: Cut,
    /// Whether a server's domains are a level. On one server they are the top one.
    pub(crate) uses_domains: bool,
}

impl Plan {
    #[inline]
    pub(crate) fn flat(algorithm: Algorithm, cut: Cut) -> Self {
        Self { algorithm, top: algorithm, route: Route::Flat, cut, uses_domains: false }
    }

    /// The part that `rank` plays.
    ///
    /// # Panics
    /// If `rank` or the collective's root is not in the topology. The plan must have been selected
    /// for this collective and topology.
    pub fn schedule(self, collective: Collective, topology: &Topology, rank: usize) -> Schedule {
        let ranks = topology.ranks();
        assert!(rank < ranks, "there is no rank {rank} among {ranks}");
        assert!(collective.root().is_none_or(|root| root < ranks), "no root for {collective:?}");
        if let Some((plan, inside)) = self.between_domains(topology) {
            return plan.schedule(collective, inside, rank);
        }
        match self.route {
            Route::Flat => {
                algorithms::flat(self.algorithm, collective, self.cut, Seat { rank, ranks })
            }
            Route::Leaders => leaders::schedule(self, collective, topology, rank),
            Route::Lanes if self.is_pipeline() => pipeline::schedule(collective, topology, rank),
            Route::Lanes => lanes::schedule(self, collective, topology, rank),
            Route::RoundRobin => round_robin::schedule(topology, rank),
        }
    }

    /// The algorithm that the plan follows between servers, or within the only one.
    pub fn algorithm(self) -> Algorithm {
        self.algorithm
    }

    /// Whether it reduces each block in one fold of all ranks' inputs.
    pub fn is_one_fold(self) -> bool {
        self.route == Route::Flat && self.algorithm == Algorithm::Mesh
    }

    /// If the top level is between the domains of the only server: the plan for its inside.
    pub(crate) fn between_domains(self, topology: &Topology) -> Option<(Self, &Topology)> {
        let inside = topology.inside(0).filter(|_| self.uses_domains && topology.servers() == 1)?;
        Some((Self { uses_domains: false, ..self }, inside))
    }

    pub(crate) fn is_pipeline(self) -> bool {
        self.route == Route::Lanes && self.algorithm == Algorithm::Pipeline
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.algorithm)?;
        if self.top != self.algorithm {
            write!(f, " ({} between pods)", self.top)?;
        }
        f.write_str(match self.route {
            Route::Flat => "",
            Route::Leaders => " by leaders",
            Route::Lanes => " in lanes",
            Route::RoundRobin => " by servers",
        })?;
        f.write_str(if self.uses_domains { " with domains" } else { "" })
    }
}
