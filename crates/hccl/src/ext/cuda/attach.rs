//! Giving a communicator a GPU.

use hcomm::cuda as driver;

use super::{Device, Stream};
use crate::api::{Communicator, Kind, Target, admit};
use crate::base::{Config, Error, Result};
use crate::exec::cuda::{Exported, Flags, MAX_RANKS, Peers, Staging, from_driver, unsupported};
use crate::ext::primitives::{Channel, Window};
use crate::sched::Member;
use crate::sched::gpu::GpuComm;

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
        let attached = self.attach_to(device.0).map_err(|error| {
            runtime.lock().state.fail_locally(*group, &error);
            refused(error)
        })?;
        gpu.set(attached).map_err(|_| refused(attached_already()))
    }

    /// Holds up `stream` until every rank's stream has got here.
    pub fn barrier_on_gpu(&self, stream: &Stream) -> Result<()> {
        self.barrier_in(Some(Target::Gpu(&stream.0)))
    }

    /// The refusals on which all ranks agree, and which so need not fail the communicator.
    fn check_attachable(&self) -> Result<()> {
        self.check()?;
        admit(Kind::Management, true)?;
        if self.member.gpu.get().is_some() {
            return Err(attached_already());
        }
        if !self.member.config.operators.is_empty() {
            return Err(unsupported("custom operators", "attach a communicator that has none"));
        }
        if self.servers().iter().any(|&server| server > 0) {
            let advice = "use a subset of one server's ranks, and leave HCCL_LINK unset";
            return Err(unsupported("several servers", advice));
        }
        if self.size() > MAX_RANKS {
            return Err(unsupported(&format!("more than {MAX_RANKS} ranks"), "use a subset"));
        }
        Ok(())
    }

    fn attach_to(&self, device: driver::Device) -> Result<GpuComm> {
        let Member { runtime, group, position, .. } = &*self.member;
        let capacity = self.member.with_state(|state, group| Ok(state.buffer_bytes(group)))?;
        // The flags come first, since a failure of this communicator would not end the wait for them.
        let (flags, stagings) = (self.share_flags(device)?, self.share_stagings(device, capacity)?);
        let (position, (milestones, has_milestones)) = (*position, Default::default());
        let peers =
            Peers { device, position, stagings, capacity, flags, milestones, has_milestones };
        let gpu = GpuComm::start(runtime.clone(), *group, peers)?;
        // Until now, a peer may have been looking for this rank's staging buffer.
        self.barrier().map(|()| gpu)
    }

    /// They lie in rank 0's window, in a communicator that has no other use.
    fn share_flags(&self, device: driver::Device) -> Result<Flags> {
        let all = Vec::from_iter(0..self.size());
        let config = Config::new().variable("HCCL_BUFFSIZE", Flags::BYTES.div_ceil(1 << 20));
        let own = self.subset(&all, &config)?;
        let window: Window<u8> = match own.rank() {
            0 => Channel::open(&own, &all[1..]).and_then(|_| own.window())?,
            _ => Channel::open(&own, &[0])?[0].window(),
        };
        // SAFETY: a window starts on a page, holds zeroes at first, and stays mapped while its handle
        // lives. `config` makes this one long enough.
        unsafe { Flags::new(device, (window.as_ptr(), Box::new(window)), all.len()) }
    }

    /// Makes this rank's staging buffer, and returns every rank's.
    fn share_stagings(&self, device: driver::Device, bytes: usize) -> Result<Vec<Staging>> {
        let name =
            self.member.with_state(|state, group| Ok(state.membership(group).0.communicator))?;
        let own =
            Exported::new(device, bytes, (name, self.rank()), self.size()).map_err(from_driver)?;
        self.barrier()?;
        let near = Vec::from_iter((0..self.size()).map(|rank| Exported::find((name, rank))));
        let mut handles: Vec<driver::IpcHandle> = vec![[0; _]; self.size()];
        if near.iter().any(Option::is_none) {
            handles[self.rank()] = own.memory.export().map_err(from_driver)?;
        }
        self.all_gather(handles.as_flattened_mut())?;
        let reach = |(near, handle)| Staging::reach(device, near, handle).map_err(from_driver);
        near.into_iter().zip(handles).map(reach).collect()
    }
}

fn attached_already() -> Error {
    Error::invalid("the communicator has a GPU already; make a subset for another")
}
