//! Short names for arithmetic on the lanes of any [`Vector`].

use super::scalar::Scalar;
use super::vector::Vector;

/// Applies a reduction to each lane of a vector, with the same lane of another or with a constant.
macro_rules! lanewise {
    ($reduction:ident::<$lane:ty>($left:expr, const $right:expr)) => {
        lanewise!($reduction::<$lane>(
            $left,
            crate::kernel::lanewise::splat::<_, $lane, { 64 / size_of::<$lane>() }>($right)
        ))
    };
    ($reduction:ident::<$lane:ty>($left:expr, $right:expr)) => {
        crate::kernel::vector::Vector::combine::<
            $lane,
            crate::kernel::scalar::Reduce<{ crate::kernel::Reduction::$reduction as u8 }>,
        >($left, $right)
    };
}
pub(super) use lanewise;

/// A vector with `lane` in every lane.
#[inline(always)]
pub(super) fn splat<V: Vector, T: Scalar, const LANES: usize>(lane: T) -> V {
    const { assert!(size_of::<V>() <= size_of::<[T; LANES]>()) };
    // SAFETY: the array is long enough, and any bits are a vector.
    unsafe { std::mem::transmute_copy(&[lane; LANES]) }
}
