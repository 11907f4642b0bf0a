//! The progress thread: it sleeps on the endpoint's sockets, answers peers, wakes the threads that
//! wait, and drives the streams that nobody else does. It runs no user code.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::driver::{drive, sweep};
use super::queue::Queue;
use super::runtime::Runtime;
use crate::base::{Effort, Progress, Result, spawn};
use crate::exec::work_in_background;

/// Less than a caller's: this thread takes its time from the user's computation.
const SLEEP_AFTER: Duration = Duration::from_micros(100);

/// With more streams, a turn for each takes longer than waking up would.
const MOST_SPUN_ON: usize = 16;

/// How long closing waits for other servers to acknowledge what they have been sent. A rank that
/// runs does so at once, whatever its program is doing.
const LINGER: Duration = Duration::from_secs(1);

/// It ends when this is dropped.
pub(super) struct ProgressThread {
    pub runtime: Arc<Runtime>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl ProgressThread {
    pub fn start(runtime: Arc<Runtime>) -> Result<Self> {
        let stop = Arc::<AtomicBool>::default();
        let shared = (runtime.clone(), stop.clone());
        // A panic has failed the communicators, and peers must still be told so.
        let thread = spawn("hccl-progress", move || {
            while catch_unwind(AssertUnwindSafe(|| run(&shared.0, &shared.1))).is_err() {}
            linger(&shared.0);
        })?;
        Ok(Self { runtime, stop, thread: Some(thread) })
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Release);
        self.runtime.poller.wake();
        self.thread.take().map(JoinHandle::join);
    }
}

fn run(runtime: &Arc<Runtime>, stop: &AtomicBool) {
    work_in_background();
    // How long the next look at the sockets may sleep, and when the links' timers are due.
    let (nap, mut due, mut streams) = (Cell::new(None), None, Vec::<Arc<Queue>>::new());
    let poll = |effort| {
        let timeout = [nap.replace(Some(Duration::ZERO)), due].into_iter().flatten().min();
        let ready = runtime.poller.wait(timeout);
        if stop.load(Ordering::Acquire) {
            // A socket is reported only once, and closing may depend on it.
            runtime.lock().state.service(&ready);
            return Progress::Done(());
        }
        if !ready.is_empty() {
            let mut engine = runtime.lock();
            engine.state.service(&ready);
            for group in engine.all_streams() {
                group.forget_dropped();
                streams.extend(group.unfinished().map(|last| last.queue));
            }
            drop(engine);
            runtime.news.raise();
            streams.sort_unstable_by_key(Arc::as_ptr);
            streams.dedup_by_key(|queue| Arc::as_ptr(queue));
        }
        if !ready.is_empty() || due.is_some() {
            due = runtime.lock().state.keep_time();
        }
        let effort = if streams.len() > MOST_SPUN_ON { Effort::BeforeSleep } else { effort };
        let advance = |queue: &mut Arc<Queue>| queue.advance_in_background(runtime, effort);
        let progress = sweep(&mut streams, Duration::MAX, advance, drop);
        if streams.is_empty() {
            nap.set(None);
            return Progress::Moved;
        }
        // As if oversubscribed, since the user's own thread may want this core.
        progress.merge(Progress::<()>::Stuck { oversubscribed: true })
    };
    drive(SLEEP_AFTER, |it| nap.set(Some(it.longest)), poll);
}

/// Keeps the links working until the last sends and announcements have arrived.
fn linger(runtime: &Runtime) {
    runtime.lock().state.start_closing();
    loop {
        let end = Instant::now() + LINGER;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            let Some(nap) = runtime.lock().state.poll_closing(left) else { return };
            let ready = runtime.poller.wait(Some(nap));
            runtime.lock().state.service(&ready);
        }
        // The link's timeout ends this.
        if !runtime.lock().state.must_heal_first() {
            return;
        }
    }
}
