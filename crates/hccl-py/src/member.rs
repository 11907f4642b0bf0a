//! One rank's unfinished calls, and the arrays that they keep alive.
//!
//! Every call is queued, so that a wait for it can be broken off.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use hccl::{Communicator, Operands, Pending, Stream};
use pyo3::prelude::*;

use crate::array::Arrays;
use crate::error::exception;
use crate::graph::Recorder;
use crate::waiting;

/// Every call looks through the tracks, so with more than this the idle ones go.
const KEPT_TRACKS: usize = 16;

/// The calls of one route run in order. No route holds up another.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Collectives,
    Send { to: usize, tag: u64 },
    Recv { from: Option<usize>, tag: u64 },
}

pub struct Member {
    /// Locked only by a thread that holds the GIL throughout, so a fork never finds it locked.
    tracks: Mutex<Vec<Track>>,
    /// That of its latest capture. It is locked likewise.
    recorder: Mutex<Weak<Recorder>>,
    was_interrupted: AtomicBool,
    pub world: Communicator,
}

/// A stream, which serves one route for as long as it has calls.
struct Track {
    route: Route,
    /// Before the arrays, because dropping it waits for their calls.
    stream: Stream,
    calls: VecDeque<(Pending, Box<dyn Send>)>,
    /// Whether all its calls have been left to the background.
    is_started: bool,
}

impl Member {
    pub fn new(world: Communicator) -> Self {
        let (tracks, recorder, was_interrupted) = Default::default();
        Self { tracks, recorder, was_interrupted, world }
    }

    /// What takes its calls instead, during a capture.
    pub fn recorder(&self) -> Option<Arc<Recorder>> {
        let latest = self.recorder.lock().unwrap_or_else(PoisonError::into_inner).upgrade();
        latest.filter(|recorder| recorder.stream.is_capturing())
    }

    pub fn record_with(&self, recorder: &Arc<Recorder>) {
        *self.recorder.lock().unwrap_or_else(PoisonError::into_inner) = Arc::downgrade(recorder);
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
        let track = track_for(&mut tracks, route);
        track.stream.set_timeout(timeout);
        let queued = call(&arrays, &track.stream);
        let queued = queued.map(|value| (track.stream.pending(), value));
        match &queued {
            Ok((pending, _)) if !pending.is_finished() => {
                track.calls.push_back((pending.clone(), Box::new(arrays)));
                track.is_started = false;
            }
            _ => {}
        }
        release_finished(tracks);
        queued.map_err(exception)
    }

    /// Has the calls of the routes that `matter` go on in the background.
    pub fn start(&self, matter: impl Fn(Route) -> bool) {
        for track in self.tracks().iter_mut().filter(|it| !it.is_started && matter(it.route)) {
            track.is_started = true;
            track.stream.start();
        }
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
            self.start(|other| other != route);
            waiting::in_turns(py, limit, attempt)
        };
        release_finished(self.tracks());
        outcome.inspect_err(|_| self.was_interrupted.store(true, Relaxed))
    }

    /// Waits for the queued collectives, on which peers count, unless the user has broken off a
    /// wait. Then ends all calls.
    pub fn close(&self, py: Python<'_>) -> PyResult<()> {
        let finished = match self.last_calls().iter().find(|it| it.0 == Route::Collectives) {
            Some((route, last)) if !self.was_interrupted.load(Relaxed) => {
                self.wait(py, (*route, last), Duration::MAX).map(drop)
            }
            _ => Ok(()),
        };
        self.world.leave().map_err(exception)?;
        for (route, last) in self.last_calls() {
            self.wait(py, (route, &last), Duration::MAX)?;
        }
        finished
    }

    fn last_calls(&self) -> Vec<(Route, Pending)> {
        self.tracks().iter().filter_map(|it| Some((it.route, it.calls.back()?.0.clone()))).collect()
    }

    fn tracks(&self) -> MutexGuard<'_, Vec<Track>> {
        self.tracks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        // It fails only in a forked child, where nothing waits.
        let _ = self.world.leave();
    }
}

fn track_for(tracks: &mut Vec<Track>, route: Route) -> &mut Track {
    let own = tracks.iter().position(|track| track.route == route);
    let index = own.or_else(|| tracks.iter().position(|track| track.calls.is_empty()));
    let index = index.unwrap_or_else(|| {
        tracks.push(Track {
            route,
            stream: Stream::new(),
            calls: VecDeque::new(),
            is_started: false,
        });
        tracks.len() - 1
    });
    tracks[index].route = route;
    &mut tracks[index]
}

fn release_finished(mut tracks: MutexGuard<'_, Vec<Track>>) {
    let mut finished = Vec::new();
    for Track { calls, .. } in tracks.iter_mut() {
        let over = calls.iter().take_while(|(call, _)| call.is_finished()).count();
        finished.extend(calls.drain(..over));
    }
    if tracks.len() > KEPT_TRACKS {
        tracks.retain(|track| !track.calls.is_empty());
    }
    // The lock goes first, since letting go of an array may run Python code.
    drop(tracks);
}
