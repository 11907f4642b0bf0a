//! The choice within one server: a few thresholds, cheap enough for every call.

use super::Policy;
use crate::algorithms::Cut;
use crate::plan::{Algorithm, Plan};
use crate::schedule::Collective;

/// Mesh has the fewest steps, but each rank polls a link to every other.
pub(crate) const MESH_MAX_RANKS: usize = 16;

/// Uncut, a rank takes in the whole data of every peer. Up to this total, that costs less than the
/// extra steps of splitting.
const WHOLE_MAX_BYTES: usize = 16 << 10;

/// With blocks this long, Ring's many steps cost less than the two extra passes that RHD makes when
/// the number of ranks is not a power of two.
const RING_MIN_BLOCK_BYTES: usize = 64 << 10;

#[inline]
pub(super) fn select(collective: Collective, ranks: usize, bytes: usize, policy: &Policy) -> Plan {
    let algorithm = if policy.strict && collective.reduces() {
        Algorithm::Mesh
    } else {
        policy.algorithm.unwrap_or_else(|| default_algorithm(collective, ranks, bytes))
    };
    Plan::flat(algorithm, cut(ranks, bytes))
}

#[inline]
fn default_algorithm(collective: Collective, ranks: usize, bytes: usize) -> Algorithm {
    let large = bytes >= ranks.saturating_mul(RING_MIN_BLOCK_BYTES);
    match collective {
        _ if ranks <= MESH_MAX_RANKS => Algorithm::Mesh,
        Collective::AllToAll => Algorithm::Mesh,
        // Their trees fit any number of ranks without extra passes.
        Collective::Scatter { .. } | Collective::Gather { .. } => Algorithm::Rhd,
        _ if large && !ranks.is_power_of_two() => Algorithm::Ring,
        _ => Algorithm::Rhd,
    }
}

#[inline]
fn cut(ranks: usize, bytes: usize) -> Cut {
    // Two ranks move as many bytes either way, so splitting would only add a step.
    if ranks <= 2 || (ranks - 1).saturating_mul(bytes) <= WHOLE_MAX_BYTES {
        Cut::Whole
    } else {
        Cut::Split
    }
}
