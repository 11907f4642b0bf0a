//! Ending a queue's tasks ahead of their time, and halting queues at a failure.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::{Queue, Tasks};
use crate::base::{Error, ErrorKind, Lock, Result};
use crate::exec::{GroupId, Stop};
use crate::sched::runtime::Runtime;
use crate::sched::task::Task;

/// What queues share that halt together. While it has a cause, they drop their tasks and take no
/// more. Each notices at its next poll, so the one that fails takes no other's lock.
#[derive(Default)]
pub(crate) struct Halt {
    causes: Lock<Causes>,
    has_cause: AtomicBool,
    queues: Lock<Vec<Weak<Queue>>>,
}

#[derive(Default)]
struct Causes {
    /// With the address of the queue that met it.
    failure: Option<(usize, Error)>,
    /// How many aborts are under way.
    aborts: usize,
}

impl Causes {
    fn any(&self) -> bool {
        self.failure.is_some() || self.aborts > 0
    }
}

impl Halt {
    #[inline(always)]
    fn check(&self) -> Result<()> {
        if self.has_cause.load(Relaxed) { self.cause() } else { Ok(()) }
    }

    #[cold]
    fn cause(&self) -> Result<()> {
        match &*self.causes.lock() {
            Causes { failure: Some((_, error)), .. } => Err(error.clone()),
            Causes { aborts: 0, .. } => Ok(()),
            _ => Err(Self::aborted()),
        }
    }

    /// The error of the tasks that an abort drops.
    fn aborted() -> Error {
        Error::new(ErrorKind::Suspended, "the stream was aborted; queue its work again")
    }

    /// Halts its queues until as many calls of [`end_abort`](Self::end_abort).
    pub fn begin_abort(&self) {
        self.change(|causes| causes.aborts += 1);
    }

    /// Also ends a failure's halt.
    pub fn end_abort(&self) {
        self.lift(|it| *it = Causes { failure: None, aborts: it.aborts.saturating_sub(1) });
    }

    fn change(&self, change: impl FnOnce(&mut Causes)) {
        let mut causes = self.causes.lock();
        change(&mut causes);
        self.has_cause.store(causes.any(), Relaxed);
    }

    /// Has its queues drop their tasks, and then `remove`s causes. The caller holds no queue's lock.
    fn lift(&self, remove: impl FnOnce(&mut Causes)) {
        if self.check().is_err() {
            let queues = Vec::from_iter(self.queues.lock().iter().filter_map(Weak::upgrade));
            queues.iter().for_each(|queue| _ = queue.heed_halt(&mut queue.tasks.lock()));
            self.change(remove);
        }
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

    /// Switching it off lifts a halt that its own failure has caused.
    pub fn stop_on_failure(self: &Arc<Self>, stop: bool) {
        self.share_halt(&Arc::default());
        // Under the lock, so that no task that is failing now halts it afterwards.
        let tasks = self.tasks.lock();
        let has_stopped = self.stops_on_failure.swap(stop, Relaxed);
        drop(tasks);
        if has_stopped && !stop {
            self.lift_failure(|queue, _| queue == Arc::as_ptr(self).addr());
        }
    }

    fn lift_failure(&self, is_meant: impl Fn(usize, &Error) -> bool) {
        if let Some(halt) = self.halt.get() {
            halt.lift(|causes| _ = causes.failure.take_if(|(queue, it)| is_meant(*queue, it)));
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
            // The first cause stays.
            halt.change(|causes| {
                if !causes.any() {
                    causes.failure = Some((std::ptr::from_ref(self).addr(), error.clone()));
                }
            });
        }
    }

    /// Drops all tasks if it is halted, and tells whether it is.
    #[inline(always)]
    pub(super) fn heed_halt(&self, tasks: &mut Tasks) -> bool {
        self.check_running().map_err(|cause| self.cancel_for(tasks, &cause)).is_err()
    }

    /// Ends every task now, as a halt with this `cause` would.
    #[cold]
    pub(in crate::sched) fn stop_for(&self, cause: &Error) {
        self.cancel_for(&mut self.tasks.lock(), cause);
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

    pub(in crate::sched) fn stop(&self, stop: Stop<'_>, error: &Error) {
        // A group that is being queued has yet to join its sides.
        let _sides = self.sides.lock();
        self.cancel_all(&mut self.tasks.lock(), stop, error);
    }

    #[cold]
    fn cancel_all(&self, tasks: &mut Tasks, stop: Stop<'_>, error: &Error) {
        // The sides first, or they would take the end of the tasks ahead for their turn.
        for (task, _) in &tasks.entries {
            if let Task::Local(task) = task {
                task.stop_side(stop, error);
            }
        }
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
        self.lift_failure(|_, error| error.kind() == ErrorKind::Suspended);
    }
}
