//! The shared memory that an endpoint writes: its halves of all links, and then its slots.
//!
//! Peers keep it mapped, so what is staged here survives the sender's exit.

use super::ring::Promise;
use super::staging::Stager;
use crate::error::{Error, Result};
use crate::memory::{Access, Segment};
use crate::sys::view::{Hold, View};
use crate::wire::MAX_MESSAGE;

/// The distance between halves: the largest page size, so that each is mapped on its own.
pub(super) const HALF_BYTES: usize = 64 << 10;

/// Far more than is ever staged at once. Pages are touched only as needed.
const SLOT_AREA: usize = 1 << 38;

/// Slots come in powers of two from this size, which is also their alignment.
const SMALLEST_SLOT: usize = 256;
const SIZES: usize = (MAX_MESSAGE / SMALLEST_SLOT).ilog2() as usize + 1;

/// Lets a reader of zero-copy loans find out that their owner has given up.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Lease {
    /// 0 only in [`NONE`](Self::NONE), since a revoked promise holds 0.
    pub(super) token: u32,
    /// Where the token is kept, in smallest slots.
    pub(super) promise: u32,
}

impl Lease {
    pub const NONE: Self = Self { token: 0, promise: 0 };

    pub(super) fn offset(self) -> usize {
        self.promise as usize * SMALLEST_SLOT
    }
}

/// A staged payload.
#[derive(Clone, Copy)]
pub(crate) struct Slot(u32);

/// A slot that can be filled without the outbox.
pub(crate) struct Reserved {
    slot: Slot,
    start: *mut u8,
    stager: Stager,
    _area: Hold,
}

impl Reserved {
    /// # Safety
    /// The `len` bytes at `data` are readable, and no more than were reserved.
    pub unsafe fn fill(&mut self, data: *const u8, len: usize) {
        // SAFETY: the caller answers for `data`. `_area` keeps the slot mapped, and no peer is told
        // of it before `publish`.
        unsafe { self.stager.copy(self.start, data, len) };
    }
}

struct SlotState {
    offset: usize,
    size: usize,
    readers: usize,
}

pub(crate) struct Outbox {
    pub segment: Segment,
    area: View,
    /// How much of the area has been cut into slots and promises.
    used: usize,
    slots: Vec<SlotState>,
    /// By size, the most recently used last, since it is the likeliest to be in a cache.
    free: [Vec<Slot>; SIZES],
    stagers: [Stager; SIZES],
    /// Never reused for payloads, which could happen to equal a token.
    free_promises: Vec<u32>,
    last_token: u32,
}

impl Outbox {
    pub fn new(ranks: usize) -> Result<Self> {
        let segment = Segment::new("hccl-outbox", ranks * HALF_BYTES + SLOT_AREA)?;
        let area = View::new(&segment, ranks * HALF_BYTES, Access::Write)?;
        Ok(Self {
            segment,
            area,
            used: 0,
            slots: Vec::new(),
            free: Default::default(),
            stagers: Default::default(),
            free_promises: Vec::new(),
            last_token: 0,
        })
    }

    /// Keeps a copy of `len` bytes, at most [`MAX_MESSAGE`], until `readers` have released it.
    /// Returns its slot and its offset.
    ///
    /// # Safety
    /// The bytes at `data` are readable.
    #[inline]
    pub unsafe fn stage(
        &mut self,
        data: *const u8,
        len: usize,
        readers: usize,
    ) -> Result<(Slot, usize)> {
        let slot = self.vacant_slot(len)?;
        let state = &mut self.slots[slot.0 as usize];
        state.readers = readers;
        // SAFETY: the caller keeps `data` readable. `vacant_slot` gives a mapped slot that is long
        // enough, and that `release` has seen every reader leave.
        unsafe { self.stagers[state.size].copy(self.area.start().add(state.offset), data, len) };
        Ok((slot, state.offset))
    }

    /// The first half of [`stage`](Self::stage), without the copy.
    pub fn reserve(&mut self, len: usize) -> Result<Reserved> {
        let slot = self.vacant_slot(len)?;
        let SlotState { offset, size, .. } = self.slots[slot.0 as usize];
        let start = self.area.start().wrapping_add(offset);
        Ok(Reserved { slot, start, stager: self.stagers[size], _area: self.area.hold() })
    }

    /// The second half of [`stage`](Self::stage).
    pub fn publish(&mut self, reserved: Reserved, readers: usize) -> (Slot, usize) {
        let state = &mut self.slots[reserved.slot.0 as usize];
        (state.readers, self.stagers[state.size]) = (readers, reserved.stager);
        (reserved.slot, state.offset)
    }

    #[inline]
    fn vacant_slot(&mut self, len: usize) -> Result<Slot> {
        let size = len.div_ceil(SMALLEST_SLOT).next_power_of_two().ilog2() as usize;
        if let Some(slot) = self.free[size].pop() {
            return Ok(slot);
        }
        let offset = self.cut(SMALLEST_SLOT << size)?;
        self.slots.push(SlotState { offset, size, readers: 0 });
        Ok(Slot(self.slots.len() as u32 - 1))
    }

    /// One reader has finished with `slot`.
    #[inline]
    pub fn release(&mut self, slot: Slot) {
        let state = &mut self.slots[slot.0 as usize];
        state.readers -= 1;
        if state.readers == 0 {
            self.free[state.size].push(slot);
        }
    }

    pub fn lease(&mut self) -> Result<Lease> {
        let promise = match self.free_promises.pop() {
            Some(promise) => promise,
            None => (self.cut(SMALLEST_SLOT)? / SMALLEST_SLOT) as u32,
        };
        self.last_token = self.last_token.checked_add(1).unwrap_or(1);
        let lease = Lease { token: self.last_token, promise };
        self.promise(lease).make(lease.token);
        Ok(lease)
    }

    /// After this, no reader accepts data that was lent under `lease`.
    pub fn revoke(&mut self, lease: Lease) {
        self.promise(lease).revoke();
        self.free_promises.push(lease.promise);
    }

    fn promise(&self, lease: Lease) -> &Promise {
        // SAFETY: `cut` mapped this aligned word, which is only ever used as a promise, and the
        // area moves only under `&mut self`.
        unsafe { &*self.area.start().add(lease.offset()).cast() }
    }

    fn cut(&mut self, len: usize) -> Result<usize> {
        let offset = self.used;
        self.area.reach(offset, len)?.ok_or(Error::OutOfMemory(len))?;
        self.used += len;
        Ok(offset)
    }
}
