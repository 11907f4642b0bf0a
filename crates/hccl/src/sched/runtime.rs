//! An engine behind its lock, with the streams that hold its calls.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, MutexGuard, Weak};
use std::thread;

use derive_more::{Deref, DerefMut};
use hcomm::{Endpoint, Poller};

use super::queue::Queue;
use crate::base::{Effort, Lock, Point, Progress, Result, Signal, Ticket};
use crate::call::Position;
use crate::exec::{Engine, GroupId, Job};

/// Shared by a communicator and all that are made from it.
pub(crate) struct Runtime {
    engine: Lock<Guarded>,
    /// Waking it has the progress thread drive the streams that nobody is waiting for.
    pub(super) poller: Arc<Poller>,
    /// Raised whenever a sleeping call may be able to go on.
    pub(super) news: Arc<Signal>,
}

/// With each group's streams, by its id.
#[derive(Deref, DerefMut)]
pub(crate) struct Guarded(
    #[deref]
    #[deref_mut]
    Engine,
    Vec<Streams>,
);

impl Runtime {
    pub(super) fn new(endpoint: Endpoint, position: Position) -> Self {
        let (poller, news) = (endpoint.poller(), Arc::<Signal>::default());
        let engine = Lock::new(Guarded(Engine::new(endpoint, position, news.clone()), Vec::new()));
        Self { engine, poller, news }
    }

    #[inline(always)]
    pub fn lock(&self) -> Locked<'_> {
        Locked { guard: self.engine.lock(), runtime: self, was_panicking: thread::panicking() }
    }
}

/// If a panic begins while this is held, the engine may be half changed. So all its communicators
/// then fail, on every rank, before the unwinding frees memory that calls have lent.
#[derive(Deref, DerefMut)]
pub(crate) struct Locked<'a> {
    #[deref]
    #[deref_mut]
    guard: MutexGuard<'a, Guarded>,
    runtime: &'a Runtime,
    was_panicking: bool,
}

impl Locked<'_> {
    /// Polls a job, and releases the lock. Long copies and reductions are done after that, so that
    /// the threads of other subsets need not wait for them.
    #[inline(always)]
    pub fn poll(mut self, slot: &mut Option<Box<Job>>, effort: Effort) -> Progress<Result<()>> {
        let progress = self.guard.0.poll(slot, effort);
        if let Some(job) = slot.as_mut().filter(|job| job.has_unlocked_work()) {
            self.work_unlocked(job);
        }
        progress
    }

    /// Polls a job with so little effort that the lock can be kept.
    #[inline(always)]
    pub fn glance(&mut self, slot: &mut Option<Box<Job>>) -> Progress<Result<()>> {
        self.guard.0.poll(slot, Effort::Glance)
    }

    #[inline(never)]
    fn work_unlocked(self, job: &mut Job) {
        let runtime = self.runtime;
        drop(self);
        let outcome = catch_unwind(AssertUnwindSafe(|| job.work_unlocked()));
        let mut engine = runtime.lock();
        job.relock(&mut engine.state);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
    }

    pub fn streams(&mut self, GroupId(index): GroupId) -> &mut Streams {
        let all = &mut self.guard.1;
        if all.len() <= index {
            all.resize_with(index + 1, Streams::default);
        }
        &mut all[index]
    }

    pub(super) fn all_streams(&mut self) -> &mut [Streams] {
        &mut self.guard.1
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn abort(engine: &mut Engine) {
            engine.state.abort_all("panicked inside hccl");
        }
        if thread::panicking() && !self.was_panicking {
            abort(&mut self.guard);
        }
    }
}

/// The streams that hold a group's calls.
#[derive(Default)]
pub(crate) struct Streams {
    /// By address, each with the ticket of its last call.
    known: BTreeMap<usize, (Weak<Queue>, Ticket)>,
    /// How many were left when those that are gone were last forgotten.
    kept: usize,
}

impl Streams {
    pub fn note(&mut self, queue: &Arc<Queue>, ticket: Ticket) {
        match self.known.get_mut(&Arc::as_ptr(queue).addr()) {
            Some((_, last)) => *last = ticket,
            None => self.add(queue, ticket),
        }
    }

    #[inline(never)]
    fn add(&mut self, queue: &Arc<Queue>, ticket: Ticket) {
        if self.known.len() > 2 * self.kept {
            self.forget_dropped();
        }
        self.known.insert(Arc::as_ptr(queue).addr(), (Arc::downgrade(queue), ticket));
    }

    pub(super) fn forget_dropped(&mut self) {
        self.known.retain(|_, (queue, _)| queue.strong_count() > 0);
        self.kept = self.known.len();
    }

    pub(super) fn all(&self) -> impl Iterator<Item = Arc<Queue>> {
        self.known.values().filter_map(|(queue, _)| queue.upgrade())
    }

    /// The last call of each stream that has yet to finish it.
    pub(super) fn unfinished(&self) -> impl Iterator<Item = Point<Queue>> {
        let last = |(queue, ticket): &(Weak<Queue>, _)| {
            Some(Point { queue: queue.upgrade()?, ticket: *ticket })
        };
        self.known.values().filter_map(last).filter(|last| !last.has_finished())
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use crate::{Communicator, Config, ErrorKind};

    #[test]
    fn a_panic_under_the_lock_fails_every_communicator_on_every_rank() {
        let worlds = Communicator::for_threads(2, &Config::new()).unwrap();
        let subsets = worlds.iter().map(|world| world.subset(&[0, 1], &Config::new()).unwrap());
        let all = [subsets.collect(), worlds.clone()].concat();
        let fault = || worlds[1].member.with_state::<()>(|_, _| panic!("a fault in the engine"));
        assert!(catch_unwind(AssertUnwindSafe(fault)).is_err());
        for communicator in all {
            let error = communicator.barrier().unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Aborted, &[1][..]), "{error}");
        }
    }
}
