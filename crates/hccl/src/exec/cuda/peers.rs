//! The ranks whose device memory a rank can reach, and the signals between their streams.

use std::sync::Arc;

use hcomm::Envelope;
use hcomm::cuda::{Address, Result, Stream};
use rustc_hash::FxHashMap;

use super::events::Events;
use super::flags::{Flag, Flags};
use super::mappings::{Location, Mapping, Mappings};
use super::staging::Slots;
use crate::base::{Lock, Signal};
use crate::call::{Pattern, Position};

/// What ranks have in common. Each includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Sharing {
    /// They can read one another's slots.
    Staging,
    Gpu,
    /// One's kernels may use the others' own buffers.
    Buffers,
}

/// A rank that this one reaches, and that reaches this one.
pub(crate) struct Mate {
    pub sharing: Sharing,
    /// If it is of this process.
    pub events: Option<Arc<Events>>,
}

/// A signal that a stream of this rank is to give, or to wait for.
#[derive(Clone, Copy)]
pub(crate) struct Milestone {
    pub(super) flag: Flag,
    pub(super) count: u32,
    pub(super) call: (Envelope, Pattern),
    stream: usize,
}

pub(crate) struct Peers {
    pub position: Position,
    /// By rank, with this one among them.
    pub mates: FxHashMap<usize, Mate>,
    /// What all of the communicator's ranks share, if each is a mate of every other.
    pub sharing: Option<Sharing>,
    pub mappings: Mappings,
    pub slots: Slots,
    pub flags: Flags,
    /// For the watchdog, in the order in which they were queued. It is told when there is a first.
    pub milestones: Lock<Vec<Milestone>>,
    pub has_milestones: Signal,
}

/// One call's way to its peers.
#[derive(Clone, Copy)]
pub(super) struct Signals<'a> {
    pub peers: &'a Peers,
    pub stream: &'a Stream,
    pub call: (Envelope, Pattern),
}

/// Memory of a mate, which stays mapped while this lives.
#[derive(Default)]
pub(super) struct Reached(Option<Arc<Mapping>>);

impl Reached {
    pub fn translate(&self, address: Address) -> Address {
        self.0.as_ref().map_or(address, |mapping| mapping.translate(address))
    }
}

impl Signals<'_> {
    pub fn rank(&self) -> usize {
        self.peers.position.rank
    }

    /// What a pool knows the call by.
    pub fn user(&self) -> (&Stream, u64) {
        (self.stream, self.call.0.key.lane)
    }

    /// Has the stream raise this rank's flag in a `slot` of `owner`.
    pub fn signal(&self, (owner, slot): (usize, u8), count: u32) -> Result<()> {
        let flag = Flag { owner, slot, giver: self.rank() };
        // SAFETY: `GpuComm` drops the flags only once the device is idle.
        unsafe { self.stream.write_value(self.peers.flags.address(flag), count)? };
        if let (Some(own), true) = (self.peers.events(flag.giver), self.peers.is_near(owner)) {
            self.stream.record(&*own.of(flag)?)?;
        }
        self.expect(flag, count);
        Ok(())
    }

    /// Has the stream wait for a signal that `giver` has said is on its own.
    pub fn wait(&self, giver: usize, (owner, slot): (usize, u8), count: u32) -> Result<()> {
        let flag = Flag { owner, slot, giver };
        self.expect(flag, count);
        match self.peers.events(giver) {
            Some(theirs) => self.stream.wait(&*theirs.of(flag)?),
            // SAFETY: as in `signal`.
            None => unsafe { self.stream.wait_for_value(self.peers.flags.address(flag), count) },
        }
    }

    fn expect(&self, flag: Flag, count: u32) {
        let (call, stream) = (self.call, self.stream.handle().addr());
        let mut milestones = self.peers.milestones.lock();
        milestones.push(Milestone { flag, count, call, stream });
        if milestones.len() == 1 {
            self.peers.has_milestones.raise();
        }
    }

    /// A rank of this process needs no `location`.
    pub fn reach(&self, rank: usize, location: &Location) -> Result<Reached> {
        if self.peers.is_near(rank) || location.is_empty() {
            return Ok(Reached::default());
        }
        Ok(Reached(Some(self.peers.mappings.get(self.stream.device(), rank, location)?)))
    }
}

impl Peers {
    fn events(&self, rank: usize) -> Option<&Events> {
        self.mates.get(&rank)?.events.as_deref()
    }

    /// Whether `rank` is of this process.
    pub(super) fn is_near(&self, rank: usize) -> bool {
        self.events(rank).is_some()
    }

    /// Forgets the milestones that have been passed, and gives those that nothing is queued ahead of.
    pub(super) fn next_milestones(&self) -> Vec<Milestone> {
        let (mut all, mut next) = (self.milestones.lock(), Vec::<Milestone>::new());
        // A flag that has been forced may fall back.
        all.retain(|it| {
            !self.flags.is_given(it.flag, it.count) || self.flags.failed_rank().is_some()
        });
        for later in all.iter() {
            let lane = later.call.0.key.lane;
            if !next.iter().any(|it| it.stream == later.stream || { it.call.0.key.lane } == lane) {
                next.push(*later);
            }
        }
        next
    }

    /// Ends this rank's waits, but not while a peer's kernels may still be using its buffers.
    pub(super) fn release(&self, has_exited: impl Fn(usize) -> bool) {
        let rank = self.position.rank;
        self.flags.spoil(rank);
        let is_busy = |mate: &usize| self.flags.is_serving(*mate) && !has_exited(*mate);
        let busy = Vec::from_iter(self.mates.keys().copied().filter(is_busy));
        for &Milestone { flag, count, .. } in self.milestones.lock().iter() {
            if flag.giver != rank && !(flag.owner == rank && busy.contains(&flag.giver)) {
                self.flags.force(flag, count);
            }
        }
    }
}
