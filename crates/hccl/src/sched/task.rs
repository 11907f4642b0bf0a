//! What streams and replays are made of.

use std::sync::Arc;
use std::time::Duration;

use super::runtime::Runtime;
use super::write::Write;
use crate::base::{Effort, Error, ErrorKind, Point, Progress, Result, Timeline};
use crate::exec::{GroupId, Job, Stop};

/// Waits that have no timeout of their own look again this often, to see a stream stopped.
pub(crate) const RECHECK: Duration = Duration::from_millis(100);

pub(crate) enum Task {
    /// The job goes back to its engine when it is over.
    Job(Arc<Runtime>, Option<Box<Job>>),
    Write(Write),
    /// See [`StreamExt::compute`](crate::internal::StreamExt::compute).
    Compute(Box<dyn FnMut(usize) -> bool + Send>),
    /// Marks a point, or stands in for a task that has ended ahead of its turn.
    Over(Result<()>),
    Local(Box<dyn Local>),
    Replay(Arc<dyn Replay>, ReplayRun),
}

/// Work that involves no peer. Any thread may poll it, so it never blocks or runs user code.
pub(crate) trait Local: Send {
    fn poll(&mut self, effort: Effort) -> Progress<Result<()>>;

    /// Stops what runs for it on another queue, before its own queue's tasks are cancelled.
    fn stop_side(&self, _stop: Stop<'_>, _error: &Error) {}
}

/// A graph, as the queues of its replays see it. The methods are as [`Task`]'s.
pub(crate) trait Replay: Send + Sync {
    fn poll(&self, run: &mut ReplayRun, effort: Effort) -> Progress<Result<()>>;
    fn cancel(&self, run: &ReplayRun, stop: Stop<'_>);
    fn uses(&self, runtime: &Runtime, group: GroupId) -> bool;
    fn forget(&self, runtime: &Runtime, group: GroupId);
}

pub(crate) struct ReplayRun {
    /// What replaces its communicators' timeouts.
    pub timeout: Option<Duration>,
    pub has_started: bool,
}

impl Task {
    pub fn local(task: impl Local + 'static) -> Self {
        Self::Local(Box::new(task))
    }

    #[inline(always)]
    pub fn poll(&mut self, effort: Effort) -> Progress<Result<()>> {
        match self {
            Self::Job(runtime, job) => runtime.lock().poll(job, effort),
            Self::Write(write) => {
                write.advance(effort.budget());
                if write.left == 0 { Progress::Done(Ok(())) } else { Progress::Moved }
            }
            Self::Compute(advance) => match advance(effort.budget()) {
                true => Progress::Done(Ok(())),
                false => Progress::Moved,
            },
            Self::Over(result) => Progress::Done(result.clone()),
            Self::Local(task) => task.poll(effort),
            Self::Replay(graph, run) => graph.poll(run, effort),
        }
    }

    /// Its job, if that is one of this `runtime`'s.
    pub fn job_of(&self, runtime: &Runtime) -> Option<&Job> {
        match self {
            Self::Job(owner, job) if std::ptr::eq(&**owner, runtime) => job.as_deref(),
            _ => None,
        }
    }

    /// Ends it now, which stops its communicators.
    #[cold]
    pub fn cancel(self, stop: Stop<'_>) {
        match self {
            Self::Job(runtime, Some(job)) => {
                let mut engine = runtime.lock();
                engine.state.stop(job.watch.group, stop);
                // A job of a failed group ends at its next poll.
                engine.glance(&mut Some(job));
            }
            Self::Replay(graph, run) => graph.cancel(&run, stop),
            _ => {}
        }
    }

    /// Ends it if it is of this group, which has been suspended and has this `error`. A graph's
    /// other communicators are suspended too. That it was dropped is met in its turn.
    #[cold]
    pub fn suspend(&mut self, runtime: &Runtime, group: GroupId, error: &Error) {
        if matches!(self, Self::Replay(graph, _) if graph.uses(runtime, group)) {
            std::mem::replace(self, Self::Over(Err(dropped(error.clone())))).cancel(Stop::SUSPEND);
        } else if let Some(result) = self.end_job(runtime, group) {
            *self = Self::Over(result.map_err(dropped));
        }
    }

    /// Lets go of a group that has failed and is being closed. A job of it leaves its error behind,
    /// to be met in its turn.
    #[cold]
    pub fn forget(&mut self, runtime: &Runtime, group: GroupId) {
        if let Self::Replay(graph, _) = self {
            graph.forget(runtime, group);
        } else if let Some(result) = self.end_job(runtime, group) {
            *self = Self::Over(result);
        }
    }

    /// The result of a job of this group, which has failed.
    fn end_job(&mut self, runtime: &Runtime, group: GroupId) -> Option<Result<()>> {
        self.job_of(runtime).filter(|job| job.watch.group == group)?;
        self.poll(Effort::Glance).finished::<()>().ok()
    }
}

/// A group keeps its first `error`, but resuming excuses only suspensions.
fn dropped(error: Error) -> Error {
    if error.kind() == ErrorKind::Suspended {
        return error;
    }
    let message =
        "a call was dropped as its communicator was suspended; resume it, and repeat the call";
    Error::new(ErrorKind::Suspended, message).with_note(format_args!("before that, {error}"))
}

/// Holds a stream until another stream's task is over.
pub(crate) enum After {
    Task(Point),
    /// For a buffer: a failure that may have spoilt it becomes this stream's too.
    Use(Point),
}

impl After {
    pub fn task(Point { queue, ticket }: Point<impl Timeline>) -> Self {
        Self::Task(Point { queue, ticket })
    }
}

impl Local for After {
    fn poll(&mut self, effort: Effort) -> Progress<Result<()>> {
        let (Self::Task(point) | Self::Use(point)) = &*self;
        let stuck = Progress::stuck_on(&point.queue.completions().moved, effort, RECHECK);
        if point.has_finished() {
            return Progress::Done(if let Self::Use(_) = self { point.result() } else { Ok(()) });
        }
        if effort > Effort::Glance {
            point.queue.clone().drive_in_background(point.ticket);
        }
        stuck
    }
}
