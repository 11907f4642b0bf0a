//! Messages between two endpoints: the ring's two directions, and what sending and receiving share.

mod receive;
mod send;

use rustc_hash::FxHashMap;

pub(crate) use self::receive::{Head, Taken};
use self::receive::{Kept, Reading};
use super::Local;
use super::frame::{Cell, Frame, HEADER_BYTES};
use super::half::MappedHalf;
use super::loans::{Collateral, Loans};
use super::outbox::HALF_BYTES;
use super::ring::{CELLS, Ring};
use super::sockets::Sockets;
use crate::error::{Error, Result};
use crate::kernel::CACHE_LINE;
use crate::link::Packet;
use crate::memory::{Access, PeerBlock, Segment};
use crate::sys::view::View;
use crate::wire::Key;

/// The peer's memory, all of it read-only.
struct Remote {
    half: MappedHalf,
    slots: View,
    heap: View,
}

pub(crate) struct ShmLink {
    peer: usize,
    pub sockets: Sockets,
    /// Whether it is in [`Local::listed`].
    pub is_listed: bool,
    ours: MappedHalf,
    /// Known once the peer has opened its own half.
    remote: Option<Remote>,
    ring: Ring,
    reading: Reading,
    kept: FxHashMap<Key, Kept>,
    spare_payloads: Vec<Vec<u8>>,
    loans: Loans,
    /// Returns, and refusals, which have no time, that found the ring full.
    owed: Vec<(u32, Option<u32>)>,
    /// The length of the last inline payload, until room for another has been claimed.
    unclaimed: usize,
    /// Whether the peer has news since it was last checked for sleep.
    news: bool,
}

impl ShmLink {
    pub fn new(peer: usize, local: &Local) -> Result<Self> {
        Ok(Self {
            peer,
            sockets: Sockets::new(peer),
            is_listed: false,
            ours: MappedHalf::ours(&local.outbox.segment, peer)?,
            remote: None,
            ring: Ring::default(),
            reading: Reading::default(),
            kept: FxHashMap::default(),
            spare_payloads: Vec::new(),
            loans: Loans::default(),
            owed: Vec::new(),
            unclaimed: 0,
            news: false,
        })
    }

    /// Maps the memory that the peer has sent.
    pub fn attach(&mut self, [outbox, heap]: [Segment; 2], local: &Local) -> Result<()> {
        let Local { rank, ranks, .. } = *local;
        self.remote = Some(Remote {
            half: MappedHalf::theirs(&outbox, rank)?,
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

    /// Has the next flush see to what its use leaves.
    #[inline(always)]
    pub fn list(&mut self, local: &mut Local) {
        if !self.is_listed {
            self.is_listed = true;
            local.listed.push(self.peer);
        }
    }

    pub fn is_attached(&self) -> bool {
        self.remote.is_some()
    }

    /// Takes all that is in the ring, so that no lane holds up another.
    pub fn drain(&mut self, local: &mut Local) -> Result<()> {
        for _ in 0..CELLS {
            let Some(frame) = self.peek()? else { break };
            self.absorb(frame, local)?;
        }
        self.repay();
        self.stage_refused(local)
    }

    /// Whether the peer has sent anything that has not been looked at.
    #[inline]
    pub fn has_input(&self) -> bool {
        self.head().is_some()
    }

    pub fn announce_nap(&self) {
        self.ours.ring().announce_nap();
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.news
    }

    /// Wakes the peer if it would sleep through its news. Call [`order_wakeups`](super::order_wakeups)
    /// first.
    #[inline(always)]
    pub fn flush(&mut self, local: &Local) {
        self.news = false;
        if self.remote.as_ref().is_some_and(|remote| self.ring.must_wake(remote.half.ring())) {
            self.wake(local);
        }
        // The peer polls a cell's first line, and would only take it again.
        if self.unclaimed > CACHE_LINE - HEADER_BYTES {
            self.claim_room();
        }
    }

    #[cold]
    fn wake(&mut self, local: &Local) {
        let _ = self.sockets.send(&Packet::Wake, &[], local);
    }

    /// The peer's next cell, with its tag.
    #[inline(always)]
    fn head(&self) -> Option<(u32, Cell)> {
        let half = &self.remote.as_ref()?.half;
        let (tag, body) = self.ring.peek(half.ring())?;
        let spill = half.spill(self.ring.positions().1);
        Some((tag, Cell { body: body.with(|body| body).cast_mut(), spill }))
    }

    #[inline(always)]
    fn peek(&self) -> Result<Option<Frame>> {
        let Some((tag, cell)) = self.head() else { return Ok(None) };
        // SAFETY: `head` gives a cell of the peer's half, which `self.remote` keeps mapped.
        unsafe { Frame::read(tag, cell) }.map(Some).ok_or_else(|| self.damaged())
    }

    #[inline]
    pub fn pop(&mut self) {
        self.ring.pop(self.ours.ring());
        self.news = true;
    }

    /// Deals with the head of the ring, which nothing is asking for.
    #[inline]
    fn absorb(&mut self, frame: Frame, local: &mut Local) -> Result<()> {
        match frame {
            Frame::Return([serial, time]) => {
                match self.loans.remove(serial).ok_or_else(|| self.damaged())? {
                    Collateral::Staged(slot, _) => local.outbox.release(slot, time),
                    Collateral::Private { len, .. } if time > 0 => {
                        local.outbox.time_pull(len, time)
                    }
                    _ => {}
                }
            }
            Frame::Refusal(serial) if self.loans.refuse(serial) => {
                local.outbox.is_pull_refused = true
            }
            Frame::Refusal(_) => return Err(self.damaged()),
            Frame::Message { key, place, .. } if local.closed.contains(&{ key.context }) => {
                self.give_back(place.lent(), 0);
            }
            Frame::Message { key, fingerprint, len, place } => {
                self.keep(key, fingerprint, len, place);
            }
        }
        self.pop();
        Ok(())
    }

    #[cold]
    fn damaged(&self) -> Box<Error> {
        Error::Damaged(self.peer).into()
    }
}

#[cfg(all(test, not(loom)))]
mod fuzz;
