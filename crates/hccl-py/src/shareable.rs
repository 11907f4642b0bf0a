//! The memory of `hccl.zeros`.

use std::ffi::c_int;

use hccl::Buffer;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::error::exception;

/// Zeroed bytes that peers read in place.
#[pyclass(frozen, module = "hccl._native")]
pub struct ShareableBytes(Buffer<u8>);

#[pymethods]
impl ShareableBytes {
    #[new]
    fn new(py: Python<'_>, len: usize) -> PyResult<Self> {
        py.detach(|| Buffer::zeroed(len)).map(Self).map_err(exception)
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let (start, len) = (this.get().0.as_ptr().cast(), this.get().0.len() as isize);
        // SAFETY: Python passes a view to fill in, which then keeps this object and its bytes alive.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
