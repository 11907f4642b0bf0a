//! A stream's tasks, and how they are queued and ended.

mod driving;
mod stopping;

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, MutexGuard, OnceLock};
use std::time::Duration;

pub(crate) use self::stopping::Halt;
use super::member::Member;
use super::task::{After, Task};
use super::worker::Worker;
use crate::base::{
    Claims, Completions, ErrorKind, Lock, Maker, Point, Progress, Result, Storage, Ticket, Use,
    as_cohort_of, check_maker,
};
use crate::call::{Request, Step};
use crate::exec::{Engine, Job};

/// A task this long is worth the cost of waking a thread. A shorter one waits for its stream to be
/// synchronized or queried, or for a peer to ask after it.
const BACKGROUND_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(crate) struct Queue {
    tasks: Lock<Tasks>,
    /// Tasks end only under the lock of `tasks`.
    pub done: Completions,
    /// The last ticket whose task was not over at once.
    last_queued: AtomicU64,
    /// Whether a failure here halts all the queues that share `halt`.
    stops_on_failure: AtomicBool,
    halt: OnceLock<Arc<Halt>>,
    maker: Maker,
    worker: Worker,
    /// Where a group's transfers run that are on this stream but of further communicators.
    pub(super) sides: Lock<Vec<Arc<Self>>>,
}

#[derive(Default)]
struct Tasks {
    /// Each with the buffers that it keeps alive, unless it is a job, which has room for them.
    entries: VecDeque<(Task, Vec<Arc<Storage>>)>,
    /// How many threads are waiting for tasks here, and so driving them.
    drivers: usize,
    /// Set when a thread that waits for another stream has driven this one too.
    is_helped: bool,
    /// What replaces its communicator's timeout for each new call.
    timeout: Option<Duration>,
    /// What is to run as each task ends.
    notices: BTreeMap<Ticket, Vec<Box<dyn FnOnce() + Send>>>,
}

/// A locked queue that takes more tasks.
pub(crate) struct Open<'a> {
    queue: &'a Arc<Queue>,
    tasks: MutexGuard<'a, Tasks>,
}

impl Open<'_> {
    pub fn next_ticket(&self) -> Ticket {
        self.queue.last_ticket(&self.tasks) + 1
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.tasks.timeout
    }

    /// Holds up later tasks until another stream's is over.
    pub fn follow(&mut self, after: After) {
        self.append(Task::local(after), Vec::new());
    }

    /// Queues a task that moves `bytes` at a stretch, and does a little of the queue's work.
    pub fn push(mut self, task: Task, keeps: Vec<Arc<Storage>>, bytes: usize) {
        self.append(task, keeps);
        self.queue.glance(&mut self.tasks);
        if bytes >= BACKGROUND_BYTES {
            self.queue.hand_over(&self.tasks);
        }
    }

    fn append(&mut self, task: Task, keeps: Vec<Arc<Storage>>) {
        self.tasks.entries.push_back((task, keeps));
        self.queue.last_queued.store(self.queue.last_ticket(&self.tasks), Relaxed);
    }

    /// Locks a new task's buffers, and has it follow other streams' tasks on them.
    #[inline(never)]
    fn claim<'u>(&mut self, uses: impl Iterator<Item = Use<'u>>) -> Result<Claims<'u>> {
        let claims = Claims::lock(uses)?;
        claims.conflicts(self.queue).for_each(|point| self.follow(After::Use(point)));
        Ok(claims)
    }
}

impl Queue {
    #[inline(always)]
    pub fn check_maker(&self) -> Result<()> {
        check_maker(self.maker, "stream")
    }

    #[inline(always)]
    pub fn open(self: &Arc<Self>) -> Result<Open<'_>> {
        self.check_maker()?;
        let tasks = self.tasks.lock();
        self.check_running().map(|()| Open { queue: self, tasks })
    }

    /// Queues `requests` as one job, and does a little of the queue's work.
    #[inline(always)]
    pub fn push_calls(self: &Arc<Self>, member: &Member, requests: &[Request<'_>]) -> Result<()> {
        let uses = || requests.iter().flat_map(|request| request.storage).flatten();
        let uses = requests.iter().any(Request::has_storage).then(uses);
        self.push_job(
            member,
            uses,
            #[inline(always)]
            |engine, is_first| match is_first {
                true => engine.launch(member.group, requests),
                false => engine.begin(member.group, requests).map(Some),
            },
        )
    }

    /// Queues `steps` as one job. It belongs to an operator that writes `output_bytes` in all.
    pub fn push_steps(
        self: &Arc<Self>,
        member: &Member,
        steps: &[Step],
        output_bytes: usize,
    ) -> Result<()> {
        let uses = steps.iter().flat_map(Step::uses);
        let uses = uses.clone().next().map(|_| uses);
        let begin = |engine: &mut Engine, _| {
            engine.begin_steps(member.group, steps, output_bytes).map(Some)
        };
        // SAFETY: one member's steps touch memory under its runtime's lock, or else while
        // `Resources::has_unlocked_step` keeps the others out.
        unsafe { as_cohort_of((&raw const *member).cast(), || self.push_job(member, uses, begin)) }
    }

    /// `begin` is told whether the queue is empty, and makes no job of a call that it has finished.
    #[inline(always)]
    fn push_job<'a>(
        self: &Arc<Self>,
        member: &Member,
        uses: Option<impl Iterator<Item = Use<'a>>>,
        begin: impl FnOnce(&mut Engine, bool) -> Result<Option<Box<Job>>>,
    ) -> Result<()> {
        member.check_maker()?;
        let (mut open, Member { runtime, group, .. }) = (self.open()?, member);
        let claims = match uses {
            Some(uses) => Some(open.claim(uses)?),
            None => None,
        };
        let is_first = open.tasks.entries.is_empty();
        let mut engine = runtime.lock();
        let Some(mut job) = begin(&mut engine, is_first)? else {
            if let Some(mut claims) = claims {
                claims.extend(self, open.next_ticket());
            }
            self.finish(&mut open.tasks, Ok(()));
            return Ok(());
        };
        let ticket = open.next_ticket();
        job.watch.timeout = open.timeout();
        if let Some(claims) = claims {
            claims.grant(self, ticket, &mut job.storage);
        }
        let (bytes, mut job) = (job.bytes, Some(job));
        if is_first && let Progress::Done(result) = engine.glance(&mut job) {
            self.finish(&mut open.tasks, result);
            return Ok(());
        }
        engine.streams(*group).note(self, ticket);
        drop(engine);
        open.append(Task::Job(runtime.clone(), job), Vec::new());
        if !is_first {
            self.glance(&mut open.tasks);
        }
        if bytes >= BACKGROUND_BYTES {
            self.hand_over(&open.tasks);
        }
        Ok(())
    }

    /// Queues a task that involves no peer.
    pub fn push_local(self: &Arc<Self>, task: Task, uses: &[Use<'_>]) -> Result<Point<Self>> {
        let mut open = self.open()?;
        let claims = open.claim(uses.iter().copied())?;
        let (ticket, mut keeps) = (open.next_ticket(), Vec::new());
        claims.grant(self, ticket, &mut keeps);
        let is_long = matches!(&task, Task::Write(write) if write.left >= BACKGROUND_BYTES);
        open.push(task, keeps, 0);
        if is_long {
            self.send_for_worker(ticket);
        }
        Ok(Point { queue: self.clone(), ticket })
    }

    /// The last task so far.
    pub fn end(self: &Arc<Self>) -> Point<Self> {
        let last = self.maker.is_this_process().then(|| self.last_ticket(&self.tasks.lock()));
        Point { queue: self.clone(), ticket: last.unwrap_or(0) }
    }

    pub fn set_timeout(&self, timeout: Option<Duration>) {
        if self.maker.is_this_process() {
            self.tasks.lock().timeout = timeout;
        }
    }

    /// Runs `notice` when the task with `ticket` ends, or now if it has.
    pub fn notify(&self, ticket: Ticket, notice: impl FnOnce() + Send + 'static) {
        let mut tasks = self.tasks.lock();
        match self.done.has_finished(ticket) {
            true => notice(),
            false => tasks.notices.entry(ticket).or_default().push(Box::new(notice)),
        }
    }

    /// Reports why it is halted, or else the [first failure](Completions::take_failure) since the
    /// last time.
    #[inline(always)]
    pub fn take_failure(&self, excused: Ticket) -> Result<()> {
        match self.check_running() {
            Ok(()) if !self.done.has_failure() => Ok(()),
            Err(cause) if cause.kind() != ErrorKind::Suspended => Err(cause),
            // An abort halts it only for a moment, and must not be reported again afterwards.
            running => self.done.take_failure(excused).and(running),
        }
    }

    /// Waits for all its tasks, and ends its threads.
    pub fn close(self: &Arc<Self>) {
        self.done.is_abandoned.store(true, Relaxed);
        // A panicking rank should die and be named, not wait for its peers.
        if std::thread::panicking() {
            self.cancel();
        }
        self.wait_until(Ticket::MAX, None);
        std::mem::take(&mut *self.sides.lock()).iter().for_each(Self::close);
        self.worker.dismiss();
    }

    /// Ends a task that has had its turn.
    #[inline(always)]
    fn finish(&self, tasks: &mut Tasks, result: Result<()>) {
        self.end_task(tasks, result.inspect_err(|error| self.halt_at(error)));
    }

    #[inline(always)]
    fn end_task(&self, tasks: &mut Tasks, result: Result<()>) {
        self.done.finish(result, |ticket| {
            if !tasks.notices.is_empty() {
                tasks.give_notice(ticket);
            }
        });
    }

    fn last_ticket(&self, tasks: &Tasks) -> Ticket {
        self.done.next() - 1 + tasks.entries.len() as u64
    }
}

impl Tasks {
    #[cold]
    fn give_notice(&mut self, ticket: Ticket) {
        self.notices.remove(&ticket).into_iter().flatten().for_each(|notice| notice());
    }
}
