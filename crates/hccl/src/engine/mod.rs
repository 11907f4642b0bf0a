//! Runs requests on an endpoint.
//!
//! Whichever thread waits for a call does its work, since handing over to another thread costs
//! more than a small collective. The progress thread steps in when nobody is waiting. Locks are
//! taken in this order: a stream's queue, then a buffer's users or an engine's state.

mod blame;
mod execution;
mod group;
mod inquiry;
mod job;
mod lower;
mod patience;
mod progress;
mod queue;
mod region;
mod state;

use std::sync::Arc;

use hcomm::Poller;

pub(crate) use progress::Runtime;
pub(crate) use queue::{Queue, Ticket};
pub(crate) use state::GroupId;

use self::patience::{Effort, Nap, Progress, wait};
use self::state::State;
use crate::call::Request;
use crate::config::Settings;
use crate::error::{Error, ErrorKind, Result};
use crate::sync::{Lock, Signal};

/// One rank's endpoint, shared by a communicator and all that are made from it.
pub(crate) struct Engine {
    state: Lock<State>,
    poller: Arc<Poller>,
    /// Raised whenever a sleeping call may be able to go on.
    news: Arc<Signal>,
}

impl Engine {
    /// Runs `requests` together, and returns when all are over.
    #[inline]
    pub fn run(&self, group: GroupId, requests: &[Request<'_>]) -> Result<()> {
        let mut state = self.state.lock();
        let mut job = state.begin(group, requests)?;
        let mut locked = Some(state);
        wait(|effort| job.poll(&mut locked.take().unwrap_or_else(|| self.state.lock()), effort))
    }

    /// The communicator of all the endpoints.
    pub fn open_world(&self, rank: usize, ranks: usize, settings: Settings) -> Result<GroupId> {
        self.state.lock().open(0, rank, (0..ranks).collect(), settings)
    }

    /// The communicator of these `ranks` of `parent`, in which the caller is number `rank`.
    pub fn open_subset(
        &self,
        parent: GroupId,
        ranks: &[usize],
        rank: usize,
        settings: Settings,
    ) -> Result<GroupId> {
        let mut state = self.state.lock();
        let (id, members) = state.group(parent).child(ranks);
        state.open(id, rank, members, settings)
    }

    /// The error that has failed `group`, if any has.
    pub fn health(&self, group: GroupId) -> Result<()> {
        self.state.lock().group(group).health.as_ref().map(drop).map_err(Error::clone)
    }

    /// Fails `group` on every rank.
    pub fn abort(&self, group: GroupId, how: &str) {
        let mut state = self.state.lock();
        let rank = state.group(group).position.rank;
        let message = format!("rank {rank} {how}; see its own output, and make a new communicator");
        state.fail(group, Error::new(ErrorKind::Aborted, message).blaming([rank]));
    }

    /// Waits for `group`'s queued calls, and forgets it.
    pub fn close(&self, group: GroupId) {
        let streams = self.state.lock().group(group).streams.clone();
        for (queue, last) in streams {
            if let Some(queue) = queue.upgrade() {
                queue.wait_for(last);
            }
        }
        self.state.lock().close(group);
    }
}
