//! Agreeing on the members of the parts of a communicator.

use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes};

use super::{Communicator, collectives};

/// The ranks that give this `color`, by their keys and then by their numbers. All ranks call it.
pub(super) fn members(
    this: &Communicator,
    py: Python<'_>,
    color: Option<i64>,
    key: i64,
) -> PyResult<Option<Vec<usize>>> {
    this.refuse_in_capture("a split; end the capture first")?;
    let own = [color.is_some().into(), color.unwrap_or(0), key].map(i64::to_le_bytes);
    let data = PyBytes::new(py, own.as_flattened());
    let all = PyByteArray::new_with(py, size_of_val(&own) * this.size(), |_| Ok(()))?;
    collectives::all_gather(this, (&data, Some(&all)), None, true)?;

    let all = all.to_vec();
    let (choices, _) = all.as_chunks::<8>().0.as_chunks::<3>();
    let mut members = Vec::from_iter((0..this.size()).filter(|&it| choices[it][..2] == own[..2]));
    members.sort_by_key(|&rank| i64::from_le_bytes(choices[rank][2]));
    Ok(color.map(|_| members))
}
