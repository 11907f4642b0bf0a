//! Messages between two endpoints: matching them by key, and keeping track of loans.

use rustc_hash::FxHashMap;

use super::Local;
use super::frame::{Body, Frame, Lent, Location};
use super::loans::{Loans, Staged};
use super::outbox::{HALF_BYTES, Lease};
use super::ring::{CELLS, Half, Promise, Ring};
use super::sockets::Sockets;
use crate::error::{Error, Result};
use crate::memory::{Access, Mapping, PeerBlock, Segment};
use crate::sys::view::{Hold, View};
use crate::wire::{Envelope, Fingerprint, Key, Wanted};

/// A sender may run ahead of its receiver by this many inline messages.
const INLINE_CREDIT: u32 = 256;

/// The peer's memory, all of it read-only.
struct Remote {
    half: Mapping,
    slots: View,
    heap: View,
}

/// A message that arrived before anything asked for it.
struct Kept {
    fingerprint: Fingerprint,
    len: usize,
    /// The payload, or `None` where it is in `inline`.
    lent: Option<Lent>,
    inline: Vec<u8>,
}

/// What it takes to finish with the message that was last found.
#[derive(Clone, Copy, Default)]
struct Reading {
    lent: Option<Lent>,
    /// Its key among the kept messages, unless it is still at the head of the ring.
    kept: Option<Key>,
}

/// A message that is off its link, and readable for as long as this lives.
pub(crate) enum Taken {
    Inline(Vec<u8>),
    Lent { lent: Lent, _mapping: Option<Hold> },
}

pub(crate) struct ShmLink {
    peer: usize,
    pub sockets: Sockets,
    /// Whether it is in [`Local::listed`].
    pub is_listed: bool,
    ours: Mapping,
    /// Known once the peer has opened its own half.
    remote: Option<Remote>,
    ring: Ring,
    reading: Reading,
    kept: FxHashMap<Key, Kept>,
    spare_payloads: Vec<Vec<u8>>,
    loans: Loans,
    /// Returns that found the ring full.
    owed: Vec<u32>,
    /// Whether the peer has news since it was last checked for sleep.
    news: bool,
}

fn half(mapping: &Mapping) -> &Half<Body> {
    const { assert!(size_of::<Half<Body>>() <= HALF_BYTES) };
    // SAFETY: `new` and `attach` map `HALF_BYTES` from a page's start, and never grow that. A
    // `Half` is only atomics and `UnsafeCell`s, valid with any bits, so the peer may write it
    // meanwhile.
    unsafe { &*mapping.start().cast() }
}

impl ShmLink {
    pub fn new(peer: usize, local: &Local) -> Result<Self> {
        Ok(Self {
            peer,
            sockets: Sockets::new(peer),
            is_listed: false,
            ours: local.outbox.segment.map(peer * HALF_BYTES, HALF_BYTES, Access::Write)?,
            remote: None,
            ring: Ring::default(),
            reading: Reading::default(),
            kept: FxHashMap::default(),
            spare_payloads: Vec::new(),
            loans: Loans::default(),
            owed: Vec::new(),
            news: false,
        })
    }

    /// Maps the memory that the peer has sent.
    pub fn attach(&mut self, [outbox, heap]: [Segment; 2], local: &Local) -> Result<()> {
        let Local { rank, ranks, .. } = *local;
        self.remote = Some(Remote {
            half: outbox.map(rank * HALF_BYTES, HALF_BYTES, Access::Read)?,
            slots: View::new(&outbox, ranks * HALF_BYTES, Access::Read)?,
            heap: View::new(&heap, 0, Access::Read)?,
        });
        // The peer may have dozed off while we could not see its naps.
        self.news = true;
        Ok(())
    }

    /// `len` bytes at `offset` of the peer's heap, for writing too.
    pub fn map_block(&mut self, offset: usize, len: usize) -> Result<PeerBlock> {
        let block = self.remote.as_mut().map(|it| PeerBlock::new(&mut it.heap, offset, len));
        block.transpose()?.flatten().ok_or_else(|| self.damaged())
    }

    pub fn is_attached(&self) -> bool {
        self.remote.is_some()
    }

    #[inline(always)]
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

    /// Sends a message in its cell.
    ///
    /// # Safety
    /// [`has_room`](Self::has_room) was true after the last send. The payload is readable, and at
    /// most [`INLINE_BYTES`](super::INLINE_BYTES) long.
    #[inline(always)]
    pub unsafe fn send_inline(&mut self, to: (&Envelope, u32), (data, len): (*const u8, usize)) {
        // SAFETY: the caller has checked for room, and that the payload is readable and fits.
        unsafe { self.push(&Frame::message(to, len, Location::Inline(data))) };
    }

    /// Sends the offset of a message's bytes: in the heap under a lease, or else `staged` in the
    /// outbox. Returns the loan's serial number, unless the sender need not wait for its return.
    ///
    /// # Safety
    /// [`has_room`](Self::has_room) was true after the last send.
    #[inline]
    pub unsafe fn lend(
        &mut self,
        to: (&Envelope, u32),
        (offset, len): (usize, usize),
        (lease, staged): (Lease, Staged),
        local: &mut Local,
    ) -> Result<Option<u64>> {
        let serial = self.loans.add(staged);
        let lent = Lent { offset: offset as u64, serial: serial as u32, lease };
        // SAFETY: the caller has checked for room, and the frame has no inline payload.
        unsafe { self.push(&Frame::message(to, len, Location::Lent(lent))) };
        if staged.is_none() {
            return Ok(Some(serial));
        }
        while let Some(frame @ Frame::Return(_)) = self.peek()? {
            self.absorb(frame, local)?;
        }
        Ok((!self.loans.has_staged_credit()).then_some(serial))
    }

    /// # Safety
    /// [`has_room`](Self::has_room) was true after the last push. An inline payload is readable
    /// and fits a cell.
    #[inline(always)]
    unsafe fn push(&mut self, frame: &Frame) {
        // SAFETY: the caller has checked for room, so the peer has left this cell of our own half.
        // It also answers for the payload.
        self.ring.push(half(&self.ours), frame.tag(), |body| unsafe { frame.write(body) });
        self.news = true;
    }

    /// The payload of the wanted message, if it has come. It stays readable until the next call
    /// on this link. Other messages that are in its way are put aside.
    #[inline(always)]
    pub fn find(&mut self, wanted: &Wanted<'_>, local: &mut Local) -> Result<Option<*const u8>> {
        let head = self.head();
        if let Some((tag, body)) = head
            // SAFETY: `head` gives a cell of the peer's half, which `self.remote` keeps mapped.
            && let Some(data) = unsafe { Frame::inline_match(tag, body, wanted) }
        {
            (self.reading.lent, self.reading.kept) = (None, None);
            return Ok(Some(data));
        }
        if head.is_none() && self.kept.is_empty() { Ok(None) } else { self.search(wanted, local) }
    }

    fn search(&mut self, wanted: &Wanted<'_>, local: &mut Local) -> Result<Option<*const u8>> {
        let key = wanted.envelope.key_at(wanted.step);
        let (theirs, len, place, kept) = loop {
            if !self.kept.is_empty()
                && let Some(kept) = self.kept.get(&key)
            {
                let place =
                    kept.lent.map_or(Location::Inline(kept.inline.as_ptr()), Location::Lent);
                break (kept.fingerprint, kept.len, place, Some(key));
            }
            match self.peek()? {
                Some(Frame::Message { key: found, fingerprint, len, place }) if found == key => {
                    break (fingerprint, len, place, None);
                }
                Some(other) => self.absorb(other, local)?,
                None => return Ok(None),
            }
        };
        wanted.check(self.peer, theirs, len)?;
        self.reading = Reading { lent: place.lent(), kept };
        match place {
            Location::Inline(data) => Ok(Some(data)),
            Location::Lent(Lent { offset, lease, .. }) => {
                self.reach(lease != Lease::NONE, offset as usize, len).map(Some)
            }
        }
    }

    /// Ends the reading of the message last found. Fails if what was read cannot be trusted.
    #[inline(always)]
    pub fn finish(&mut self) -> Result<()> {
        if self.reading.lent.is_some() || self.reading.kept.is_some() {
            return self.finish_elsewhere();
        }
        self.pop();
        Ok(())
    }

    fn finish_elsewhere(&mut self) -> Result<()> {
        let Reading { lent, kept } = self.reading;
        let result = lent.map_or(Ok(()), |lent| self.end_loan(lent));
        match kept {
            Some(key) => self.unkeep(key),
            None => self.pop(),
        }
        result
    }

    /// Takes the message last found, of `len` bytes, off the link. If its payload has to move,
    /// this corrects its entry among the `sources`.
    pub fn take(&mut self, sources: &mut [*const u8], len: usize) -> Taken {
        let Reading { lent, kept } = self.reading;
        let mut inline = Vec::new();
        match kept {
            Some(key) => {
                if let Some(kept) = self.kept.get_mut(&key).filter(|_| lent.is_none()) {
                    inline = std::mem::take(&mut kept.inline);
                }
                self.unkeep(key);
            }
            None => {
                if lent.is_none()
                    && let Ok(Some(Frame::Message { place: Location::Inline(cell), .. })) =
                        self.peek()
                {
                    inline = self.copy_out(cell, len);
                    let stale = sources.iter_mut().filter(|source| **source == cell);
                    stale.for_each(|source| *source = inline.as_ptr());
                }
                self.pop();
            }
        }
        let Some(lent) = lent else { return Taken::Inline(inline) };
        let view =
            |it: &Remote| if lent.lease == Lease::NONE { it.slots.hold() } else { it.heap.hold() };
        Taken::Lent { lent, _mapping: self.remote.as_ref().map(view) }
    }

    /// As [`finish`](Self::finish), for a message that was [taken](Self::take).
    pub fn release(&mut self, taken: Taken) -> Result<()> {
        match taken {
            Taken::Inline(room) => {
                self.spare_payloads.extend((room.capacity() > 0).then_some(room))
            }
            Taken::Lent { lent, .. } => self.end_loan(lent)?,
        }
        Ok(())
    }

    /// Returns a loan that has been read, and fails if it was revoked meanwhile.
    #[inline]
    fn end_loan(&mut self, lent @ Lent { lease, .. }: Lent) -> Result<()> {
        let trusted = lease == Lease::NONE || {
            let promise = self.reach(false, lease.offset(), size_of::<Promise>())?;
            // SAFETY: `reach` has just mapped the word, an atomic at a multiple of a slot's size.
            unsafe { &*promise.cast::<Promise>() }.held(lease.token)
        };
        self.give_back(Some(lent));
        if trusted { Ok(()) } else { Err(Error::Revoked(self.peer).into()) }
    }

    /// Whether the peer has finished with a loan, or, if it is staged, with enough others.
    #[inline]
    pub fn is_returned(&mut self, serial: u64, local: &mut Local) -> Result<bool> {
        while self.loans.holds_up(serial) {
            let Some(frame) = self.peek()? else { return Ok(false) };
            self.absorb(frame, local)?;
        }
        Ok(true)
    }

    /// Takes all that is in the ring, so that no lane holds up another.
    pub fn drain(&mut self, local: &mut Local) -> Result<()> {
        for _ in 0..CELLS {
            let Some(frame) = self.peek()? else { break };
            self.absorb(frame, local)?;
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
            self.give_back(lent);
        }
    }

    /// Sends the returns that there is room for, and tells whether that was all of them.
    pub fn repay(&mut self) -> bool {
        while let Some(&serial) = self.owed.last()
            && self.has_room()
        {
            // SAFETY: the loop's condition has checked for room, and a return has no payload.
            unsafe { self.push(&Frame::Return(serial)) };
            self.owed.pop();
        }
        self.owed.is_empty()
    }

    #[inline]
    pub fn owes(&self) -> bool {
        !self.owed.is_empty()
    }

    /// Whether the peer has sent anything that has not been looked at.
    #[inline]
    pub fn has_input(&self) -> bool {
        self.head().is_some()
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

    /// The tag and the body of the peer's next cell.
    #[inline(always)]
    fn head(&self) -> Option<(u32, *const Body)> {
        let (tag, body) = self.ring.peek(half(&self.remote.as_ref()?.half))?;
        Some((tag, body.with(|body| body)))
    }

    #[inline(always)]
    fn peek(&self) -> Result<Option<Frame>> {
        let Some((tag, body)) = self.head() else { return Ok(None) };
        // SAFETY: `head` gives a cell of the peer's half, which `self.remote` keeps mapped.
        unsafe { Frame::read(tag, body) }.map(Some).ok_or_else(|| self.damaged())
    }

    #[inline]
    fn pop(&mut self) {
        self.ring.pop(half(&self.ours));
        self.news = true;
    }

    /// Deals with the head of the ring, which nothing is asking for.
    #[inline]
    fn absorb(&mut self, frame: Frame, local: &mut Local) -> Result<()> {
        match frame {
            Frame::Return(serial) => {
                if let Some((slot, _)) = self.loans.remove(serial).ok_or_else(|| self.damaged())? {
                    local.outbox.release(slot);
                }
            }
            Frame::Message { key, place, .. } if local.closed.contains(&{ key.context }) => {
                self.give_back(place.lent());
            }
            Frame::Message { key, fingerprint, len, place } => {
                self.keep(key, fingerprint, len, place);
            }
        }
        self.pop();
        Ok(())
    }

    fn keep(&mut self, key: Key, fingerprint: Fingerprint, len: usize, place: Location) {
        let (lent, inline) = match place {
            Location::Inline(cell) => (None, self.copy_out(cell, len)),
            Location::Lent(lent) => (Some(lent), Vec::new()),
        };
        self.kept.insert(key, Kept { fingerprint, len, lent, inline });
        half(&self.ours).report_kept(self.kept.len() as u32);
    }

    /// A copy of the payload in the cell at the head of the ring.
    fn copy_out(&mut self, cell: *const u8, len: usize) -> Vec<u8> {
        let mut inline = self.spare_payloads.pop().unwrap_or_default();
        inline.resize(len, 0);
        // SAFETY: `Frame::read` or `inline_match` bounded `len` by the cell, which the peer leaves
        // alone until `pop`.
        unsafe { inline.as_mut_ptr().copy_from_nonoverlapping(cell, len) };
        inline
    }

    fn unkeep(&mut self, key: Key) {
        let room = self.kept.remove(&key).map(|kept| kept.inline);
        self.spare_payloads.extend(room.filter(|room| room.capacity() > 0));
        half(&self.ours).report_kept(self.kept.len() as u32);
    }

    #[inline]
    fn give_back(&mut self, lent: Option<Lent>) {
        if let Some(Lent { serial, .. }) = lent {
            self.owed.push(serial);
            self.repay();
        }
    }

    /// The address of bytes in the peer's heap, or else in its slots.
    #[inline]
    fn reach(&mut self, in_heap: bool, offset: usize, len: usize) -> Result<*const u8> {
        let address = match &mut self.remote {
            Some(Remote { heap, .. }) if in_heap => heap.reach(offset, len)?,
            Some(Remote { slots, .. }) => slots.reach(offset, len)?,
            None => None,
        };
        address.map(<*mut u8>::cast_const).ok_or_else(|| self.damaged())
    }

    #[cold]
    fn damaged(&self) -> Box<Error> {
        Error::Damaged(self.peer).into()
    }
}

#[cfg(all(test, not(loom)))]
mod fuzz;
