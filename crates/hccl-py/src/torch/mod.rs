//! The parts of the PyTorch backend that Python is too slow for, or cannot reach.

mod bypass;
mod journal;
mod lists;
mod operation;
mod shortcuts;

use pyo3::prelude::*;

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<bypass::Bypass>()?;
    module.add_class::<journal::Journal>()?;
    module.add_class::<shortcuts::Shortcuts>()?;
    module.add_function(wrap_pyfunction!(lists::call_on_lists, module)?)
}
