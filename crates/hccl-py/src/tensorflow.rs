//! What `npu_bridge`, `hccl.manage` and `hccl.split` call.

use std::time::Duration;

use hccl_tensorflow::{Code, Error, Item, Split, groups, outbox};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::{logging, waiting};

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("TF_MOST_FUSED_BYTES", hccl_tensorflow::MOST_FUSED_BYTES)?;
    [
        wrap_pyfunction!(tf_register, module)?,
        wrap_pyfunction!(tf_add_pass, module)?,
        wrap_pyfunction!(tf_is_initialized, module)?,
        wrap_pyfunction!(tf_finish_sends, module)?,
        wrap_pyfunction!(tf_create_group, module)?,
        wrap_pyfunction!(tf_destroy_group, module)?,
        wrap_pyfunction!(tf_rank, module)?,
        wrap_pyfunction!(tf_members, module)?,
        wrap_pyfunction!(tf_local_ranks, module)?,
        wrap_pyfunction!(tf_split_by_index, module)?,
        wrap_pyfunction!(tf_split_by_size, module)?,
        wrap_pyfunction!(tf_split, module)?,
    ]
    .into_iter()
    .try_for_each(|function| module.add_function(function))
}

/// Any call on groups may have to join the job, or wait for a thread that is joining.
fn detached<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> hccl_tensorflow::Result<T> + Send,
) -> PyResult<T> {
    logging::follow_configuration(py)?;
    py.detach(call).map_err(|error| match error.code {
        Code::InvalidArgument => PyValueError::new_err(error.to_string()),
        _ => PyRuntimeError::new_err(error.to_string()),
    })
}

fn unsigned(name: &str, values: Vec<i64>) -> PyResult<Vec<usize>> {
    let refuse = |value| PyValueError::new_err(format!("{name} has {value}; none may be negative"));
    values.into_iter().map(|value| value.try_into().map_err(|_| refuse(value))).collect()
}

#[pyfunction]
fn tf_register(py: Python<'_>) -> PyResult<Vec<String>> {
    detached(py, hccl_tensorflow::register)
}

#[pyfunction]
fn tf_add_pass(py: Python<'_>, path: &[u8], rewrite: Py<PyAny>) -> PyResult<()> {
    let pass = move |Item { graph, fetched, preserved }: Item<'_>| {
        Python::attach(|py| {
            let rewritten = rewrite.call1(py, (PyBytes::new(py, graph), fetched, preserved));
            let rewritten = rewritten.and_then(|it| Ok(it.extract::<&[u8]>(py)?.to_vec()));
            rewritten.map_err(|error| Error::new(Code::Unknown, error))
        })
    };
    detached(py, || hccl_tensorflow::add_pass(path, Box::new(pass)))
}

#[pyfunction]
fn tf_is_initialized(py: Python<'_>) -> bool {
    py.detach(groups::is_initialized)
}

#[pyfunction]
fn tf_finish_sends(py: Python<'_>) -> PyResult<()> {
    waiting::in_turns(py, Duration::MAX, |turn| outbox::wait_until_empty(turn).then_some(()))?;
    detached(py, outbox::take_failure)
}

#[pyfunction]
fn tf_create_group(py: Python<'_>, group: &str, rank_ids: Vec<i64>) -> PyResult<()> {
    let members = unsigned("rank_ids", rank_ids)?;
    detached(py, || groups::create(group, &members))
}

#[pyfunction]
fn tf_destroy_group(py: Python<'_>, group: &str) -> PyResult<()> {
    detached(py, || groups::destroy(group))
}

#[pyfunction]
fn tf_rank(py: Python<'_>, group: &str) -> PyResult<usize> {
    detached(py, || Ok(groups::find(group)?.communicator.rank()))
}

#[pyfunction]
fn tf_members(py: Python<'_>, group: &str) -> PyResult<Vec<usize>> {
    detached(py, || Ok(groups::find(group)?.members.to_vec()))
}

#[pyfunction]
fn tf_local_ranks(py: Python<'_>, group: &str) -> PyResult<Vec<usize>> {
    detached(py, || Ok(groups::find(group)?.local_ranks()))
}

#[pyfunction]
fn tf_split_by_index(py: Python<'_>, group: &str, indices: Vec<i64>) -> PyResult<()> {
    let split = Split::ByIndex(unsigned("idxList", indices)?);
    detached(py, || groups::set_split(group, split))
}

#[pyfunction]
fn tf_split_by_size(py: Python<'_>, group: &str, sizes: Vec<f64>) -> PyResult<()> {
    detached(py, || groups::set_split(group, Split::BySize(sizes)))
}

#[derive(IntoPyObject)]
enum Segments {
    Indices(Vec<usize>),
    Sizes(Vec<f64>),
}

#[pyfunction]
fn tf_split(py: Python<'_>, group: &str) -> Segments {
    match py.detach(|| groups::split(group)) {
        Split::ByIndex(indices) => Segments::Indices(indices),
        Split::BySize(sizes) => Segments::Sizes(sizes),
    }
}
