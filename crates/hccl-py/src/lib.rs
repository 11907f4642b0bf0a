//! `hccl._native`, the Python package's one extension module. This is internal.

mod array;
mod communicator;
mod config;
mod endings;
mod error;
mod graph;
mod jax;
mod logging;
mod member;
mod program;
mod request;
mod shareable;
mod tensorflow;
mod torch;
mod tracks;
mod waiting;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("Error", module.py().get_type::<error::Error>())?;
    module.add("NO_RANK", communicator::NO_RANK)?;
    module.add_class::<communicator::ArrayRequest>()?;
    module.add_class::<communicator::Communicator>()?;
    module.add_class::<config::Config>()?;
    module.add_class::<endings::Endings>()?;
    module.add_class::<graph::Graph>()?;
    module.add_class::<request::Request>()?;
    module.add_class::<shareable::ShareableBytes>()?;
    module.add_function(wrap_pyfunction!(communicator::root_info, module)?)?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    jax::add_to(module)?;
    tensorflow::add_to(module)?;
    torch::add_to(module)?;
    module.add_function(wrap_pyfunction!(program::run_program, module)?)
}
