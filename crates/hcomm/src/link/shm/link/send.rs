//! The sending half: inline payloads, and loans until they are returned.

use super::ShmLink;
use crate::error::Result;
use crate::kernel::claim_lines;
use crate::link::shm::Local;
use crate::link::shm::frame::{CELL_BYTES, Cell, Frame, HEADER_BYTES, Lent, Location};
use crate::link::shm::half::SPILLS;
use crate::link::shm::loans::Collateral;
use crate::link::shm::outbox::Lease;
use crate::link::shm::ring::{CELLS, Ring};
use crate::link::shm::sockets::Presence;
use crate::wire::Envelope;

/// A sender may run ahead of its receiver by this many inline messages.
const INLINE_CREDIT: u32 = 256;

/// A core has room for only so many misses, and asking for more holds up its call's end.
const MOST_CLAIMED: usize = 2 << 10;

impl ShmLink {
    #[inline(always)]
    pub fn has_room(&mut self) -> bool {
        self.ring.has_room(self.remote.as_ref().map(|remote| remote.half.ring()))
    }

    /// Whether an inline payload of `len` bytes can be sent now: there is room for it, and the peer
    /// would keep one more that it has not asked for.
    #[inline(always)]
    pub fn takes_inline(&mut self, len: usize) -> bool {
        let cells = if len <= CELL_BYTES { CELLS } else { SPILLS.min(CELLS) };
        let has_room = |ring: &Ring| ring.cells_out() < cells && ring.peer_kept() < INLINE_CREDIT;
        self.sockets.presence == Presence::Connected
            && (has_room(&self.ring) || has_room(self.refreshed()))
    }

    #[cold]
    fn refreshed(&mut self) -> &Ring {
        self.remote.iter().for_each(|remote| self.ring.refresh(remote.half.ring()));
        &self.ring
    }

    /// Sends a message in its cell or that cell's spill.
    ///
    /// # Safety
    /// [`takes_inline`](Self::takes_inline) was true for it after the last send. The payload is
    /// readable, and at most [`INLINE_BYTES`](crate::link::shm::INLINE_BYTES) long.
    #[inline(always)]
    pub unsafe fn send_inline(&mut self, to: (&Envelope, u32), (data, len): (*const u8, usize)) {
        // SAFETY: the caller has checked for room, and that the payload is readable and fits.
        unsafe { self.push(&Frame::message(to, len, Location::Inline(data))) };
        self.unclaimed = len;
    }

    /// Starts taking back the lines that another inline message like the last would be written to.
    /// The peer has them from their last use, and that message would wait a round trip for them.
    pub(super) fn claim_room(&mut self) {
        let len = std::mem::take(&mut self.unclaimed);
        match len <= CELL_BYTES {
            true => claim_lines(self.ring.next_cell(self.ours.ring()), HEADER_BYTES + len),
            false => claim_lines(self.ours.spill(self.ring.positions().0), len.min(MOST_CLAIMED)),
        }
    }

    /// Sends the [offset](Lent::offset) of a message's bytes. Returns the loan's serial number,
    /// unless the sender need not wait for its return.
    ///
    /// # Safety
    /// [`has_room`](Self::has_room) was true after the last send. Private bytes stay readable until
    /// they are returned or their context is closed.
    #[inline]
    pub unsafe fn lend(
        &mut self,
        to: (&Envelope, u32),
        (offset, len): (u64, usize),
        (lease, collateral): (Lease, Collateral),
        local: &mut Local,
    ) -> Result<Option<u64>> {
        let serial = self.loans.add(collateral);
        let lent = Lent { offset, serial: serial as u32, lease };
        // SAFETY: the caller has checked for room, and the frame has no inline payload.
        unsafe { self.push(&Frame::message(to, len, Location::Lent(lent))) };
        if collateral.staged_len().is_none() {
            return Ok(Some(serial));
        }
        while let Some(frame @ Frame::Return(_)) = self.peek()? {
            self.absorb(frame, local)?;
        }
        Ok((!self.loans.has_staged_credit()).then_some(serial))
    }

    /// # Safety
    /// There was room for the frame after the last push. An inline payload is readable and fits.
    #[inline(always)]
    pub(super) unsafe fn push(&mut self, frame: &Frame) {
        let spill = self.ours.spill(self.ring.positions().0);
        // SAFETY: the caller has checked for room, so the peer has left this cell of our own half,
        // and its spill if that is needed. It also answers for the payload.
        let write = |body| unsafe { frame.write(Cell { body, spill }) };
        self.ring.push(self.ours.ring(), frame.tag(), write);
        self.news = true;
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

    /// Sends copies of the messages that the peer could not pull.
    pub(super) fn stage_refused(&mut self, local: &mut Local) -> Result<()> {
        while self.has_room()
            && let Some((serial, (envelope, address, len))) = self.loans.next_refused()
        {
            if local.closed.contains(&{ envelope.key.context }) {
                self.loans.remove(serial);
                continue;
            }
            let data = std::ptr::with_exposed_provenance(address);
            // SAFETY: the caller of `lend` keeps the bytes readable, since the loan is still out and
            // its context open. The loop's condition has checked for room.
            unsafe {
                let staged = local.outbox.stage((data, len), false, 1);
                let (slot, offset) = staged.inspect_err(|_| _ = self.loans.refuse(serial))?;
                self.loans.restage(serial, slot, len);
                let lent = Lent { offset, serial, lease: Lease::NONE };
                self.push(&Frame::message(
                    (&envelope, envelope.key.step),
                    len,
                    Location::Lent(lent),
                ));
            }
        }
        Ok(())
    }
}
