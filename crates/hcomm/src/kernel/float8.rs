//! 8-bit floats, accumulated in `f32` so that they are rounded only once.
//!
//! They are converted by way of `f16`, for which processors have instructions. E5M2 is the upper
//! byte of an `f16`. E4M3, with its exponent one bit lower, is an `f16` of 1/256 of its value.

use std::ptr::copy_nonoverlapping;

use super::element::Element;
use super::fold::FoldJob;
use super::lanewise::{lanewise, splat};
use super::scalar::{F16_NAN, Operator};
use super::vector::Vector;

/// E4M3 has no infinity, so it saturates at 448. E5M2 overflows as in IEEE 754.
///
/// If it `RESCALES`, a total is the true value. Otherwise it keeps the scale of the `f16`.
pub(super) struct Float8<const IS_E4M3: bool, const RESCALES: bool = false>;

/// For all but products: no other total comes near the limits of `f32`, so its scale changes no bit.
pub(super) type E4M3 = Float8<true>;
pub(super) type RescaledE4M3 = Float8<true, true>;
pub(super) type E5M2 = Float8<false>;

const E4M3_SCALE: f32 = 256.0;
/// The `f16`s that stand for 448, and for the code after it, which is NaN.
const E4M3_LARGEST: u16 = 0x3f00;
const E4M3_NAN: u16 = 0x3f80;
/// The bit of an `f16`'s exponent that E4M3 lacks.
const FIFTH_BIT: u16 = 0x4000;
const SIGN: u16 = 0x8000;

impl<const IS_E4M3: bool, const RESCALES: bool> Element for Float8<IS_E4M3, RESCALES> {
    /// In the order of the bytes.
    type Total<V: Vector> = [V; 4];

    const IS_WIDENED: bool = true;
    const IS_UNROLLED: bool = false;

    #[inline(always)]
    unsafe fn widen<V: Vector>(vector: V) -> [V; 4] {
        // SAFETY: the caller vouches that the processor has `V`'s instructions.
        unsafe {
            let [low, high] = vector.widen_bytes();
            let ([a, b], [c, d]) = (Self::widen_half(low), Self::widen_half(high));
            [a, b, c, d]
        }
    }

    #[inline(always)]
    unsafe fn combine<V: Vector, O: Operator>(total: &mut [V; 4], next: V) {
        // SAFETY: the caller vouches that the processor has `V`'s instructions.
        unsafe {
            let next = Self::widen(next);
            <f32 as Element>::combine::<V, O>(&mut total[0], next[0]);
            <f32 as Element>::combine::<V, O>(&mut total[1], next[1]);
            <f32 as Element>::combine::<V, O>(&mut total[2], next[2]);
            <f32 as Element>::combine::<V, O>(&mut total[3], next[3]);
        }
    }

    #[inline(always)]
    fn divide<V: Vector>(total: &mut [V; 4], ranks: u32) {
        for part in total {
            <f32 as Element>::divide(part, ranks);
        }
    }

    #[inline(always)]
    unsafe fn narrow<V: Vector>([a, b, c, d]: [V; 4]) -> V {
        // SAFETY: the caller vouches that the processor has `V`'s instructions.
        unsafe { V::narrow_bytes([Self::narrow_half(a, b), Self::narrow_half(c, d)]) }
    }
}

/// The methods require a processor that has `V`'s instruction set.
impl<const IS_E4M3: bool, const RESCALES: bool> Float8<IS_E4M3, RESCALES> {
    /// Takes a float from the upper byte of each 16-bit lane. E4M3's NaN becomes a number.
    #[inline(always)]
    pub unsafe fn to_f16<V: Vector>(floats: V) -> V {
        // SAFETY: the caller vouches that the processor has `V`'s instructions.
        unsafe {
            match IS_E4M3 {
                true => lanewise!(And::<u16>(floats.shift_right_i16(1), const SIGN | E4M3_NAN)),
                false => lanewise!(And::<u16>(floats, const 0xff00)),
            }
        }
    }

    /// Leaves a float in the upper byte of each 16-bit lane, rounded to nearest even. Any NaN is
    /// canonical, and there is none unless `MAY_BE_NAN`.
    #[inline(always)]
    pub unsafe fn round_f16<V: Vector, const MAY_BE_NAN: bool>(mut floats: V) -> V {
        // SAFETY: the caller vouches that the processor has `V`'s instructions.
        unsafe {
            if IS_E4M3 {
                let sign = lanewise!(And::<u16>(floats, const SIGN));
                let magnitude = lanewise!(And::<u16>(floats, const !SIGN));
                let mut limit = splat::<V, u16, 32>(E4M3_LARGEST);
                if MAY_BE_NAN {
                    // This takes NaN to its own code, and infinity to below the largest number.
                    const DOWN: u16 = E4M3_NAN.wrapping_sub(F16_NAN);
                    let lowered = lanewise!(Sum::<u16>(magnitude, const DOWN));
                    limit = lanewise!(Max::<i16>(limit, lowered));
                }
                let magnitude = lanewise!(Min::<u16>(magnitude, limit));
                floats = lanewise!(Or::<u16>(lanewise!(Sum::<u16>(magnitude, magnitude)), sign));
            }
            let is_odd = lanewise!(And::<u16>(floats.shift_right_i16(8), const 1));
            lanewise!(Sum::<u16>(lanewise!(Sum::<u16>(floats, const 0x7f)), is_odd))
        }
    }

    /// Takes a float in the upper byte of each 16-bit lane, whose lower one is zero.
    #[inline(always)]
    unsafe fn widen_half<V: Vector>(floats: V) -> [V; 2] {
        // SAFETY: the caller vouches that the processor has `V`'s instructions.
        unsafe {
            if !IS_E4M3 {
                return floats.widen_f16();
            }
            let numbers = Self::to_f16(floats);
            // Only NaN, whose bits are all set, carries into the fifth bit of the exponent.
            let carried = lanewise!(Sum::<u16>(numbers, const FIFTH_BIT - E4M3_NAN));
            let nan = lanewise!(And::<u16>(carried, const FIFTH_BIT));
            let [low, high] = lanewise!(Or::<u16>(numbers, nan)).widen_f16();
            if !RESCALES {
                return [low, high];
            }
            [
                lanewise!(Product::<f32>(low, const E4M3_SCALE)),
                lanewise!(Product::<f32>(high, const E4M3_SCALE)),
            ]
        }
    }

    /// Leaves a float in the upper byte of each 16-bit lane, rounded to nearest even.
    #[inline(always)]
    unsafe fn narrow_half<V: Vector>(low: V, high: V) -> V {
        // SAFETY: the caller vouches that the processor has `V`'s instructions.
        unsafe {
            let halves = V::narrow_f16([Self::round_to_odd(low), Self::round_to_odd(high)]);
            Self::round_f16::<V, true>(halves)
        }
    }

    /// Scales for `f16`, and keeps 6 bits of mantissa, of which the last is set if any is lost. An
    /// `f16` holds that exactly unless it will round to zero, so going through one changes nothing.
    #[inline(always)]
    unsafe fn round_to_odd<V: Vector>(mut floats: V) -> V {
        const LOST: u32 = (1 << 17) - 1;
        // SAFETY: the caller vouches that the processor has `V`'s instructions.
        unsafe {
            if RESCALES {
                floats = lanewise!(Product::<f32>(floats, const 1.0 / E4M3_SCALE));
            }
            let lost = lanewise!(And::<u32>(floats, const LOST));
            let carried = lanewise!(Sum::<u32>(lost, const LOST));
            lanewise!(And::<u32>(lanewise!(Or::<u32>(floats, carried)), const !LOST))
        }
    }

    /// Converts `job.end` floats to `f32`, or else from it after dividing them.
    ///
    /// # Safety
    /// The job has one input, apart from its output, and each has that many floats of its type.
    #[inline(always)]
    pub unsafe fn convert<V: Vector, const WIDENS: bool>(job: &FoldJob) {
        let (read, written) = if WIDENS { (1, size_of::<f32>()) } else { (size_of::<f32>(), 1) };
        // SAFETY: each turn takes `count` floats from `at` on, which the caller vouches for. Less
        // than a vector of them goes through `spare`, which holds a vector's of either type.
        unsafe {
            let mut spare = [splat::<V, u32, 16>(0); 4];
            let (spare, mut at) = (spare.as_mut_ptr().cast::<u8>(), 0);
            while at < job.end {
                let count = size_of::<V>().min(job.end - at);
                let (input, out) = (job.inputs[0].add(at * read), job.out.add(at * written));
                let is_whole = count == size_of::<V>();
                if !is_whole {
                    copy_nonoverlapping(input, spare, count * read);
                }
                let (from, into) =
                    if is_whole { (input, out) } else { (spare.cast_const(), spare) };
                if WIDENS {
                    let wide = Self::widen(from.cast::<V>().read_unaligned());
                    into.cast::<[V; 4]>().write_unaligned(wide);
                } else {
                    let mut wide = from.cast::<[V; 4]>().read_unaligned();
                    if job.divisor > 1 {
                        Self::divide(&mut wide, job.divisor);
                    }
                    into.cast::<V>().write_unaligned(Self::narrow(wide));
                }
                if !is_whole {
                    copy_nonoverlapping(spare, out, count * written);
                }
                at += count;
            }
        }
    }
}
