//! The choice for sums and products of 8-bit floats, which are rounded only once.
//!
//! Mesh over all ranks has one fold, so it sends the floats as they are. Any other plan sends
//! partial results, as `f32`.

use super::candidates::MAX_DIRECT_SEATS;
use super::{Policy, Preference, ranking};
use crate::plan::Plan;
use crate::schedule::Collective;
use crate::topology::Topology;

fn widened(bytes: usize) -> usize {
    bytes.saturating_mul(size_of::<f32>())
}

pub(super) fn select(
    collective: Collective,
    topology: &Topology,
    bytes: usize,
    policy: &Policy,
) -> Plan {
    let (one_fold, is_local) = (Policy::new(true, None), topology.servers() <= 1);
    let is_asked = policy.algorithm.is_some()
        || !is_local && policy.preference(collective) != Preference::default();
    let seconds = |bytes, policy| ranking(collective, topology, bytes, policy)[0].1;
    let folds_once = policy.strict
        || !is_asked
            && topology.ranks() <= MAX_DIRECT_SEATS
            && (is_local || seconds(bytes, &one_fold) <= seconds(widened(bytes), policy));
    match folds_once {
        true => super::select(collective, topology, bytes, &one_fold),
        false => super::select(collective, topology, widened(bytes), policy),
    }
}

/// Why [`Selector::select_float8`](super::Selector::select_float8) chooses as it does.
pub fn float8_reason(
    collective: Collective,
    topology: &Topology,
    bytes: usize,
    policy: &Policy,
) -> String {
    match select(collective, topology, bytes, policy).is_one_fold() {
        true => "one fold rounds 8-bit floats once, so they travel as they are".into(),
        false => {
            let reason = super::reason(collective, topology, widened(bytes), policy);
            format!("8-bit floats travel as f32, and {reason}")
        }
    }
}
