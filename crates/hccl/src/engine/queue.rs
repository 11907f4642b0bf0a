//! A stream's jobs, and who drives them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use smallvec::SmallVec;

use super::job::Job;
use super::{Effort, Engine, GroupId, Progress, wait};
use crate::call::Request;
use crate::error::{Error, Result};
use crate::storage::Storage;
use crate::sync::Lock;

/// A job this long is worth the cost of waking the progress thread. A shorter one waits for its
/// stream to be synchronized or queried, or for a peer to ask after it.
const BACKGROUND_BYTES: usize = 4 << 20;

/// A job's number in its queue, from 1.
pub(crate) type Ticket = u64;

#[derive(Default)]
pub(crate) struct Queue {
    jobs: Lock<Jobs>,
    /// The last ticket whose job is over. It changes only under the lock of `jobs`.
    finished: AtomicU64,
    /// The first failure that has not been reported, and whether there is one.
    failure: Lock<Option<(Ticket, Error)>>,
    has_failure: AtomicBool,
}

#[derive(Default)]
struct Jobs {
    entries: VecDeque<Entry>,
    /// How many threads are waiting for jobs here, and so driving them.
    drivers: usize,
}

struct Entry {
    engine: Arc<Engine>,
    job: Job,
    /// The buffers that the job uses, kept alive.
    _storage: SmallVec<[Arc<Storage>; 2]>,
}

impl Queue {
    /// Queues `requests` as one job, and does a little of the queue's work.
    #[inline]
    pub fn push(
        self: &Arc<Self>,
        engine: &Arc<Engine>,
        group: GroupId,
        requests: &[Request<'_>],
    ) -> Result<()> {
        let mut jobs = self.jobs.lock();
        let ticket = self.last_ticket(&jobs) + 1;
        let mut storage = SmallVec::new();
        let claimed = requests.iter().flat_map(|request| request.storage).flatten().try_for_each(
            |(buffer, access)| {
                buffer.claim_for(self, ticket, access)?;
                storage.push(buffer.clone());
                Ok(())
            },
        );
        let mut state = engine.state.lock();
        let mut job = match claimed.and_then(|()| state.begin(group, requests)) {
            Ok(job) => job,
            Err(error) => {
                // The claims made so far must lapse, so the ticket goes to a job with no calls.
                let job = Job::new(group);
                state.group(group).note_stream(self, ticket);
                drop(state);
                jobs.entries.push_back(Entry { engine: engine.clone(), job, _storage: storage });
                self.advance(&mut jobs, ticket, Effort::Glance);
                return Err(error);
            }
        };
        let is_first = jobs.entries.is_empty();
        if is_first && let Progress::Done(result) = job.poll(&mut state, Effort::Glance) {
            self.finish(result);
            return Ok(());
        }
        state.group(group).note_stream(self, ticket);
        drop(state);
        let is_large = job.bytes() >= BACKGROUND_BYTES;
        jobs.entries.push_back(Entry { engine: engine.clone(), job, _storage: storage });
        if !is_first {
            self.advance(&mut jobs, ticket, Effort::Glance);
        }
        if is_large {
            jobs.hand_over();
        }
        Ok(())
    }

    #[inline]
    pub fn has_finished(&self, ticket: Ticket) -> bool {
        self.finished.load(Acquire) >= ticket
    }

    pub fn is_idle(&self) -> bool {
        let mut jobs = self.jobs.lock();
        self.advance(&mut jobs, Ticket::MAX, Effort::Glance);
        jobs.hand_over();
        jobs.entries.is_empty()
    }

    #[inline]
    pub fn wait_for_all(&self) {
        self.wait_for(Ticket::MAX);
    }

    /// Drives the queue until the job with `ticket` is over, or all that are now in it.
    #[inline]
    pub fn wait_for(&self, ticket: Ticket) {
        let mut jobs = self.jobs.lock();
        let ticket = ticket.min(self.last_ticket(&jobs));
        jobs.drivers += 1;
        let mut locked = Some(jobs);
        wait(|effort| {
            let mut jobs = locked.take().unwrap_or_else(|| self.jobs.lock());
            let progress = self.advance(&mut jobs, ticket, effort);
            if let Progress::Done(()) = progress {
                jobs.drivers -= 1;
                jobs.hand_over();
            }
            progress
        });
    }

    /// Drives the queue for `engine`'s progress thread. `Done` means that it is not needed here.
    pub(super) fn advance_in_background(
        &self,
        engine: &Arc<Engine>,
        effort: Effort,
    ) -> Progress<()> {
        let mut jobs = self.jobs.lock();
        match jobs.entries.front() {
            Some(next) if jobs.drivers == 0 && Arc::ptr_eq(&next.engine, engine) => {
                let ticket = self.finished.load(Relaxed) + 1;
                match self.advance(&mut jobs, ticket, effort) {
                    Progress::Done(()) => Progress::Moved,
                    unfinished => unfinished,
                }
            }
            _ => {
                jobs.hand_over();
                Progress::Done(())
            }
        }
    }

    /// The unreported failure, if it happened no later than the job with `ticket`.
    pub fn failure_by(&self, ticket: Ticket) -> Option<Error> {
        let failure = self.has_failure.load(Relaxed).then(|| self.failure.lock())?;
        failure.as_ref().filter(|(failed, _)| *failed <= ticket).map(|(_, error)| error.clone())
    }

    #[inline]
    pub fn take_failure(&self) -> Result<()> {
        if !self.has_failure.load(Relaxed) {
            return Ok(());
        }
        let mut failure = self.failure.lock();
        self.has_failure.store(false, Relaxed);
        failure.take().map_or(Ok(()), |(_, error)| Err(error))
    }

    /// Polls the next job, unless the one with `ticket` is over.
    #[inline]
    fn advance(&self, jobs: &mut Jobs, ticket: Ticket, effort: Effort) -> Progress<()> {
        if !self.has_finished(ticket)
            && let Some(Entry { engine, job, .. }) = jobs.entries.front_mut()
        {
            let progress = job.poll(&mut engine.state.lock(), effort);
            match progress {
                Progress::Done(result) => {
                    jobs.entries.pop_front();
                    self.finish(result);
                }
                Progress::Moved => return Progress::Moved,
                Progress::Stuck { crowded } => return Progress::Stuck { crowded },
                Progress::Sleep(nap) => return Progress::Sleep(nap),
            }
        }
        if self.has_finished(ticket) { Progress::Done(()) } else { Progress::Moved }
    }

    #[inline]
    fn finish(&self, result: Result<()>) {
        let ticket = self.finished.load(Relaxed) + 1;
        if let Err(error) = result {
            let mut failure = self.failure.lock();
            failure.get_or_insert((ticket, error));
            self.has_failure.store(true, Relaxed);
        }
        // Whoever sees this sees the job's output, and its failure.
        self.finished.store(ticket, Release);
    }

    #[inline]
    fn last_ticket(&self, jobs: &Jobs) -> Ticket {
        self.finished.load(Relaxed) + jobs.entries.len() as u64
    }
}

impl Jobs {
    /// Leaves what remains to the progress thread of the next job's engine.
    #[inline]
    fn hand_over(&self) {
        if let Some(next) = self.entries.front().filter(|_| self.drivers == 0) {
            next.engine.poller.wake();
        }
    }
}
