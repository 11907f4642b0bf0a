//! What PyTorch leaves out when it exports a tensor.

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;

use super::Export;

/// No tensor starts this many bytes into its storage.
const BEYOND_ANY_OFFSET: usize = 1 << 44;

/// Refuses a tensor of PyTorch's whose `export` is not where its values are.
pub(super) fn check(object: &Bound<'_, PyAny>, export: &Export) -> PyResult<()> {
    let py = object.py();
    let Some(is_neg) = object.getattr_opt(intern!(py, "is_neg"))? else { return Ok(()) };
    let is_conj = || object.call_method0(intern!(py, "is_conj"))?.is_truthy();
    let fault = if is_neg.call0()?.is_truthy()? {
        "it is a negated view; call resolve_neg() first"
    } else if export.element.is_complex() && is_conj()? {
        "it is a conjugated view; call resolve_conj() first"
    } else if !has_memory(object, export)? {
        "it has no memory, as it wraps another tensor or was freed; pass one that holds the values"
    } else {
        return Ok(());
    };
    Err(PyTypeError::new_err(fault))
}

/// Where a tensor has no storage, PyTorch adds its offset to a null pointer.
#[inline]
pub(super) fn has_memory(tensor: &Bound<'_, PyAny>, export: &Export) -> PyResult<bool> {
    let Export { start, len, element, .. } = *export;
    if len == 0 || start.addr() >= BEYOND_ANY_OFFSET {
        return Ok(true);
    }
    let offset: usize = tensor.call_method0(intern!(tensor.py(), "storage_offset"))?.extract()?;
    Ok(start.addr() != offset.wrapping_mul(element.size()))
}
