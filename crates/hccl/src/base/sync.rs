//! Locks and signals for threads that poll.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

pub(crate) use hcomm::sys::fork::{Maker, PerProcess};

use super::error::{Error, ErrorKind, Result};

/// A mutex that a polling loop cannot hog: a thread that comes back for it lets those go first
/// that are already waiting. `parking_lot` is fair too, but its global table breaks in a forked
/// child.
#[derive(Default)]
pub(crate) struct Lock<T> {
    value: Mutex<T>,
    waiting: AtomicUsize,
}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self { value: Mutex::new(value), waiting: AtomicUsize::new(0) }
    }

    #[inline(always)]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        if self.waiting.load(Relaxed) == 0
            && let Ok(guard) = self.value.try_lock()
        {
            return guard;
        }
        self.queue_up()
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.value.try_lock().ok()
    }

    #[cold]
    fn queue_up(&self) -> MutexGuard<'_, T> {
        for _ in 0..64 {
            if self.waiting.load(Relaxed) == 0 {
                break;
            }
            thread::yield_now();
        }
        self.waiting.fetch_add(1, Relaxed);
        let guard = self.value.lock().unwrap_or_else(PoisonError::into_inner);
        self.waiting.fetch_sub(1, Relaxed);
        guard
    }
}

/// Wakes sleepers. One that reads the count before it looks at its condition misses nothing.
#[derive(Default)]
pub(crate) struct Signal {
    count: Mutex<u64>,
    raised: Condvar,
}

impl Signal {
    pub fn count(&self) -> u64 {
        *self.lock()
    }

    pub fn raise(&self) {
        *self.lock() += 1;
        self.raised.notify_all();
    }

    /// Sleeps until the count is no longer `seen`, for at most `timeout`.
    pub fn wait(&self, seen: u64, timeout: Duration) {
        drop(self.raised.wait_timeout_while(self.lock(), timeout, |count| *count == seen));
    }

    fn lock(&self) -> MutexGuard<'_, u64> {
        self.count.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) fn spawn<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    thread::Builder::new().name(name.into()).spawn(body).map_err(|error| {
        Error::new(ErrorKind::System, format!("cannot start a thread: {error}; check `ulimit -u`"))
    })
}

/// Refuses the use of a `thing` that came through a fork. Call it before taking the thing's locks.
#[inline(always)]
pub(crate) fn check_maker(maker: Maker, thing: &str) -> Result<()> {
    if maker.is_this_process() { Ok(()) } else { Err(inherited(thing)) }
}

#[cold]
fn inherited(thing: &str) -> Error {
    Error::invalid(format!(
        "this {thing} was made before a fork, and belongs to the parent process; make a new one"
    ))
}
