//! Who may use a buffer's memory when: the host, or the calls queued on one stream, or any number
//! of either that only read.

use std::sync::Arc;

use hcomm::Allocation;

use crate::engine::{Queue, Ticket};
use crate::error::{Error, ErrorKind, Result};
use crate::sync::Lock;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

pub(crate) struct Storage {
    allocation: Allocation,
    users: Lock<Users>,
}

#[derive(Default)]
struct Users {
    host_readers: usize,
    host_writes: bool,
    streams: Vec<Claim>,
}

/// A stream's last calls on the memory. The claim lapses as they finish, so nothing releases it.
#[derive(Clone)]
struct Claim {
    queue: Arc<Queue>,
    used: Ticket,
    written: Ticket,
}

impl Claim {
    /// The call that must finish before somebody else has `access`.
    fn in_the_way_of(&self, access: Access) -> Option<Ticket> {
        let last = if access == Access::Write { self.used } else { self.written };
        (!self.queue.has_finished(last)).then_some(last)
    }
}

impl Users {
    fn check_host(&self, access: Access) -> Result<()> {
        if self.host_writes || (access == Access::Write && self.host_readers > 0) {
            let message = "a guard of this buffer is still alive; drop it first";
            return Err(Error::new(ErrorKind::Busy, message));
        }
        Ok(())
    }
}

impl Storage {
    pub fn new(bytes: usize) -> Result<Self> {
        let allocation = Allocation::new(bytes).map_err(Error::from_hcomm)?;
        Ok(Self { allocation, users: Lock::default() })
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.allocation.as_ptr()
    }

    pub fn claim_for_host(&self, access: Access) -> Result<()> {
        loop {
            let mut users = self.users.lock();
            users.check_host(access)?;
            let busy = |claim: &Claim| Some((claim.in_the_way_of(access)?, claim.queue.clone()));
            if let Some((ticket, queue)) = users.streams.iter().find_map(busy) {
                drop(users);
                queue.wait_for(ticket);
                continue;
            }
            if let Some(error) = users.streams.iter().find_map(|c| c.queue.failure_by(c.written)) {
                return Err(error);
            }
            match access {
                Access::Read => users.host_readers += 1,
                Access::Write => users.host_writes = true,
            }
            return Ok(());
        }
    }

    pub fn release_from_host(&self, access: Access) {
        let mut users = self.users.lock();
        match access {
            Access::Read => users.host_readers -= 1,
            Access::Write => users.host_writes = false,
        }
    }

    /// Claims the memory until the call with `ticket` has finished.
    pub fn claim_for(&self, queue: &Arc<Queue>, ticket: Ticket, access: Access) -> Result<()> {
        let mut users = self.users.lock();
        users.check_host(access)?;
        let is_ours = |claim: &Claim| Arc::ptr_eq(&claim.queue, queue);
        if users.streams.iter().any(|c| !is_ours(c) && c.in_the_way_of(access).is_some()) {
            let message = "another stream is using this buffer; synchronize that stream first";
            return Err(Error::new(ErrorKind::Busy, message));
        }
        let matters = |claim: &Claim| {
            !claim.queue.has_finished(claim.used) || claim.queue.failure_by(claim.written).is_some()
        };
        users.streams.retain(|claim| is_ours(claim) || matters(claim));
        let index = users.streams.iter().position(is_ours).unwrap_or_else(|| {
            users.streams.push(Claim { queue: queue.clone(), used: 0, written: 0 });
            users.streams.len() - 1
        });
        let claim = &mut users.streams[index];
        claim.used = ticket;
        if access == Access::Write {
            claim.written = ticket;
        }
        Ok(())
    }
}
