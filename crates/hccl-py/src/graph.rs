//! `hccl.Graph`.

use std::sync::{Arc, Mutex, OnceLock};

use hccl::{Capture, Operands, Stream};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::array::Arrays;
use crate::communicator::Communicator;
use crate::error::exception;
use crate::member::lock;
use crate::request::Request;
use crate::tracks::Route;

/// The calls that are made in a `with` block, to be replayed on what their arrays hold by then.
///
/// It keeps those arrays alive.
#[pyclass(frozen, module = "hccl")]
pub struct Graph {
    /// Replays take their turn among the first one's collectives.
    communicators: Vec<Py<Communicator>>,
    recorder: Arc<Recorder>,
    capture: Mutex<Option<Capture>>,
    graph: OnceLock<hccl::Graph>,
}

/// The stream that is captured, and the arrays of its calls.
#[derive(Default)]
pub struct Recorder {
    pub stream: Stream,
    arrays: Mutex<Vec<Arrays>>,
}

impl Recorder {
    /// Records a `call`, which must write only what `arrays` were borrowed to have written.
    pub fn record<T>(
        &self,
        arrays: Arrays,
        call: impl FnOnce(Operands<'_>, &Stream) -> hccl::Result<T>,
    ) -> PyResult<T> {
        // SAFETY: the call runs only in replays, each of which keeps this recorder alive.
        let recorded = call(unsafe { arrays.on(&self.stream) }, &self.stream).map_err(exception)?;
        lock(&self.arrays).push(arrays);
        Ok(recorded)
    }
}

impl Graph {
    pub fn new(communicators: Vec<Py<Communicator>>) -> Self {
        let (recorder, capture, graph) = Default::default();
        Self { communicators, recorder, capture, graph }
    }
}

#[pymethods]
impl Graph {
    fn __enter__(this: Py<Self>) -> PyResult<Py<Self>> {
        let Self { communicators, recorder, capture, graph } = this.get();
        let members = || communicators.iter().map(|it| &it.get().member);
        if graph.get().is_some() || !lock(&recorder.arrays).is_empty() {
            return Err(PyValueError::new_err("this graph has been captured; make a new one"));
        }
        if members().any(|member| member.recorder().is_some()) {
            return Err(PyValueError::new_err("the communicator is in a capture; end that first"));
        }
        *lock(capture) = Some(recorder.stream.begin_capture().map_err(exception)?);
        members().for_each(|member| member.record_with(recorder));
        Ok(this)
    }

    /// Ends the capture without waiting for any peer. An exception discards it.
    #[pyo3(signature = (kind, *_details))]
    fn __exit__(&self, kind: &Bound<'_, PyAny>, _details: &Bound<'_, PyTuple>) -> PyResult<()> {
        let capture = lock(&self.capture).take();
        if let Some(capture) = capture.filter(|_| kind.is_none()) {
            let graph = capture.end().map_err(exception)?;
            self.graph.get_or_init(|| graph);
        }
        Ok(())
    }

    /// Records a copy of `data` into `out`, which has the same type and length.
    fn copy(&self, data: &Bound<'_, PyAny>, out: &Bound<'_, PyAny>) -> PyResult<()> {
        let arrays = Arrays::two(data, out)?;
        let (from, into, bytes) = arrays.for_copy()?;
        if !self.recorder.stream.is_capturing() {
            return Err(PyValueError::new_err("record a copy inside the graph's `with` block"));
        }
        // SAFETY: those are the arrays' bytes, which are kept as a call's are.
        self.recorder.record(arrays, |_, stream| unsafe { stream.copy_raw(from, into, bytes) })
    }

    /// Runs all that was captured. Every rank that it involves replays a matching graph.
    #[pyo3(signature = (*, wait=true))]
    fn replay(&self, py: Python<'_>, wait: bool) -> PyResult<Request> {
        let graph = self.graph.get().ok_or_else(|| {
            PyValueError::new_err("the graph is unfinished; let its `with` block end without error")
        })?;
        let (first, route) = (self.communicators[0].get(), Route::Collectives);
        if first.member.recorder().is_some() {
            return Err(PyValueError::new_err(
                "a graph cannot hold a replay; end the capture first",
            ));
        }
        for communicator in &self.communicators {
            communicator.get().member.world()?;
        }
        let replay = |_: &_, stream: &Stream| stream.replay(graph);
        let (call, ()) = first.member.hold(route, first.timeout, self.recorder.clone(), replay)?;
        first.request(py, (route, call, None), wait, true)
    }

    /// The number of calls and copies that a replay makes, once the first has fused them.
    #[getter]
    fn steps(&self) -> Option<usize> {
        self.graph.get()?.steps()
    }
}
