//! What `hccl.jax` calls. JAX itself calls the functions of MPI that `hccl_jax` exports.

use pyo3::prelude::*;

use crate::communicator::Communicator;

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(jax_is_loaded, module)?)?;
    module.add_function(wrap_pyfunction!(jax_is_on_one_server, module)?)?;
    module.add_function(wrap_pyfunction!(jax_serve, module)?)?;
    module.add_function(wrap_pyfunction!(jax_abort, module)?)
}

#[pyfunction]
fn jax_is_loaded() -> bool {
    hccl_jax::is_loaded()
}

#[pyfunction]
fn jax_is_on_one_server(world: &Communicator) -> PyResult<bool> {
    Ok(world.member.world()?.servers().iter().all(|&server| server == 0))
}

/// Python must keep `world`, which closes with its last reference.
#[pyfunction]
fn jax_serve(world: &Communicator) -> PyResult<()> {
    world.member.world().map(hccl_jax::serve)
}

#[pyfunction]
fn jax_abort(py: Python<'_>) {
    py.detach(hccl_jax::abort);
}
