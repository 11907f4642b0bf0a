//! The shared memory that an endpoint writes: its halves of all links, and then its slots.
//!
//! Peers keep it mapped, so what is staged here survives the sender's exit.

use std::time::Instant;

use super::frame::Lent;
use super::ring::Promise;
use super::rotation::Rotation;
use super::staging::{Stager, TIMED_FROM, Way};
use crate::error::{Error, Result};
use crate::kernel::{self, Store};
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

/// In place of a size, for a slot that has pages of the rotation while it is in use.
const ROTATED: usize = SIZES;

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
    filling: Filling,
    _area: Hold,
}

impl Reserved {
    /// # Safety
    /// The payload is readable, and no longer than was reserved. A `twin` is as for
    /// [`kernel::copy_twice`].
    pub unsafe fn fill(&mut self, payload: (*const u8, usize), twin: Option<(*mut u8, Store)>) {
        // SAFETY: the caller answers for both. `_area` keeps the slot mapped, and no peer is told
        // of it before `publish`.
        unsafe { self.filling.copy(self.start, payload, twin) };
    }

    /// A twin would falsify a timing, and hold up streaming stores.
    pub fn suits_twin(&self) -> bool {
        !self.filling.is_timed && self.filling.way == Way::Cached
    }
}

/// How a slot is filled, and how long that took.
#[derive(Clone, Copy, Default)]
struct Filling {
    way: Way,
    /// Which of its size's stagers chose that.
    may_pull: bool,
    is_timed: bool,
    nanoseconds: u32,
}

impl Filling {
    /// # Safety
    /// As for [`kernel::copy_twice`].
    #[inline]
    unsafe fn copy(
        &mut self,
        slot: *mut u8,
        (data, len): (*const u8, usize),
        twin: Option<(*mut u8, Store)>,
    ) {
        let start = self.is_timed.then(Instant::now);
        let store = if self.way == Way::Streaming { Store::Streaming } else { Store::Cached };
        // SAFETY: the caller keeps the data readable and the targets writable, and all apart.
        unsafe {
            match twin {
                Some(twin) => kernel::copy_twice([(slot, store), twin], data, len),
                None => kernel::copy(slot, data, len, store),
            }
        }
        self.nanoseconds = nanoseconds_since(start);
    }
}

/// At least 1 if there is a `start`, and else 0.
#[inline]
pub(super) fn nanoseconds_since(start: Option<Instant>) -> u32 {
    start.map_or(0, |it| it.elapsed().as_nanos().clamp(1, u32::MAX.into()) as u32)
}

#[inline]
fn size_for(len: usize) -> usize {
    len.div_ceil(SMALLEST_SLOT).next_power_of_two().ilog2() as usize
}

struct SlotState {
    offset: usize,
    /// Of its payload.
    len: usize,
    /// Its list among the free ones.
    size: usize,
    readers: usize,
    /// With one reader's share of the time.
    filling: Filling,
}

pub(crate) struct Outbox {
    pub segment: Segment,
    area: View,
    /// How much of the area has been cut into slots and promises.
    used: usize,
    slots: Vec<SlotState>,
    /// By size, the most recently used last, since it is the likeliest to be in a cache.
    free: [Vec<Slot>; SIZES + 1],
    /// It is tried first, where cores have caches of their own to spare.
    rotation: Option<Rotation>,
    /// By size: for messages that must be staged, and for those that may be pulled.
    stagers: [[Stager; 2]; SIZES],
    /// Whether a peer has failed to pull. Then none is asked to again.
    pub is_pull_refused: bool,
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
            rotation: None,
            stagers: Default::default(),
            is_pull_refused: false,
            free_promises: Vec::new(),
            last_token: 0,
        })
    }

    /// Starts rotating slots, for cores with caches of their `own` of this size.
    pub fn rotate(&mut self, own: usize) -> Result<()> {
        let bytes = Rotation::bytes_for(own);
        self.rotation = Some(Rotation::new(self.cut(bytes)?, bytes));
        Ok(())
    }

    /// Whether the next message of `len` bytes that may be pulled should be.
    #[inline]
    pub fn prefers_pull(&self, len: usize) -> bool {
        len >= TIMED_FROM
            && !self.is_pull_refused
            && self.stagers[size_for(len)][1].choose(true) == Way::Pulled
    }

    /// Notes that such a message has been offered for pulling.
    pub fn count_pull(&mut self, len: usize) {
        self.stagers[size_for(len)][1].count();
    }

    /// Notes how long a reader took to pull it.
    pub fn time_pull(&mut self, len: usize, nanoseconds: u32) {
        self.stagers[size_for(len)][1].learn(Way::Pulled, nanoseconds, len);
    }

    /// Keeps a copy of `len` bytes, at most [`MAX_MESSAGE`], until `readers` have released it.
    /// Returns its slot and its [offset](Lent::offset).
    ///
    /// # Safety
    /// The bytes at `data` are readable.
    #[inline]
    pub unsafe fn stage(
        &mut self,
        (data, len): (*const u8, usize),
        may_pull: bool,
        readers: usize,
    ) -> Result<(Slot, u64)> {
        let (slot, start, mut filling) = self.vacant_slot(len, may_pull)?;
        // SAFETY: the caller keeps `data` readable. `vacant_slot` gives a mapped slot that is long
        // enough, and that `release` has seen every reader leave.
        unsafe { filling.copy(start, (data, len), None) };
        Ok(self.occupy(slot, filling, readers))
    }

    /// The first half of [`stage`](Self::stage), without the copy.
    pub fn reserve(&mut self, len: usize, may_pull: bool) -> Result<Reserved> {
        let (slot, start, filling) = self.vacant_slot(len, may_pull)?;
        Ok(Reserved { slot, start, filling, _area: self.area.hold() })
    }

    /// The second half of [`stage`](Self::stage).
    pub fn publish(&mut self, reserved: Reserved, readers: usize) -> (Slot, u64) {
        self.occupy(reserved.slot, reserved.filling, readers)
    }

    #[inline]
    fn occupy(&mut self, slot: Slot, mut filling: Filling, readers: usize) -> (Slot, u64) {
        let state = &mut self.slots[slot.0 as usize];
        filling.nanoseconds /= readers as u32;
        (state.readers, state.filling) = (readers, filling);
        (slot, state.offset as u64 | if filling.is_timed { Lent::TIMED } else { 0 })
    }

    /// With its address, and how to fill it.
    #[inline]
    fn vacant_slot(&mut self, len: usize, may_pull: bool) -> Result<(Slot, *mut u8, Filling)> {
        let rotation = self.rotation.as_mut().filter(|_| Rotation::LENGTHS.contains(&len));
        let rotated = rotation.and_then(|it| Some((it.take(len)?, it.is_warm)));
        let size = if rotated.is_some() { ROTATED } else { size_for(len) };
        let is_warm = rotated.map_or(!self.free[size].is_empty(), |(_, is_warm)| is_warm);
        let (rotated, may_pull) = (rotated.map(|it| it.0), may_pull && !self.is_pull_refused);
        let mut filling = Filling { may_pull, ..Filling::default() };
        // A page's first use takes far longer than any way of filling it.
        if len >= TIMED_FROM && is_warm {
            let stager = &mut self.stagers[size_for(len)][usize::from(may_pull)];
            (filling.way, filling.is_timed) = (stager.choose(may_pull), stager.is_timed());
            stager.count();
        }
        let slot = match self.free[size].pop() {
            Some(slot) => slot,
            None => {
                let offset = rotated.map_or_else(|| self.cut(SMALLEST_SLOT << size), Ok)?;
                self.slots.push(SlotState { offset, len, size, readers: 0, filling });
                Slot(self.slots.len() as u32 - 1)
            }
        };
        let state = &mut self.slots[slot.0 as usize];
        (state.offset, state.len) = (rotated.unwrap_or(state.offset), len);
        Ok((slot, self.area.start().wrapping_add(state.offset), filling))
    }

    /// One reader has finished with `slot`, in so many `nanoseconds`, or 0 if that is unknown.
    #[inline]
    pub fn release(&mut self, slot: Slot, nanoseconds: u32) {
        let SlotState { offset, len, size, ref mut readers, filling } = self.slots[slot.0 as usize];
        if filling.is_timed && nanoseconds > 0 {
            let stager = &mut self.stagers[size_for(len)][usize::from(filling.may_pull)];
            stager.learn(filling.way, nanoseconds.saturating_add(filling.nanoseconds), len);
        }
        *readers -= 1;
        if *readers == 0 {
            self.free[size].push(slot);
            if let (ROTATED, Some(rotation)) = (size, &mut self.rotation) {
                rotation.give(offset, len);
            }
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
