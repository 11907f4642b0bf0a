//! The hints that say which of a graph's nodes may travel as one.

use crate::error::{Error, Result};
use crate::framework::Attributes;

const MOST_SEGMENTS: usize = 8;

/// What a node's `fusion` and `fusion_id` ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fusion {
    Never,
    /// With the other AllReduces in its segment of the group's [`Split`].
    BySplit,
    /// With the nodes of its kind that have the same number.
    ById(i32),
}

impl Fusion {
    pub fn of(attributes: &Attributes) -> Result<Self> {
        if !attributes.has(c"fusion") {
            return Ok(Self::Never);
        }
        match attributes.integer::<i64>(c"fusion")? {
            0 => Ok(Self::Never),
            1 => Ok(Self::BySplit),
            2 => attributes.integer(c"fusion_id").map(Self::ById),
            other => Err(Error::invalid(format!("fusion is {other}; it must be 0, 1 or 2"))),
        }
    }
}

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
