//! Who may use a buffer's memory when: one writer or any number of readers, be they the host's
//! guards or queued calls.

mod inherited;
mod list;

use std::cell::Cell;
use std::ptr::addr_eq;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, MutexGuard};

use hcomm::Allocation;
use smallvec::SmallVec;

pub(crate) use list::{ClaimList, Room};

use super::error::{Error, ErrorKind, Result};
use super::sync::{Lock, Maker, check_maker};
use super::timeline::{Completions, Point, Ticket, Timeline};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    Write,
    Read,
}

/// A buffer, and what a queued task does with it.
pub(crate) type Use<'a> = (&'a Arc<Storage>, Access);

pub(crate) struct Storage {
    allocation: Allocation,
    users: Lock<Users>,
    maker: Maker,
}

#[derive(Default)]
struct Users {
    host_readers: usize,
    host_writes: bool,
    /// The snapshot that a fork was taking when the last write guard was dropped.
    written_during: Option<u64>,
    streams: Vec<Claim>,
}

/// A stream's last tasks on the memory. The claim lapses as they finish, so nothing releases it.
struct Claim {
    queue: Arc<dyn Timeline>,
    last: Tickets,
    /// The cohort of the very last task, and what `last` was before that cohort's first.
    cohort: Option<(Cohort, Tickets)>,
}

#[derive(Clone, Copy, Default)]
struct Tickets {
    used: Ticket,
    written: Ticket,
}

/// Numbers a set of tasks that may run at once, though they use parts of the same buffers.
type Cohort = u64;

thread_local!(static COHORT: Cell<Option<Cohort>> = const { Cell::new(None) });

/// Runs `queue_tasks`, whose tasks follow earlier ones as usual, but not one another.
///
/// # Safety
/// None of those tasks writes a byte that another of them uses, unless both are on one queue.
pub(crate) unsafe fn as_cohort<T>(queue_tasks: impl FnOnce() -> T) -> T {
    static COHORTS: AtomicU64 = AtomicU64::new(0);
    in_cohort(COHORTS.fetch_add(1, Ordering::Relaxed), queue_tasks)
}

/// As [`as_cohort`], for a cohort that lasts for as long as its `owner`.
///
/// # Safety
/// No two of its tasks run at the same moment.
pub(crate) unsafe fn as_cohort_of<T>(owner: *const (), queue_tasks: impl FnOnce() -> T) -> T {
    in_cohort(!(owner.addr() as Cohort), queue_tasks)
}

fn in_cohort<T>(cohort: Cohort, queue_tasks: impl FnOnce() -> T) -> T {
    struct Leaving;
    impl Drop for Leaving {
        fn drop(&mut self) {
            COHORT.set(None);
        }
    }
    COHORT.set(Some(cohort));
    let _even_in_a_panic = Leaving;
    queue_tasks()
}

impl Claim {
    fn done(&self) -> &Completions {
        self.queue.completions()
    }

    fn at(&self, ticket: Ticket) -> Point {
        Point { queue: self.queue.clone(), ticket }
    }

    /// The unreported failure that may have spoilt the memory.
    fn failure(&self) -> Option<Error> {
        self.done().failure_by(self.last.written)
    }

    /// Its last tasks, but for those of the cohort that this thread is queueing.
    fn outside_cohort(&self) -> Tickets {
        match self.cohort {
            Some((cohort, earlier)) if Some(cohort) == COHORT.get() => earlier,
            _ => self.last,
        }
    }

    fn extend(&mut self, ticket: Ticket, access: Access) {
        self.cohort = COHORT.get().map(|cohort| (cohort, self.outside_cohort()));
        self.last.used = ticket;
        if access == Access::Write {
            self.last.written = ticket;
        }
    }
}

impl Users {
    fn check_host(&self, access: Access) -> Result<()> {
        if self.host_writes || (access == Access::Write && self.host_readers > 0) {
            let message = "a guard of this buffer is still alive; drop it first";
            return Err(Error::new(ErrorKind::Busy, message));
        }
        Ok(())
    }

    /// The tasks that must finish before somebody else has `access`.
    fn in_the_way_of(&self, access: Access) -> impl Iterator<Item = Point> {
        self.streams.iter().filter_map(move |claim| {
            let Tickets { used, written } = claim.outside_cohort();
            let ticket = if access == Access::Write { used } else { written };
            (!claim.done().has_finished(ticket)).then(|| claim.at(ticket))
        })
    }
}

impl Storage {
    pub fn new(bytes: usize) -> Result<Self> {
        let allocation = Allocation::new(bytes).map_err(Error::from_hcomm)?;
        Ok(Self { allocation, users: Lock::default(), maker: Maker::default() })
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.allocation.as_ptr()
    }

    /// Fails if a guard is in the way.
    fn lock_for(&self, access: Access) -> Result<MutexGuard<'_, Users>> {
        check_maker(self.maker, "buffer")?;
        let users = self.users.lock();
        users.check_host(access).map(|()| users)
    }

    pub fn claim_for_host(&self, access: Access) -> Result<()> {
        if access == Access::Read && !self.maker.is_this_process() {
            return self.check_snapshot();
        }
        check_maker(self.maker, "buffer")?;
        loop {
            let mut users = self.users.lock();
            users.check_host(access)?;
            let busy = users.in_the_way_of(access).next();
            if let Some(Point { queue, ticket }) = busy {
                drop(users);
                queue.wait_for(ticket);
                continue;
            }
            for claim in &mut users.streams {
                if let Some(error) = claim.failure() {
                    // Nobody can synchronize a dropped stream, so this is the report.
                    if claim.done().is_abandoned.load(Ordering::Relaxed) {
                        claim.last.written = 0;
                    }
                    return Err(error);
                }
            }
            match access {
                Access::Read => users.host_readers += 1,
                Access::Write => users.host_writes = true,
            }
            return Ok(());
        }
    }

    pub fn release_from_host(&self, access: Access) {
        if !self.maker.is_this_process() {
            return self.release_inherited(access);
        }
        let mut users = self.users.lock();
        match access {
            Access::Read => users.host_readers -= 1,
            Access::Write => {
                (users.host_writes, users.written_during) = (false, hcomm::snapshot_under_way());
            }
        }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if !self.maker.is_this_process() {
            // The fork may have caught another thread in the middle of a change.
            std::mem::forget(std::mem::take(&mut self.users));
        }
    }
}

/// All the buffers of a task that is being queued, locked so that it claims all or none.
pub(crate) struct Claims<'a>(SmallVec<[(Use<'a>, MutexGuard<'a, Users>); 32]>);

impl<'a> Claims<'a> {
    /// Fails if a guard is in the way.
    pub fn lock(uses: impl Iterator<Item = Use<'a>>) -> Result<Self> {
        let mut uses: SmallVec<[_; 32]> = uses.collect();
        // One order for all threads, and for each buffer its write first.
        uses.sort_unstable_by_key(|&(storage, access)| (Arc::as_ptr(storage), access));
        uses.dedup_by_key(|(storage, _)| Arc::as_ptr(storage));
        let locked = uses
            .into_iter()
            .map(|(storage, access)| Ok(((storage, access), storage.lock_for(access)?)));
        locked.collect::<Result<_>>().map(Self)
    }

    /// The tasks of other streams that this one must follow: those that are unfinished, and those
    /// that may have spoilt a buffer.
    pub fn conflicts(&self, queue: &Arc<impl Timeline>) -> impl Iterator<Item = Point> {
        let all = self.0.iter().flat_map(|((_, access), users)| users.in_the_way_of(*access));
        let claims = self.0.iter().flat_map(|(_, users)| &users.streams);
        let spoilt = claims.filter_map(|it| it.failure().map(|_| it.at(it.last.written)));
        all.chain(spoilt).filter(|point| !addr_eq(&*point.queue, &**queue))
    }

    /// Claims the buffers until the task with `ticket` is over, and adds them to those it `keeps`.
    pub fn grant(
        mut self,
        queue: &Arc<impl Timeline>,
        ticket: Ticket,
        keeps: &mut Vec<Arc<Storage>>,
    ) {
        self.extend(queue, ticket);
        keeps.extend(self.0.iter().map(|((storage, _), _)| Arc::clone(storage)));
    }

    /// As [`grant`](Self::grant), for a task that need not keep them alive.
    pub fn extend(&mut self, queue: &Arc<impl Timeline>, ticket: Ticket) {
        let is_ours = |claim: &Claim| addr_eq(&*claim.queue, &**queue);
        let matters = |claim: &Claim| {
            !claim.done().has_finished(claim.last.used)
                || claim.failure().is_some()
                // Its write may be missing from the snapshot, which the child must find out.
                || hcomm::snapshot_under_way().is_some()
        };
        for ((_, access), users) in &mut self.0 {
            users.streams.retain(|claim| is_ours(claim) || matters(claim));
            let index = users.streams.iter().position(is_ours).unwrap_or_else(|| {
                let last = Tickets::default();
                users.streams.push(Claim { queue: queue.clone(), last, cohort: None });
                users.streams.len() - 1
            });
            users.streams[index].extend(ticket, *access);
        }
    }
}
