//! `hccl.Request`.

use std::sync::Arc;
use std::time::Duration;

use hccl::Sender;
use hccl::internal::Pending;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::exception;
use crate::member::Member;
use crate::tracks::Route;
use crate::waiting::Seconds;

/// A call that has been made. It goes on, and keeps its arrays alive, even if this is dropped.
#[pyclass(frozen, subclass, module = "hccl")]
pub struct Request {
    pub member: Arc<Member>,
    pub route: Route,
    /// `None` for a call that has only been captured.
    pub call: Option<Pending>,
    pub sender: Option<Sender>,
}

#[pymethods]
impl Request {
    /// Waits until the call is over, and raises its error if it has failed.
    ///
    /// Returns `False` if `timeout` seconds pass first. The call then goes on.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<bool> {
        let limit = timeout.map_or(Duration::MAX, |Seconds(limit)| limit);
        let outcome = self.member.wait(py, (self.route, self.call()?), limit)?;
        Ok(outcome.transpose().map_err(exception)?.is_some())
    }

    /// Whether the call is over, with or without a failure.
    pub fn done(&self) -> PyResult<bool> {
        let is_over = self.call()?.is_finished();
        if !is_over {
            self.member.tracks().start_all(None);
        }
        Ok(is_over)
    }

    /// The rank that a receive has its data from, once that is known.
    #[getter]
    fn source(&self) -> Option<usize> {
        match self.route {
            Route::Recv { from, .. } => from.or_else(|| self.sender.as_ref()?.rank()),
            _ => None,
        }
    }
}

impl Request {
    pub fn call(&self) -> PyResult<&Pending> {
        let message = "cannot wait for a captured call, which does not run; wait for a replay";
        self.call.as_ref().ok_or_else(|| PyValueError::new_err(message))
    }
}
