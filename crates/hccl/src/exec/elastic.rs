//! What an engine does for a job that grows.

use hcomm::bootstrap::Handle;
use hcomm::wire::hash_of;

use super::state::{GroupId, State};
use crate::base::Settings;

/// Only the first announcement of a context counts, so each change in the count has its own.
fn waiting_context(context: u64, version: u64) -> u64 {
    hash_of(&("waiting", context, version))
}

fn commit_context() -> u64 {
    hash_of(&"grown")
}

impl State {
    pub fn context(&mut self, id: GroupId) -> u64 {
        self.group(id).origin
    }

    pub fn settings(&mut self, id: GroupId) -> Settings {
        self.group(id).settings.clone()
    }

    pub fn mask(&self, handle: &Handle) -> Handle {
        self.endpoint.mask(handle)
    }

    /// Tells every rank how many wait for the group with this `context`. Versions count from 0.
    pub fn announce_waiting(&mut self, context: u64, version: u64, count: usize) {
        let bytes = (count as u32).to_le_bytes().into();
        self.endpoint.announce(waiting_context(context, version), bytes);
    }

    /// That count, once it has arrived.
    pub fn waiting(&mut self, id: GroupId, version: u64) -> Option<usize> {
        let context = waiting_context(self.context(id), version);
        Some(u32::from_le_bytes(*self.endpoint.announcement(context)?.first_chunk()?) as usize)
    }

    /// Tells the members that are in doubt that the vote for this endpoint has passed.
    pub fn announce_commit(&mut self) {
        self.endpoint.announce(commit_context(), Vec::new());
    }

    pub fn has_heard_commit(&self) -> bool {
        self.endpoint.announcement(commit_context()).is_some()
    }

    /// Has ties in the shrinks of an endpoint's first group go to the ranks with the highest.
    pub fn set_seniority(&mut self, id: GroupId, seniority: Vec<u32>) {
        self.shrinks.set_seniority(self.groups.get(id).lineage.id, seniority);
    }

    /// Has a shrink of an endpoint's first group need a quorum of these ranks too.
    pub fn require_quorum_of(&mut self, id: GroupId, elders: Vec<usize>) {
        let group = self.groups.get(id);
        self.shrinks.require(group.lineage.id, group.members.clone(), elders);
    }

    /// The endpoints that shrinking has left out of a group.
    pub fn excluded(&mut self, id: GroupId) -> Vec<usize> {
        self.group(id).lineage.excluded.clone()
    }

    pub fn have_exited(&self, endpoints: &[usize]) -> bool {
        endpoints.iter().all(|&endpoint| self.exits.contains(endpoint))
    }
}
