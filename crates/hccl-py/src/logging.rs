//! Hands the library's log lines to Python's `logging`.
//!
//! Lines are written under the engine's lock, which a thread that holds the GIL may be waiting for.
//! So they are only queued there. A thread that exists while there are any takes the GIL for them.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use hcomm::log::print;
use hcomm::sys::fork::PerProcess;
use log::{Level, Log, Metadata, Record};
use pyo3::prelude::*;

/// Further lines are printed, so that a slow handler takes no more memory.
const MAX_QUEUED: usize = 10_000;

/// A handler may be waiting for the thread that flushes.
const FLUSH_LIMIT: Duration = Duration::from_secs(10);

/// Without one, `std::thread` reads the environment.
const STACK_BYTES: usize = 8 << 20;

#[derive(Default)]
struct Queue {
    lines: VecDeque<(Level, String)>,
    has_thread: bool,
    phase: Phase,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Unused,
    /// `atexit` has [`stop`].
    Forwarding,
    Stopped,
}

/// A forked child has neither its parent's lines nor its thread.
static QUEUE: PerProcess<Mutex<Queue>> = PerProcess::new(Mutex::default);
static THREAD_ENDED: PerProcess<Condvar> = PerProcess::new(Condvar::new);

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Notes which levels `logging` takes now. Other lines are printed at once, with no need of the
/// GIL.
pub fn follow_configuration(py: Python<'_>) -> PyResult<()> {
    let mut most = log::LevelFilter::Off;
    if py.import("sys")?.getattr("modules")?.contains("logging")? {
        for level in Level::iter() {
            if logger_for(py, level)?.is_some() {
                most = level.to_level_filter();
            }
        }
    }
    if most != log::LevelFilter::Off && queue().phase == Phase::Unused {
        // After `logging`'s own function, and so it runs before that closes the handlers.
        py.import("atexit")?.call_method1("register", (wrap_pyfunction!(stop, py)?,))?;
        queue().phase = Phase::Forwarding;
        // A forked child has inherited it.
        let _ = log::set_logger(&Forwarder);
    }
    log::set_max_level(most);
    Ok(())
}

/// Waits until `logging` has had every line so far.
pub fn flush(py: Python<'_>) {
    if queue().has_thread {
        py.detach(|| Forwarder.flush());
    }
}

/// No thread may take the GIL once the interpreter has begun to finalize.
#[pyfunction]
fn stop(py: Python<'_>) {
    queue().phase = Phase::Stopped;
    flush(py);
    let left = std::mem::take(&mut queue().lines);
    left.into_iter().for_each(|(_, line)| print(line));
}

struct Forwarder;

impl Log for Forwarder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "hccl"
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let (line, mut queue) = (record.args().to_string(), queue());
        if queue.phase == Phase::Forwarding && queue.lines.len() < MAX_QUEUED {
            let thread = || thread::Builder::new().name("hccl-log".into()).stack_size(STACK_BYTES);
            queue.has_thread = queue.has_thread || thread().spawn(deliver).is_ok();
            if queue.has_thread {
                return queue.lines.push_back((record.level(), line));
            }
        }
        drop(queue);
        print(line);
    }

    fn flush(&self) {
        drop(THREAD_ENDED.wait_timeout_while(queue(), FLUSH_LIMIT, |queue| queue.has_thread));
    }
}

fn deliver() {
    let next = || queue().lines.pop_front();
    loop {
        let attached = Python::try_attach(|py| {
            while let Some((level, line)) = next() {
                let log = |logger: Bound<'_, PyAny>| {
                    logger.call_method1("log", (number(level), &line)).is_ok()
                };
                if !logger_for(py, level).ok().flatten().is_some_and(log) {
                    print(line);
                }
            }
        });
        // Only now has it let go of the interpreter, so only now may `stop` return.
        let mut queue = queue();
        if queue.lines.is_empty() || attached.is_none() {
            queue.lines.drain(..).for_each(|(_, line)| print(line));
            queue.has_thread = false;
            return THREAD_ENDED.notify_all();
        }
    }
}

/// The library's logger, if the program has given it a handler and it takes this level.
fn logger_for(py: Python<'_>, level: Level) -> PyResult<Option<Bound<'_, PyAny>>> {
    let logger = py.import("logging")?.call_method1("getLogger", ("hccl",))?;
    let is_taken = logger.call_method0("hasHandlers")?.is_truthy()?
        && logger.call_method1("isEnabledFor", (number(level),))?.is_truthy()?;
    Ok(is_taken.then_some(logger))
}

/// `logging`'s own.
fn number(level: Level) -> u8 {
    match level {
        Level::Error => 40,
        Level::Warn => 30,
        Level::Info => 20,
        Level::Debug | Level::Trace => 10,
    }
}
