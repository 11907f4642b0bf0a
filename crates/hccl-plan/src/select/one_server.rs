//! The choice within one server: a few thresholds, cheap enough for every call.

use std::ops::Range;

use super::Policy;
use crate::algorithms::Cut;
use crate::plan::{Algorithm, Plan};
use crate::schedule::Collective;

/// Mesh has the fewest steps, but each rank polls a link to every other.
pub(crate) const MESH_MAX_RANKS: usize = 16;

/// Uncut, a rank takes in the whole data of every peer. Up to this total, that costs less than the
/// extra steps of splitting.
const WHOLE_MAX_BYTES: usize = 16 << 10;

/// Two ranks exchange as many bytes either way. Split, each adds up only half, and can lend its
/// input even in place. Below these sizes that is not worth a second step, and above them an output
/// that is written once and not read again gains more from streaming stores.
const PAIR_SPLIT_BYTES: Range<usize> = 256 << 10..32 << 20;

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
    Plan::flat(algorithm, cut(collective, ranks, bytes))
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
fn cut(collective: Collective, ranks: usize, bytes: usize) -> Cut {
    let is_split = match ranks {
        ..=2 => collective == Collective::AllReduce && PAIR_SPLIT_BYTES.contains(&bytes),
        _ => (ranks - 1).saturating_mul(bytes) > WHOLE_MAX_BYTES,
    };
    if is_split { Cut::Split } else { Cut::Whole }
}
