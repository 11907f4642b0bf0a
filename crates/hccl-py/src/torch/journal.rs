//! The latest calls that PyTorch's flight recorder has not seen.

use std::collections::VecDeque;
use std::ffi::c_ulong;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use hccl::internal::Pending;
use pyo3::prelude::*;

use super::operation::Operation;
use super::shortcuts::Queued;
use crate::array::{Element, Shape};
use crate::member::lock;

unsafe extern "C" {
    /// Part of Python's stable interface.
    safe fn PyThread_get_thread_ident() -> c_ulong;
}

/// It keeps as many as its `capacity`.
#[pyclass(frozen, module = "hccl._native")]
pub struct Journal {
    entries: Mutex<VecDeque<Entry>>,
    capacity: usize,
}

pub struct Entry {
    group: Py<PyAny>,
    operation: Operation,
    /// Its place among the group's collectives, and among those of them that came here.
    number: u64,
    bypassed: u64,
    /// Those of the input and the output, and their type.
    shapes: (Shape, Shape, Element),
    time: SystemTime,
    thread: c_ulong,
    pending: Pending,
}

/// An entry, as a dictionary.
#[derive(IntoPyObject)]
struct Listed {
    group: Py<PyAny>,
    method: &'static str,
    number: u64,
    bypassed: u64,
    input_shape: Vec<usize>,
    output_shape: Vec<usize>,
    dtype: String,
    time_ns: u64,
    thread: c_ulong,
    has_succeeded: bool,
}

#[pymethods]
impl Journal {
    #[new]
    fn new(capacity: usize) -> Self {
        Self { entries: Mutex::default(), capacity }
    }

    /// The oldest comes first.
    fn entries(&self, py: Python<'_>) -> Vec<Listed> {
        lock(&self.entries).iter().map(|entry| entry.listed(py)).collect()
    }

    fn clear(&self) {
        let _old = std::mem::take(&mut *lock(&self.entries));
    }
}

impl Journal {
    #[inline]
    pub fn add(&self, entry: Entry) {
        let mut entries = lock(&self.entries);
        let _oldest = if entries.len() >= self.capacity { entries.pop_front() } else { None };
        entries.push_back(entry);
        // The lock goes first, since letting go of a group may run Python code.
        drop(entries);
    }
}

impl Entry {
    #[inline]
    pub fn new(
        (group, bypassed): (Py<PyAny>, u64),
        call: &Queued,
        shapes: (Shape, Shape, Element),
    ) -> Self {
        let (time, thread) = (SystemTime::now(), PyThread_get_thread_ident());
        let Queued { operation, number, .. } = *call;
        Self {
            group,
            operation,
            number,
            bypassed,
            shapes,
            time,
            thread,
            pending: call.pending.clone(),
        }
    }

    fn listed(&self, py: Python<'_>) -> Listed {
        let (input, output, element) = &self.shapes;
        let since_epoch = self.time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Listed {
            group: self.group.clone_ref(py),
            method: self.operation.into(),
            number: self.number,
            bypassed: self.bypassed,
            input_shape: input.to_vec(),
            output_shape: output.to_vec(),
            dtype: element.to_string(),
            time_ns: since_epoch.as_nanos() as u64,
            thread: self.thread,
            has_succeeded: self.pending.is_finished()
                && self.pending.wait_within(Duration::ZERO).is_ok(),
        }
    }
}
