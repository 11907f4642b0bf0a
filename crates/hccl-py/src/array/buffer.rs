//! Arrays with the buffer protocol. PyO3's own wrapper refuses scalars and `ctypes` arrays.

use std::ffi::{CStr, c_char};
use std::slice;

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;

use super::element::{Element, Kind};
use super::{Array, Export, Owner};

/// Boxed, since an exporter may point into it.
pub(super) struct View(Box<ffi::Py_buffer>);

/// `None` if `object` lacks the protocol.
pub(super) fn borrow(object: &Bound<'_, PyAny>) -> Option<PyResult<Array>> {
    // SAFETY: the object is alive, and this thread is attached.
    let has_protocol = unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0;
    has_protocol.then(|| {
        let view = View::of(object)?;
        Ok(Array { export: view.describe()?, owner: Owner::Buffer(view) })
    })
}

impl View {
    fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: as in `borrow`.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, ffi::PyBUF_FULL_RO) } {
            0 => Ok(Self(view)),
            _ => Err(PyErr::fetch(object.py())),
        }
    }

    pub(super) fn shape(&self) -> Vec<usize> {
        self.per_dimension(self.0.shape).iter().map(|&extent| extent as usize).collect()
    }

    /// In bytes. `None` if the elements are reached through pointers.
    pub(super) fn strides(&self) -> Option<Vec<isize>> {
        self.0.suboffsets.is_null().then(|| self.per_dimension(self.0.strides).to_vec())
    }

    fn per_dimension(&self, list: *const isize) -> &[isize] {
        match self.0.ndim {
            // SAFETY: each list of the view that is not null has that many entries.
            1.. if !list.is_null() => unsafe { slice::from_raw_parts(list, self.0.ndim as usize) },
            _ => &[],
        }
    }

    fn describe(&self) -> PyResult<Export> {
        let (view, size) = (&*self.0, self.0.itemsize as usize);
        // SAFETY: a format is a terminated string that lives as long as its view.
        let format = (!view.format.is_null()).then(|| unsafe { CStr::from_ptr(view.format) });
        let format = format.unwrap_or(c"B");
        let element = kind(format.to_bytes()).and_then(|kind| Element::of(kind, size));
        let element = element.ok_or_else(|| {
            PyTypeError::new_err(format!(
                "its elements have the format {format:?}; use bools, integers, or floats of up to \
                 64 bits, real or complex, in this machine's byte order"
            ))
        })?;
        Ok(Export {
            start: view.buf.cast(),
            len: view.len as usize / size,
            element,
            // SAFETY: the view is filled in.
            is_contiguous: unsafe { ffi::PyBuffer_IsContiguous(view, b'C' as c_char) } != 0,
            is_read_only: view.readonly != 0,
        })
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the view is filled in, and released only here.
        Python::attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}

/// Reads a format of the `struct` module.
fn kind(format: &[u8]) -> Option<Kind> {
    const OWN_ORDER: u8 = if cfg!(target_endian = "little") { b'<' } else { b'>' };
    match format {
        [b'@' | b'=' | OWN_ORDER, rest @ ..] => kind(rest),
        [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => Some(Kind::Signed),
        [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'] => Some(Kind::Unsigned),
        [b'e' | b'f' | b'd'] => Some(Kind::Float),
        [b'Z', b'f' | b'd'] | [b'F' | b'D'] => Some(Kind::Complex),
        [b'?'] => Some(Kind::Bool),
        _ => None,
    }
}
