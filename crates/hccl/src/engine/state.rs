//! All that an engine's lock guards.

use std::sync::Arc;

use hcomm::{Endpoint, machine};

use super::execution::Execution;
use super::group::Group;
use super::inquiry::Inquiries;
use super::job::Job;
use crate::call::Request;
use crate::config::Settings;
use crate::error::{Error, ErrorKind, Result};
use crate::sync::Signal;

/// How many finished executions are kept for reuse.
const SPARE_EXECUTIONS: usize = 1024;

/// An open group's index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GroupId(usize);

pub(super) struct State {
    pub endpoint: Endpoint,
    pub groups: Groups,
    pub inquiries: Inquiries,
    pub news: Arc<Signal>,
    pub spare: Spare,
    cache_share: usize,
}

/// Finished executions, for reuse.
#[derive(Default)]
#[expect(clippy::vec_box, reason = "an execution is too large to move on every call")]
pub(super) struct Spare(Vec<Box<Execution>>);

impl Spare {
    #[inline]
    pub fn keep(&mut self, execution: Option<Box<Execution>>) {
        self.0.extend(execution.filter(|_| self.0.len() < SPARE_EXECUTIONS));
    }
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

    pub fn find(&self, context: u64) -> Option<GroupId> {
        self.iter().find(|(_, group)| group.id == context).map(|(id, _)| id)
    }
}

impl State {
    pub fn new(endpoint: Endpoint, rank: usize, ranks: usize, news: Arc<Signal>) -> Self {
        Self {
            endpoint,
            groups: Groups::default(),
            inquiries: Inquiries::new(rank),
            news,
            spare: Spare::default(),
            cache_share: machine::last_level_cache() / ranks,
        }
    }

    #[inline]
    pub fn group(&mut self, group: GroupId) -> &mut Group {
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
        let slots = &mut self.groups.0;
        let index = slots.iter().position(Option::is_none).unwrap_or_else(|| {
            slots.push(None);
            slots.len() - 1
        });
        slots[index] = Some(Group::new(id, context, rank, members, settings));
        self.heed_announcement(id);
        Ok(GroupId(index))
    }

    pub fn close(&mut self, group: GroupId) {
        if let Some(Group { health: Ok(context), .. }) = self.groups.0[group.0].take() {
            self.endpoint.close(context);
            self.endpoint.flush();
        }
    }

    /// Numbers the requests and readies them to run. They get no further here.
    #[inline]
    pub fn begin(&mut self, id: GroupId, requests: &[Request<'_>]) -> Result<Job> {
        let group = self.groups.get(id);
        let mut job = Job::new(id);
        for request in requests {
            let mut execution = self.spare.0.pop().unwrap_or_default();
            execution.program = group.program_for(request);
            execution.envelope = group.number(request);
            let program = &group.programs[execution.program];
            let started = execution.start(request, program, group.position.ranks, self.cache_share);
            job.add(execution);
            if let Err(error) = started {
                self.fail_locally(id, &Error::from_hcomm(error));
                break;
            }
        }
        match job.failure(self) {
            Some(error) => Err(error),
            None => Ok(job),
        }
    }

    /// Fails a group on every rank, unless it has failed already. From here on no peer accepts
    /// data from its calls' buffers, and none of its calls touches them.
    #[cold]
    pub fn fail(&mut self, id: GroupId, error: Error) {
        let group = self.groups.get(id);
        if group.health.is_err() {
            return;
        }
        self.endpoint.announce(group.id, postcard::to_stdvec(&error).unwrap_or_default());
        if let Ok(context) = std::mem::replace(&mut group.health, Err(error)) {
            self.endpoint.close(context);
            self.endpoint.flush();
        }
        self.news.raise();
    }

    /// Fails a group for this rank's own trouble.
    #[cold]
    pub fn fail_locally(&mut self, id: GroupId, error: &Error) {
        let rank = self.group(id).position.rank;
        self.fail(id, Error::new(error.kind(), format!("on rank {rank}, {error}")).blaming([rank]));
    }

    /// Fails the group with this context, if another rank has.
    pub fn heed_announcement(&mut self, context: u64) {
        if let Some(bytes) = self.endpoint.announcement(context)
            && let Some(group) = self.groups.find(context)
        {
            let unreadable =
                |_| Error::new(ErrorKind::System, "another rank failed; see its output");
            let error = postcard::from_bytes(bytes).unwrap_or_else(unreadable);
            self.fail(group, error);
        }
    }
}
