//! What PyTorch leaves out when it exports a tensor.

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;

use super::Export;

/// Refuses a tensor of PyTorch's whose `export` is not where its values are.
pub(super) fn check(object: &Bound<'_, PyAny>, export: &Export) -> PyResult<()> {
    let py = object.py();
    let Some(is_neg) = object.getattr_opt(intern!(py, "is_neg"))? else { return Ok(()) };
    let ask = |name| object.call_method0(name);
    let Export { start, len, element, .. } = *export;
    let fault = if is_neg.call0()?.is_truthy()? {
        "it is a negated view; call resolve_neg() first"
    } else if element.is_complex() && ask(intern!(py, "is_conj"))?.is_truthy()? {
        "it is a conjugated view; call resolve_conj() first"
    } else {
        // Where a tensor has no storage, PyTorch adds its offset to a null pointer.
        let offset: usize = ask(intern!(py, "storage_offset"))?.extract()?;
        if len == 0 || start.addr() != offset.wrapping_mul(element.size()) {
            return Ok(());
        }
        "it has no memory, as it wraps another tensor or was freed; pass one that holds the values"
    };
    Err(PyTypeError::new_err(fault))
}
