//! The signals between the streams of a communicator's ranks.

use std::collections::VecDeque;
use std::sync::Arc;

use hcomm::Envelope;
use hcomm::cuda::{Device, Result, Stream};

use super::flags::{Counter, Flags, News};
use super::staging::Staging;
use crate::base::{Lock, Signal};
use crate::call::{CallName, Pattern, Position};

/// A call, as errors name it.
#[derive(Clone, Copy)]
pub(crate) struct Label(pub Envelope, pub Pattern);

impl Label {
    pub fn name(&self) -> CallName<'_> {
        CallName(&self.0, Some(self.1))
    }
}

/// A signal that a stream of this rank is to give, or to wait for.
#[derive(Clone, Copy)]
pub(crate) struct Milestone {
    pub counter: Counter,
    pub count: u32,
    pub call: Label,
}

/// How one rank reaches the others.
pub(crate) struct Peers {
    pub device: Device,
    pub position: Position,
    pub stagings: Vec<Staging>,
    /// The length of each staging buffer.
    pub capacity: usize,
    pub flags: Flags,
    /// For the watchdog, in the order in which they were queued. It is told when there is a first.
    pub milestones: Lock<VecDeque<Milestone>>,
    pub has_milestones: Arc<Signal>,
}

impl Peers {
    /// Has `stream` give news to a peer, about a block of `block_bytes`.
    pub(super) fn signal(
        &self,
        stream: &Stream,
        (news, to, block_bytes): (News, usize, usize),
        call: Label,
    ) -> Result<()> {
        let counter = Counter { news, from: self.position.rank, to };
        let count = self.flags.queued(counter).wrapping_add(1);
        // SAFETY: `GpuComm` drops the flags only after its latest call has passed its stream.
        unsafe { stream.write_value(self.flags.address(counter), count)? };
        if let (Staging::ThisProcess(own), Staging::ThisProcess(_)) =
            (&self.stagings[counter.from], &self.stagings[to])
        {
            stream.record(own.event(news, to))?;
        }
        self.expect(Milestone { counter, count, call });
        self.flags.note_queued(counter, count, block_bytes);
        Ok(())
    }

    /// Has `stream` wait for the latest such news that a peer has queued.
    pub(super) fn wait(
        &self,
        stream: &Stream,
        (news, from): (News, usize),
        call: Label,
    ) -> Result<()> {
        let counter = Counter { news, from, to: self.position.rank };
        let count = self.flags.queued(counter);
        self.expect(Milestone { counter, count, call });
        match &self.stagings[from] {
            // Within a process, CUDA may reorder work whose dependence it cannot see.
            Staging::ThisProcess(theirs) => stream.wait(theirs.event(news, counter.to)),
            // SAFETY: as in `signal`.
            Staging::OtherProcess(_) => unsafe {
                stream.wait_for_value(self.flags.address(counter), count)
            },
        }
    }

    fn expect(&self, milestone: Milestone) {
        let mut milestones = self.milestones.lock();
        milestones.push_back(milestone);
        if milestones.len() == 1 {
            self.has_milestones.raise();
        }
    }
}
