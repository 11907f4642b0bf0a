//! What the loops need from an instruction set.

use std::slice;

use super::copy::CopyJob;
use super::element::Element;
use super::fold::FoldJob;
use super::scalar::{Operator, Scalar};
use super::walk::BLOCK;

/// One register of an instruction set, as untyped bits.
///
/// Every unsafe method requires a processor that has the instruction set, and pointers that are
/// valid for the bytes it accesses. Pointers need no alignment unless the method says so.
///
/// # Safety
/// The type has no padding, every bit pattern is a value, and it is aligned to at least 8 bytes.
pub(super) unsafe trait Vector: Copy {
    /// Whether this processor has the instruction set.
    fn is_available() -> bool;

    /// Runs [`FoldJob::run`], compiled for this instruction set.
    unsafe extern "C" fn fold<E: Element, O: Operator>(job: &FoldJob);

    /// Runs [`Float8::convert`](super::float8::Float8::convert), compiled for this instruction set.
    unsafe extern "C" fn convert<const IS_E4M3: bool, const WIDENS: bool>(job: &FoldJob);

    /// Runs [`Job::run`](super::compression::Job::run), compiled for this instruction set.
    unsafe extern "C" fn compress(job: &super::compression::Job);

    /// Runs [`CopyJob::run`], compiled for this instruction set.
    unsafe fn copy(job: CopyJob);

    /// Loads `bytes` bytes, at least one and less than a vector. Each whole element lands in some
    /// lane, from which `store_partial` takes it; other lanes hold zeros or duplicates.
    unsafe fn load_partial(src: *const u8, bytes: usize) -> Self;

    unsafe fn store_partial(self, dst: *mut u8, bytes: usize);

    /// Stores past the cache. `dst` starts a cache line, and `fence` must follow before any other
    /// access to it.
    unsafe fn stream(block: &[Self; BLOCK], dst: *mut u8);

    /// Orders earlier `stream`s before later stores.
    unsafe fn fence();

    /// [`Scalar::combine`] on each lane.
    unsafe fn combine<T: Scalar, O: Operator>(self, other: Self) -> Self;

    /// [`Scalar::canonical`] on each lane.
    unsafe fn canonical<T: Scalar>(self) -> Self;

    /// Shifts copies of its sign into each 16-bit lane.
    unsafe fn shift_right_i16(self, bits: i32) -> Self;

    /// Puts each byte in the upper half of a 16-bit lane, in order.
    unsafe fn widen_bytes(self) -> [Self; 2];

    /// The upper half of each 16-bit lane, in order.
    unsafe fn narrow_bytes(wide: [Self; 2]) -> Self;

    /// Converts to `f32`, in order.
    unsafe fn widen_f16(self) -> [Self; 2];

    /// Rounds to nearest even, and makes NaNs canonical.
    unsafe fn narrow_f16(wide: [Self; 2]) -> Self;

    /// Converts to `f32`, in whichever lane order `narrow_bf16` undoes.
    unsafe fn widen_bf16(self) -> [Self; 2];

    /// Rounds to nearest even, and makes NaNs canonical. A NaN must show in the upper 16 bits, as
    /// any does that came from `widen_bf16` or `combine`.
    unsafe fn narrow_bf16(wide: [Self; 2]) -> Self;

    #[inline(always)]
    fn lanes<T: Scalar>(&mut self) -> &mut [T] {
        let count = size_of::<Self>() / size_of::<T>();
        // SAFETY: both types are plain bits, and the trait's contract aligns `Self` for any scalar.
        unsafe { slice::from_raw_parts_mut((&raw mut *self).cast(), count) }
    }

    /// `combine` for the cases that have no instruction of their own.
    #[inline(always)]
    fn combine_lanes<T: Scalar, O: Operator>(mut self, mut other: Self) -> Self {
        for (lane, other) in self.lanes::<T>().iter_mut().zip(other.lanes::<T>()) {
            *lane = lane.combine::<O>(*other);
        }
        self
    }
}

/// Implements the methods of [`Vector`] that run a whole job, with these target features.
macro_rules! entry_points {
    ($($features:literal)?) => {
        $(#[target_feature(enable = $features)])?
        unsafe extern "C" fn fold<E: crate::kernel::element::Element, O: Operator>(
            job: &crate::kernel::fold::FoldJob,
        ) {
            // SAFETY: `Isa::of` gives this out only if the processor has the features, and the
            // caller of `Reducer::fold` vouches for the buffers.
            unsafe { job.run::<Self, E, O>() }
        }

        $(#[target_feature(enable = $features)])?
        unsafe extern "C" fn convert<const IS_E4M3: bool, const WIDENS: bool>(
            job: &crate::kernel::fold::FoldJob,
        ) {
            // SAFETY: `Isa::of` gives this out only if the processor has the features, and the
            // caller of `Widening`'s methods vouches for the buffers.
            unsafe {
                crate::kernel::float8::Float8::<IS_E4M3, IS_E4M3>::convert::<Self, WIDENS>(job)
            }
        }

        $(#[target_feature(enable = $features)])?
        unsafe extern "C" fn compress(job: &crate::kernel::compression::Job) {
            // SAFETY: `Isa::of` gives this out only if the processor has the features, and the
            // caller of `pack` or `unpack` vouches for the buffers.
            unsafe { job.run() }
        }

        $(#[target_feature(enable = $features)])?
        unsafe fn copy(job: crate::kernel::copy::CopyJob) {
            // SAFETY: `Isa::of` gives this out only if the processor has the features, and the
            // caller of `kernel::copy` vouches for the buffers.
            unsafe { job.run::<Self>() }
        }
    };
}
pub(super) use entry_points;
