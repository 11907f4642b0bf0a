//! A stream's tasks, and who drives them.
//!
//! A thread that waits for a task drives the queue. Otherwise a job is left to its engine's
//! progress thread, and any other task to the stream's own [`Worker`].

mod replays;
mod threads;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use super::pending::Notices;
use super::task::{Finished, Handoff, Task};
use super::worker::Worker;
use crate::call::Request;
use crate::engine::{Attention, Effort, Engine, GroupId, Job, Progress, State, wait};
use crate::error::{Error, ErrorKind, Result};
use crate::graph::{Capturing, Replay};
use crate::storage::{Claims, ForkMark, Storage, Use};
use crate::sync::{Lock, Maker, check_maker};

/// A task this long is worth the cost of waking a thread. A shorter one waits for its stream to be
/// synchronized or queried, or for a peer to ask after it.
pub(super) const BACKGROUND_BYTES: usize = 4 << 20;

/// A task's number in its queue, from 1.
pub(crate) type Ticket = u64;

/// One task of one queue.
#[derive(Clone)]
pub(crate) struct QueuedTask {
    pub queue: Arc<Queue>,
    pub ticket: Ticket,
}

#[derive(Default)]
pub(crate) struct Queue {
    tasks: Lock<Tasks>,
    maker: Maker,
    /// The last ticket whose task is over. It changes only under the lock of `tasks`.
    finished: AtomicU64,
    fork_mark: ForkMark,
    /// The last ticket whose task was not over at once. Likewise.
    last_queued: AtomicU64,
    /// The first failure that has not been reported, and whether there is one.
    failure: Lock<Option<(Ticket, Error)>>,
    has_failure: AtomicBool,
    /// Whether its stream has been dropped.
    pub is_abandoned: AtomicBool,
    pub capturing: Capturing,
    pub(super) stops_on_failure: AtomicBool,
    pub(super) worker: Worker,
    notices: Notices,
    /// Where a group's transfers run that are on this stream but of further communicators.
    pub(super) sides: Lock<Vec<super::Stream>>,
}

#[derive(Default)]
struct Tasks {
    entries: VecDeque<Entry>,
    /// How many threads are waiting for tasks here, and so driving them.
    drivers: usize,
    /// Set when a thread that waits for another stream has driven this one too.
    is_helped: bool,
    /// What replaces its communicator's timeout for each new call.
    timeout: Option<Duration>,
}

enum Entry {
    /// The job goes back to its engine when it is over.
    Job(Arc<Engine>, Option<Box<Job>>),
    /// With the buffers that it keeps alive.
    Local(Box<dyn Task>, #[expect(dead_code)] Vec<Arc<Storage>>),
    Replay(Replay),
}

impl Queue {
    #[inline(always)]
    pub fn check_maker(&self) -> Result<()> {
        check_maker(self.maker, "stream")
    }

    /// Queues `requests` as one job, and does a little of the queue's work.
    #[inline(always)]
    pub fn push(
        self: &Arc<Self>,
        engine: &Arc<Engine>,
        group: GroupId,
        requests: &[Request<'_>],
    ) -> Result<()> {
        let uses = || requests.iter().flat_map(|request| request.storage).flatten();
        let uses = requests.iter().any(Request::has_storage).then(uses);
        self.push_job(engine, group, uses, |state, is_first| match is_first {
            true => state.launch(group, requests),
            false => state.begin(group, requests).map(Some),
        })
    }

    /// `begin` is told whether the queue is empty, and makes no job of a call that it has finished.
    #[inline(always)]
    fn push_job<'a>(
        self: &Arc<Self>,
        engine: &Arc<Engine>,
        group: GroupId,
        uses: Option<impl Iterator<Item = Use<'a>>>,
        begin: impl FnOnce(&mut State, bool) -> Result<Option<Box<Job>>>,
    ) -> Result<()> {
        self.check_maker()?;
        let mut tasks = self.tasks.lock();
        self.check_running()?;
        let claims = match uses {
            Some(uses) => Some(self.lock_claims(&mut tasks, uses)?),
            None => None,
        };
        let (ticket, is_first) = (self.last_ticket(&tasks) + 1, tasks.entries.is_empty());
        let mut state = engine.lock();
        let Some(mut job) = begin(&mut state, is_first)? else {
            if let Some(mut claims) = claims {
                claims.extend(self, ticket);
            }
            self.finish(Ok(()));
            return Ok(());
        };
        job.timeout = tasks.timeout;
        if let Some(claims) = claims {
            claims.grant(self, ticket, &mut job.storage);
        }
        let is_large = job.bytes >= BACKGROUND_BYTES;
        let mut job = Some(job);
        if is_first && let Progress::Done(result) = state.poll(&mut job, Effort::Glance) {
            self.finish(result);
            return Ok(());
        }
        state.note_stream(group, self, ticket);
        drop(state);
        self.append(&mut tasks, Entry::Job(engine.clone(), job));
        if !is_first {
            self.glance(&mut tasks);
        }
        if is_large {
            self.hand_over(&tasks);
        }
        Ok(())
    }

    /// Queues a task that involves no peer.
    pub fn push_local(
        self: &Arc<Self>,
        task: impl Task + 'static,
        uses: &[Use<'_>],
    ) -> Result<QueuedTask> {
        self.check_maker()?;
        let mut tasks = self.tasks.lock();
        self.check_running()?;
        let claims = self.lock_claims(&mut tasks, uses.iter().copied())?;
        let (ticket, mut keeps) = (self.last_ticket(&tasks) + 1, Vec::new());
        claims.grant(self, ticket, &mut keeps);
        let is_urgent = task.is_urgent();
        self.append(&mut tasks, Entry::Local(Box::new(task), keeps));
        self.glance(&mut tasks);
        if is_urgent {
            self.send_for_worker(ticket);
        }
        Ok(QueuedTask { queue: self.clone(), ticket })
    }

    /// Locks a new task's buffers, and has it follow other streams' tasks on them.
    #[inline(never)]
    fn lock_claims<'a>(
        self: &Arc<Self>,
        tasks: &mut Tasks,
        uses: impl Iterator<Item = Use<'a>>,
    ) -> Result<Claims<'a>> {
        let claims = Claims::lock(uses)?;
        for place in claims.conflicts(self) {
            self.append(tasks, Entry::Local(Box::new(Handoff(place)), Vec::new()));
        }
        Ok(claims)
    }

    #[inline]
    fn append(&self, tasks: &mut Tasks, entry: Entry) {
        tasks.entries.push_back(entry);
        self.last_queued.store(self.last_ticket(tasks), Relaxed);
    }

    #[inline]
    pub fn has_finished(&self, ticket: Ticket) -> bool {
        self.finished.load(Acquire) >= ticket
    }

    /// The last task so far.
    pub(super) fn end(self: &Arc<Self>) -> QueuedTask {
        let last = self.maker.is_this_process().then(|| self.last_ticket(&self.tasks.lock()));
        QueuedTask { queue: self.clone(), ticket: last.unwrap_or(0) }
    }

    /// Whether the task with `ticket` is over. If not, it goes on in the background.
    pub(super) fn query(self: &Arc<Self>, ticket: Ticket) -> bool {
        self.glance(&mut self.tasks.lock());
        self.send_for_worker(ticket);
        self.has_finished(ticket)
    }

    /// Has the worker drive the queue up to `ticket`. This does not lock the queue.
    pub fn send_for_worker(self: &Arc<Self>, ticket: Ticket) {
        if !self.has_finished(ticket) {
            self.worker.drive(self, ticket);
        }
    }

    /// Drives the queue until the task with `ticket` is over, or all that are now in it.
    #[inline(never)]
    pub fn wait_for(self: &Arc<Self>, ticket: Ticket) {
        self.drive(ticket, None, false);
    }

    /// Waits for the tasks that are known to have been queued. With none left, it takes no lock.
    #[inline(always)]
    pub(super) fn wait_for_all(self: &Arc<Self>) {
        if !self.has_finished(self.last_queued.load(Relaxed)) {
            self.wait_for(Ticket::MAX);
        }
    }

    /// As [`wait_for`](Self::wait_for), but returns `false` as soon as another thread is waiting
    /// here too, so that the two do not fight over the lock and the core.
    pub(super) fn stand_in(self: &Arc<Self>, ticket: Ticket) -> bool {
        self.drive(ticket, None, true)
    }

    /// As [`wait_for`](Self::wait_for), but returns `false` if the `deadline` comes first.
    pub fn wait_until(self: &Arc<Self>, ticket: Ticket, deadline: Option<Instant>) -> bool {
        self.drive(ticket, deadline, false)
    }

    #[inline(always)]
    fn drive(self: &Arc<Self>, ticket: Ticket, deadline: Option<Instant>, gives_way: bool) -> bool {
        let mut tasks = self.tasks.lock();
        let ticket = ticket.min(self.last_ticket(&tasks));
        if self.has_finished(ticket) {
            return true;
        }
        tasks.drivers += 1;
        let mut locked = Some(tasks);
        wait(|effort| {
            let mut tasks = locked.take().unwrap_or_else(|| self.tasks.lock());
            let is_relieved = gives_way && tasks.drivers > 1;
            let progress = match is_relieved || self.has_finished(ticket) {
                true => Progress::Moved,
                false => match self.advance(&mut tasks, effort) {
                    Progress::Moved => Progress::Moved,
                    stuck => self.help_other_threads(&tasks, stuck, effort),
                },
            };
            let is_over = self.has_finished(ticket);
            if is_over || is_relieved || deadline.is_some_and(|deadline| Instant::now() >= deadline)
            {
                tasks.drivers -= 1;
                self.hand_over(&tasks);
                return Progress::Done(is_over);
            }
            progress.finished().err().unwrap_or(Progress::Moved).until(deadline)
        })
    }

    /// Leaves the queue for good to a thread that [polls](Self::poll) it, so that none steps in.
    pub(super) fn add_driver(&self) {
        self.tasks.lock().drivers += 1;
    }

    /// Polls the next task. `Done` means that there is none.
    pub(super) fn poll(&self, effort: Effort) -> Progress<()> {
        self.advance(&mut self.tasks.lock(), effort)
    }

    /// Drives the queue for `engine`'s progress thread. `Done` means that it is not needed here.
    pub fn advance_in_background(
        self: &Arc<Self>,
        engine: &Arc<Engine>,
        effort: Effort,
    ) -> Progress<()> {
        let mut tasks = self.tasks.lock();
        if std::mem::take(&mut tasks.is_helped) {
            return Progress::Done(());
        }
        match tasks.entries.front() {
            Some(Entry::Job(next, _)) if tasks.drivers == 0 && Arc::ptr_eq(next, engine) => {
                let is_last = tasks.entries.len() == 1;
                let attention = if is_last { Attention::Nothing } else { Attention::Stream };
                self.advance_for(attention, &mut tasks, effort)
            }
            _ => {
                self.hand_over(&tasks);
                Progress::Done(())
            }
        }
    }

    /// Ends every task now, which fails the communicators of those that are calls.
    pub(super) fn cancel(&self) {
        let is_panicking = std::thread::panicking();
        let how = if is_panicking { "panicked" } else { "stopped a stream that held its calls" };
        self.cancel_all(&mut self.tasks.lock(), how);
    }

    /// Takes the jobs of a group that has failed out of their engine's hands. Each leaves its error
    /// behind, to be met in its turn.
    pub fn end_failed_jobs(&self, engine: &Engine, group: GroupId) {
        for entry in &mut self.tasks.lock().entries {
            if let Entry::Replay(replay) = entry {
                replay.forget(engine, group);
            } else if let Entry::Job(owner, job) = entry
                && std::ptr::eq(&**owner, engine)
                && job.as_ref().is_some_and(|job| job.group == group)
                && let Progress::Done(result) = { engine.lock().poll(job, Effort::Glance) }
            {
                *entry = Entry::Local(Box::new(Finished(result)), Vec::new());
            }
        }
    }

    /// Has what is queued go on without being waited for.
    pub fn leave_to_background(self: &Arc<Self>) {
        if self.maker.is_this_process() {
            self.hand_over(&self.tasks.lock());
        }
    }

    /// Runs `notice` when the task with `ticket` ends, or now if it has.
    pub(super) fn notify(&self, ticket: Ticket, notice: impl FnOnce() + Send + 'static) {
        let _tasks = self.tasks.lock();
        if self.has_finished(ticket) { notice() } else { self.notices.add(ticket, notice) }
    }

    pub(super) fn set_timeout(&self, timeout: Option<Duration>) {
        if self.maker.is_this_process() {
            self.tasks.lock().timeout = timeout;
        }
    }

    /// The unreported failure, if it happened no later than the task with `ticket`.
    pub fn failure_by(&self, ticket: Ticket) -> Option<Error> {
        let failure = self.has_failure.load(Relaxed).then(|| self.failure.lock())?;
        failure.as_ref().filter(|(failed, _)| *failed <= ticket).map(|(_, error)| error.clone())
    }

    /// In a forked child: whether the task with `ticket` had succeeded when `snapshot` was begun.
    pub fn succeeded_before(&self, ticket: Ticket, snapshot: u64) -> bool {
        let is_sound =
            |failure: &Option<(Ticket, _)>| failure.as_ref().is_none_or(|it| it.0 > ticket);
        self.has_finished(ticket)
            && self.fork_mark.precedes(ticket, snapshot)
            && (!self.has_failure.load(Relaxed)
                || self.failure.try_lock().is_some_and(|it| is_sound(&it)))
    }

    #[inline]
    pub(super) fn take_failure(&self) -> Result<()> {
        if !self.has_failure.load(Relaxed) {
            return Ok(());
        }
        self.check_running()?;
        let mut failure = self.failure.lock();
        self.has_failure.store(false, Relaxed);
        failure.take().map_or(Ok(()), |(_, error)| Err(error))
    }

    #[inline]
    fn check_running(&self) -> Result<()> {
        if self.has_failure.load(Relaxed) && self.stops_on_failure.load(Relaxed) {
            return self.failure_by(Ticket::MAX).map_or(Ok(()), Err);
        }
        Ok(())
    }

    /// Does a bounded amount of work.
    #[inline(never)]
    fn glance(&self, tasks: &mut Tasks) {
        self.advance(tasks, Effort::Glance);
    }

    /// Polls the next task. `Done` means that there is none.
    #[inline(always)]
    fn advance(&self, tasks: &mut Tasks, effort: Effort) -> Progress<()> {
        self.advance_for(Attention::Thread, tasks, effort)
    }

    #[inline(always)]
    fn advance_for(&self, attention: Attention, tasks: &mut Tasks, effort: Effort) -> Progress<()> {
        let progress = match tasks.entries.front_mut() {
            None => return Progress::Done(()),
            Some(Entry::Local(task, _)) => task.poll(effort),
            Some(Entry::Job(engine, job)) => {
                job.iter_mut().for_each(|job| job.attention = attention);
                engine.lock().poll(job, effort)
            }
            Some(Entry::Replay(replay)) => replay.poll(effort),
        };
        let result = match progress.finished() {
            Ok(result) => result,
            Err(unfinished) => return unfinished,
        };
        tasks.entries.pop_front();
        let has_failed = result.is_err();
        self.finish(result);
        if has_failed && let Err(cause) = self.check_running() {
            self.cancel_all(tasks, &format!("stopped a stream at a failure ({cause})"));
        }
        Progress::Moved
    }

    #[cold]
    fn cancel_all(&self, tasks: &mut Tasks, how: &str) {
        while let Some(entry) = tasks.entries.pop_front() {
            // Either way it lets go of its memory before its ticket says so.
            match entry {
                Entry::Job(engine, Some(job)) => {
                    let mut state = engine.lock();
                    state.abort(job.group, how);
                    state.poll(&mut Some(job), Effort::Glance);
                }
                Entry::Replay(replay) => replay.cancel(how),
                other => drop(other),
            }
            self.finish(Err(Error::new(ErrorKind::Aborted, "the stream was stopped")));
        }
        self.worker.moved.raise();
    }

    #[inline]
    fn finish(&self, result: Result<()>) {
        let ticket = self.finished.load(Relaxed) + 1;
        if let Err(error) = result {
            self.note_failure(ticket, error);
        }
        self.fork_mark.note(ticket);
        self.notices.give(ticket);
        // Whoever sees this sees the task's output, and its failure.
        self.finished.store(ticket, Release);
    }

    #[cold]
    fn note_failure(&self, ticket: Ticket, error: Error) {
        let mut failure = self.failure.lock();
        failure.get_or_insert((ticket, error));
        self.has_failure.store(true, Relaxed);
    }

    /// Leaves what remains to a thread in the background, unless a thread is waiting for it.
    #[inline]
    fn hand_over(self: &Arc<Self>, tasks: &Tasks) {
        match tasks.entries.front().filter(|_| tasks.drivers == 0) {
            Some(Entry::Job(engine, _)) => engine.wake(),
            Some(Entry::Local(..) | Entry::Replay(_)) => {
                // The worker counts as waiting, and transfers at the end may stay posted.
                let is_posted =
                    |entry: &&Entry| matches!(entry, Entry::Job(_, Some(job)) if job.is_transfer());
                let posted = tasks.entries.iter().rev().take_while(is_posted).count();
                self.send_for_worker(self.last_ticket(tasks) - posted as Ticket)
            }
            None => {}
        }
    }

    pub(super) fn next_ticket(&self) -> Ticket {
        self.finished.load(Acquire) + 1
    }

    #[inline]
    fn last_ticket(&self, tasks: &Tasks) -> Ticket {
        self.finished.load(Relaxed) + tasks.entries.len() as u64
    }
}
