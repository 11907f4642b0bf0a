//! One rank's unfinished calls, and the arrays that they keep alive.
//!
//! Every call is queued, so that a wait for it can be broken off.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use hccl::internal::{Pending, StreamExt};
use hccl::{Communicator, Operands, Stream};
use pyo3::prelude::*;

use crate::array::Arrays;
use crate::error::exception;
use crate::graph::Recorder;
use crate::tracks::{Route, Tracks};
use crate::waiting;

/// Its locks are taken only by a thread that holds the GIL throughout, so a fork finds them open.
pub struct Member {
    pub rank: usize,
    pub size: usize,
    tracks: Mutex<Tracks>,
    /// That of its latest capture.
    recorder: Mutex<Weak<Recorder>>,
    pub was_interrupted: AtomicBool,
    world: Mutex<Result<Communicator, Closed>>,
}

/// All that is kept of a closed communicator, which Python may refer to for any length of time.
struct Closed {
    error: hccl::Error,
    lost_ranks: Vec<usize>,
}

impl Member {
    pub fn new(world: Communicator) -> Self {
        let (tracks, recorder, was_interrupted) = Default::default();
        let (rank, size) = (world.rank(), world.size());
        Self { rank, size, tracks, recorder, was_interrupted, world: Mutex::new(Ok(world)) }
    }

    /// Fails once it is closed.
    pub fn world(&self) -> PyResult<Communicator> {
        let world = lock(&self.world).as_ref().cloned().map_err(|closed| closed.error.clone());
        world.map_err(exception)
    }

    pub fn lost_ranks(&self) -> Vec<usize> {
        match &*lock(&self.world) {
            Ok(world) => world.lost_ranks(),
            Err(closed) => closed.lost_ranks.clone(),
        }
    }

    /// What takes its calls instead, during a capture.
    pub fn recorder(&self) -> Option<Arc<Recorder>> {
        let latest = lock(&self.recorder).upgrade();
        latest.filter(|recorder| recorder.stream.is_capturing())
    }

    pub fn record_with(&self, recorder: &Arc<Recorder>) {
        *lock(&self.recorder) = Arc::downgrade(recorder);
    }

    /// Queues a `call`, which must write only what `arrays` were borrowed to have written.
    pub fn queue<T>(
        &self,
        route: Route,
        timeout: Option<Duration>,
        arrays: Arrays,
        call: impl FnOnce(Operands<'_>, &Stream) -> hccl::Result<T>,
    ) -> PyResult<(Pending, T)> {
        self.hold(route, timeout, arrays, |arrays, stream| {
            // SAFETY: a refused call has not begun, and an unfinished one's arrays are kept.
            call(unsafe { arrays.on(stream) }, stream)
        })
    }

    /// Queues a `call`, and keeps `arrays` alive until it is over.
    pub fn hold<A: Send + 'static, T>(
        &self,
        route: Route,
        timeout: Option<Duration>,
        arrays: A,
        call: impl FnOnce(&A, &Stream) -> hccl::Result<T>,
    ) -> PyResult<(Pending, T)> {
        let mut tracks = self.tracks();
        let stream = tracks.stream(route);
        stream.set_timeout(timeout);
        let queued = call(&arrays, stream).map(|value| (stream.pending(), value));
        match &queued {
            Ok((pending, _)) if !pending.is_finished() => {
                tracks.keep(route, (pending.clone(), Box::new(arrays)));
            }
            _ => {}
        }
        release_finished(tracks, route);
        queued.map_err(exception)
    }

    /// Waits for a call for at most `limit`, and gives its outcome if it has one by then. The outer
    /// error is a signal handler's.
    pub fn wait(
        &self,
        py: Python<'_>,
        (route, call): (Route, &Pending),
        limit: Duration,
    ) -> PyResult<Option<hccl::Result<()>>> {
        let attempt =
            |turn| call.wait_within(turn).map(|is_over| is_over.then_some(())).transpose();
        let outcome = if call.is_finished() {
            Ok(attempt(Duration::ZERO))
        } else {
            // A peer may need those before it gets to this one.
            self.tracks().start_all(Some(route));
            waiting::in_turns(py, limit, attempt)
        };
        release_finished(self.tracks(), route);
        outcome.inspect_err(|_| self.was_interrupted.store(true, Relaxed))
    }

    /// Waits for the queued collectives, whose failures are left to their requests.
    pub fn finish_collectives(&self, py: Python<'_>) -> PyResult<()> {
        let last_calls = self.tracks().last_calls();
        match last_calls.first() {
            Some((Route::Collectives, last)) => {
                self.wait(py, (Route::Collectives, last), Duration::MAX).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Waits for the queued collectives, on which peers count, unless the user has broken off a
    /// wait. Then ends all calls, and lets go of the communicator.
    pub fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Ok(world) = self.world() else { return Ok(()) };
        let last_calls = || self.tracks().last_calls();
        let was_interrupted = self.was_interrupted.load(Relaxed);
        let finished = if was_interrupted { Ok(()) } else { self.finish_collectives(py) };
        hccl::internal::leave(&world).map_err(exception)?;
        for (route, last) in last_calls() {
            self.wait(py, (route, &last), Duration::MAX)?;
        }
        if let Err(error) = world.check() {
            *lock(&self.world) = Err(Closed { error, lost_ranks: world.lost_ranks() });
        }
        let tracks = std::mem::take(&mut *self.tracks());
        drop(tracks);
        py.detach(|| drop(world));
        finished
    }

    pub fn tracks(&self) -> MutexGuard<'_, Tracks> {
        lock(&self.tracks)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if let Ok(world) = &*lock(&self.world) {
            // It fails only in a forked child, where nothing waits.
            let _ = hccl::internal::leave(world);
        }
    }
}

fn release_finished(mut tracks: MutexGuard<'_, Tracks>, route: Route) {
    let _finished = tracks.take_finished(route);
    // The lock goes first, since letting go of an array may run Python code.
    drop(tracks);
}

/// Only for a thread that holds the GIL throughout.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
