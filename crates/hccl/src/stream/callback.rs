//! Users' functions, which run on a thread of their own so that they hold up only their stream.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::Sender;

use super::task::{RECHECK, Task};
use crate::engine::{Effort, Progress};
use crate::error::{Error, ErrorKind, Result};
use crate::sync::Signal;

/// A function, and where to say that it has returned.
pub(super) struct Invocation {
    function: Box<dyn FnOnce() + Send>,
    outcome: Arc<Outcome>,
}

#[derive(Default)]
struct Outcome {
    result: std::sync::OnceLock<Result<()>>,
    known: Arc<Signal>,
}

impl Invocation {
    pub fn run(self) {
        let result = catch_unwind(AssertUnwindSafe(self.function));
        let panicked = |_| Error::new(ErrorKind::Aborted, "a stream's callback panicked");
        self.outcome.result.get_or_init(|| result.map_err(panicked));
        self.outcome.known.raise();
    }
}

pub(super) struct Callback {
    function: Option<Box<dyn FnOnce() + Send>>,
    thread: Sender<Invocation>,
    outcome: Arc<Outcome>,
}

impl Callback {
    pub fn new(function: Box<dyn FnOnce() + Send>, thread: Sender<Invocation>) -> Self {
        Self { function: Some(function), thread, outcome: Arc::default() }
    }

    fn send(&self, function: Box<dyn FnOnce() + Send>) {
        // The thread lives for as long as any sender does.
        let _ = self.thread.send(Invocation { function, outcome: self.outcome.clone() });
    }
}

impl Task for Callback {
    fn poll(&mut self, effort: Effort) -> Progress<Result<()>> {
        if let Some(function) = self.function.take() {
            self.send(function);
        }
        let stuck = Progress::stuck_on(&self.outcome.known, effort, RECHECK);
        self.outcome.result.get().cloned().map_or(stuck, Progress::Done)
    }

    fn is_urgent(&self) -> bool {
        true
    }
}

impl Drop for Callback {
    /// Dropping what a function holds is user code too. It may wait for the stream, which is locked
    /// while it cancels its tasks.
    fn drop(&mut self) {
        if let Some(unused) = self.function.take() {
            self.send(Box::new(move || drop(unused)));
        }
    }
}
