//! The limits and the strategies of fusion. Python's `npu_bridge._fusion` merges the nodes.

use crate::error::{Error, Result};

/// A larger tensor travels alone, since copying it twice would cost more than an op of its own.
pub const MOST_FUSED_BYTES: usize = 64 << 10;

const MOST_SEGMENTS: usize = 8;

/// How a group's gradients, in order, are cut into segments.
#[derive(Clone, Debug, PartialEq)]
pub enum Split {
    /// The index of each segment's last gradient.
    ByIndex(Vec<usize>),
    /// Each segment's percentage of the bytes.
    BySize(Vec<f64>),
}

impl Split {
    /// The split of a group for which `chosen` was set, if any was.
    pub(crate) fn or_default(chosen: Option<&Self>) -> Self {
        chosen.cloned().unwrap_or_else(|| Self::BySize(vec![96.54, 3.46]))
    }

    /// Whether this stays when `later` is set too: sizes win over indices.
    pub(crate) fn outranks(&self, later: &Self) -> bool {
        matches!((self, later), (Self::BySize(_), Self::ByIndex(_)))
    }

    pub(crate) fn check(&self) -> Result<()> {
        let segments = match self {
            Self::ByIndex(indices) => indices.len(),
            Self::BySize(sizes) => sizes.len(),
        };
        let flaw = match self {
            _ if !(1..=MOST_SEGMENTS).contains(&segments) => {
                format!("the list has {segments} segments; give from 1 to {MOST_SEGMENTS}")
            }
            Self::ByIndex(indices) if !indices.is_sorted_by(|a, b| a < b) => {
                format!("the indices are {indices:?}; each must be greater than the one before")
            }
            Self::BySize(sizes) if !are_percentages(sizes) => {
                format!("the sizes are {sizes:?}; none may be negative, and they must sum to 100")
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(flaw))
    }
}

/// With room for the rounding of `float32`.
fn are_percentages(sizes: &[f64]) -> bool {
    sizes.iter().all(|&size| size >= 0.0) && (sizes.iter().sum::<f64>() - 100.0).abs() < 1e-3
}
