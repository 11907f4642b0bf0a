//! Giving a communicator a GPU.

use bytemuck::{Pod, Zeroable};
use hcomm::cuda as driver;

use super::{Device, Stream};
use crate::api::{Communicator, Kind, Target, admit};
use crate::base::{Config, Error, Result};
use crate::exec::cuda::{
    AttachedGpu, Events, Flags, Location, MAX_RANKS, Mappings, Mate, Peers, Sharing, Slots,
    from_driver, unsupported,
};
use crate::ext::primitives::{Channel, Window};
use crate::sched::Member;
use crate::sched::gpu::GpuComm;

/// What a rank tells the others of itself. It is all zeroes if its calls must go through the host.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    gpu: driver::Uuid,
    /// One more than the lowest rank of its process.
    process: u32,
    maps_buffers: u32,
    first_slot: Location,
}

impl Card {
    fn sharing(&self, other: &Self) -> Sharing {
        match self.process == other.process || self.maps_buffers & other.maps_buffers == 1 {
            _ if self.gpu != other.gpu => Sharing::Staging,
            true => Sharing::Buffers,
            false => Sharing::Gpu,
        }
    }
}

impl Communicator {
    /// Lets this communicator's operations take [`cuda`](crate::cuda) buffers and streams of
    /// `device`, as well as the host's. Ranks may share a device.
    ///
    /// All ranks call this, once, and it waits for them. Each gets a staging buffer of up to
    /// `HCCL_BUFFSIZE` megabytes on its device, which its process keeps for later communicators. A
    /// subset or a shrunk communicator needs its own call. Dropping the communicator then waits for
    /// all of the device's streams.
    pub fn attach(&self, device: Device) -> Result<()> {
        let refused = |error: Error| error.met_by(self.rank(), "attaching a GPU");
        self.check_attachable().map_err(refused)?;
        let Member { runtime, group, gpu, position, .. } = &*self.member;
        let attached = self.find_peers(device.0).and_then(|peers| {
            GpuComm::start(runtime.clone(), *group, AttachedGpu::new(device.0, *position, peers))
        });
        let attached = attached.map_err(|error| {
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
        Ok(())
    }

    /// Tries which ranks of this server can read one another's device memory.
    fn find_peers(&self, device: driver::Device) -> Result<Option<Peers>> {
        let (rank, servers) = (self.rank(), self.servers());
        let mut local = Vec::from_iter((0..self.size()).filter(|&it| servers[it] == servers[rank]));
        if local.len() > MAX_RANKS {
            local.clear();
        }
        // The flags come first, since a failure of this communicator would not end the wait for them.
        let flags = self.share_flags(device, &local)?;
        let (name, (buffer_bytes, maps_buffers)) = self.member.with_state(|state, group| {
            Ok((state.membership(group).0.communicator, state.gpu_settings(group)))
        })?;
        let _own_events = Events::new(device, (name, rank));
        self.barrier()?;
        let events = Vec::from_iter(local.iter().map(|&other| Events::find((name, other))));

        let (mut card, mut own) = (Card::zeroed(), None);
        if let Some(flags) = flags {
            let (counts, has_others) =
                ((local.len(), self.size()), events.iter().any(Option::is_none));
            let (slots, first_slot) =
                Slots::new(device, buffer_bytes, counts, has_others).map_err(from_driver)?;
            let process = events.iter().position(Option::is_some).map_or(rank, |it| local[it]) + 1;
            let gpu = device.uuid().map_err(from_driver)?;
            card = Card {
                gpu,
                process: process as u32,
                maps_buffers: maps_buffers.into(),
                first_slot,
            };
            own = Some((flags, slots));
        }
        let (cards, mappings) = (self.exchange(card)?, Mappings::default());
        let mut reached = 0_u32;
        for (place, (&other, events)) in local.iter().zip(&events).enumerate() {
            let tried = match events {
                _ if card.process == 0 || cards[other].process == 0 => continue,
                Some(near) => device.reach(near.device),
                None if cards[other].first_slot.is_empty() => continue,
                None => mappings.probe(device, other, &cards[other].first_slot),
            };
            match tried {
                Ok(()) => reached |= 1 << place,
                Err(error) => self.log_relay(true, &format!("calls with rank {other}"), error),
            }
        }
        let reached = self.exchange(reached)?;

        let reaches =
            |from: usize, to| local.binary_search(&to).is_ok_and(|it| reached[from] >> it & 1 == 1);
        let is_mate = |&(other, _): &(usize, _)| reaches(rank, other) && reaches(other, rank);
        let mates = local.iter().copied().zip(events).filter(is_mate);
        let mates =
            mates.map(|(it, events)| (it, Mate { sharing: card.sharing(&cards[it]), events }));
        let are_all_mates = local.len() == self.size()
            && local.iter().all(|&from| local.iter().all(|&to| reaches(from, to)));
        Ok(own.map(|(flags, slots)| Peers {
            position: self.member.position,
            mates: mates.collect(),
            sharing: cards.iter().map(|it| cards[0].sharing(it)).min().filter(|_| are_all_mates),
            mappings,
            slots,
            flags,
            milestones: Default::default(),
            has_milestones: Default::default(),
        }))
    }

    /// They lie in the window of the first `local` rank, in a communicator that has no other use.
    fn share_flags(&self, device: driver::Device, local: &[usize]) -> Result<Option<Flags>> {
        if local.is_empty() {
            return Ok(None);
        }
        let megabytes = Flags::bytes_for(local.len()).div_ceil(1 << 20);
        let own = self.subset(local, &Config::new().variable("HCCL_BUFFSIZE", megabytes))?;
        let window: Window<u8> = match own.rank() {
            0 => Channel::open(&own, &Vec::from_iter(1..own.size())).and_then(|_| own.window())?,
            _ => Channel::open(&own, &[0])?[0].window(),
        };
        let ranks = (self.rank(), local.to_vec());
        // SAFETY: a window starts on a page, holds zeroes at first, and stays mapped while its handle
        // lives. The config makes this one long enough.
        let flags = unsafe { Flags::new(device, (window.as_ptr(), Box::new(window)), ranks) };
        Ok(flags.map_err(|error| self.log_relay(false, "this rank's calls", error)).ok())
    }

    /// Gives every rank's.
    fn exchange<T: Pod>(&self, own: T) -> Result<Vec<T>> {
        let mut all = vec![own; self.size()];
        self.all_gather(bytemuck::cast_slice_mut::<T, u8>(&mut all)).map(|()| all)
    }

    fn log_relay(&self, is_expected: bool, calls: &str, why: driver::Error) {
        let message = format!("on GPUs, {calls} go through the host, which is slower: {why}");
        self.member.runtime.lock().state.log_relay(self.member.group, is_expected, message);
    }
}

fn attached_already() -> Error {
    Error::invalid("the communicator has a GPU already; make a subset for another")
}
