//! A process group's methods that leave out PyTorch's dispatcher.

use std::sync::atomic::Ordering::Relaxed;

use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::journal::{Entry, Journal};
use super::operation::{Call, Operation};
use super::shortcuts::{Shortcuts, parse};

/// One method of one group.
#[pyclass(frozen, module = "hccl._native")]
pub struct Bypass {
    operation: Operation,
    group: Group,
    /// PyTorch's own method.
    dispatch: Py<PyAny>,
}

/// What all of a group's bypasses share.
#[derive(FromPyObject)]
struct Group {
    shortcuts: Py<Shortcuts>,
    /// It explains errors, and makes the work of asynchronous calls.
    backend: Py<PyAny>,
    /// What a blocking call returns.
    finished: Py<PyAny>,
    /// Each tells whether something is watching the dispatcher: for any call, or for one that is
    /// asynchronous.
    observers: Vec<Py<PyAny>>,
    async_observers: Vec<Py<PyAny>>,
    /// With what it is to call this group.
    journal: Option<(Py<Journal>, Py<PyAny>)>,
}

#[pymethods]
impl Bypass {
    #[new]
    fn new(method: &str, group: Group, dispatch: Py<PyAny>) -> PyResult<Self> {
        Ok(Self { operation: parse(method)?, group, dispatch })
    }

    #[pyo3(signature = (*arguments, **named))]
    fn call(
        &self,
        arguments: &Bound<'_, PyTuple>,
        named: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Py<PyAny>> {
        let py = arguments.py();
        let outcome = match named.is_some() || is_any(py, &self.group.observers) {
            true => Ok(None),
            false => self.attempt(arguments),
        };
        match outcome {
            Ok(Some(work)) => Ok(work),
            Ok(None) => self.dispatch.call(py, arguments, named),
            Err(error) if error.is_instance_of::<PyException>(py) => {
                let explained = self.group.backend.bind(py).call_method1("_explain", (error,))?;
                Err(PyErr::from_value(explained))
            }
            Err(interrupt) => Err(interrupt),
        }
    }
}

impl Bypass {
    #[inline]
    fn attempt(&self, arguments: &Bound<'_, PyTuple>) -> PyResult<Option<Py<PyAny>>> {
        let (py, Group { backend, async_observers, journal, .. }) = (arguments.py(), &self.group);
        let (shortcuts, mut shapes) = (self.group.shortcuts.get(), None);
        let is_wanted = |call: &Call| {
            shapes =
                Some((call.input().shape.clone(), call.output.shape.clone(), call.output.element));
            !(call.is_async && is_any(py, async_observers))
        };
        let Some(queued) = shortcuts.queue(self.operation, arguments, is_wanted)? else {
            return Ok(None);
        };
        if let Some(((journal, name), shapes)) = journal.as_ref().zip(shapes) {
            let bypassed = shortcuts.bypassed.fetch_add(1, Relaxed) + 1;
            journal.get().add(Entry::new((name.clone_ref(py), bypassed), &queued, shapes));
        }
        match shortcuts.follow(py, queued)? {
            Some(call) => backend.call_method1(py, intern!(py, "_work_of"), call).map(Some),
            None => Ok(Some(self.group.finished.clone_ref(py))),
        }
    }
}

#[inline]
fn is_any(py: Python<'_>, observers: &[Py<PyAny>]) -> bool {
    observers.iter().any(|it| it.bind(py).call0().and_then(|it| it.is_truthy()).unwrap_or(true))
}
