//! The short messages by which ranks tell each other what they have queued on their streams.

use std::collections::VecDeque;
use std::iter::once;

use bytemuck::Pod;
use hccl_plan::chunking::MESSAGE_BITS;
use hcomm::kernel::Store;
use hcomm::{Delivery, Envelope, Operand, Outcome, Target};

use crate::exec::group::Group;
use crate::exec::host::{HostCall, Turn};

/// The bits of a message's step that no schedule for a GPU needs.
pub(super) const REPLY: u32 = 1 << (MESSAGE_BITS - 1);
pub(super) const OFFER: u32 = 1 << (MESSAGE_BITS - 2);

/// Which message of a call it is.
#[derive(Clone, Copy)]
pub(super) struct Label {
    pub peer: usize,
    pub step: u32,
    /// For a call in which only each pair knows its length.
    pub pair_bytes: Option<usize>,
}

impl Label {
    pub fn reply(self) -> Self {
        Self { step: self.step | REPLY, ..self }
    }

    fn address(self, group: &Group, mut envelope: Envelope) -> (Envelope, Target) {
        envelope.fingerprint[0] = self.pair_bytes.map_or(envelope.fingerprint[0], |it| it as u64);
        (envelope, Target { rank: group.members[self.peer], step: self.step })
    }
}

/// A call fills and empties it without the engine's lock, and its job moves the messages.
#[derive(Default)]
pub(in crate::exec) struct Mailbox {
    outgoing: VecDeque<(Label, Vec<u8>)>,
    /// Each with whether it has come.
    expected: Vec<(Label, Vec<u8>, bool)>,
    senders: Vec<usize>,
    /// Whether the call has no more to send or to receive.
    pub(super) is_closed: bool,
}

impl Mailbox {
    pub(super) fn send(&mut self, label: Label, bytes: &[u8]) {
        self.outgoing.push_back((label, bytes.to_vec()));
    }

    /// These messages once all have come, each the first `len` bytes of a `T`. Until then, a call
    /// asks for no others.
    pub(super) fn receive<T: Pod>(&mut self, labels: &[Label], len: usize) -> Option<Vec<T>> {
        if self.expected.is_empty() {
            self.expected.extend(labels.iter().map(|&label| (label, vec![0; len], false)));
        }
        let decode = |(_, bytes, _): (_, Vec<u8>, _)| {
            let mut message = T::zeroed();
            bytemuck::bytes_of_mut(&mut message)[..len].copy_from_slice(&bytes);
            message
        };
        let have_come = self.expected.iter().all(|&(.., has_come)| has_come);
        have_come.then(|| self.expected.drain(..).map(decode).collect())
    }

    /// Moves what can be moved now, and tells whether the call is over.
    pub(super) fn exchange(
        &mut self,
        (call, host): (Envelope, &mut HostCall),
        group: &Group,
        turn: &mut Turn<'_>,
        awaited: &mut Vec<usize>,
    ) -> hcomm::Result<bool> {
        let (Ok(context), Turn { endpoint, moved, .. }) = (&group.health, turn) else {
            return Ok(false);
        };
        let mut is_done = |outcome| {
            match outcome {
                Outcome::Done => *moved = true,
                Outcome::Waiting(peer) => awaited.push(peer),
            }
            outcome == Outcome::Done
        };
        while let Some((label, bytes)) = self.outgoing.front() {
            let (envelope, to) = label.address(group, call);
            let (payload, loans) = ((bytes.as_ptr(), bytes.len()), &mut host.loans);
            // SAFETY: the bytes are a live vector's, and are copied.
            let sent = unsafe {
                endpoint.send(context, &envelope, once(to), payload, Delivery::Copy, loans)?
            };
            if !is_done(sent) {
                break;
            }
            self.outgoing.pop_front();
        }
        for (label, bytes, has_come) in self.expected.iter_mut().filter(|it| !it.2) {
            let (envelope, from) = label.address(group, call);
            let (into, operand) = ((bytes.as_mut_ptr(), bytes.len()), once(Operand::Peer(from)));
            // SAFETY: the bytes are a live vector's.
            *has_come =
                is_done(unsafe { endpoint.fold(&envelope, into, operand, None, Store::Cached)? });
            if !self.senders.contains(&from.rank) {
                self.senders.push(from.rank);
            }
        }
        if !self.is_closed || !self.outgoing.is_empty() {
            return Ok(false);
        }
        while let Some(&loan) = host.loans.front() {
            if !is_done(endpoint.reclaim(loan)?) {
                return Ok(false);
            }
            host.loans.pop_front();
        }
        host.is_repaying = true;
        while let Some(&sender) = self.senders.last() {
            if !is_done(endpoint.repay(sender)?) {
                return Ok(false);
            }
            self.senders.pop();
        }
        Ok(true)
    }
}
