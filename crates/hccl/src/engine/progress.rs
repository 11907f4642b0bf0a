//! The progress thread: it sleeps on the endpoint's sockets, answers peers, wakes the threads that
//! wait, and drives the streams that nobody else does. It runs no user code.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use hcomm::{Endpoint, Notice, Ready};

use super::backoff::Backoff;
use super::state::State;
use super::{Effort, Engine, Progress};
use crate::error::{Error, Result};
use crate::stream::Queue;
use crate::sync::{Lock, Maker, Signal};

/// Less than a caller's: this thread takes its time from the user's computation.
const SLEEP_AFTER: Duration = Duration::from_micros(100);

/// With more streams, a turn for each takes longer than waking up would.
const MOST_SPUN_ON: usize = 16;

/// An engine and its progress thread, which ends when this is dropped.
pub(crate) struct Runtime {
    pub engine: Arc<Engine>,
    pub maker: Maker,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Runtime {
    pub fn start(endpoint: Endpoint, rank: usize, ranks: usize) -> Result<Self> {
        let (poller, news) = (endpoint.poller(), Arc::new(Signal::default()));
        let state = Lock::new(State::new(endpoint, rank, ranks, news.clone()));
        let (engine, stop) =
            (Arc::new(Engine { state, poller, news }), Arc::<AtomicBool>::default());
        let shared = (engine.clone(), stop.clone());
        let thread =
            thread::Builder::new()
                .name("hccl-progress".into())
                // A panic has failed the communicators, and peers must still be told so.
                .spawn(move || {
                    while catch_unwind(AssertUnwindSafe(|| run(&shared.0, &shared.1))).is_err() {}
                })
                .map_err(Error::no_thread)?;
        Ok(Self { engine, maker: Maker::default(), stop, thread: Some(thread) })
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Release);
        self.engine.poller.wake();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn run(engine: &Arc<Engine>, stop: &AtomicBool) {
    super::work_in_background();
    let (mut backoff, mut timeout) = (Backoff::new(SLEEP_AFTER), None);
    let (mut streams, mut due) = (Vec::new(), None);
    loop {
        let ready = engine.poller.wait(timeout);
        if stop.load(Ordering::Acquire) {
            return;
        }
        if !ready.is_empty() {
            service(&mut engine.lock(), &ready, &mut streams);
            engine.news.raise();
        }
        if !ready.is_empty() || due.is_some() {
            due = keep_time(&mut engine.lock());
        }
        timeout = [drive(engine, &mut streams, &mut backoff), due].into_iter().flatten().min();
    }
}

/// Handles the sockets, and lists the streams that have unfinished calls.
fn service(state: &mut State, ready: &Ready, streams: &mut Vec<Arc<Queue>>) {
    let mut notices = Vec::new();
    let result = state.endpoint.service(ready, &mut notices).and_then(|()| state.endpoint.drain());
    for notice in notices {
        match notice {
            Notice::Letter { from, bytes } => state.read_letter(from, &bytes),
            Notice::Announcement(context) => state.heed_announcement(context),
            Notice::Exit(endpoint) => state.note_exit(endpoint),
            Notice::Reset(endpoint) => state.note_reset(endpoint),
        }
    }
    state.send_outbox();
    state.serve_windows();
    state.endpoint.flush();
    if let Err(error) = result {
        fail_all(state, error);
    }

    for group in state.groups.iter_mut() {
        group.streams.forget_dropped();
        streams.extend(group.streams.unfinished().map(|last| last.queue));
    }
    streams.sort_unstable_by_key(Arc::as_ptr);
    streams.dedup_by_key(|queue| Arc::as_ptr(queue));
}

fn keep_time(state: &mut State) -> Option<Duration> {
    state.endpoint.keep_time().map_err(|error| fail_all(state, error)).ok()?
}

fn fail_all(state: &mut State, error: Box<hcomm::Error>) {
    let error = Error::from_hcomm(error);
    for group in state.groups.iter().map(|(id, _)| id).collect::<Vec<_>>() {
        state.fail_locally(group, &error);
    }
}

/// Gives each stream a turn, drops those that need no more, and returns how long to sleep.
fn drive(
    engine: &Arc<Engine>,
    streams: &mut Vec<Arc<Queue>>,
    backoff: &mut Backoff,
) -> Option<Duration> {
    let (mut moved, mut timeout) = (false, Duration::MAX);
    if streams.len() > MOST_SPUN_ON {
        backoff.effort = Effort::BeforeSleep;
    }
    streams.retain(|queue| {
        match queue.advance_in_background(engine, backoff.effort) {
            Progress::Done(()) => return false,
            Progress::Moved => (moved, timeout) = (true, Duration::ZERO),
            Progress::Stuck { .. } => timeout = Duration::ZERO,
            Progress::Sleep(nap) => timeout = timeout.min(nap.longest),
        }
        true
    });
    if moved || streams.is_empty() {
        *backoff = Backoff::new(SLEEP_AFTER);
    } else if backoff.effort != Effort::BeforeSleep {
        // As if oversubscribed, since the user's own thread may want this core.
        backoff.pause(true);
    }
    (!streams.is_empty()).then_some(timeout)
}
