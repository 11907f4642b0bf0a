//! The parts of the PyTorch backend that Python is too slow for, or cannot reach.

mod bypass;
#[cfg(feature = "cuda")]
mod gpu;
mod journal;
mod lists;
mod operation;
mod shortcuts;

use pyo3::prelude::*;

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<bypass::Bypass>()?;
    #[cfg(feature = "cuda")]
    module.add_class::<gpu::GpuCommunicator>()?;
    module.add_class::<journal::Journal>()?;
    module.add_class::<shortcuts::Shortcuts>()?;
    module.add_function(wrap_pyfunction!(lists::call_on_lists, module)?)
}
