//! Users' functions, which run on a thread of their own so that they hold up only their stream.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};

use super::queue::Queue;
use super::task::{Local, RECHECK, Task};
use super::worker::{Order, WorkerThread};
use crate::base::{Effort, Error, ErrorKind, Lock, Point, Progress, Result, Signal};
use crate::exec::Stop;

type Function = Box<dyn FnOnce() -> Result<()> + Send>;
type OnStop = Box<dyn Fn(Stop<'_>) + Send>;

/// One stream's thread for them.
#[derive(Default)]
pub(crate) struct Callbacks(Lock<Option<WorkerThread>>);

impl Callbacks {
    pub fn push(&self, queue: &Arc<Queue>, function: Order) -> Result<()> {
        let function = move || {
            function();
            Ok(())
        };
        self.push_stoppable(queue, Box::new(function), None).map(drop)
    }

    /// The function's failure is the stream's. `on_stop` runs, under the stream's lock, if that drops
    /// the function before it is over.
    pub fn push_stoppable(
        &self,
        queue: &Arc<Queue>,
        function: Function,
        on_stop: Option<OnStop>,
    ) -> Result<Point<Queue>> {
        let thread = match &mut *self.0.lock() {
            Some(thread) => thread.orders.clone(),
            none => none.insert(WorkerThread::start("hccl-callback")?).orders.clone(),
        };
        let callback =
            Callback { function: Some(function), on_stop, thread, outcome: Arc::default() };
        let end = queue.push_local(Task::local(callback), &[])?;
        queue.send_for_worker(end.ticket);
        Ok(end)
    }

    /// [Closes](Queue::close) their stream, and ends the thread.
    pub fn close(self, queue: &Arc<Queue>) {
        let thread = self.0.lock().take();
        if thread.as_ref().is_some_and(WorkerThread::is_current_thread) {
            // The stream is waiting for this very thread.
            queue.done.is_abandoned.store(true, Relaxed);
            return queue.send_for_worker(queue.end().ticket);
        }
        queue.close();
        thread.into_iter().for_each(WorkerThread::join);
    }
}

struct Callback {
    function: Option<Function>,
    on_stop: Option<OnStop>,
    thread: Sender<Order>,
    /// With the signal that it is known.
    outcome: Arc<(OnceLock<Result<()>>, Arc<Signal>)>,
}

impl Callback {
    fn send(&self, function: Function) {
        let outcome = self.outcome.clone();
        // The thread lives for as long as any sender does.
        let _ = self.thread.send(Box::new(move || {
            let result = catch_unwind(AssertUnwindSafe(function));
            let panicked = |_| Error::new(ErrorKind::Aborted, "a stream's callback panicked");
            outcome.0.get_or_init(|| result.map_err(panicked).flatten());
            outcome.1.raise();
        }));
    }
}

impl Local for Callback {
    fn poll(&mut self, effort: Effort) -> Progress<Result<()>> {
        if let Some(function) = self.function.take() {
            self.send(function);
        }
        let stuck = Progress::stuck_on(&self.outcome.1, effort, RECHECK);
        self.outcome.0.get().cloned().map_or(stuck, Progress::Done)
    }

    fn stop_side(&self, stop: Stop<'_>, _: &Error) {
        self.on_stop.iter().for_each(|on_stop| on_stop(stop));
    }
}

impl Drop for Callback {
    /// Dropping what a function holds is user code too. It may wait for the stream, which is locked
    /// while it cancels its tasks.
    fn drop(&mut self) {
        if let Some(unused) = self.function.take() {
            let _ = self.thread.send(Box::new(move || drop(unused)));
        }
    }
}
