//! 8-bit floats, accumulated in `f32` so that they are rounded only once.
//!
//! They are converted by way of `f16`, for which processors have instructions. E5M2 is the upper
//! byte of an `f16`. E4M3, with its exponent one bit lower, is an `f16` of 1/256 of its value.

use std::ptr::copy_nonoverlapping;

use super::Reduction::{And, Min, Or, Product, Sum};
use super::element::Element;
use super::fold::FoldJob;
use super::scalar::{F16_INFINITY, Operator, Reduce, Scalar};
use super::vector::Vector;

/// E4M3 has no infinity, so it saturates at 448. E5M2 overflows as in IEEE 754.
pub(super) struct Float8<const IS_E4M3: bool>;

pub(super) type E4M3 = Float8<true>;
pub(super) type E5M2 = Float8<false>;

const E4M3_SCALE: f32 = 256.0;
/// The `f16` that stands for 448.
const E4M3_LARGEST: u16 = 0x3f00;
const SIGN: u16 = 0x8000;

impl<const IS_E4M3: bool> Element for Float8<IS_E4M3> {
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

/// Applies a reduction to each lane of a vector, with the same lane of another or with a constant.
macro_rules! lanewise {
    ($reduction:ident::<$lane:ty>($left:expr, const $right:expr)) => {
        lanewise!($reduction::<$lane>(
            $left,
            splat::<V, $lane, { 64 / size_of::<$lane>() }>($right)
        ))
    };
    ($reduction:ident::<$lane:ty>($left:expr, $right:expr)) => {
        V::combine::<$lane, Reduce<{ $reduction as u8 }>>($left, $right)
    };
}

/// The methods require a processor that has `V`'s instruction set.
impl<const IS_E4M3: bool> Float8<IS_E4M3> {
    /// Takes a float in the upper byte of each 16-bit lane.
    #[inline(always)]
    unsafe fn widen_half<V: Vector>(floats: V) -> [V; 2] {
        // SAFETY: the caller vouches that the processor has `V`'s instructions.
        unsafe {
            if !IS_E4M3 {
                return floats.widen_f16();
            }
            let sign = lanewise!(And::<u16>(floats, const SIGN));
            let magnitude = lanewise!(And::<u16>(floats, const !SIGN));
            // Only NaN, whose bits are all set, carries into the fifth bit of the exponent.
            let carried = lanewise!(Sum::<u16>(magnitude, const 0x100));
            let nan = lanewise!(And::<u16>(carried, const SIGN));
            let magnitude = lanewise!(Or::<u16>(magnitude, nan)).shift_right_u16(1);
            let [low, high] = lanewise!(Or::<u16>(magnitude, sign)).widen_f16();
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
            let mut floats = V::narrow_f16([Self::round_to_odd(low), Self::round_to_odd(high)]);
            if IS_E4M3 {
                let sign = lanewise!(And::<u16>(floats, const SIGN));
                let magnitude = lanewise!(And::<u16>(floats, const !SIGN));
                // Only NaN carries. It sets the one bit that the largest number lacks.
                let carried = lanewise!(Sum::<u16>(magnitude, const !SIGN - F16_INFINITY));
                let nan = lanewise!(And::<u16>(carried, const SIGN)).shift_right_u16(7);
                let magnitude = lanewise!(Min::<u16>(magnitude, const E4M3_LARGEST));
                let magnitude = lanewise!(Sum::<u16>(magnitude, magnitude));
                floats = lanewise!(Or::<u16>(lanewise!(Or::<u16>(magnitude, nan)), sign));
            }
            let is_odd = lanewise!(And::<u16>(floats.shift_right_u16(8), const 1));
            lanewise!(Sum::<u16>(lanewise!(Sum::<u16>(floats, is_odd)), const 0x7f))
        }
    }

    /// Scales for `f16`, and keeps 6 bits of mantissa, of which the last is set if any is lost. An
    /// `f16` holds that exactly unless it will round to zero, so going through one changes nothing.
    #[inline(always)]
    unsafe fn round_to_odd<V: Vector>(mut floats: V) -> V {
        const LOST: u32 = (1 << 17) - 1;
        // SAFETY: the caller vouches that the processor has `V`'s instructions.
        unsafe {
            if IS_E4M3 {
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

/// A vector with `lane` in every lane.
#[inline(always)]
fn splat<V: Vector, T: Scalar, const LANES: usize>(lane: T) -> V {
    const { assert!(size_of::<V>() <= size_of::<[T; LANES]>()) };
    // SAFETY: the array is long enough, and any bits are a vector.
    unsafe { std::mem::transmute_copy(&[lane; LANES]) }
}
