//! The `hccl` program.

use std::ffi::OsString;
use std::process::ExitCode;

use pyo3::prelude::*;

/// Runs it as [`hccl_cli::main`] does, and returns its exit status.
#[pyfunction]
pub fn run_program(py: Python<'_>, words: Vec<OsString>, copy: Vec<OsString>) -> u8 {
    let code = py.detach(|| hccl_cli::main(&words, &copy));
    // An `ExitCode` can be compared, but not read.
    (0..=u8::MAX).find(|&status| ExitCode::from(status) == code).unwrap_or(1)
}
