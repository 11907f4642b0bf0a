//! Suspending a communicator, and resuming it in a new context, which no earlier message matches.

use super::state::{GroupId, State};
use crate::base::{Error, ErrorKind, Result};

pub(super) const SUSPENDED: &str = "suspended the communicator";

/// What becomes of the communicator of a call that is cut short, and how this rank caused that.
#[derive(Clone, Copy)]
pub(crate) enum Stop<'a> {
    Abort(&'a str),
    Suspend(&'a str),
}

impl Stop<'_> {
    pub const SUSPEND: Self = Self::Suspend(SUSPENDED);
}

pub(super) fn suspended_by(rank: usize, how: &str) -> Error {
    let message = format!("rank {rank} {how}; call HcclCommResume on every rank");
    Error::new(ErrorKind::Suspended, message).blaming([rank])
}

impl State {
    /// Ends a group's calls on every rank.
    pub fn stop(&mut self, id: GroupId, stop: Stop<'_>) {
        match stop {
            Stop::Abort(how) => self.abort(id, how),
            Stop::Suspend(how) => {
                let rank = self.group(id).position.rank;
                self.fail(id, suspended_by(rank, how));
                self.suspend(id);
            }
        }
    }

    /// Suspends a group here alone. A peer finds out when it waits for this rank.
    pub fn suspend(&mut self, id: GroupId) {
        let group = self.groups.get(id);
        if !group.is_closed {
            self.suspended.insert(group.id);
            let error = suspended_by(group.position.rank, SUSPENDED);
            self.shut(id, error);
        }
    }

    /// Whether this rank has suspended the group, or has learnt that another has.
    pub fn is_suspended(&mut self, id: GroupId) -> bool {
        let group = self.groups.get(id);
        self.suspended.contains(&group.id)
            || group.health.as_ref().is_err_and(|error| error.kind() == ErrorKind::Suspended)
    }

    pub fn resumes(&mut self, id: GroupId) -> u64 {
        self.group(id).resumes
    }

    /// Reopens a suspended group.
    pub fn resume(&mut self, id: GroupId) -> Result<()> {
        let group = self.groups.get(id);
        if group.is_closed {
            return Err(Error::invalid("the communicator is closed; make a new one"));
        }
        if group.is_shrinking || group.health.is_ok() {
            let message = "another thread is shrinking or resuming it; wait for that";
            return Err(Error::new(ErrorKind::Busy, message));
        }
        let context = group.next_context();
        group.restart(self.endpoint.open(context).map_err(Error::from_hcomm)?);
        group.members.iter().for_each(|member| _ = self.abandoned.remove(member));
        if self.groups.iter().all(|(_, group)| group.health.is_ok()) {
            self.page.set_failure(None);
        }
        self.heed_announcement(context);
        Ok(())
    }
}

/// What a call ends with that has slept through its communicator's suspension.
#[cold]
pub(super) fn outlived() -> Error {
    let message = "the communicator was suspended during this call, and resumed; repeat the call";
    Error::new(ErrorKind::Suspended, message)
}
