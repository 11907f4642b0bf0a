//! One end's half of a link, as either end maps it: its part of the ring, and then its spills.
//!
//! A *spill* holds an inline payload that outgrows its cell. Cells use the spills in turn, so one
//! is free again with its cell, and nothing need be returned.

use std::sync::atomic::Ordering::Relaxed;

use super::frame::{Body, INLINE_BYTES};
use super::outbox::HALF_BYTES;
use super::ring::Half;
use crate::error::Result;
use crate::memory::{Access, Mapping, Segment};
use crate::sys::machine::random;

pub(super) const SPILLS: u32 = 8;
pub(super) const SPILL_AREA: usize = HALF_BYTES - SPILLS as usize * INLINE_BYTES;

pub(super) struct MappedHalf(Mapping);

impl MappedHalf {
    /// Maps and seals the half of our `outbox` that is for this `peer`.
    pub fn ours(outbox: &Segment, peer: usize) -> Result<Self> {
        let half = Self::map(outbox, peer, Access::Write)?;
        let seal = &half.ring().seal.0;
        let words = [seal.as_ptr().addr() as u64, u64::from_ne_bytes(random()?)];
        let words: [u32; 4] = bytemuck::cast(words);
        seal.iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
        Ok(half)
    }

    /// Maps the half of a peer's `outbox` that is for this `rank`.
    pub fn theirs(outbox: &Segment, rank: usize) -> Result<Self> {
        Self::map(outbox, rank, Access::Read)
    }

    fn map(outbox: &Segment, reader: usize, access: Access) -> Result<Self> {
        outbox.map(reader * HALF_BYTES, HALF_BYTES, access).map(Self)
    }

    #[inline(always)]
    pub fn ring(&self) -> &Half<Body> {
        const { assert!(size_of::<Half<Body>>() <= SPILL_AREA) };
        // SAFETY: `map` has mapped `HALF_BYTES` from a page's start. A `Half` is only atomics and
        // `UnsafeCell`s, valid with any bits, so the peer may write it meanwhile.
        unsafe { &*self.0.start().cast() }
    }

    /// The [`INLINE_BYTES`] that go with the cell at this `position`.
    #[inline(always)]
    pub fn spill(&self, position: u32) -> *mut u8 {
        self.0.start().wrapping_add(SPILL_AREA + (position % SPILLS) as usize * INLINE_BYTES)
    }

    /// Its address in its owner, and a random number.
    pub fn seal(&self) -> [u64; 2] {
        bytemuck::cast(self.ring().seal.0.each_ref().map(|word| word.load(Relaxed)))
    }
}
