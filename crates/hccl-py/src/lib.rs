//! `hccl._native`, the Python package's one extension module. This is internal.

mod program;
mod tensorflow;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    tensorflow::add_to(module)?;
    module.add_function(wrap_pyfunction!(program::run_program, module)?)
}
