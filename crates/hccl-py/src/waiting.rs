//! Waiting without the GIL, and so that Ctrl-C ends the wait.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

/// How often a wait looks for signals.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

/// Repeats an `attempt` of limited length until it has an answer, or for at most `limit`. An error
/// is a signal handler's.
pub fn in_turns<T: Send>(
    py: Python<'_>,
    mut limit: Duration,
    attempt: impl Fn(Duration) -> Option<T> + Sync,
) -> PyResult<Option<T>> {
    loop {
        let turn = limit.min(SIGNAL_CHECK);
        limit -= turn;
        let answer = py.detach(|| attempt(turn));
        if answer.is_some() || limit.is_zero() {
            return Ok(answer);
        }
        py.check_signals()?;
    }
}

/// Runs `work`, which cannot be interrupted, on a thread that a signal leaves behind.
pub fn elsewhere<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    let (report, reports) = mpsc::channel();
    thread::Builder::new().name("hccl-join".into()).spawn(move || drop(report.send(work())))?;
    let reports = Mutex::new(reports);
    let outcome = in_turns(py, Duration::MAX, |turn| {
        let outcome = reports.lock().unwrap_or_else(PoisonError::into_inner).recv_timeout(turn);
        Some(outcome).filter(|it| !matches!(it, Err(RecvTimeoutError::Timeout)))
    })?;
    let panicked = || PyRuntimeError::new_err("a thread of hccl has panicked; see its output");
    outcome.and_then(Result::ok).ok_or_else(panicked)
}

/// A length of time that Python gives in seconds. Infinity is no limit.
#[derive(Clone, Copy)]
pub struct Seconds(pub Duration);

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match object.extract::<f64>()? {
            seconds @ 0.0.. => {
                Ok(Self(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
            }
            bad => Err(PyValueError::new_err(format!("the timeout is {bad}; give 0 or more"))),
        }
    }
}
