//! The textbook costs of the flat algorithms.

use crate::algorithms::{self, Cut};
use crate::plan::Algorithm::{self, *};
use crate::schedule::Collective::{self, *};
use crate::topology::Topology;

/// What one chunk of a flat schedule asks of its busiest seat.
#[derive(Clone, Copy)]
pub(super) struct Load {
    /// Transfers that must follow one another.
    pub steps: f64,
    /// What the seat sends or receives, in multiples of the team's data.
    pub volume: f64,
    /// Set if data flows one way, so that chunks overlap: the volume that fills the pipe.
    pub lag: Option<f64>,
    /// Whether every seat sends to all the others at once.
    pub is_incast: bool,
    /// The operands that a seat folds while its link waits, for each block of its volume.
    pub folding: f64,
}

impl Load {
    pub fn of(algorithm: Algorithm, collective: Collective, cut: Cut, seats: usize) -> Self {
        let is_whole = algorithms::blocks(algorithm, collective, cut, seats) == 1;
        let others = (seats - 1) as f64;
        let share = others / seats as f64;
        let depth = f64::from(seats.next_power_of_two().ilog2());
        let dimensions = f64::from(seats.ilog2());
        let extras = if seats.is_power_of_two() { 0.0 } else { 1.0 };
        let is_incast = match algorithm {
            Mesh => true,
            Pairwise => is_whole || collective.root().is_some(),
            Star => collective == AllToAll,
            _ => false,
        };
        let folding = folding(algorithm, collective, is_whole, seats);
        let exchange = |steps, volume| Self { steps, volume, lag: None, is_incast, folding };
        let one_way =
            |steps, volume, lag| Self { steps, volume, lag: Some(lag), is_incast: false, folding };

        let spread = match algorithm {
            Mesh => exchange(1.0, share),
            Ring | Pipeline | Pairwise => exchange(others, share),
            Rhd => exchange(dimensions + 2.0 * extras, share + extras),
            Nhr | Nb | Ahc => exchange(depth, share),
            Star => exchange(2.0, others + share),
        };
        let deal = match algorithm {
            Mesh | Pairwise | Star => one_way(1.0, share, 0.0),
            Ring | Pipeline => one_way(others, share, 0.0),
            Rhd | Nhr | Nb | Ahc => one_way(depth, share, share * (depth - 1.0) / depth),
        };
        match (collective, algorithm) {
            (AllGather | ReduceScatter, _) => spread,
            (Scatter { .. } | Gather { .. }, _) => deal,
            (AllToAll, Mesh | Star) => exchange(1.0, share),
            (AllToAll, _) => exchange(others, share),

            (Broadcast { .. } | Reduce { .. }, _) if !is_whole => {
                exchange(deal.steps + spread.steps, deal.volume + spread.volume)
            }
            (Broadcast { .. } | Reduce { .. }, Mesh | Pairwise | Star) => one_way(1.0, others, 0.0),
            (Broadcast { .. } | Reduce { .. }, Ring | Pipeline) => {
                one_way(others, 1.0, others - 1.0)
            }
            (Broadcast { .. } | Reduce { .. }, _) => one_way(depth, depth, 0.0),

            (_, Rhd) if !is_whole => exchange(2.0 * (dimensions + extras), 2.0 * spread.volume),
            _ if !is_whole => exchange(2.0 * spread.steps, 2.0 * spread.volume),
            (_, Mesh | Pairwise) => exchange(1.0, others),
            (_, Star) => exchange(2.0, 2.0 * others),
            (_, Ring | Pipeline) => exchange(2.0 * others, 2.0 * others),
            (_, Rhd) => exchange(dimensions + 2.0 * extras, dimensions + 2.0 * extras),
            (_, Nhr | Nb | Ahc) => exchange(2.0 * depth, 2.0 * depth),
        }
    }

    /// How many times this volume leaves a domain, when a server's ranks run the flat schedule.
    pub fn crossings(self, algorithm: Algorithm, collective: Collective, inside: &Topology) -> f64 {
        let (ranks, near) = (inside.ranks(), *inside.server_sizes().end());
        let far = (ranks - near) as f64 / (ranks - 1) as f64;
        let follows_ranks = inside.is_regular() && collective != AllToAll;
        match algorithm {
            _ if self.lag.is_some() => far,
            Star if collective != AllToAll => far,
            Ring | Pipeline if follows_ranks => 1.0,
            // Each step halves the data and doubles the ranks that reach beyond their domain.
            Nhr | Nb | Ahc if follows_ranks => far + f64::from(near.ilog2()) / 2.0,
            _ => near as f64 * far,
        }
    }
}

/// A step's last block is folded only once it has come, and the next step waits for that.
fn folding(algorithm: Algorithm, collective: Collective, is_whole: bool, seats: usize) -> f64 {
    let (others, depth) = ((seats - 1) as f64, f64::from(seats.next_power_of_two().ilog2()));
    let scattering = match algorithm {
        Mesh | Star => 1.0 + 1.0 / others,
        Ring | Pipeline | Pairwise => 2.0,
        Rhd | Nhr | Nb | Ahc => 2.0 * depth / others,
    };
    match (collective, algorithm) {
        (ReduceScatter, _) => scattering,
        (AllReduce | Reduce { .. }, _) if !is_whole => scattering / 2.0,
        // A hub passes nothing on, so its link goes on receiving.
        (Reduce { .. }, Mesh | Pairwise | Star) => 0.0,
        (Reduce { .. }, _) | (AllReduce, Rhd) => 2.0,
        (AllReduce, _) => 1.0,
        _ => 0.0,
    }
}
