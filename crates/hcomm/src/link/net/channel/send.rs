//! The sending half: messages wait here for credit, and then in a stream for its rail.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::frame::{CREDIT, Frame, charge};
use super::writer::{Bytes, Queued};
use super::{Channel, FIRST, Payload, Pool, Shared, Stream};
use crate::sys::span::Span;
use crate::wire::{Fingerprint, Key};

/// Control packets are dropped behind this many frames: their reader has stopped.
const BACKLOG: usize = 1 << 16;

/// From [`Channel::number`].
pub(crate) struct Message {
    pub serial: u64,
    pub key: Key,
    pub fingerprint: Fingerprint,
    pub bytes: Bytes,
}

#[derive(Default)]
pub(super) struct Sending {
    /// Messages without credit, by serial number and by key.
    held: BTreeMap<u64, Message>,
    held_by_key: FxHashMap<Key, u64>,
    /// Messages that the peer asked for before they were queued.
    pub wanted: FxHashSet<Key>,
    unsent: FxHashSet<u64>,
    next_serial: u64,
    /// Charges: of all that has left `held`, and of what the peer has finished with.
    spent: u64,
    freed: u64,
    /// Until the peer has proved itself, another program may have taken its port.
    is_trusted: bool,
}

impl Sending {
    fn has_credit(&self) -> bool {
        self.is_trusted && self.spent.saturating_sub(self.freed) < CREDIT
    }
}

impl Channel {
    /// Numbers a message, which counts as unsent from now on.
    pub fn number(&mut self, key: Key, fingerprint: Fingerprint, bytes: Bytes) -> Message {
        let serial = self.sending.next_serial;
        self.sending.next_serial += 1;
        self.sending.unsent.insert(serial);
        Message { serial, key, fingerprint, bytes }
    }

    pub fn send(&mut self, message: Message) {
        if self.sending.wanted.remove(&message.key) || self.sending.has_credit() {
            self.admit(message);
        } else {
            self.sending.held_by_key.insert(message.key, message.serial);
            self.sending.held.insert(message.serial, message);
        }
    }

    /// Whether the message with this number would survive this process's exit.
    pub fn is_sent(&self, serial: u64) -> bool {
        !self.sending.unsent.contains(&serial)
    }

    /// Queues a control packet, if the peer is still reading.
    pub fn post(&mut self, packet: &[u8], pool: &mut Pool) {
        if self.streams[FIRST].writer.queue.len() < BACKLOG {
            let payload = Bytes::Owned(pool.copy(packet.into()));
            self.queue(FIRST, Frame::Control { len: packet.len() }, payload, None);
        }
    }

    /// Queues a rail's note, which needs no credit. It may stand for a message that the rail has
    /// delivered by other means, which is then sent when the note is.
    pub fn note(&mut self, stream: usize, note: &[u8], of: Option<Message>, pool: &mut Pool) {
        let (payload, message) =
            (pool.copy(note.into()), of.as_ref().map(|it| (it.serial, it.key)));
        self.queue(stream, Frame::Note { len: note.len() }, Bytes::Owned(payload), message);
        of.into_iter().for_each(|message| message.bytes.recycle(pool));
    }

    /// Lets messages go, now that the peer has proved itself.
    pub fn trust(&mut self) {
        self.sending.is_trusted = true;
        self.take_credit(self.sending.freed);
    }

    pub fn has_output(&self, stream: usize) -> bool {
        !self.streams[stream].writer.queue.is_empty()
    }

    /// Offers a stream's next bytes to `write`, which tells how many it took, until it is full.
    pub fn write(
        &mut self,
        stream: usize,
        shared: &mut Shared,
        write: impl FnMut(&[Span<'_>]) -> usize,
    ) {
        let done = (&mut self.sending.unsent, &mut shared.pool);
        shared.moved |= self.streams[stream].writer.write(done, write);
    }

    /// Starts a stream anew, before the peer has proved itself. A partly written packet is lost.
    pub fn restart(&mut self, stream: usize) {
        self.streams[stream].writer.restart();
    }

    /// Notes that a stream's bytes up to this position have reached the peer.
    pub fn confirm(&mut self, stream: usize, position: u64) {
        self.streams[stream].writer.confirm(position, &mut self.sending.unsent);
    }

    /// Needs no confirmation for what the rails have taken of a context's messages.
    pub fn confirm_context(&mut self, context: u64) {
        let unconfirmed = self.streams.iter().flat_map(|stream| &stream.writer.unconfirmed);
        for (_, (serial, _)) in unconfirmed.filter(|(_, (_, key))| key.context == context) {
            self.sending.unsent.remove(serial);
        }
    }

    /// Queues a frame that has no payload.
    pub(super) fn signal(&mut self, frame: Frame) {
        self.queue(self.route, frame, Bytes::Owned(Payload::default()), None);
    }

    pub(super) fn take_credit(&mut self, freed: u64) {
        self.sending.freed = freed;
        while self.sending.has_credit()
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

    /// What has been charged is still written, from a copy, so that the stream and the credit stay
    /// whole.
    pub(super) fn withdraw(&mut self, context: u64, pool: &mut Pool) {
        let Sending { held, held_by_key, wanted, unsent, .. } = &mut self.sending;
        wanted.retain(|key| key.context != context);
        for (_, serial) in held_by_key.extract_if(|key, _| key.context == context) {
            held.remove(&serial);
            unsent.remove(&serial);
        }
        for queued in self.streams.iter_mut().flat_map(|Stream { writer, .. }| &mut writer.queue) {
            if let (&Bytes::Lent(span), Some((_, key))) = (&queued.bytes, queued.message)
                && key.context == context
            {
                queued.bytes = Bytes::Owned(pool.copy(span));
            }
        }
    }

    fn admit(&mut self, Message { serial, key, fingerprint, bytes }: Message) {
        let len = bytes.span().len();
        self.sending.spent += charge(len);
        self.queue(
            self.route,
            Frame::Message { key, fingerprint, len },
            bytes,
            Some((serial, key)),
        );
    }

    fn queue(&mut self, stream: usize, frame: Frame, bytes: Bytes, message: Option<(u64, Key)>) {
        let header = frame.encode();
        self.streams[stream].writer.queue.push_back(Queued { header, bytes, message });
    }
}
