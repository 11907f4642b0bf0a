//! The library's errors, as exceptions.

use hccl::ErrorKind;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

pyo3::create_exception!(
    hccl,
    Error,
    PyRuntimeError,
    "A communicator has failed. `kind` says how, and `ranks` lists those at fault."
);

#[cold]
pub fn exception(error: hccl::Error) -> PyErr {
    let kind = match error.kind() {
        ErrorKind::InvalidArgument | ErrorKind::NullBuffer | ErrorKind::Unsupported => {
            return PyValueError::new_err(error.to_string());
        }
        ErrorKind::OutOfMemory if error.ranks().is_empty() => {
            return PyMemoryError::new_err(error.to_string());
        }
        ErrorKind::Mismatch => "mismatch",
        ErrorKind::PeerLost | ErrorKind::RetryFailed => "peer_lost",
        ErrorKind::Timeout => "timeout",
        ErrorKind::Aborted => "aborted",
        _ => "system",
    };
    Python::attach(|py| {
        let exception = Error::new_err(error.to_string());
        let value = exception.value(py);
        let described = value.setattr("kind", kind).and(value.setattr("ranks", error.ranks()));
        described.err().unwrap_or(exception)
    })
}
