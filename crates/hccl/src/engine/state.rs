//! All that an engine's lock guards.

use std::collections::VecDeque;
use std::sync::Arc;

use hcomm::kernel::CacheShare;
use hcomm::log::Level;
use hcomm::{Endpoint, Envelope, Loan};

use super::group::{Group, topology_of};
use super::job::{Attention, Job};
use super::script::Script;
use super::search::Search;
use super::stall::Hope;
use super::waits::{Thread, Waits};
use super::{Effort, Progress};
use crate::call::Request;
use crate::config::Settings;
use crate::error::{Error, ErrorKind, Result};
use crate::recovery::{Exits, Node, Outbox, Shrinks, Warnings};
use crate::status::Page;
use crate::stream::{Queue, Ticket};
use crate::sync::Signal;
use crate::trace;

/// How many finished jobs are kept for reuse, and how many calls each has room for.
const SPARE_JOBS: usize = 256;
const SPARE_CALLS: usize = 64;

/// An open group's index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct GroupId(usize);

pub(crate) struct State {
    pub(super) endpoint: Endpoint,
    pub(super) groups: Groups,
    pub(super) node: Node,
    pub(super) waits: Waits,
    pub(super) warnings: Warnings,
    pub(super) exits: Exits,
    pub(super) shrinks: Shrinks,
    pub(super) outbox: Outbox,
    pub(super) page: Page,
    pub(super) news: Arc<Signal>,
    /// Scratch memory that no call is using.
    pub(super) scratch: Vec<Vec<u8>>,
    /// Those of a call that has no job yet.
    pub(super) loans: VecDeque<Loan>,
    #[expect(clippy::vec_box, reason = "a job is too large to move on every call")]
    spare: Vec<Box<Job>>,
    pub(super) cache_share: CacheShare,
}

#[derive(Default)]
pub(super) struct Groups(Vec<Option<Group>>);

impl Groups {
    #[inline]
    pub fn get(&mut self, group: GroupId) -> &mut Group {
        self.0[group.0].as_mut().expect("a group stays open while it has a handle or a call")
    }

    pub fn iter(&self) -> impl Iterator<Item = (GroupId, &Group)> {
        self.0
            .iter()
            .enumerate()
            .filter_map(|(index, group)| Some((GroupId(index), group.as_ref()?)))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Group> {
        self.0.iter_mut().flatten()
    }

    pub fn find(&self, context: u64) -> Option<GroupId> {
        self.iter().find(|(_, group)| group.id == context).map(|(id, _)| id)
    }
}

impl State {
    pub(super) fn new(endpoint: Endpoint, rank: usize, ranks: usize, news: Arc<Signal>) -> Self {
        let node = Node { job: endpoint.job(), endpoint: rank };
        Self {
            cache_share: endpoint.cache_share(),
            endpoint,
            groups: Groups::default(),
            node,
            waits: Waits::new(),
            warnings: Warnings::default(),
            exits: Exits::new(rank, ranks),
            shrinks: Shrinks::new(rank),
            outbox: Outbox::new(),
            page: Page::new(node, ranks),
            news,
            scratch: Vec::new(),
            loans: VecDeque::new(),
            spare: Vec::new(),
        }
    }

    #[inline]
    pub(super) fn group(&mut self, group: GroupId) -> &mut Group {
        self.groups.get(group)
    }

    pub fn open(
        &mut self,
        id: u64,
        rank: usize,
        members: Vec<usize>,
        settings: Settings,
    ) -> Result<GroupId> {
        let context = self.endpoint.open(id).map_err(Error::from_hcomm)?;
        let topology = topology_of(&members, self.endpoint.servers(), self.endpoint.pods());
        let slots = &mut self.groups.0;
        let index = slots.iter().position(Option::is_none).unwrap_or_else(|| {
            slots.push(None);
            slots.len() - 1
        });
        let group = slots[index].insert(Group::new(id, context, rank, members, topology, settings));
        if group.settings.diagnostics.logs_resources {
            let cores = if self.endpoint.is_oversubscribed() {
                "share their cores"
            } else {
                "have a core each"
            };
            group.log(Level::Info, format_args!("opened; its ranks {cores}"));
        }
        if id == 0 {
            self.page.set_name(group.settings.name.as_deref());
        }
        self.heed_announcement(id);
        Ok(GroupId(index))
    }

    /// The communicator of these `ranks` of `parent`, in which the caller is number `rank`.
    pub fn open_subset(
        &mut self,
        parent: GroupId,
        ranks: &[usize],
        rank: usize,
        settings: Settings,
    ) -> Result<GroupId> {
        let (id, members) = self.group(parent).child(ranks);
        self.open(id, rank, members, settings)
    }

    /// Forgets a group that has no calls left.
    pub(super) fn remove(&mut self, id: GroupId) {
        self.shut(id, Error::new(ErrorKind::Aborted, "closed"));
        if let Some(group) =
            self.groups.0[id.0].take().filter(|group| group.settings.diagnostics.logs_resources)
        {
            group.log(Level::Info, "closed");
        }
        trace::flush();
    }

    /// Each member's server, numbered within the group.
    pub fn servers(&mut self, id: GroupId) -> Vec<usize> {
        let (all, mut numbers) = (self.endpoint.servers(), rustc_hash::FxHashMap::default());
        let renumber = |&member: &usize| {
            let next = numbers.len();
            *numbers.entry(all[member]).or_insert(next)
        };
        self.groups.get(id).members.iter().map(renumber).collect()
    }

    pub fn rdma_port(&self) -> Option<String> {
        self.endpoint.rdma_port()
    }

    /// The error that has failed a group, if any has.
    pub fn health(&mut self, id: GroupId) -> Result<()> {
        self.group(id).health.as_ref().map(drop).map_err(Error::clone)
    }

    /// Numbers the requests and readies them to run. They get no further here.
    #[inline(always)]
    pub fn begin(&mut self, id: GroupId, requests: &[Request<'_>]) -> Result<Box<Job>> {
        self.begin_numbered(id, requests, Group::number)
    }

    #[inline(always)]
    pub(super) fn begin_numbered(
        &mut self,
        id: GroupId,
        requests: &[Request<'_>],
        number: impl Fn(&mut Group, &Request<'_>) -> Envelope,
    ) -> Result<Box<Job>> {
        let group = self.groups.get(id);
        let mut job = self.spare.pop().unwrap_or_default();
        (job.group, job.bytes, job.live, job.has_started) = (id, 0, requests.len(), false);
        (job.timeout, job.search) = (None, Search::of(requests));
        (job.issuer, job.attention) = (Thread::current(), Attention::Thread);
        self.waits.caller = job.issuer;
        if job.calls.len() < requests.len() {
            job.calls.resize_with(requests.len(), Default::default);
        }
        for (call, request) in job.calls.iter_mut().zip(requests) {
            call.program = group.program_for(request);
            call.envelope = number(group, request);
            call.start(request, group, self.cache_share);
            job.bytes = job.bytes.saturating_add(call.bytes());
            if group.settings.diagnostics.logs_calls {
                group.log_call(Level::Debug, "Entry-Hccl", &call.envelope, call.pattern);
            }
        }
        job.failure(self).map_or(Ok(job), Err)
    }

    /// Polls a job, and takes it back when it is over.
    #[inline(never)]
    pub fn poll(&mut self, slot: &mut Option<Box<Job>>, effort: Effort) -> Progress<Result<()>> {
        let progress = slot.as_mut().map_or(Progress::Done(Ok(())), |job| job.poll(self, effort));
        if let Progress::Done(_) = progress
            && let Some(mut job) = slot.take()
            && self.spare.len() < SPARE_JOBS
            && job.calls.len() <= SPARE_CALLS
        {
            job.storage.clear();
            if job.has_steps() {
                job.script = Script::default();
            }
            job.hope = Hope::Alive;
            self.spare.push(job);
        }
        progress
    }

    /// Lets the progress thread find a job that is left in a stream.
    #[inline]
    pub fn note_stream(&mut self, id: GroupId, queue: &Arc<Queue>, ticket: Ticket) {
        self.group(id).streams.note(queue, ticket);
    }

    /// Asks the peers for a wake-up, and returns the count of news from before.
    #[cold]
    pub(super) fn announce_nap(&mut self) -> u64 {
        let seen = self.news.count();
        self.endpoint.announce_nap();
        seen
    }

    /// Shows the lasting waits on the status page.
    pub(super) fn publish(&mut self) {
        self.page.set_waits(self.waits.noteworthy());
    }

    /// Fails a group on every rank, saying `how` this one caused that.
    pub fn abort(&mut self, id: GroupId, how: &str) {
        let rank = self.group(id).position.rank;
        let message = format!("rank {rank} {how}; see its own output, and make a new communicator");
        self.fail(id, Error::new(ErrorKind::Aborted, message).blaming([rank]));
        self.abort_shrinking(id);
    }

    #[cold]
    pub(super) fn abort_all(&mut self, how: &str) {
        for id in Vec::from_iter(self.groups.iter().map(|(id, _)| id)) {
            self.abort(id, how);
        }
    }

    /// Ends a group here, and on every rank if that cuts short any of its queued calls.
    pub fn close(&mut self, id: GroupId) {
        if self.group(id).streams.unfinished().next().is_some() {
            self.abort(id, "closed the communicator with calls unfinished");
        }
        self.leave(id);
    }

    /// Ends a group here alone.
    pub fn leave(&mut self, id: GroupId) {
        self.shut(id, Error::new(ErrorKind::Aborted, "the communicator is closed; make a new one"));
        self.group(id).is_closed = true;
        self.abort_shrinking(id);
    }

    /// From here on no peer accepts data from the group's buffers, and no call of it touches them.
    fn shut(&mut self, id: GroupId, error: Error) {
        let health = &mut self.groups.get(id).health;
        if health.is_ok()
            && let Ok(context) = std::mem::replace(health, Err(error))
        {
            self.endpoint.close(context);
            self.endpoint.flush();
            self.news.raise();
        }
    }

    /// Fails a group on every rank, unless it has failed already.
    #[cold]
    pub fn fail(&mut self, id: GroupId, error: Error) {
        let group = self.groups.get(id);
        if group.health.is_err() {
            return;
        }
        let error = error.among(group.position.ranks);
        group.lost.extend(error.lost_ranks());
        self.page.set_failure(error.to_string());
        if group.settings.diagnostics.logs_history_on_failure {
            group
                .recent_calls()
                .for_each(|call| group.log_call(Level::Error, "before the failure: ", call, None));
        }
        if group.settings.diagnostics.spreads_failures {
            self.endpoint.announce(group.id, postcard::to_stdvec(&error.0).unwrap_or_default());
        }
        self.shut(id, error);
    }

    /// Fails a group for this rank's own trouble.
    #[cold]
    pub(super) fn fail_locally(&mut self, id: GroupId, error: &Error) {
        let rank = self.group(id).position.rank;
        self.fail(id, Error::new(error.kind(), format!("on rank {rank}, {error}")).blaming([rank]));
    }

    /// Fails the group with this context, if another rank has.
    pub(super) fn heed_announcement(&mut self, context: u64) {
        if let Some(bytes) = self.endpoint.announcement(context)
            && let Some(group) = self.groups.find(context)
        {
            let unreadable =
                |_| Error::new(ErrorKind::System, "another rank failed; see its output");
            let error = postcard::from_bytes(bytes).map_or_else(unreadable, Error);
            self.fail(group, error);
        }
    }
}
