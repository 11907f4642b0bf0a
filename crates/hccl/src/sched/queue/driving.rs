//! Who drives a queue.
//!
//! A thread that waits for a task does. Otherwise a job is left to its runtime's progress thread,
//! and any other task to the stream's own worker.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::{Queue, Tasks};
use crate::base::{Completions, Effort, Progress, Ticket, Timeline};
use crate::exec::{Attention, work_in_background};
use crate::sched::driver::wait;
use crate::sched::runtime::Runtime;
use crate::sched::task::Task;

/// How long the worker stays away while another thread drives its stream.
const SHORTEST_PAUSE: Duration = Duration::from_micros(250);
const LONGEST_PAUSE: Duration = Duration::from_millis(8);

/// How many polls in a row one of an operator's other threads gets, while it moves.
const TURN: usize = 8;

impl Timeline for Queue {
    fn completions(&self) -> &Completions {
        &self.done
    }

    fn wait_for(self: Arc<Self>, ticket: Ticket) {
        self.wait_until(ticket, None);
    }

    fn drive_in_background(self: Arc<Self>, ticket: Ticket) {
        self.send_for_worker(ticket);
    }
}

impl Queue {
    /// Waits for the tasks that are known to have been queued. With none left, it takes no lock.
    #[inline(always)]
    pub fn wait_for_all(self: &Arc<Self>) {
        if !self.done.has_finished(self.last_queued.load(Relaxed)) {
            self.wait_until(Ticket::MAX, None);
        }
    }

    /// As [`Timeline::wait_for`], but returns `false` if the `deadline` comes first.
    #[inline(never)]
    pub fn wait_until(self: &Arc<Self>, ticket: Ticket, deadline: Option<Instant>) -> bool {
        self.drive(ticket, deadline, false)
    }

    /// One that `gives_way` returns as soon as another thread is waiting here too, so that the two
    /// do not fight over the lock and the core.
    #[inline(always)]
    fn drive(self: &Arc<Self>, ticket: Ticket, deadline: Option<Instant>, gives_way: bool) -> bool {
        let mut tasks = self.tasks.lock();
        let ticket = ticket.min(self.last_ticket(&tasks));
        if self.done.has_finished(ticket) {
            return true;
        }
        tasks.drivers += 1;
        let mut held = Some(tasks);
        wait(|effort| {
            let mut tasks = held.take().unwrap_or_else(|| self.tasks.lock());
            let is_relieved = gives_way && tasks.drivers > 1;
            let progress = match is_relieved || self.done.has_finished(ticket) {
                true => Progress::Moved,
                false => match self.advance(&mut tasks, Attention::Thread, effort) {
                    Progress::Moved => Progress::Moved,
                    stuck => self.help_other_threads(&tasks, stuck, effort),
                },
            };
            let is_over = self.done.has_finished(ticket);
            if is_over || is_relieved || deadline.is_some_and(|it| Instant::now() >= it) {
                tasks.drivers -= 1;
                self.hand_over(&tasks);
                return Progress::Done(is_over);
            }
            progress.finished().err().unwrap_or(Progress::Moved).until(deadline)
        })
    }

    /// Whether the task with `ticket` is over. If not, it goes on in the background.
    pub fn query(self: &Arc<Self>, ticket: Ticket) -> bool {
        self.glance(&mut self.tasks.lock());
        self.send_for_worker(ticket);
        self.done.has_finished(ticket)
    }

    /// Has the worker drive the queue up to `ticket`. This does not lock the queue.
    pub fn send_for_worker(self: &Arc<Self>, ticket: Ticket) {
        if !self.done.has_finished(ticket) {
            let queue = self.clone();
            self.worker.run(ticket, move || queue.work(ticket));
        }
    }

    /// One task at a time, since another stream may be waiting for an earlier one than `last`.
    fn work(self: &Arc<Self>, last: Ticket) {
        work_in_background();
        let mut pause = SHORTEST_PAUSE;
        loop {
            let next = self.done.next();
            self.done.moved.raise();
            if next > last {
                return self.leave_to_background();
            }
            if self.drive(next, None, true) {
                pause = SHORTEST_PAUSE;
            } else {
                thread::sleep(pause);
                pause = LONGEST_PAUSE.min(2 * pause);
            }
        }
    }

    /// Has what is queued go on without being waited for.
    pub fn leave_to_background(self: &Arc<Self>) {
        if self.maker.is_this_process() {
            self.hand_over(&self.tasks.lock());
        }
    }

    /// Leaves the queue for good to a thread that [polls](Self::poll) it, so that none steps in.
    pub fn add_driver(&self) {
        self.tasks.lock().drivers += 1;
    }

    /// Polls the next task. `Done` means that there is none.
    pub fn poll(&self, effort: Effort) -> Progress<()> {
        self.advance(&mut self.tasks.lock(), Attention::Thread, effort)
    }

    /// Drives the queue for `runtime`'s progress thread. `Done` means that it is not needed here.
    pub fn advance_in_background(
        self: &Arc<Self>,
        runtime: &Runtime,
        effort: Effort,
    ) -> Progress<()> {
        let mut tasks = self.tasks.lock();
        if std::mem::take(&mut tasks.is_helped) || !self.may_step_in(&tasks, runtime) {
            return Progress::Done(());
        }
        let attention =
            if tasks.entries.len() == 1 { Attention::Nothing } else { Attention::Stream };
        self.advance(&mut tasks, attention, effort)
    }

    /// Whether the next task is a job of `runtime` that nobody waits for. Another is handed over.
    fn may_step_in(self: &Arc<Self>, tasks: &Tasks, runtime: &Runtime) -> bool {
        let next = tasks.entries.front().and_then(|(task, _)| task.job_of(runtime));
        if next.is_none() {
            self.hand_over(tasks);
        }
        next.is_some() && tasks.drivers == 0
    }

    /// If it is a custom operator's step that is `stuck`, polls its communicator's other streams.
    /// They wait for one another all the time, and a hand-over would cost more than most steps.
    #[inline(never)]
    fn help_other_threads(
        &self,
        tasks: &Tasks,
        stuck: Progress<()>,
        effort: Effort,
    ) -> Progress<()> {
        let Some((Task::Job(runtime, Some(job)), _)) = tasks.entries.front() else { return stuck };
        if !job.has_steps() {
            return stuck;
        }
        let busy: SmallVec<[_; 16]> =
            runtime.lock().streams(job.watch.group).unfinished().collect();
        let others = busy.iter().filter(|other| !std::ptr::eq(&*other.queue, self));
        others.filter_map(|other| other.queue.help(runtime, effort)).fold(stuck, Progress::merge)
    }

    /// The caller holds another queue's lock, so this never waits for its own.
    fn help(self: &Arc<Self>, runtime: &Runtime, effort: Effort) -> Option<Progress<()>> {
        let (mut tasks, mut outcome) = (self.tasks.try_lock()?, None);
        for _ in 0..TURN {
            tasks.is_helped = self.may_step_in(&tasks, runtime);
            if !tasks.is_helped {
                break;
            }
            match self.advance(&mut tasks, Attention::Thread, effort) {
                Progress::Moved => outcome = Some(Progress::Moved),
                stuck => return outcome.or(Some(stuck)),
            }
        }
        tasks.is_helped &= !tasks.entries.is_empty();
        outcome
    }

    /// Does a bounded amount of work.
    #[inline(never)]
    pub(super) fn glance(&self, tasks: &mut Tasks) {
        self.advance(tasks, Attention::Thread, Effort::Glance);
    }

    /// Polls the next task. `Done` means that there is none.
    #[inline(always)]
    fn advance(&self, tasks: &mut Tasks, attention: Attention, effort: Effort) -> Progress<()> {
        if !tasks.entries.is_empty() && self.heed_halt(tasks) {
            return Progress::Moved;
        }
        let Some((task, _)) = tasks.entries.front_mut() else { return Progress::Done(()) };
        if let Task::Job(_, Some(job)) = task {
            job.watch.attention = attention;
        }
        let result = match task.poll(effort).finished() {
            Ok(result) => result,
            Err(unfinished) => return unfinished,
        };
        tasks.entries.pop_front();
        let has_failed = result.is_err();
        self.finish(tasks, result);
        if has_failed {
            self.heed_halt(tasks);
        }
        Progress::Moved
    }

    /// Leaves what remains to a thread in the background, unless a thread is waiting for it.
    pub(super) fn hand_over(self: &Arc<Self>, tasks: &Tasks) {
        match tasks.entries.front().filter(|_| tasks.drivers == 0) {
            Some((Task::Job(runtime, _), _)) => runtime.poller.wake(),
            // No further, since the next task may be a transfer that can stay posted.
            Some((Task::Compute(_), _)) => self.send_for_worker(self.done.next()),
            Some(_) => {
                // The worker counts as waiting, and transfers at the end may stay posted.
                let is_posted =
                    |(task, _): &&_| matches!(task, Task::Job(_, Some(job)) if job.is_transfer());
                let posted = tasks.entries.iter().rev().take_while(is_posted).count();
                self.send_for_worker(self.last_ticket(tasks) - posted as Ticket)
            }
            None => {}
        }
    }
}
