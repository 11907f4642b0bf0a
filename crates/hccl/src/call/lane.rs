//! How calls are numbered in lanes, and which lanes the library keeps for itself.

use crate::base::{Error, Result};

/// Set in the sequence numbers of sends and receives, which are counted apart from collectives.
pub(crate) const PAIRWISE: u32 = 1 << 31;

/// The step in the key of a call that has been queued on a GPU's stream, and is waiting there.
pub(crate) const ON_GPU_STREAM: u32 = u32::MAX;

/// A range of lanes shares all but this many low bits.
pub(crate) const RANGE_BITS: u32 = 40;

/// The first of the lanes of graphs, and of custom operators' channels. No user is likely to choose
/// one from either range.
pub(crate) const GRAPH_LANES: u64 = 0x00c2_b2ae << RANGE_BITS;
pub(crate) const CHANNEL_LANES: u64 = 0x009e_3779 << RANGE_BITS;

#[inline(always)]
pub(crate) fn is_graph_lane(lane: u64) -> bool {
    lane >> RANGE_BITS == GRAPH_LANES >> RANGE_BITS
}

/// Refuses a lane on which a user's messages could be taken for the library's.
#[inline(always)]
pub(crate) fn check(lane: u64) -> Result<()> {
    if lane < CHANNEL_LANES { Ok(()) } else { check_high(lane) }
}

#[cold]
fn check_high(lane: u64) -> Result<()> {
    const { assert!(CHANNEL_LANES < GRAPH_LANES) };
    if !is_graph_lane(lane) && lane >> RANGE_BITS != CHANNEL_LANES >> RANGE_BITS {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the lane or tag {lane:#x} is reserved, like all that start with {:#x}; choose another",
        lane >> RANGE_BITS
    )))
}
