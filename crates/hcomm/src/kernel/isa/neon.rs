//! NEON: 16-byte vectors.

use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::transmute_copy;
use std::sync::atomic::{self, Ordering};

use super::partial;
use crate::kernel::DataType::*;
use crate::kernel::Reduction::*;
use crate::kernel::scalar::{
    BF16_INFINITY, BF16_NAN, F16_INFINITY, F16_NAN, F32_NAN, F64_NAN, Operator, Scalar,
};
use crate::kernel::vector::{Vector, entry_points};
use crate::kernel::walk::BLOCK;

pub(super) type Neon = uint16x8_t;

// SAFETY: a register is plain bits, aligned to its size.
unsafe impl Vector for Neon {
    fn is_available() -> bool {
        std::arch::is_aarch64_feature_detected!("neon")
    }

    entry_points!("neon");

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn load_partial(src: *const u8, bytes: usize) -> Self {
        // SAFETY: the caller vouches for `bytes` bytes, at least one and less than this vector.
        let [first, last] = unsafe { partial::load(src, bytes) };
        vcombine_u16(vcreate_u16(first), vcreate_u16(last))
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn store_partial(self, dst: *mut u8, bytes: usize) {
        let words = vreinterpretq_u64_u16(self);
        let words = [vgetq_lane_u64::<0>(words), vgetq_lane_u64::<1>(words)];
        // SAFETY: the caller vouches for `bytes` bytes, at least one and less than this vector.
        unsafe { partial::store(words, dst, bytes) }
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn stream(&[a, b, c, d]: &[Self; BLOCK], dst: *mut u8) {
        // SAFETY: this writes one block at `dst`, which the caller vouches for.
        unsafe {
            asm!(
                "stnp {a:q}, {b:q}, [{dst}]",
                "stnp {c:q}, {d:q}, [{dst}, #32]",
                a = in(vreg) a,
                b = in(vreg) b,
                c = in(vreg) c,
                d = in(vreg) d,
                dst = in(reg) dst,
                options(nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    unsafe fn fence() {
        atomic::fence(Ordering::Release);
    }

    // The float min and max instructions already propagate NaN and order the zeros.
    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn combine<T: Scalar, O: Operator>(self, other: Self) -> Self {
        // SAFETY: the caller has found NEON, and `apply` gets only intrinsics of 16-byte registers.
        unsafe {
            match (O::REDUCTION, T::TYPE) {
                (Sum, I8 | U8) => apply(vaddq_u8, self, other),
                (Sum, I16 | U16) => apply(vaddq_u16, self, other),
                (Sum, I32 | U32) => apply(vaddq_u32, self, other),
                (Sum, I64 | U64) => apply(vaddq_u64, self, other),
                (Sum | Average, F32) => apply(vaddq_f32, self, other),
                (Sum | Average, F64) => apply(vaddq_f64, self, other),
                (Product, I8 | U8) => apply(vmulq_u8, self, other),
                (Product, I16 | U16) => apply(vmulq_u16, self, other),
                (Product, I32 | U32) => apply(vmulq_u32, self, other),
                (Product, F32) => apply(vmulq_f32, self, other),
                (Product, F64) => apply(vmulq_f64, self, other),
                (Min, I8) => apply(vminq_s8, self, other),
                (Min, U8) => apply(vminq_u8, self, other),
                (Min, I16) => apply(vminq_s16, self, other),
                (Min, U16) => apply(vminq_u16, self, other),
                (Min, I32) => apply(vminq_s32, self, other),
                (Min, U32) => apply(vminq_u32, self, other),
                (Min, F32) => apply(vminq_f32, self, other),
                (Min, F64) => apply(vminq_f64, self, other),
                (Max, I8) => apply(vmaxq_s8, self, other),
                (Max, U8) => apply(vmaxq_u8, self, other),
                (Max, I16) => apply(vmaxq_s16, self, other),
                (Max, U16) => apply(vmaxq_u16, self, other),
                (Max, I32) => apply(vmaxq_s32, self, other),
                (Max, U32) => apply(vmaxq_u32, self, other),
                (Max, F32) => apply(vmaxq_f32, self, other),
                (Max, F64) => apply(vmaxq_f64, self, other),
                (And, _) => apply(vandq_u8, self, other),
                (Or, _) => apply(vorrq_u8, self, other),
                (Xor, _) => apply(veorq_u8, self, other),
                _ => self.combine_lanes::<T, O>(other),
            }
        }
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn canonical<T: Scalar>(self) -> Self {
        match T::TYPE {
            F32 => {
                let value = vreinterpretq_f32_u16(self);
                vreinterpretq_u16_f32(vbslq_f32(
                    vceqq_f32(value, value),
                    value,
                    vdupq_n_f32(F32_NAN),
                ))
            }
            F64 => {
                let value = vreinterpretq_f64_u16(self);
                vreinterpretq_u16_f64(vbslq_f64(
                    vceqq_f64(value, value),
                    value,
                    vdupq_n_f64(F64_NAN),
                ))
            }
            _ => self,
        }
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn shift_right_i16(self, bits: i32) -> Self {
        vreinterpretq_u16_s16(vshlq_s16(vreinterpretq_s16_u16(self), vdupq_n_s16(-bits as i16)))
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn widen_bytes(self) -> [Self; 2] {
        let bytes = vreinterpretq_u8_u16(self);
        [vshll_n_u8::<8>(vget_low_u8(bytes)), vshll_high_n_u8::<8>(bytes)]
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn narrow_bytes([low, high]: [Self; 2]) -> Self {
        vreinterpretq_u16_u8(vuzp2q_u8(vreinterpretq_u8_u16(low), vreinterpretq_u8_u16(high)))
    }

    // The f16 conversions are assembly because their intrinsics need a newer Rust than we do.
    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn widen_f16(self) -> [Self; 2] {
        let (low, high);
        // SAFETY: it touches no memory, and the caller has found NEON, which has these instructions.
        unsafe {
            asm!(
                "fcvtl {low:v}.4s, {halves:v}.4h",
                "fcvtl2 {high:v}.4s, {halves:v}.8h",
                halves = in(vreg) self,
                low = out(vreg) low,
                high = lateout(vreg) high,
                options(pure, nomem, nostack),
            );
        }
        [low, high]
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn narrow_f16([low, high]: [Self; 2]) -> Self {
        let halves;
        // SAFETY: it touches no memory, and the caller has found NEON, which has these instructions.
        unsafe {
            asm!(
                "fcvtn {halves:v}.4h, {low:v}.4s",
                "fcvtn2 {halves:v}.8h, {high:v}.4s",
                low = in(vreg) low,
                high = in(vreg) high,
                halves = out(vreg) halves,
                options(pure, nomem, nostack),
            );
        }
        vbslq_u16(exceeds(halves, F16_INFINITY), vdupq_n_u16(F16_NAN), halves)
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn widen_bf16(self) -> [Self; 2] {
        [vtrn1q_u16(vdupq_n_u16(0), self), vtrn2q_u16(vdupq_n_u16(0), self)]
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn narrow_bf16([even, odd]: [Self; 2]) -> Self {
        let (kept, dropped) = (vtrn2q_u16(even, odd), vtrn1q_u16(even, odd));
        // Round up above a half, counting the last kept bit so that a tie goes to even.
        let excess = vorrq_u16(dropped, vandq_u16(kept, vdupq_n_u16(1)));
        let minus_carry = vcgtq_u16(excess, vdupq_n_u16(0x8000));
        let rounded = vsubq_u16(kept, minus_carry);
        vbslq_u16(exceeds(kept, BF16_INFINITY), vdupq_n_u16(BF16_NAN), rounded)
    }
}

/// Applies an intrinsic to untyped registers.
///
/// # Safety
/// `R` is a 16-byte register type, and `intrinsic` needs nothing but NEON.
#[inline(always)]
unsafe fn apply<R>(intrinsic: unsafe fn(R, R) -> R, a: Neon, b: Neon) -> Neon {
    // SAFETY: registers of one size differ only in how their bits are read.
    unsafe { transmute_copy(&intrinsic(transmute_copy(&a), transmute_copy(&b))) }
}

/// Which 16-bit floats have a magnitude above `limit`.
#[inline]
#[target_feature(enable = "neon")]
fn exceeds(halves: Neon, limit: u16) -> Neon {
    vcgtq_u16(vandq_u16(halves, vdupq_n_u16(0x7fff)), vdupq_n_u16(limit))
}
