//! Putting the frames of all rails in order, each once, and deciding when to acknowledge them.

use std::collections::BTreeMap;

use super::frame::{Frame, Header};
use super::pool::{Payload, Pool};

/// Every frame acknowledges the other direction's. With none to send, this much is worth a frame.
const ACK_AFTER_FRAMES: u64 = 64;
pub(super) const ACK_AFTER_BYTES: usize = 128 << 10;

#[derive(Default)]
pub(super) struct Order {
    /// How many frames have been taken, and how many of them the peer has been told of.
    taken: u64,
    told: u64,
    untold_bytes: usize,
    owes_ack: bool,
    /// Frames that have overtaken others, by number.
    early: BTreeMap<u64, (Frame, Payload)>,
}

impl Order {
    /// Gives a frame back if it is the next. Then look for [`next`](Self::next) ones.
    pub fn arrive(
        &mut self,
        Header { frame, number, .. }: Header,
        payload: Payload,
        pool: &mut Pool,
    ) -> Option<(Frame, Payload)> {
        self.untold_bytes += frame.payload_len();
        // The sender times the parts of a message, and repeats a frame when it is in doubt.
        self.owes_ack |= number != self.taken
            || matches!(frame, Frame::Flush | Frame::Fragment { .. })
            || frame.payload_len() < frame.room()
            || self.untold_bytes >= ACK_AFTER_BYTES
            || self.taken - self.told >= ACK_AFTER_FRAMES;
        if number == self.taken {
            self.taken += 1;
            return Some((frame, payload));
        }
        if number < self.taken || self.early.contains_key(&number) {
            pool.give(payload);
        } else {
            self.early.insert(number, (frame, payload));
        }
        None
    }

    /// An early frame whose turn has come.
    pub fn next(&mut self) -> Option<(Frame, Payload)> {
        let next = self.early.first_entry().filter(|it| *it.key() == self.taken)?.remove();
        (self.taken, self.owes_ack) = (self.taken.saturating_add(1), true);
        Some(next)
    }

    /// Whether a frame is waiting for one that another rail has.
    pub fn has_gap(&self) -> bool {
        !self.early.is_empty()
    }

    /// Gives up the frames that the first early one waits for, and tells whether there is one.
    pub fn skip_gap(&mut self) -> bool {
        self.early.first_key_value().map(|(&number, _)| self.taken = number).is_some()
    }

    pub fn owes_ack(&self) -> bool {
        self.owes_ack
    }

    /// The last acknowledgement may have been lost with its rail.
    pub fn repeat_ack(&mut self) {
        self.owes_ack = self.taken > 0;
    }

    /// The acknowledgement for an outgoing frame to carry.
    pub fn tell(&mut self) -> u64 {
        (self.told, self.untold_bytes) = (self.taken, 0);
        self.owes_ack &= self.has_gap();
        self.taken
    }

    /// A frame that only acknowledges.
    pub fn ack(&mut self) -> Header {
        let places = self.early.keys().map(|number| number - self.taken);
        let bits = places.take_while(|&place| place < u128::BITS.into()).map(|place| 1 << place);
        let (frame, acked) = (Frame::Ack(bits.sum()), self.tell());
        self.owes_ack = false;
        Header { frame, number: 0, acked }
    }
}
