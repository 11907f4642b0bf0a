//! The frames that wait for credit, or for room in the socket.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IoSlice};
use std::net::TcpStream;

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};

use super::frame::{CREDIT, Frame, HEADER_BYTES, charge};
use super::pool::{Payload, Pool};
use crate::wire::{Fingerprint, Key};

/// Frames in one system call.
const BATCH: usize = 32;

/// Control packets are dropped behind this many frames: their reader has stopped.
const BACKLOG: usize = 1 << 16;

pub(super) enum Bytes {
    Owned(Payload),
    /// The caller's, until the frame is written or [withdrawn](Writer::withdraw).
    Lent(*const [u8]),
}

// SAFETY: a lender keeps its bytes valid and unchanged for any thread.
unsafe impl Send for Bytes {}

impl Bytes {
    pub fn get(&self) -> &[u8] {
        match self {
            Self::Owned(payload) => payload,
            // SAFETY: see `Lent`.
            Self::Lent(bytes) => unsafe { &**bytes },
        }
    }
}

pub(super) struct Message {
    /// From [`Writer::next_serial`].
    pub serial: u64,
    pub key: Key,
    pub fingerprint: Fingerprint,
    pub bytes: Bytes,
}

/// Where a writer's bytes go.
pub(super) trait Sink {
    /// Takes what it has room for, which may be nothing.
    fn take(&mut self, slices: &mut [IoSlice<'_>]) -> io::Result<usize>;

    /// What must be [confirmed](Writer::confirm), if anything, before the bytes that it has taken
    /// would survive this process.
    fn receipt(&self) -> Option<u64>;
}

impl Sink for &TcpStream {
    fn take(&mut self, slices: &mut [IoSlice<'_>]) -> io::Result<usize> {
        match sendmsg(*self, slices, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            other => Ok(other?),
        }
    }

    fn receipt(&self) -> Option<u64> {
        None
    }
}

struct Parcel {
    header: [u8; HEADER_BYTES],
    bytes: Bytes,
    /// A message's serial number and key.
    message: Option<(u64, Key)>,
}

#[derive(Default)]
pub(super) struct Writer {
    /// In the order of the wire, and how much of the first has been written.
    ready: VecDeque<Parcel>,
    written: usize,
    /// Messages without credit, by serial number and by key.
    held: BTreeMap<u64, Parcel>,
    held_by_key: FxHashMap<Key, u64>,
    /// Messages that the peer asked for before they were sent.
    wanted: FxHashSet<Key>,
    unwritten: FxHashSet<u64>,
    /// Receipts, in ascending order, each with a message's serial number and key.
    unconfirmed: VecDeque<(u64, (u64, Key))>,
    next_serial: u64,
    spent: u64,
    freed: u64,
    /// Until the peer has proved itself, another program may have taken its port.
    is_trusted: bool,
}

impl Writer {
    /// A writer whose stream starts with `greeting`, which is no longer than a header.
    pub fn starting_with(greeting: &[u8]) -> Self {
        let mut writer = Self::default();
        writer.restart_with(greeting);
        writer
    }

    /// Goes on in a new stream, without the frame that the last one had part of.
    pub fn restart_with(&mut self, greeting: &[u8]) {
        if self.written > 0 {
            self.ready.pop_front();
        }
        let mut header = [0; HEADER_BYTES];
        self.written = HEADER_BYTES - greeting.len();
        header[self.written..].copy_from_slice(greeting);
        let bytes = Bytes::Owned(Payload::default());
        self.ready.push_front(Parcel { header, bytes, message: None });
    }

    /// Queues a frame that needs no credit.
    pub fn signal(&mut self, frame: Frame, payload: Payload) {
        if self.ready.len() < BACKLOG || !matches!(frame, Frame::Control { .. }) {
            self.ready.push_back(Parcel {
                header: frame.encode(),
                bytes: Bytes::Owned(payload),
                message: None,
            });
        }
    }

    /// Takes over the stream of another writer, which has no messages. This one has not written.
    pub fn follow(&mut self, mut earlier: Self) {
        earlier.ready.append(&mut self.ready);
        (self.ready, self.written) = (earlier.ready, earlier.written);
    }

    /// Numbers a message, which counts as unwritten from now on.
    pub fn next_serial(&mut self) -> u64 {
        self.unwritten.insert(self.next_serial);
        self.next_serial += 1;
        self.next_serial - 1
    }

    /// Queues a frame, which needs no credit, in place of the message with this number and key.
    pub fn stand_in(&mut self, frame: Frame, payload: Payload, message: (u64, Key)) {
        let (header, bytes) = (frame.encode(), Bytes::Owned(payload));
        self.ready.push_back(Parcel { header, bytes, message: Some(message) });
    }

    pub fn send(&mut self, Message { serial, key, fingerprint, bytes }: Message) {
        let frame = Frame::Message { key, fingerprint, len: bytes.get().len() };
        let parcel = Parcel { header: frame.encode(), bytes, message: Some((serial, key)) };
        if self.wanted.remove(&key) || self.has_credit() {
            self.admit(parcel);
        } else {
            self.held.insert(serial, parcel);
            self.held_by_key.insert(key, serial);
        }
    }

    pub fn confirm(&mut self, receipt: u64) {
        while let Some(&(_, (serial, _))) = self.unconfirmed.front().filter(|it| it.0 <= receipt) {
            self.unconfirmed.pop_front();
            self.unwritten.remove(&serial);
        }
    }

    /// Needs no receipt for what the sink has taken of a context's messages.
    pub fn confirm_context(&mut self, context: u64) {
        for (_, (serial, _)) in self.unconfirmed.iter().filter(|(_, (_, it))| it.context == context)
        {
            self.unwritten.remove(serial);
        }
    }

    pub fn is_written(&self, serial: u64) -> bool {
        !self.unwritten.contains(&serial)
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn trust(&mut self) {
        self.is_trusted = true;
        self.credit(self.freed);
    }

    pub fn credit(&mut self, freed: u64) {
        self.freed = freed;
        while self.has_credit()
            && let Some((_, parcel)) = self.held.pop_first()
        {
            if let Some((_, key)) = parcel.message {
                self.held_by_key.remove(&key);
            }
            self.admit(parcel);
        }
    }

    pub fn want(&mut self, key: Key) {
        match self.held_by_key.remove(&key).and_then(|serial| self.held.remove(&serial)) {
            Some(parcel) => self.admit(parcel),
            None => drop(self.wanted.insert(key)),
        }
    }

    /// A request that crossed its message would otherwise be kept for as long as its context.
    pub fn forget_want(&mut self, key: Key) {
        self.wanted.remove(&key);
    }

    /// Stops using a context's memory. What has been charged is still written, from a copy, so
    /// that the stream and the credit stay whole.
    pub fn withdraw(&mut self, context: u64, pool: &mut Pool) {
        self.wanted.retain(|key| key.context != context);
        for (_, serial) in self.held_by_key.extract_if(|key, _| key.context == context) {
            self.held.remove(&serial);
            self.unwritten.remove(&serial);
        }
        for Parcel { bytes, message, .. } in &mut self.ready {
            if matches!(bytes, Bytes::Lent(_))
                && message.is_some_and(|(_, key)| key.context == context)
            {
                *bytes = Bytes::Owned(pool.copy(bytes.get()));
            }
        }
    }

    /// Writes as much as the sink takes, and tells whether that was anything.
    pub fn write(&mut self, mut sink: impl Sink, pool: &mut Pool) -> io::Result<bool> {
        let mut moved = false;
        while !self.ready.is_empty() {
            let mut slices = [IoSlice::new(&[]); 2 * BATCH];
            for (pair, parcel) in slices.chunks_mut(2).zip(&self.ready) {
                pair.copy_from_slice(&[
                    IoSlice::new(&parcel.header),
                    IoSlice::new(parcel.bytes.get()),
                ]);
            }
            let mut slices = &mut slices[..2 * self.ready.len().min(BATCH)];
            IoSlice::advance_slices(&mut slices, self.written);
            let offered: usize = slices.iter().map(|slice| slice.len()).sum();
            let taken = sink.take(slices)?;
            moved |= taken > 0;
            self.advance(taken, sink.receipt(), pool);
            if taken < offered {
                break;
            }
        }
        Ok(moved)
    }

    fn advance(&mut self, taken: usize, receipt: Option<u64>, pool: &mut Pool) {
        self.written += taken;
        while let Some(rest) = self
            .ready
            .front()
            .and_then(|first| self.written.checked_sub(HEADER_BYTES + first.bytes.get().len()))
            && let Some(Parcel { bytes, message, .. }) = self.ready.pop_front()
        {
            self.written = rest;
            match (message, receipt) {
                (Some(message), Some(receipt)) => self.unconfirmed.push_back((receipt, message)),
                (Some((serial, _)), None) => drop(self.unwritten.remove(&serial)),
                (None, _) => {}
            }
            if let Bytes::Owned(payload) = bytes {
                pool.give(payload);
            }
        }
    }

    fn has_credit(&self) -> bool {
        self.is_trusted && self.spent.saturating_sub(self.freed) < CREDIT
    }

    fn admit(&mut self, parcel: Parcel) {
        self.spent += charge(parcel.bytes.get().len());
        self.ready.push_back(parcel);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Unacknowledged;

    impl Sink for Unacknowledged {
        fn take(&mut self, slices: &mut [IoSlice<'_>]) -> io::Result<usize> {
            Ok(slices.iter().map(|slice| slice.len()).sum())
        }

        fn receipt(&self) -> Option<u64> {
            Some(1)
        }
    }

    #[test]
    fn a_context_that_the_peer_has_closed_awaits_no_receipt() {
        let mut writer = Writer::default();
        writer.trust();
        let serials = [1, 2].map(|context| {
            let (serial, key) = (writer.next_serial(), Key { context, ..Key::default() });
            let bytes = Bytes::Owned(Payload::default());
            writer.send(Message { serial, key, fingerprint: [0; 2], bytes });
            serial
        });
        writer.write(Unacknowledged, &mut Pool::default()).unwrap();
        writer.confirm_context(2);
        assert_eq!(serials.map(|serial| writer.is_written(serial)), [false, true]);
        writer.confirm(1);
        assert!(writer.is_written(serials[0]));
    }
}
