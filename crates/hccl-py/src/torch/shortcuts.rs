//! Making the commonest calls with no Python in between.
//!
//! To look their tensors over in Python takes longer than a small exchange.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hccl::internal::Pending;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::operation::{Call, Operation, Reader};
use crate::communicator::{BACKGROUND_BYTES, Communicator};
use crate::member::lock;
use crate::request::Request;
use crate::tracks::Route;

/// Those of one process group.
#[pyclass(frozen, module = "hccl._native")]
pub struct Shortcuts {
    reader: Reader,
    increment_version: Py<PyAny>,
    /// What Python has yet to do for earlier calls, which later ones must not overtake.
    tasks: Py<PyDict>,
    world: Mutex<Option<Py<Communicator>>>,
    collectives: AtomicU64,
    pub bypassed: AtomicU64,
}

/// A call that has begun.
pub struct Queued {
    pub operation: Operation,
    pub pending: Pending,
    /// Its place among the group's collectives, from 1.
    pub number: u64,
    pub output: Py<PyAny>,
    pub is_async: bool,
    is_large: bool,
    world: Py<Communicator>,
}

#[pymethods]
impl Shortcuts {
    #[new]
    fn new(reader: Reader, increment_version: Py<PyAny>, tasks: Py<PyDict>) -> Self {
        let (world, collectives, bypassed) = Default::default();
        Self { reader, increment_version, tasks, world, collectives, bypassed }
    }

    /// Makes the later calls on `world`, or none without one.
    fn use_world(&self, world: Option<Py<Communicator>>) {
        let _old = std::mem::replace(&mut *lock(&self.world), world);
    }

    /// How many the group has made, in any way.
    #[getter]
    fn collectives(&self) -> u64 {
        self.collectives.load(Relaxed)
    }

    #[setter]
    fn set_collectives(&self, count: u64) {
        self.collectives.store(count, Relaxed);
    }

    /// How many of those the journal has been told of.
    #[getter]
    fn bypassed(&self) -> u64 {
        self.bypassed.load(Relaxed)
    }

    /// Makes the call of a process group's `method`, and tells whether it has begun it. For an
    /// asynchronous one it gives the request, the output and the number instead of `True`.
    fn attempt(&self, method: &str, arguments: &Bound<'_, PyTuple>) -> PyResult<Py<PyAny>> {
        let py = arguments.py();
        let Some(queued) = self.queue(parse(method)?, arguments, |_| true)? else {
            return false.into_py_any(py);
        };
        self.follow(py, queued)?.map_or_else(|| true.into_py_any(py), |it| it.into_py_any(py))
    }
}

impl Shortcuts {
    /// Begins a call if it is a plain one, and `is_wanted`.
    #[inline]
    pub fn queue(
        &self,
        operation: Operation,
        arguments: &Bound<'_, PyTuple>,
        is_wanted: impl FnOnce(&Call) -> bool,
    ) -> PyResult<Option<Queued>> {
        let py = arguments.py();
        let world = lock(&self.world).as_ref().map(|world| world.clone_ref(py));
        let Some(world) = world.filter(|_| self.tasks.bind(py).is_empty()) else { return Ok(None) };
        let Communicator { member, timeout } = world.get();
        let Some(call) = self.reader.call(operation, arguments, member.size).filter(is_wanted)
        else {
            return Ok(None);
        };
        let (output, is_async) = (call.output.object.clone_ref(py), call.is_async);
        let is_large = call.output.bytes().max(call.input().bytes()) >= BACKGROUND_BYTES;
        let (ranks, timeout) = (member.world()?, call.timeout.or(*timeout));
        // SAFETY: `hold` keeps the call until it is over.
        let queue = |call: &Call, stream: &_| unsafe { call.queue(&ranks, stream) };
        let pending = match member.hold(Route::Collectives, timeout, call, queue) {
            Ok((pending, ())) => pending,
            Err(refusal) if refusal.is_instance_of::<PyValueError>(py) => return Ok(None),
            Err(error) => return Err(error),
        };
        let number = self.collectives() + 1;
        self.set_collectives(number);
        Ok(Some(Queued { operation, pending, number, output, is_async, is_large, world }))
    }

    /// Waits for a blocking call, or leaves another to the background and gives what its work needs.
    #[inline]
    pub fn follow(
        &self,
        py: Python<'_>,
        queued: Queued,
    ) -> PyResult<Option<(Request, Py<PyAny>, u64)>> {
        let call = (Route::Collectives, queued.pending, None);
        let request = queued.world.get().request(py, call, !queued.is_async, queued.is_large)?;
        // Autograd hears of the same writes as with Gloo.
        if matches!(queued.operation, Operation::AllGatherSingle | Operation::ReduceScatterSingle) {
            self.increment_version.call1(py, ((&queued.output,),))?;
        }
        Ok(queued.is_async.then_some((request, queued.output, queued.number)))
    }
}

pub fn parse(method: &str) -> PyResult<Operation> {
    method.parse().map_err(|_| PyValueError::new_err(format!("{method} has no shortcut")))
}
