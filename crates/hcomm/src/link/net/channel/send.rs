//! The sending half: messages wait here for credit, and then become frames.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::frame::{CREDIT, Frame, Header, charge};
use super::order::ACK_AFTER_BYTES;
use super::rates::STRIPE_FROM;
use super::writer::Owner;
use super::{Bytes, Channel, Class, Pool};
use crate::error::{Error, Result};
use crate::wire::{Fingerprint, Key};

/// Control packets are dropped behind this many frames: their reader has stopped.
const BACKLOG: u64 = 1 << 16;

/// From [`Channel::number`].
pub(crate) struct Message {
    pub serial: u64,
    pub key: Key,
    pub fingerprint: Fingerprint,
    pub bytes: Bytes,
}

#[derive(Default)]
pub(super) struct Sending {
    /// Messages without credit or a stream, by serial number and by key.
    held: BTreeMap<u64, Message>,
    held_by_key: FxHashMap<Key, u64>,
    /// Messages that the peer asked for before they were queued.
    pub wanted: FxHashSet<Key>,
    /// The messages that are neither reclaimed nor acknowledged, with their frames' numbers.
    unsent: FxHashMap<u64, Option<Range<u64>>>,
    next_serial: u64,
    /// Charges: of all that has left `held`, and of what the peer has finished with.
    spent: u64,
    freed: u64,
    least_class: Option<Class>,
}

impl Channel {
    /// Numbers a message, which counts as unsent from now on.
    pub fn number(&mut self, key: Key, fingerprint: Fingerprint, bytes: Bytes) -> Message {
        let serial = self.sending.next_serial;
        self.sending.next_serial += 1;
        self.sending.unsent.insert(serial, None);
        Message { serial, key, fingerprint, bytes }
    }

    pub fn send(&mut self, message: Message) {
        if self.sending.wanted.remove(&message.key) || self.may_admit() {
            self.admit(message);
        } else {
            self.sending.held_by_key.insert(message.key, message.serial);
            self.sending.held.insert(message.serial, message);
        }
    }

    /// Whether the message with this number would survive this process's exit. If so, its lent
    /// bytes are the caller's again: what may yet have to be sent again is copied now, when the
    /// caller has nothing else to do.
    pub fn reclaim(&mut self, serial: u64, pool: &mut Pool) -> bool {
        let Some(frames) = self.sending.unsent.get(&serial) else { return true };
        let is_sent = |it: &Range<u64>| self.writer.has_sent(it.clone(), self.has_peer_exited);
        let Some(frames) = frames.clone().filter(is_sent) else { return false };
        self.writer.release(frames, pool);
        self.sending.unsent.remove(&serial);
        true
    }

    /// Whether nothing is left to do to [reclaim](Self::reclaim) this message.
    pub fn is_acknowledged(&self, serial: u64) -> bool {
        !self.sending.unsent.contains_key(&serial)
    }

    /// Whether this message has yet to be reclaimed, and so much is kept that the peer will have
    /// acknowledged some, if it is reading.
    pub fn expects_ack(&self, serial: u64) -> bool {
        self.writer.backlog() >= ACK_AFTER_BYTES && !self.is_acknowledged(serial)
    }

    /// Queues a control packet, if the peer is still reading.
    pub fn post(&mut self, packet: &[u8], pool: &mut Pool) {
        if self.writer.next_number() - self.writer.acked < BACKLOG {
            let payload = Bytes::Owned(pool.copy(packet.into()));
            self.queue(Frame::Control { len: packet.len() }, (payload, None), None);
        }
    }

    /// Queues a rail's note, which needs no credit. It may stand for a message that the rail has
    /// delivered by other means, which is then sent when the note is.
    pub fn note(&mut self, note: &[u8], of: Option<Message>, pool: &mut Pool) {
        let (payload, number) = (Bytes::Owned(pool.copy(note.into())), self.writer.next_number());
        let owner = of.map(|Message { serial, key, bytes, .. }| {
            bytes.recycle(pool);
            self.sending.unsent.insert(serial, Some(number..number + 1));
            Owner { serial, context: key.context }
        });
        self.queue(Frame::Note { len: note.len() }, (payload, owner), None);
    }

    /// From now on, new messages wait for an open stream of this class.
    pub fn require(&mut self, class: Class) {
        self.sending.least_class = Some(class);
    }

    /// Queues a frame that has no payload.
    pub(super) fn signal(&mut self, frame: Frame) {
        self.queue(frame, (Bytes::NONE, None), None);
    }

    #[inline]
    pub(super) fn take_ack(&mut self, header: Header, pool: &mut Pool) -> Result<()> {
        if header.acked > self.writer.next_number() {
            return Err(Error::Damaged(self.peer).into());
        }
        let early = if let Frame::Ack(early) = header.frame { early } else { 0 };
        let sent = |serial| _ = self.sending.unsent.remove(&serial);
        self.writer.take_ack((header.acked, early), (self.now, pool), sent);
        Ok(())
    }

    pub(super) fn take_credit(&mut self, freed: u64) {
        self.sending.freed = freed;
        self.admit_held();
    }

    pub(super) fn admit_held(&mut self) {
        while self.may_admit()
            && let Some((_, message)) = self.sending.held.pop_first()
        {
            self.sending.held_by_key.remove(&message.key);
            self.admit(message);
        }
    }

    pub(super) fn take_want(&mut self, key: Key) {
        let Sending { held, held_by_key, wanted, .. } = &mut self.sending;
        match held_by_key.remove(&key).and_then(|serial| held.remove(&serial)) {
            Some(message) => self.admit(message),
            None => drop(wanted.insert(key)),
        }
    }

    /// What has been charged is still written, from a copy, so that the frames and the credit stay
    /// whole.
    pub(super) fn withdraw(&mut self, context: u64, pool: &mut Pool) {
        let Sending { held, held_by_key, wanted, unsent, .. } = &mut self.sending;
        wanted.retain(|key| key.context != context);
        for (_, serial) in held_by_key.extract_if(|key, _| key.context == context) {
            held.remove(&serial);
            unsent.remove(&serial);
        }
        self.writer.release_context(context, pool);
    }

    fn may_admit(&self) -> bool {
        let Sending { spent, freed, least_class, .. } = self.sending;
        spent.saturating_sub(freed) < CREDIT
            && self.writer.class().is_some_and(|class| Some(class) >= least_class)
    }

    fn admit(&mut self, Message { serial, key, fingerprint, mut bytes }: Message) {
        let (whole, first) = (bytes.span().len(), self.writer.next_number());
        let owner = Some(Owner { serial, context: key.context });
        let start = |len| Frame::Message { key, fingerprint, len, whole };
        self.sending.spent += charge(whole);
        if whole < STRIPE_FROM || !self.is_striping() {
            self.queue(start(whole), (bytes, owner), None);
        } else {
            for (index, (stream, len)) in self.writer.cut(whole, self.now).into_iter().enumerate() {
                let frame = if index == 0 { start(len) } else { Frame::Fragment { len } };
                let [part, rest] = bytes.split(len);
                self.queue(frame, (part, owner), Some(stream));
                bytes = rest;
            }
        }
        self.sending.unsent.insert(serial, Some(first..self.writer.next_number()));
    }

    fn queue(&mut self, frame: Frame, content: (Bytes, Option<Owner>), stream: Option<usize>) {
        let header = Header { frame, number: self.writer.next_number(), acked: self.order.tell() };
        self.writer.push(header, content, stream);
    }
}
