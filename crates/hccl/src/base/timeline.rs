//! A stream as its buffers see it: numbered tasks that end in order.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::error::{Error, ErrorKind, Result};
use super::sync::{Lock, Signal};

/// A task's number in its stream, from 1.
pub(crate) type Ticket = u64;

pub(crate) trait Timeline: Send + Sync + 'static {
    fn completions(&self) -> &Completions;

    /// Drives the tasks until the one with `ticket` is over, or all that are now queued.
    fn wait_for(self: Arc<Self>, ticket: Ticket);

    /// Has another thread do so. This takes no lock that a driver holds.
    fn drive_in_background(self: Arc<Self>, ticket: Ticket);
}

/// One task of one stream.
pub(crate) struct Point<T: ?Sized = dyn Timeline> {
    pub queue: Arc<T>,
    pub ticket: Ticket,
}

impl<T: ?Sized> Clone for Point<T> {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone(), ticket: self.ticket }
    }
}

impl<T: Timeline + ?Sized> Point<T> {
    pub fn has_finished(&self) -> bool {
        self.queue.completions().has_finished(self.ticket)
    }

    /// The stream's unreported failure, if it happened no later.
    pub fn result(&self) -> Result<()> {
        self.queue.completions().failure_by(self.ticket).map_or(Ok(()), Err)
    }
}

/// Which of a stream's tasks are over, and how. One thread at a time ends them, and any may look.
#[derive(Default)]
pub(crate) struct Completions {
    /// The last ticket whose task is over.
    finished: AtomicU64,
    /// The first failure that has not been reported, and whether there is one.
    failure: Lock<Option<(Ticket, Error)>>,
    has_failure: AtomicBool,
    /// Up to this ticket, a task that was dropped by a suspension no longer counts as a failure.
    excused: AtomicU64,
    /// The last snapshot that a fork was taking as a task ended, and the first such task.
    during_snapshot: (AtomicU64, AtomicU64),
    /// Whether the stream has been dropped.
    pub is_abandoned: AtomicBool,
    /// Raised as a thread in the background sees each task end.
    pub moved: Arc<Signal>,
}

impl Completions {
    /// The ticket of the first task that is not over.
    pub fn next(&self) -> Ticket {
        self.finished.load(Acquire) + 1
    }

    pub fn has_finished(&self, ticket: Ticket) -> bool {
        self.finished.load(Acquire) >= ticket
    }

    /// Ends the next task. `first` is told its ticket before any other thread can see that.
    #[inline(always)]
    pub fn finish(&self, result: Result<()>, first: impl FnOnce(Ticket)) {
        let (ticket, (noted, first_ticket)) = (self.next(), &self.during_snapshot);
        if let Err(error) = result {
            self.note_failure(ticket, error);
        }
        if let Some(snapshot) = hcomm::snapshot_under_way()
            && noted.load(Relaxed) != snapshot
        {
            first_ticket.store(ticket, Relaxed);
            noted.store(snapshot, Relaxed);
        }
        first(ticket);
        // Whoever sees this sees the task's output, and its failure.
        self.finished.store(ticket, Release);
    }

    #[cold]
    fn note_failure(&self, ticket: Ticket, error: Error) {
        let mut failure = self.failure.lock();
        failure.take_if(|(ticket, error)| is_excused(*ticket, error, self.excused()));
        match &mut *failure {
            // The first may yet be excused, and must not take this one with it.
            Some((_, first)) if is_suspension(first) && !is_suspension(&error) => *first = error,
            first => _ = first.get_or_insert((ticket, error)),
        }
        self.has_failure.store(true, Relaxed);
    }

    pub fn has_failure(&self) -> bool {
        self.has_failure.load(Relaxed)
    }

    /// The unreported failure, if it happened no later than the task with `ticket`.
    pub fn failure_by(&self, ticket: Ticket) -> Option<Error> {
        let failure = self.has_failure().then(|| self.failure.lock())?;
        let (failed, error) = failure.as_ref()?;
        (*failed <= ticket && !self.excuses(*failed, error)).then(|| error.clone())
    }

    /// `excused` is from before the caller began to wait, so that it learns of what was dropped
    /// meanwhile.
    pub fn take_failure(&self, excused: Ticket) -> Result<()> {
        let mut failure = self.failure.lock();
        self.has_failure.store(false, Relaxed);
        let counts = |(ticket, error): &(_, _)| !is_excused(*ticket, error, excused);
        failure.take().filter(counts).map_or(Ok(()), |(_, error)| Err(error))
    }

    /// Replaces the unreported failure, if there is one.
    pub fn restate_failure(&self, restate: impl FnOnce(&Error) -> Error) {
        if let Some((_, error)) = &mut *self.failure.lock() {
            *error = restate(error);
        }
    }

    pub fn excuse_up_to(&self, ticket: Ticket) {
        self.excused.store(ticket, Relaxed);
    }

    #[inline(always)]
    pub fn excused(&self) -> Ticket {
        self.excused.load(Relaxed)
    }

    pub fn excuses(&self, ticket: Ticket, error: &Error) -> bool {
        is_excused(ticket, error, self.excused())
    }

    /// In a forked child: whether the task with `ticket` had succeeded when `snapshot` was begun.
    pub fn succeeded_before(&self, ticket: Ticket, snapshot: u64) -> bool {
        let (noted, first_ticket) = &self.during_snapshot;
        let is_sound =
            |failure: &Option<(Ticket, _)>| failure.as_ref().is_none_or(|it| it.0 > ticket);
        self.has_finished(ticket)
            && (noted.load(Relaxed) != snapshot || ticket < first_ticket.load(Relaxed))
            && (!self.has_failure() || self.failure.try_lock().is_some_and(|it| is_sound(&it)))
    }
}

fn is_excused(ticket: Ticket, error: &Error, excused: Ticket) -> bool {
    ticket <= excused && is_suspension(error)
}

fn is_suspension(error: &Error) -> bool {
    error.kind() == ErrorKind::Suspended
}
