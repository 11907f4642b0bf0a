//! Giving a communicator a GPU.

use super::{Communicator, Member};
use crate::cuda::{Device, Stream, Team, unsupported};
use crate::error::{Error, Result};
use crate::grouping::{self, Kind};

impl Communicator {
    /// Lets this communicator's operations take [`cuda`](crate::cuda) buffers and streams of
    /// `device`, as well as the host's. Ranks may share a device.
    ///
    /// All ranks call this, once, and it waits for them. Each gets a staging buffer of
    /// `HCCL_BUFFSIZE` megabytes on its device, which its process keeps for later communicators. A
    /// subset or a shrunk communicator needs its own call.
    pub fn attach(&self, device: Device) -> Result<()> {
        let refused = |error: Error| error.met_by(self.rank(), "attaching a GPU");
        self.check_attachable().map_err(refused)?;
        let Member { runtime, group, gpu, .. } = &*self.member;
        let team = Team::form(self, (runtime.engine.clone(), *group), device).map_err(|error| {
            runtime.engine.lock().fail_here(*group, &error);
            refused(error)
        })?;
        gpu.set(team).map_err(|_| refused(attached_already()))
    }

    /// Holds up `stream` until every rank's stream has got here.
    pub fn barrier_on_gpu(&self, stream: &Stream) -> Result<()> {
        self.barrier_on(&stream.carrier)
    }

    fn check_attachable(&self) -> Result<()> {
        self.check()?;
        grouping::admit(Kind::Management, true)?;
        if self.member.gpu.get().is_some() {
            return Err(attached_already());
        }
        if !self.member.config.operators.is_empty() {
            return Err(unsupported("custom operators", "attach a communicator that has none"));
        }
        Team::check_possible(self)
    }

    pub(crate) fn team(&self) -> Result<&Team> {
        let missing = || Error::invalid("the communicator has no GPU; call `attach` on every rank");
        self.member.gpu.get().ok_or_else(missing)
    }
}

fn attached_already() -> Error {
    Error::invalid("the communicator has a GPU already; make a subset for another")
}
