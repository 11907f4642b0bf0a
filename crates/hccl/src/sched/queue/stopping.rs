//! Ending a queue's tasks ahead of their time, and halting queues at a failure.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::{Queue, Tasks};
use crate::base::{Error, ErrorKind, Lock, Result};
use crate::exec::{GroupId, Stop};
use crate::sched::runtime::Runtime;

/// What queues share that halt together. While it has a cause, they drop their tasks and take no
/// more. Each notices at its next poll, so the one that fails takes no other's lock.
#[derive(Default)]
pub(crate) struct Halt {
    cause: Lock<Option<Error>>,
    has_cause: AtomicBool,
    queues: Lock<Vec<Weak<Queue>>>,
}

impl Halt {
    #[inline(always)]
    fn check(&self) -> Result<()> {
        if self.has_cause.load(Relaxed) { self.cause() } else { Ok(()) }
    }

    #[cold]
    fn cause(&self) -> Result<()> {
        self.cause.lock().clone().map_or(Ok(()), Err)
    }

    /// The error of the tasks that an abort drops.
    pub fn aborted() -> Error {
        Error::new(ErrorKind::Suspended, "the stream was aborted; queue its work again")
    }

    /// The first cause stays.
    pub fn impose(&self, error: &Error) {
        let mut cause = self.cause.lock();
        cause.get_or_insert_with(|| error.clone());
        self.has_cause.store(true, Relaxed);
    }

    /// Lets its queues take tasks again. The caller holds no queue's lock.
    pub fn lift(&self) {
        if self.check().is_ok() {
            return;
        }
        let queues = Vec::from_iter(self.queues.lock().iter().filter_map(Weak::upgrade));
        queues.iter().for_each(|queue| _ = queue.heed_halt(&mut queue.tasks.lock()));
        let mut cause = self.cause.lock();
        *cause = None;
        self.has_cause.store(false, Relaxed);
    }
}

impl Queue {
    /// Makes it one of those that share `halt`, unless it has one already.
    pub fn share_halt(self: &Arc<Self>, halt: &Arc<Halt>) {
        if self.halt.set(halt.clone()).is_ok() {
            let mut queues = halt.queues.lock();
            if queues.len() == queues.capacity() {
                queues.retain(|queue| queue.strong_count() > 0);
            }
            queues.push(Arc::downgrade(self));
        }
    }

    /// Switching it off lifts the halt.
    pub fn stop_on_failure(self: &Arc<Self>, stop: bool) {
        self.share_halt(&Arc::default());
        if self.stops_on_failure.swap(stop, Relaxed) && !stop {
            self.halt.get().inspect(|halt| halt.lift());
        }
    }

    #[inline(always)]
    pub(super) fn check_running(&self) -> Result<()> {
        self.halt.get().map_or(Ok(()), |halt| halt.check())
    }

    /// Halts at the next task's `error`, if it stops on failure.
    #[cold]
    pub(super) fn halt_at(&self, error: &Error) {
        let stops = self.stops_on_failure.load(Relaxed);
        if let Some(halt) = self.halt.get()
            && stops
            && !self.done.excuses(self.done.next(), error)
        {
            halt.impose(error);
        }
    }

    /// Drops all tasks if it is halted, and tells whether it is.
    #[inline(always)]
    pub(super) fn heed_halt(&self, tasks: &mut Tasks) -> bool {
        self.check_running().map_err(|cause| self.cancel_for(tasks, &cause)).is_err()
    }

    #[cold]
    fn cancel_for(&self, tasks: &mut Tasks, cause: &Error) {
        let how = &format!("stopped a stream at a failure ({cause})");
        let is_suspended = cause.kind() == ErrorKind::Suspended;
        let stop = if is_suspended { Stop::Suspend(how) } else { Stop::Abort(how) };
        self.cancel_all(tasks, stop, cause);
    }

    /// Ends every task now, which fails the communicators of those that are calls.
    pub fn cancel(&self) {
        let is_panicking = std::thread::panicking();
        let how = if is_panicking { "panicked" } else { "stopped a stream that held its calls" };
        self.stop(Stop::Abort(how), &Error::new(ErrorKind::Aborted, "the stream was stopped"));
    }

    /// Ends every task now, which suspends the communicators of those that are calls.
    pub fn abort(&self) {
        let error = Halt::aborted();
        self.stop(Stop::Suspend("aborted a stream that held its calls"), &error);
        self.done.restate_failure(|first| match first.kind() {
            ErrorKind::Suspended => first.clone(),
            _ => error.with_note(format_args!("before that, {first}")),
        });
    }

    fn stop(&self, stop: Stop<'_>, error: &Error) {
        // The sides first, or they would take the end of the tasks ahead for their turn.
        self.sides.lock().iter().for_each(|side| side.stop(stop, error));
        self.cancel_all(&mut self.tasks.lock(), stop, error);
    }

    #[cold]
    fn cancel_all(&self, tasks: &mut Tasks, stop: Stop<'_>, error: &Error) {
        while let Some((task, keeps)) = tasks.entries.pop_front() {
            // It lets go of its memory before its ticket says so.
            task.cancel(stop);
            drop(keeps);
            self.end_task(tasks, Err(error.clone()));
        }
        self.done.moved.raise();
    }

    /// See [`Task::forget`](crate::sched::Task::forget).
    pub(in crate::sched) fn forget(&self, runtime: &Runtime, group: GroupId) {
        self.tasks.lock().entries.iter_mut().for_each(|(task, _)| task.forget(runtime, group));
    }

    /// See [`Task::suspend`](crate::sched::Task::suspend).
    pub(in crate::sched) fn suspend(&self, runtime: &Runtime, group: GroupId, error: &Error) {
        let entries = &mut self.tasks.lock().entries;
        entries.iter_mut().for_each(|(task, _)| task.suspend(runtime, group, error));
    }

    /// What suspensions and aborts have dropped so far no longer fails or halts it.
    pub fn excuse(&self) {
        let tasks = self.tasks.lock();
        self.done.excuse_up_to(self.last_ticket(&tasks));
        drop(tasks);
        if self.check_running().is_err_and(|cause| cause.kind() == ErrorKind::Suspended) {
            self.halt.get().inspect(|halt| halt.lift());
        }
    }
}
