//! The receiving half: messages wait here to be asked for, within the credit that the peer has.

use rustc_hash::{FxHashMap, FxHashSet};

use super::frame::{CREDIT, Frame, Header, charge};
use super::{Channel, Payload, Pool, Reader, Shared};
use crate::error::{Error, Result};
use crate::sys::span::SpanMut;
use crate::wire::{Fingerprint, Key, Wanted};

/// The message that a receiver is waiting for.
pub(crate) struct Sought<'a> {
    pub wanted: Wanted<'a>,
    /// Where its bytes may be put as they come. It is the same in every attempt.
    pub destination: Option<SpanMut<'a>>,
}

impl Sought<'_> {
    pub fn key(&self) -> Key {
        self.wanted.envelope.key_at(self.wanted.step)
    }

    fn landing(&self, frame: Frame) -> Option<SpanMut<'_>> {
        let Frame::Message { key, fingerprint, whole, .. } = frame else { return None };
        let ours = (self.key(), self.wanted.envelope.fingerprint, self.wanted.len);
        self.destination.filter(|_| (key, fingerprint, whole) == ours)
    }
}

#[derive(Default)]
pub(super) struct Receiving {
    arrived: FxHashMap<Key, (Fingerprint, Payload)>,
    /// The message whose fragments are coming, and how many of its bytes have.
    partial: Option<(Key, Fingerprint, Payload, usize)>,
    /// The messages that a rail has put at their destination, with its address and length.
    placed: FxHashMap<Key, (Fingerprint, usize, usize)>,
    /// The message that was last found.
    found: Key,
    /// The messages that the peer has been asked for.
    asked: FxHashSet<Key>,
    /// Charges: of all that has come, of what is finished with, and of what the peer knows is.
    received: u64,
    freed: u64,
    reported: u64,
}

impl Receiving {
    fn has_peer_run_out(&self) -> bool {
        self.received - self.reported >= CREDIT
    }
}

impl Channel {
    /// Has `read` fill buffers from a rail until it has no more or the `sought` message has come.
    /// Tells how many frames that brought, and whether more may be waiting. After an error nothing
    /// more can be told apart on the rail.
    pub fn read(
        &mut self,
        reader: &mut Reader,
        sought: Option<&Sought<'_>>,
        shared: &mut Shared,
        mut read: impl FnMut(&[SpanMut<'_>]) -> usize,
    ) -> Result<(usize, bool)> {
        // More than the peer sends unasked, so a peer that keeps sending cannot keep us here.
        let (enough, mut frames) = (self.receiving.received + 2 * CREDIT, 0);
        loop {
            let has_more = reader.fill(|frame| sought?.landing(frame), &mut read);
            while let Some((header, payload)) =
                reader.next(&mut shared.pool).map_err(|_| Error::Damaged(self.peer))?
            {
                (frames, shared.moved) = (frames + 1, true);
                self.arrive(header, payload, shared)?;
            }
            if !has_more
                || self.receiving.received > enough
                || sought.is_some_and(|sought| self.has(sought))
            {
                return Ok((frames, has_more));
            }
        }
    }

    /// Whether frames are waiting for one that another rail has.
    pub fn has_gap(&self) -> bool {
        self.order.has_gap()
    }

    /// Takes the frames that were waiting for others, which the peer did not live to send.
    pub fn note_exit(&mut self, shared: &mut Shared) {
        (self.has_peer_exited, shared.moved) = (true, true);
        while self.order.skip_gap() {
            self.receiving.partial = None;
            while let Some((frame, payload)) = self.order.next() {
                // Only a fragment whose start is missing is an error, and it is dropped.
                let _ = self.take(frame, payload, shared);
            }
        }
    }

    pub fn has(&self, sought: &Sought<'_>) -> bool {
        self.receiving.arrived.contains_key(&sought.key())
    }

    /// The payload of the sought message, if it has come. It stays readable until it is freed.
    pub fn find(&mut self, sought: &Sought<'_>) -> Result<Option<*const u8>> {
        let (receiving, key) = (&mut self.receiving, sought.key());
        receiving.found = key;
        if let Some((theirs, payload)) = receiving.arrived.get_mut(&key) {
            sought.wanted.check(self.peer, *theirs, payload.len())?;
            let Some(destination) = sought.destination.filter(|_| payload.landed > 0) else {
                return Ok(Some(payload.as_ptr()));
            };
            payload.land(destination, payload.len());
            return Ok(Some(destination.start()));
        }
        if let Some(&(theirs, address, len)) = receiving.placed.get(&key) {
            sought.wanted.check(self.peer, theirs, len)?;
            return Ok(Some(std::ptr::with_exposed_provenance(address)));
        }
        if receiving.has_peer_run_out() && receiving.asked.insert(key) {
            self.signal(Frame::Want(key));
        }
        Ok(None)
    }

    /// Takes out the message last found. Unless it was placed, it has a payload to be
    /// [freed](Self::free).
    pub fn take_found(&mut self) -> (Key, Option<Payload>) {
        let Receiving { arrived, placed, found, .. } = &mut self.receiving;
        let payload = arrived.remove(found).map(|(_, payload)| payload);
        if payload.is_none() {
            placed.remove(found);
        }
        (*found, payload)
    }

    /// Gives the peer back a payload's credit.
    pub fn free(&mut self, payload: Payload, pool: &mut Pool) {
        self.receiving.freed += charge(payload.len());
        pool.give(payload);
        self.report_credit();
    }

    /// Notes that a rail has delivered a message by itself, and where, unless its call has failed.
    pub fn place(&mut self, key: Key, place: Option<(Fingerprint, usize, usize)>) {
        self.receiving.placed.extend(place.map(|place| (key, place)));
        self.note_arrival(key);
    }

    pub(super) fn discard(&mut self, context: u64, pool: &mut Pool) {
        let Receiving { arrived, placed, asked, .. } = &mut self.receiving;
        asked.retain(|key| key.context != context);
        placed.retain(|key, _| key.context != context);
        let dropped: Vec<_> = arrived.extract_if(|key, _| key.context == context).collect();
        dropped.into_iter().for_each(|(_, (_, payload))| self.free(payload, pool));
    }

    fn arrive(&mut self, header: Header, payload: Payload, shared: &mut Shared) -> Result<()> {
        self.take_ack(header, &mut shared.pool)?;
        if let Frame::Ack(_) = header.frame {
            shared.pool.give(payload);
            return Ok(());
        }
        let mut next = self.order.arrive(header, payload, &mut shared.pool);
        while let Some((frame, payload)) = next {
            self.take(frame, payload, shared)?;
            next = self.order.next();
        }
        Ok(())
    }

    fn take(&mut self, frame: Frame, payload: Payload, shared: &mut Shared) -> Result<()> {
        match frame {
            Frame::Message { key, fingerprint, len, .. } => {
                self.gather((key, fingerprint, payload, len), shared);
                return Ok(());
            }
            Frame::Fragment { len } => {
                let partial = self.receiving.partial.take().filter(|it| it.3 + len <= it.2.len());
                let (key, fingerprint, mut whole, at) = partial.ok_or(Error::Damaged(self.peer))?;
                whole[at..at + len].copy_from_slice(&payload);
                self.gather((key, fingerprint, whole, at + len), shared);
            }
            Frame::Control { .. } => shared.mail.push((self.peer, payload.to_vec())),
            Frame::Note { .. } => self.notes.push(payload.to_vec()),
            Frame::Credit(freed) => self.take_credit(freed),
            Frame::Want(key) if shared.closed.contains(&{ key.context }) => {}
            Frame::Want(key) => self.take_want(key),
            // A request that crossed its message would be kept for as long as its context.
            Frame::Got(key) => drop(self.sending.wanted.remove(&key)),
            Frame::Flush | Frame::Ack(_) => {}
        }
        shared.pool.give(payload);
        Ok(())
    }

    /// Takes a message, of which this many bytes have come.
    fn gather(&mut self, message: (Key, Fingerprint, Payload, usize), shared: &mut Shared) {
        if message.3 < message.2.len() {
            self.receiving.partial = Some(message);
            return;
        }
        let (key, fingerprint, payload, len) = message;
        self.receiving.received += charge(len);
        if shared.closed.contains(&{ key.context }) {
            return self.free(payload, &mut shared.pool);
        }
        self.note_arrival(key);
        self.receiving.arrived.insert(key, (fingerprint, payload));
        self.report_credit();
    }

    fn note_arrival(&mut self, key: Key) {
        if self.receiving.asked.remove(&key) {
            self.signal(Frame::Got(key));
        }
    }

    /// In large steps, unless the peer has run out.
    fn report_credit(&mut self) {
        let step = if self.receiving.has_peer_run_out() { 1 } else { CREDIT / 4 };
        if self.receiving.freed - self.receiving.reported >= step {
            self.receiving.reported = self.receiving.freed;
            self.signal(Frame::Credit(self.receiving.freed));
        }
    }
}
