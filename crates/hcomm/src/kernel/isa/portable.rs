//! Plain Rust on 16 bytes at a time, for processors with none of the other instruction sets.

use bytemuck::cast;
use half::{bf16, f16};

use super::partial;
use crate::kernel::scalar::{BF16_NAN, F16_NAN, Operator, Scalar};
use crate::kernel::vector::{Vector, entry_points};
use crate::kernel::walk::BLOCK;

pub(super) type Portable = [u64; 2];

// SAFETY: two 8-byte words are plain bits, aligned to 8 bytes.
unsafe impl Vector for Portable {
    fn is_available() -> bool {
        true
    }

    entry_points!();

    #[inline(always)]
    unsafe fn load_partial(src: *const u8, bytes: usize) -> Self {
        // SAFETY: the caller vouches for `bytes` bytes, at least one and less than this vector.
        unsafe { partial::load(src, bytes) }
    }

    #[inline(always)]
    unsafe fn store_partial(self, dst: *mut u8, bytes: usize) {
        // SAFETY: the caller vouches for `bytes` bytes, at least one and less than this vector.
        unsafe { partial::store(self, dst, bytes) }
    }

    // Plain Rust cannot steer the cache, so these stores are ordinary and need no fence.
    #[inline(always)]
    unsafe fn stream(block: &[Self; BLOCK], dst: *mut u8) {
        // SAFETY: the caller gives an aligned, writable block.
        unsafe { dst.cast::<[Self; BLOCK]>().write(*block) }
    }

    #[inline(always)]
    unsafe fn fence() {}

    #[inline]
    unsafe fn combine<T: Scalar, O: Operator>(self, other: Self) -> Self {
        self.combine_lanes::<T, O>(other)
    }

    #[inline(always)]
    unsafe fn canonical<T: Scalar>(mut self) -> Self {
        for lane in self.lanes::<T>() {
            *lane = lane.canonical();
        }
        self
    }

    unsafe fn shift_right_i16(self, bits: i32) -> Self {
        cast(cast::<_, [i16; 8]>(self).map(|lane| lane >> bits))
    }

    unsafe fn widen_bytes(self) -> [Self; 2] {
        cast(cast::<_, [u8; 16]>(self).map(|byte| u16::from(byte) << 8))
    }

    unsafe fn narrow_bytes([low, high]: [Self; 2]) -> Self {
        cast(cast::<_, [u16; 16]>([low, high]).map(|lane| (lane >> 8) as u8))
    }

    unsafe fn widen_f16(self) -> [Self; 2] {
        cast(cast::<_, [f16; 8]>(self).map(f16::to_f32_const))
    }

    unsafe fn narrow_f16(wide: [Self; 2]) -> Self {
        narrow(wide, F16_NAN, |lane| f16::from_f32_const(lane).to_bits())
    }

    unsafe fn widen_bf16(self) -> [Self; 2] {
        cast(cast::<_, [u16; 8]>(self).map(|bits| u32::from(bits) << 16))
    }

    unsafe fn narrow_bf16(wide: [Self; 2]) -> Self {
        narrow(wide, BF16_NAN, |lane| bf16::from_f32_const(lane).to_bits())
    }
}

fn narrow(wide: [Portable; 2], nan: u16, round: impl Fn(f32) -> u16) -> Portable {
    cast(cast::<_, [f32; 8]>(wide).map(|lane| if lane.is_nan() { nan } else { round(lane) }))
}
