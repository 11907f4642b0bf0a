//! The steps of a replay that are under way, and the communicators that they run on.

use std::sync::{Arc, Weak};
use std::time::Duration;

use hcomm::Envelope;

use crate::base::{Effort, Error, Progress, Result};
use crate::call::{Position, Request};
use crate::exec::{Engine, GroupId, Job, Membership, State};
use crate::sched::{LONGEST_SHARED_NAP, Member, Runtime, Task, sweep};

/// One of a graph's communicators, which the graph does not keep open. Its group stays open while
/// a replay is queued, unless it fails.
#[derive(Clone)]
pub(super) struct MemberRef {
    handle: Weak<Member>,
    runtime: Weak<Runtime>,
    pub group: GroupId,
    pub membership: Membership,
    pub spans_servers: bool,
}

impl MemberRef {
    pub fn of(member: &Arc<Member>) -> Self {
        let Member { runtime, group, .. } = &**member;
        let (membership, spans_servers) = runtime.lock().state.membership(*group);
        let (handle, runtime) = (Arc::downgrade(member), Arc::downgrade(runtime));
        Self { handle, runtime, group: *group, membership, spans_servers }
    }

    pub fn position(&self) -> Position {
        Position { rank: self.membership.rank, ranks: self.membership.ranks }
    }

    pub fn is(&self, member: &Arc<Member>) -> bool {
        self.handle.as_ptr() == Arc::as_ptr(member)
    }

    fn is_group(&self, runtime: &Runtime, group: GroupId) -> bool {
        std::ptr::eq(self.runtime.as_ptr(), runtime) && self.group == group
    }

    pub fn upgrade(&self) -> Result<Arc<Member>> {
        self.handle.upgrade().ok_or_else(|| self.gone())
    }

    #[cold]
    fn gone(&self) -> Error {
        let message = "one of its communicators is gone; capture it again with one that is not";
        Error::invalid(message).met_by(self.membership.rank, "replaying a graph")
    }
}

pub(super) struct InFlight {
    /// Each with its tag, the oldest first.
    pub tasks: Vec<(usize, Task)>,
    /// Each with the error that it had when it was closed under a replay.
    members: Vec<(MemberRef, Option<Error>)>,
    /// What replaces the communicators' timeouts.
    pub timeout: Option<Duration>,
}

impl InFlight {
    pub fn new(members: &[MemberRef]) -> Self {
        let members = members.iter().map(|member| (member.clone(), None)).collect();
        Self { tasks: Vec::new(), members, timeout: None }
    }

    pub fn runtime(&self, member: usize) -> Result<(Arc<Runtime>, GroupId)> {
        match &self.members[member] {
            (_, Some(error)) => Err(error.clone()),
            (it, None) => Ok((it.runtime.upgrade().ok_or_else(|| it.gone())?, it.group)),
        }
    }

    /// Starts `requests` as one job. Their memory must last until [`sweep`](Self::sweep) reports
    /// its end, with `tag`.
    pub fn launch(&mut self, tag: usize, member: usize, requests: &[Request<'_>], mark: Envelope) {
        self.launch_job(tag, member, |engine, group| engine.begin_in_graph(group, requests, mark));
    }

    pub fn launch_job(
        &mut self,
        tag: usize,
        member: usize,
        begin: impl FnOnce(&mut Engine, GroupId) -> Result<Box<Job>>,
    ) {
        let task = self.runtime(member).and_then(|(runtime, group)| {
            let mut job = begin(&mut runtime.lock(), group)?;
            job.watch.timeout = self.timeout;
            Ok(Task::Job(runtime, Some(job)))
        });
        self.tasks.push((tag, task.unwrap_or_else(|error| Task::Over(Err(error)))));
    }

    /// Polls every task, and tells `end` of those that are over. The answer is never `Done`.
    pub fn sweep<T>(
        &mut self,
        effort: Effort,
        mut end: impl FnMut(usize, Result<()>),
    ) -> Progress<T> {
        // Spinning for one task's peer would hold up the others.
        let glances = effort == Effort::Quick && self.tasks.len() > 1;
        let poll = |(tag, task): &mut (usize, Task)| {
            let is_long = |job: &Job| job.bytes > Effort::Glance.budget();
            let progress = match task.poll(if glances { Effort::Glance } else { effort }) {
                // A glance says so too of a piece that is beyond its budget.
                Progress::Moved
                    if glances && matches!(task, Task::Job(_, Some(it)) if is_long(it)) =>
                {
                    task.poll(effort)
                }
                progress => progress,
            };
            let ended = progress.finished().map(|result| end(*tag, result));
            ended.map_or_else(|unfinished| unfinished, Progress::Done)
        };
        sweep(&mut self.tasks, LONGEST_SHARED_NAP, poll, drop)
    }

    /// Fails every communicator as `fail` does.
    #[cold]
    pub fn fail_all(&self, fail: impl Fn(&mut State, GroupId)) {
        let open = (0..self.members.len()).filter_map(|member| self.runtime(member).ok());
        open.for_each(|(runtime, group)| fail(&mut runtime.lock().state, group));
    }

    /// Drops all tasks, once their communicators have failed.
    #[cold]
    pub fn clear(&mut self) {
        // A job of a failed group ends at its next poll.
        let jobs = self.tasks.drain(..).filter(|(_, task)| matches!(task, Task::Job(..)));
        jobs.for_each(|(_, mut job)| _ = job.poll(Effort::Glance));
    }

    pub fn uses(&self, runtime: &Runtime, group: GroupId) -> bool {
        self.members.iter().any(|(it, lost)| it.is_group(runtime, group) && lost.is_none())
    }

    /// Lets go of a group that has failed and is being closed. Its steps fail from now on.
    #[cold]
    pub fn forget(&mut self, runtime: &Runtime, group: GroupId) {
        for (it, lost) in &mut self.members {
            if it.is_group(runtime, group) && lost.is_none() {
                *lost = runtime.lock().state.health(group).err();
            }
        }
        self.tasks.iter_mut().for_each(|(_, task)| task.forget(runtime, group));
    }
}
