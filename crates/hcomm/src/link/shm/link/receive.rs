//! The receiving half: matching messages by key, reading them, and returning what was lent.

use std::time::Instant;

use super::{Remote, ShmLink};
use crate::error::{Error, Result};
use crate::link::shm::Local;
use crate::link::shm::frame::{Frame, Lent, Location};
use crate::link::shm::outbox::{Lease, nanoseconds_since};
use crate::link::shm::ring::Promise;
use crate::sys::pull::pull;
use crate::sys::span::SpanMut;
use crate::sys::view::Hold;
use crate::wire::{Fingerprint, Key, Wanted};

/// A message that arrived before anything asked for it.
pub(super) struct Kept {
    fingerprint: Fingerprint,
    len: usize,
    /// The payload, or `None` where it is in `inline`.
    lent: Option<Lent>,
    inline: Vec<u8>,
}

/// What it takes to finish with the message that was last found.
#[derive(Clone, Copy, Default)]
pub(super) struct Reading {
    lent: Option<Lent>,
    /// Its key among the kept messages, unless it is still at the head of the ring.
    kept: Option<Key>,
    /// When it was found, if its sender wants to know how long it takes.
    since: Option<Instant>,
}

/// What the peer's next cell is to a receiver that wants an inline message.
pub(crate) enum Head {
    /// That message, with its payload.
    Wanted(*const u8),
    Empty,
    /// It takes a search to tell.
    Other,
}

/// A message that is off its link, and readable for as long as this lives.
pub(crate) enum Taken {
    Inline(Vec<u8>),
    Lent { lent: Lent, since: Option<Instant>, _mapping: Option<Hold> },
}

impl ShmLink {
    /// Looks for an inline message where it usually is. Reading it ends with [`pop`](Self::pop).
    #[inline(always)]
    pub fn find_inline(&self, wanted: &Wanted<'_>) -> Head {
        match self.head() {
            Some((tag, cell)) => {
                // SAFETY: `head` gives a cell of the peer's half, which `self.remote` keeps mapped.
                unsafe { Frame::inline_match(tag, cell, wanted) }.map_or(Head::Other, Head::Wanted)
            }
            None if self.kept.is_empty() => Head::Empty,
            None => Head::Other,
        }
    }

    /// The payload of the wanted message, if it has come. It stays readable until the next call
    /// on this link. Other messages that are in its way are put aside. One that must be pulled is
    /// put at its `destination`.
    #[inline(always)]
    pub fn find(
        &mut self,
        wanted: &Wanted<'_>,
        destination: Option<SpanMut<'_>>,
        local: &mut Local,
    ) -> Result<Option<*const u8>> {
        match self.find_inline(wanted) {
            Head::Wanted(data) => {
                (self.reading.lent, self.reading.kept) = (None, None);
                Ok(Some(data))
            }
            Head::Empty => Ok(None),
            Head::Other => self.search(wanted, destination, local),
        }
    }

    fn search(
        &mut self,
        wanted: &Wanted<'_>,
        destination: Option<SpanMut<'_>>,
        local: &mut Local,
    ) -> Result<Option<*const u8>> {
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
        self.reading = Reading { lent: place.lent(), kept, since: None };
        let lent = match place {
            Location::Inline(data) => return Ok(Some(data)),
            Location::Lent(lent) => lent,
        };
        self.reading.since = lent.has(Lent::TIMED).then(Instant::now);
        match lent.has(Lent::PRIVATE) {
            false => self.reach(lent.lease != Lease::NONE, lent.start(), len).map(Some),
            true => self.pull(lent, destination),
        }
    }

    /// Copies the private message last found to its `destination`, or else asks for it to be staged.
    #[inline(never)]
    fn pull(&mut self, lent: Lent, destination: Option<SpanMut<'_>>) -> Result<Option<*const u8>> {
        let seal = self.remote.as_ref().map(|remote| remote.half.seal());
        if let Some(((into, seal), process)) = destination.zip(seal).zip(self.sockets.process) {
            let mut found = [0_u64; 2];
            let proof = (bytemuck::bytes_of_mut(&mut found).into(), seal[0]);
            if pull(process, [(into, lent.start() as u64), proof])
                && found == seal
                && self.is_promised(lent)?
            {
                return Ok(Some(into.start()));
            }
            // It may have a part of a stranger's memory, or of the lender's later data.
            into.clear();
        }
        let is_promised = self.is_promised(lent)?;
        self.discard_found();
        // A refusal would end all pulls.
        self.owed.push((lent.serial, (!is_promised).then_some(0)));
        self.repay();
        if is_promised { Ok(None) } else { Err(Error::Revoked(self.peer).into()) }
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
        let Reading { lent, since, .. } = self.reading;
        let result = lent.map_or(Ok(()), |lent| self.end_loan(lent, since));
        self.discard_found();
        result
    }

    #[inline]
    fn discard_found(&mut self) {
        match self.reading.kept {
            Some(key) => self.unkeep(key),
            None => self.pop(),
        }
    }

    /// Takes the message last found, of `len` bytes, off the link. If its payload has to move,
    /// this corrects its entry among the `sources`.
    pub fn take(&mut self, sources: &mut [*const u8], len: usize) -> Taken {
        let Reading { lent, kept, since } = self.reading;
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
        Taken::Lent { lent, since, _mapping: self.remote.as_ref().map(view) }
    }

    /// As [`finish`](Self::finish), for a message that was [taken](Self::take).
    pub fn release(&mut self, taken: Taken) -> Result<()> {
        match taken {
            Taken::Inline(room) => {
                self.spare_payloads.extend((room.capacity() > 0).then_some(room))
            }
            Taken::Lent { lent, since, .. } => self.end_loan(lent, since)?,
        }
        Ok(())
    }

    /// Returns a loan that has been read, and fails if it was revoked meanwhile.
    #[inline]
    fn end_loan(&mut self, lent: Lent, read_since: Option<Instant>) -> Result<()> {
        let trusted = self.is_promised(lent)?;
        self.give_back(Some(lent), nanoseconds_since(read_since));
        if trusted { Ok(()) } else { Err(Error::Revoked(self.peer).into()) }
    }

    /// Whether all that has been read of a loan is what the peer lent.
    #[inline]
    fn is_promised(&mut self, Lent { lease, .. }: Lent) -> Result<bool> {
        if lease == Lease::NONE {
            return Ok(true);
        }
        let promise = self.reach(false, lease.offset(), size_of::<Promise>())?;
        // SAFETY: `reach` has just mapped the word, an atomic at a multiple of a slot's size.
        Ok(unsafe { &*promise.cast::<Promise>() }.held(lease.token))
    }

    /// Drops what was kept for a context that has closed.
    pub fn purge(&mut self, context: u64) {
        let keys: Vec<_> = self.kept.keys().filter(|key| key.context == context).copied().collect();
        for key in keys {
            let lent = self.kept[&key].lent;
            self.unkeep(key);
            self.give_back(lent, 0);
        }
    }

    /// Sends the returns that there is room for, and tells whether that was all of them.
    pub fn repay(&mut self) -> bool {
        while let Some(&(serial, time)) = self.owed.last()
            && self.has_room()
        {
            let frame = time.map_or(Frame::Refusal(serial), |time| Frame::Return([serial, time]));
            // SAFETY: the loop's condition has checked for room, and neither has a payload.
            unsafe { self.push(&frame) };
            self.owed.pop();
        }
        self.owed.is_empty()
    }

    #[inline]
    pub fn owes(&self) -> bool {
        !self.owed.is_empty()
    }

    pub(super) fn keep(&mut self, key: Key, fingerprint: Fingerprint, len: usize, place: Location) {
        let (lent, inline) = match place {
            Location::Inline(cell) => (None, self.copy_out(cell, len)),
            Location::Lent(lent) => (Some(lent), Vec::new()),
        };
        self.kept.insert(key, Kept { fingerprint, len, lent, inline });
        self.ours.ring().report_kept(self.kept.len() as u32);
    }

    /// A copy of the payload in the cell at the head of the ring.
    fn copy_out(&mut self, cell: *const u8, len: usize) -> Vec<u8> {
        let mut inline = self.spare_payloads.pop().unwrap_or_default();
        inline.resize(len, 0);
        // SAFETY: `Frame::read` or `inline_match` bounded `len` by the cell or its spill, which the
        // peer leaves alone until `pop`.
        unsafe { inline.as_mut_ptr().copy_from_nonoverlapping(cell, len) };
        inline
    }

    fn unkeep(&mut self, key: Key) {
        let room = self.kept.remove(&key).map(|kept| kept.inline);
        self.spare_payloads.extend(room.filter(|room| room.capacity() > 0));
        self.ours.ring().report_kept(self.kept.len() as u32);
    }

    #[inline]
    pub(super) fn give_back(&mut self, lent: Option<Lent>, nanoseconds: u32) {
        if let Some(Lent { serial, .. }) = lent {
            self.owed.push((serial, Some(nanoseconds)));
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
}
