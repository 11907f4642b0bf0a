//! How each type in memory is accumulated in registers.

use super::scalar::{Operator, Scalar};
use super::vector::Vector;

/// A type that can be reduced. The methods require a processor that has `V`'s instruction set.
pub(super) trait Element {
    /// The running result for one vector of elements.
    type Total<V: Vector>: Copy;

    /// Whether it is converted on the way in and out.
    const IS_WIDENED: bool = false;

    /// Whether a loop takes a block of vectors at a time. A total of many fills the registers alone,
    /// and unrolling would only multiply its code.
    const IS_UNROLLED: bool = true;

    unsafe fn widen<V: Vector>(vector: V) -> Self::Total<V>;

    unsafe fn combine<V: Vector, O: Operator>(total: &mut Self::Total<V>, next: V);

    fn divide<V: Vector>(total: &mut Self::Total<V>, ranks: u32);

    /// Back to the type in memory, with NaNs canonical.
    unsafe fn narrow<V: Vector>(total: Self::Total<V>) -> V;
}

impl<T: Scalar> Element for T {
    type Total<V: Vector> = V;

    #[inline(always)]
    unsafe fn widen<V: Vector>(vector: V) -> V {
        vector
    }

    #[inline(always)]
    unsafe fn combine<V: Vector, O: Operator>(total: &mut V, next: V) {
        // SAFETY: the caller vouches that the processor has `V`'s instructions.
        *total = unsafe { total.combine::<T, O>(next) };
    }

    #[inline(always)]
    fn divide<V: Vector>(total: &mut V, ranks: u32) {
        <T as Scalar>::divide(total.lanes(), ranks);
    }

    #[inline(always)]
    unsafe fn narrow<V: Vector>(total: V) -> V {
        // SAFETY: the caller vouches that the processor has `V`'s instructions.
        unsafe { total.canonical::<T>() }
    }
}

/// A 16-bit float, accumulated in `f32` so that it is rounded only once.
pub(super) struct Half<const BFLOAT: bool>;

pub(super) type F16 = Half<false>;
pub(super) type Bf16 = Half<true>;

impl<const BFLOAT: bool> Element for Half<BFLOAT> {
    type Total<V: Vector> = [V; 2];

    const IS_WIDENED: bool = true;

    #[inline(always)]
    unsafe fn widen<V: Vector>(vector: V) -> [V; 2] {
        // SAFETY: the caller vouches that the processor has `V`'s instructions.
        unsafe { if BFLOAT { vector.widen_bf16() } else { vector.widen_f16() } }
    }

    #[inline(always)]
    unsafe fn combine<V: Vector, O: Operator>(total: &mut [V; 2], next: V) {
        // SAFETY: the caller vouches that the processor has `V`'s instructions.
        unsafe {
            let next = Self::widen(next);
            *total = [total[0].combine::<f32, O>(next[0]), total[1].combine::<f32, O>(next[1])];
        }
    }

    #[inline(always)]
    fn divide<V: Vector>(total: &mut [V; 2], ranks: u32) {
        <f32 as Element>::divide(&mut total[0], ranks);
        <f32 as Element>::divide(&mut total[1], ranks);
    }

    #[inline(always)]
    unsafe fn narrow<V: Vector>(total: [V; 2]) -> V {
        // SAFETY: the caller vouches that the processor has `V`'s instructions.
        unsafe { if BFLOAT { V::narrow_bf16(total) } else { V::narrow_f16(total) } }
    }
}
