//! Messages between two endpoints: matching them by key, and keeping track of loans.

use rustc_hash::{FxHashMap, FxHashSet};

use super::frame::{Body, Frame, Lent, Place};
use super::outbox::{HALF_BYTES, Lease, Outbox, Slot};
use super::ring::{CELLS, Half, Promise, Ring};
use crate::error::{Error, Result};
use crate::memory::{Access, Mapping, Segment};
use crate::message::{Fingerprint, Key};

/// A sender may run ahead of its receiver by this many inline messages, ...
const INLINE_CREDIT: u32 = 256;
/// ... and by this many staged ones, whose returns then always fit the ring, ...
const STAGED_CREDIT: usize = CELLS as usize / 2;
/// ... of this many bytes together.
const STAGED_CREDIT_BYTES: usize = 512 << 10;

/// The peer's memory, all of it read-only.
struct Remote {
    half: Mapping,
    slots: Mapping,
    heap: Mapping,
}

/// A message that arrived before anything asked for it.
struct Kept {
    fingerprint: Fingerprint,
    len: usize,
    /// The payload, or `None` where it is in `inline`.
    lent: Option<Lent>,
    inline: Vec<u8>,
}

/// A message that is ready to be read. It stays so until the next call on its link.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub fingerprint: Fingerprint,
    pub data: *const u8,
    pub len: usize,
    place: Place,
    /// Its key among the kept messages, unless it is still at the head of the ring.
    kept: Option<Key>,
}

pub(crate) struct Link {
    peer: usize,
    ours: Mapping,
    /// Known once the peer has opened its own half.
    remote: Option<Remote>,
    ring: Ring,
    kept: FxHashMap<Key, Kept>,
    spare_payloads: Vec<Vec<u8>>,
    /// What the peer has yet to return, with the slot and length of what was staged.
    loans: FxHashMap<u32, Option<(Slot, usize)>>,
    next_serial: u32,
    staged_bytes: usize,
    /// Returns that found the ring full.
    owed: Vec<u32>,
    /// Whether the peer has news since it was last checked for sleep.
    news: bool,
}

fn half(mapping: &Mapping) -> &Half<Body> {
    const { assert!(size_of::<Half<Body>>() <= HALF_BYTES) };
    // SAFETY: the mapping is aligned, long enough and never grown. A `Half` is atomics and cells,
    // valid with any bits, and the ring says who may touch a cell when.
    unsafe { &*mapping.start().cast() }
}

impl Link {
    pub fn new(outbox: &Outbox, peer: usize) -> Result<Self> {
        Ok(Self {
            peer,
            ours: outbox.segment.map(peer * HALF_BYTES, HALF_BYTES, Access::Write)?,
            remote: None,
            ring: Ring::default(),
            kept: FxHashMap::default(),
            spare_payloads: Vec::new(),
            loans: FxHashMap::default(),
            next_serial: 0,
            staged_bytes: 0,
            owed: Vec::new(),
            news: false,
        })
    }

    /// Maps the memory that the peer has sent to `rank`, one of `ranks`.
    pub fn attach(&mut self, rank: usize, ranks: usize, memory: [Segment; 2]) -> Result<()> {
        let [outbox, heap] = memory;
        self.remote = Some(Remote {
            half: outbox.map(rank * HALF_BYTES, HALF_BYTES, Access::Read)?,
            slots: outbox.map(ranks * HALF_BYTES, 1, Access::Read)?,
            heap: heap.map(0, 1, Access::Read)?,
        });
        // The peer may have dozed off while we could not see its naps.
        self.news = true;
        Ok(())
    }

    pub fn is_attached(&self) -> bool {
        self.remote.is_some()
    }

    #[inline]
    pub fn has_room(&mut self) -> bool {
        self.ring.has_room(self.remote.as_ref().map(|remote| half(&remote.half)))
    }

    /// Whether the peer would keep one more inline payload that it has not asked for.
    #[inline]
    pub fn has_inline_credit(&mut self) -> bool {
        if self.ring.peer_kept() >= INLINE_CREDIT
            && let Some(remote) = &self.remote
        {
            self.ring.refresh(half(&remote.half));
        }
        self.ring.peer_kept() < INLINE_CREDIT
    }

    /// Whether the sender of what is now staged may go on without waiting for its return.
    #[inline]
    pub fn is_within_staged_credit(&self) -> bool {
        self.loans.len() <= STAGED_CREDIT && self.staged_bytes <= STAGED_CREDIT_BYTES
    }

    /// Notes a loan, of a slot or of the user's memory, and returns its serial number.
    #[inline]
    pub fn lend(&mut self, staged: Option<(Slot, usize)>) -> u32 {
        let serial = self.next_serial;
        self.next_serial = serial.wrapping_add(1);
        self.staged_bytes += staged.map_or(0, |(_, len)| len);
        self.loans.insert(serial, staged);
        serial
    }

    /// # Safety
    /// [`has_room`](Self::has_room) was true after the last push. An inline payload is readable
    /// and fits a cell.
    #[inline]
    pub unsafe fn push(&mut self, frame: &Frame) {
        // SAFETY: with room, the peer has left this cell; the rest is the caller's.
        self.ring.push(half(&self.ours), frame.tag(), |body| unsafe { frame.write(body) });
        self.news = true;
    }

    /// The message with this key, if it has come. Others that are in its way are put aside.
    #[inline]
    pub fn find(&mut self, wanted: Key, around: &mut Around<'_>) -> Result<Option<Arrival>> {
        if !self.kept.is_empty()
            && let Some(kept) = self.kept.get(&wanted)
        {
            let place = kept.lent.map_or(Place::Inline(kept.inline.as_ptr()), Place::Lent);
            return self.arrival(kept.fingerprint, kept.len, place, Some(wanted)).map(Some);
        }
        while let Some(frame) = self.peek()? {
            match frame {
                Frame::Message { key, fingerprint, len, place } if key == wanted => {
                    return self.arrival(fingerprint, len, place, None).map(Some);
                }
                _ => self.absorb(frame, around)?,
            }
        }
        Ok(None)
    }

    /// Ends the reading of a message. Fails if what was read cannot be trusted.
    #[inline]
    pub fn finish(&mut self, arrival: &Arrival) -> Result<()> {
        let trusted = match arrival.place {
            Place::Lent(Lent { lease, .. }) if lease != Lease::NONE => {
                self.promise(lease)?.held(lease.token)
            }
            _ => true,
        };
        match arrival.kept {
            Some(key) => self.unkeep(key),
            None => self.pop(),
        }
        self.give_back(arrival.place);
        if trusted { Ok(()) } else { Err(Error::Revoked(self.peer)) }
    }

    /// Whether the peer has finished with a loan.
    #[inline]
    pub fn is_returned(&mut self, serial: u32, around: &mut Around<'_>) -> Result<bool> {
        while self.loans.contains_key(&serial) {
            let Some(frame) = self.peek()? else { return Ok(false) };
            self.absorb(frame, around)?;
        }
        Ok(true)
    }

    /// Takes the returns at the head of the ring, so that their slots serve again.
    #[inline]
    pub fn collect_returns(&mut self, around: &mut Around<'_>) -> Result<()> {
        while let Some(frame @ Frame::Return(_)) = self.peek()? {
            self.absorb(frame, around)?;
        }
        Ok(())
    }

    /// Takes all that is in the ring, so that no lane holds up another.
    pub fn drain(&mut self, around: &mut Around<'_>) -> Result<()> {
        for _ in 0..CELLS {
            let Some(frame) = self.peek()? else { break };
            self.absorb(frame, around)?;
        }
        self.repay();
        Ok(())
    }

    /// Drops what was kept for a context that has closed.
    pub fn purge(&mut self, context: u64) {
        let keys: Vec<_> = self.kept.keys().filter(|key| key.context == context).copied().collect();
        for key in keys {
            let lent = self.kept[&key].lent;
            self.unkeep(key);
            if let Some(lent) = lent {
                self.give_back(Place::Lent(lent));
            }
        }
    }

    /// Sends the returns that there is room for, and tells whether that was all of them.
    #[inline]
    pub fn repay(&mut self) -> bool {
        while let Some(&serial) = self.owed.last()
            && self.has_room()
        {
            // SAFETY: there is room, and a return has no payload.
            unsafe { self.push(&Frame::Return(serial)) };
            self.owed.pop();
        }
        self.owed.is_empty()
    }

    pub fn announce_nap(&self) {
        half(&self.ours).announce_nap();
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.news
    }

    /// Whether the peer would sleep through its news.
    #[inline]
    pub fn must_wake(&mut self) -> bool {
        self.news = false;
        self.remote.as_ref().is_some_and(|remote| self.ring.must_wake(half(&remote.half)))
    }

    #[inline]
    fn peek(&self) -> Result<Option<Frame>> {
        let cell = self.remote.as_ref().and_then(|remote| self.ring.peek(half(&remote.half)));
        let Some((tag, body)) = cell else { return Ok(None) };
        // SAFETY: the cell is published, and mapped for as long as the link lives.
        let frame = body.with(|body| unsafe { Frame::read(tag, body) });
        frame.map(Some).ok_or(Error::Damaged(self.peer))
    }

    #[inline]
    fn pop(&mut self) {
        self.ring.pop(half(&self.ours));
        self.news = true;
    }

    /// Deals with the head of the ring, which nothing is asking for.
    #[inline]
    fn absorb(&mut self, frame: Frame, around: &mut Around<'_>) -> Result<()> {
        match frame {
            Frame::Return(serial) => {
                let loan = self.loans.remove(&serial).ok_or(Error::Damaged(self.peer))?;
                if let Some((slot, len)) = loan {
                    self.staged_bytes -= len;
                    around.outbox.release(slot);
                }
            }
            Frame::Message { key, place, .. } if around.closed.contains(&{ key.context }) => {
                self.give_back(place);
            }
            Frame::Message { key, fingerprint, len, place } => {
                self.keep(key, fingerprint, len, place);
            }
        }
        self.pop();
        Ok(())
    }

    fn keep(&mut self, key: Key, fingerprint: Fingerprint, len: usize, place: Place) {
        let mut inline = self.spare_payloads.pop().unwrap_or_default();
        inline.clear();
        let lent = match place {
            Place::Inline(payload) => {
                inline.resize(len, 0);
                // SAFETY: `Frame::read` bounded `len` by the cell, which is not yet popped.
                unsafe { inline.as_mut_ptr().copy_from_nonoverlapping(payload, len) };
                None
            }
            Place::Lent(lent) => Some(lent),
        };
        self.kept.insert(key, Kept { fingerprint, len, lent, inline });
        half(&self.ours).report_kept(self.kept.len() as u32);
    }

    fn unkeep(&mut self, key: Key) {
        self.spare_payloads.extend(self.kept.remove(&key).map(|kept| kept.inline));
        half(&self.ours).report_kept(self.kept.len() as u32);
    }

    #[inline]
    fn give_back(&mut self, place: Place) {
        if let Place::Lent(Lent { serial, .. }) = place {
            self.owed.push(serial);
            self.repay();
        }
    }

    #[inline]
    fn arrival(
        &mut self,
        fingerprint: Fingerprint,
        len: usize,
        place: Place,
        kept: Option<Key>,
    ) -> Result<Arrival> {
        let data = match (place, &mut self.remote) {
            (Place::Inline(data), _) => Some(data.cast_mut()),
            (Place::Lent(Lent { offset, lease, .. }), Some(Remote { slots, heap, .. })) => {
                if lease == Lease::NONE { slots } else { heap }.reach(offset as usize, len)?
            }
            (_, None) => None,
        };
        let data = data.ok_or(Error::Damaged(self.peer))?;
        Ok(Arrival { fingerprint, data, len, place, kept })
    }

    #[inline]
    fn promise(&mut self, lease: Lease) -> Result<&Promise> {
        let word = match &mut self.remote {
            Some(remote) => remote.slots.reach(lease.offset(), size_of::<Promise>())?,
            None => None,
        };
        let word = word.ok_or(Error::Damaged(self.peer))?;
        // SAFETY: the word is mapped and aligned, and the borrow of `self` keeps it in place.
        Ok(unsafe { &*word.cast() })
    }
}

/// What a link needs from its endpoint to deal with frames that nobody is asking for.
pub(crate) struct Around<'a> {
    pub outbox: &'a mut Outbox,
    pub closed: &'a FxHashSet<u64>,
}
