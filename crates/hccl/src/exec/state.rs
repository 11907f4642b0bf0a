//! An engine's communicators, and how they open, fail and close.

use std::collections::BTreeSet;
use std::sync::Arc;

use hcomm::Endpoint;
use hcomm::kernel::CacheShare;
use hcomm::log::Level;

use super::clock::Alignment;
use super::group::{Group, topology_of};
use super::status::{Lookups, Page, Status};
use super::waits::Waits;
use crate::base::{Error, ErrorKind, Result, Settings, Signal, trace};
use crate::call::Position;
use crate::health::{Exits, Node, Outbox, Shrinks, Warnings};

/// An open group's index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct GroupId(pub usize);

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
    pub(super) lookups: Lookups,
    pub(super) status: Status,
    pub(super) alignment: Option<Box<Alignment>>,
    pub(super) news: Arc<Signal>,
    /// Scratch memory that no call is using.
    pub(super) scratch: Vec<Vec<u8>>,
    pub(super) cache_share: CacheShare,
    /// The endpoints whose latest group with this one has failed, or has left them out.
    pub(super) abandoned: BTreeSet<usize>,
    /// The contexts that this rank has suspended.
    pub(super) suspended: BTreeSet<u64>,
}

#[derive(Default)]
pub(super) struct Groups(Vec<Option<Group>>);

impl Groups {
    pub fn get(&mut self, group: GroupId) -> &mut Group {
        self.0[group.0].as_mut().expect("a group stays open while it has a handle or a call")
    }

    pub fn iter(&self) -> impl Iterator<Item = (GroupId, &Group)> {
        self.0
            .iter()
            .enumerate()
            .filter_map(|(index, group)| Some((GroupId(index), group.as_ref()?)))
    }

    pub fn ids(&self) -> Vec<GroupId> {
        self.iter().map(|(id, _)| id).collect()
    }

    /// Whether there may be several.
    pub fn is_shared(&self) -> bool {
        self.0.len() > 1
    }

    pub fn find(&self, context: u64) -> Option<GroupId> {
        self.iter().find(|(_, group)| group.id == context).map(|(id, _)| id)
    }
}

impl State {
    pub(super) fn new(endpoint: Endpoint, position: Position, news: Arc<Signal>) -> Self {
        let Position { rank, ranks } = position;
        let node = Node { job: endpoint.job(), endpoint: rank };
        Self {
            cache_share: endpoint.cache_share(),
            page: Page::new(node, ranks, Some(endpoint.contact())),
            endpoint,
            groups: Groups::default(),
            node,
            waits: Waits::new(),
            warnings: Warnings::default(),
            exits: Exits::new(rank, ranks),
            shrinks: Shrinks::new(rank),
            outbox: Outbox::new(),
            lookups: Lookups::default(),
            status: Status::default(),
            alignment: None,
            news,
            scratch: Vec::new(),
            abandoned: BTreeSet::new(),
            suspended: BTreeSet::new(),
        }
    }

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
        members.iter().for_each(|member| _ = self.abandoned.remove(member));
        let topology = topology_of(&members, &self.endpoint);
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
    pub fn remove(&mut self, id: GroupId) {
        self.shut(id, Error::new(ErrorKind::Aborted, "closed"));
        if let Some(group) =
            self.groups.0[id.0].take().filter(|group| group.settings.diagnostics.logs_resources)
        {
            group.log(Level::Info, "closed");
        }
        while self.groups.0.pop_if(|last| last.is_none()).is_some() {}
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
    pub fn abort_all(&mut self, how: &str) {
        self.groups.ids().into_iter().for_each(|id| self.abort(id, how));
    }

    /// Ends a group here alone.
    pub fn leave(&mut self, id: GroupId) {
        self.shut(id, Error::new(ErrorKind::Aborted, "the communicator is closed; make a new one"));
        let group = self.groups.get(id);
        group.is_closed = true;
        self.suspended.remove(&group.id);
        self.abort_shrinking(id);
    }

    /// Whether a job of the group is touching its memory without the lock.
    pub fn has_unlocked_jobs(&mut self, id: GroupId) -> bool {
        self.group(id).unlocked_jobs > 0
    }

    /// From here on no peer accepts data from the group's buffers, and no call of it begins to
    /// touch them.
    pub(super) fn shut(&mut self, id: GroupId, error: Error) {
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
        self.abandoned.extend(&group.members);
        let error = error.among(group.position.ranks);
        group.lost.extend(error.lost_ranks());
        self.page.set_failure(Some(error.to_string()));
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
    pub fn fail_locally(&mut self, id: GroupId, error: &Error) {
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
