//! Runs requests on an endpoint.
//!
//! Whichever thread waits for a call does its work, since handing over to another thread costs
//! more than a small collective. The progress thread steps in when nobody is waiting. Locks are
//! taken in this order: a stream's queue, its buffers' users, an engine's state.

mod backoff;
mod execution;
mod fast_path;
#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod golden;
mod group;
mod inquiry;
mod job;
mod locked;
mod loss;
mod lower;
#[cfg(feature = "cuda")]
mod outside;
mod progress;
mod region;
mod replays;
mod report;
mod resources;
mod script;
mod search;
mod series;
mod stall;
mod state;
mod streams;
mod waits;

use std::sync::Arc;

use hcomm::Poller;

pub(crate) use backoff::{Effort, Nap, Progress, wait};
pub(crate) use job::{Attention, Job};
#[cfg(feature = "cuda")]
pub(crate) use outside::Vigil;
pub(crate) use progress::Runtime;
pub(crate) use replays::{Identity, Seating, agreement_lane, in_graph};
pub(crate) use state::{GroupId, State};
pub(crate) use waits::work_in_background;

use self::locked::Locked;
use crate::call::Request;
use crate::error::Result;
use crate::sync::{Lock, Signal};

/// One rank's endpoint, shared by a communicator and all that are made from it.
pub(crate) struct Engine {
    state: Lock<State>,
    poller: Arc<Poller>,
    /// Raised whenever a sleeping call may be able to go on.
    news: Arc<Signal>,
}

impl Engine {
    #[inline(always)]
    pub fn lock(&self) -> Locked<'_> {
        Locked::new(self.state.lock())
    }

    /// Has the progress thread drive the streams that nobody is waiting for.
    pub fn wake(&self) {
        self.poller.wake();
    }

    /// Runs `requests` together, and returns when all are over.
    #[inline(always)]
    pub fn run(&self, group: GroupId, requests: &[Request<'_>]) -> Result<()> {
        let mut state = self.lock();
        let mut job = state.launch(group, requests)?;
        if job.is_none() {
            return Ok(());
        }
        let mut locked = Some(state);
        wait(|effort| locked.take().unwrap_or_else(|| self.lock()).poll(&mut job, effort))
    }

    /// Waits for `group`'s queued calls, and forgets it.
    pub fn remove(&self, group: GroupId) {
        let mut state = self.lock();
        let (streams, has_failed) =
            (Vec::from_iter(state.group(group).streams.unfinished()), state.health(group).is_err());
        drop(state);
        for last in streams {
            match has_failed {
                // They may be queued behind anything, and nobody is left to wait for that.
                true => last.queue.end_failed_jobs(self, group),
                false => last.queue.wait_for(last.ticket),
            }
        }
        self.lock().remove(group);
    }
}
