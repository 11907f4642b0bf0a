//! Long sums and averages of two inputs of floats, which most folds are.
//!
//! These loops have no inner one over the inputs, and look for NaNs instead of making them
//! canonical. At the first element that one cannot do, it leaves the rest to the general loop.

mod adder;
mod float8;
mod fp16;

use self::adder::Singles;
pub(super) use self::adder::{Adder, Halves};
use self::float8::Bytes;
pub(super) use self::fp16::Fp16;
use crate::kernel::element::Element;
use crate::kernel::fold::{FoldJob, FoldKernel};
use crate::kernel::scalar::{Operator, Reduce};
use crate::kernel::vector::Vector;
use crate::kernel::{DataType, Reduction};

/// Not zero if an element needs the general loop. Those of several vectors are gathered, since a
/// branch for each is slower.
pub(super) type Marks = u64;

/// What these loops need beyond [`Vector`]. The methods require a processor that has the
/// instruction set.
pub(super) trait PairVector: Vector {
    /// Runs [`PairLoop::run`], compiled for this instruction set, and with a scale if it `DIVIDES`.
    unsafe fn fold_pair<L: PairLoop<Vector = Self>, const DIVIDES: bool>(
        job: &FoldJob,
        inputs: [*const u8; 2],
    ) -> usize;

    /// Marks the lanes where either `f32` is NaN.
    unsafe fn mark_nans(floats: [Self; 2]) -> Marks;

    /// Marks the bytes that have every bit set.
    unsafe fn mark_full_bytes(self) -> Marks;

    /// [`Vector::narrow_f16`], for all but NaNs.
    unsafe fn round_f16(wide: [Self; 2]) -> Self;

    /// [`Vector::narrow_bf16`], for all but NaNs.
    unsafe fn round_bf16(wide: [Self; 2]) -> Self;
}

/// Implements [`PairVector::fold_pair`] with these target features.
macro_rules! pair_entry_point {
    ($features:literal) => {
        #[target_feature(enable = $features)]
        unsafe fn fold_pair<L: super::pair::PairLoop<Vector = Self>, const DIVIDES: bool>(
            job: &crate::kernel::fold::FoldJob,
            inputs: [*const u8; 2],
        ) -> usize {
            let scale = if DIVIDES { Some(1.0 / job.divisor as f32) } else { None };
            // SAFETY: the caller vouches for the job, its inputs and `L`'s instructions.
            unsafe { L::run(job, inputs, scale) }
        }
    };
}
pub(super) use pair_entry_point;

/// A loop for one type and instruction set.
pub(super) trait PairLoop {
    type Vector: PairVector;
    type Element: Element;

    /// Does the start of the job, and returns where it stopped. If it streams, that begins a cache
    /// line. The scale is the reciprocal of a power of two up to [`LARGEST_DIVISOR`].
    ///
    /// # Safety
    /// As for [`FoldJob::run`], with the job's two inputs and a processor that has this loop's
    /// instructions.
    unsafe fn run(job: &FoldJob, inputs: [*const u8; 2], scale: Option<f32>) -> usize;
}

/// Beyond it, an `f16` could not hold every subnormal average of two 8-bit floats.
const LARGEST_DIVISOR: u32 = 128;

/// The kernel for a type and reduction, if it has one here, with this adder of `f16`s.
pub(super) fn select<F16: Adder>(data_type: DataType, reduction: Reduction) -> Option<FoldKernel> {
    match data_type {
        DataType::F32 => select_operator::<Singles<F16::Vector>>(reduction),
        DataType::Bf16 => select_operator::<Halves<F16::Vector, true>>(reduction),
        DataType::F16 => select_operator::<F16>(reduction),
        DataType::F8E4M3 => select_operator::<Bytes<F16, true>>(reduction),
        DataType::F8E5M2 => select_operator::<Bytes<F16, false>>(reduction),
        _ => None,
    }
}

fn select_operator<L: PairLoop>(reduction: Reduction) -> Option<FoldKernel> {
    match reduction {
        Reduction::Sum => Some(fold::<L, Reduce<{ Reduction::Sum as u8 }>>),
        Reduction::Average => Some(fold::<L, Reduce<{ Reduction::Average as u8 }>>),
        _ => None,
    }
}

/// Takes any job, and gives the general loop whatever `L` does not do.
unsafe extern "C" fn fold<L: PairLoop, O: Operator>(job: &FoldJob) {
    let divisor = if matches!(O::REDUCTION, Reduction::Average) { job.divisor } else { 1 };
    // SAFETY: `Isa` gives this out only if the processor has `L`'s instructions, and the caller of
    // `Reducer::fold` vouches for the buffers. What is left to stream begins a cache line.
    unsafe {
        let start = match (job.inputs, divisor) {
            (&[a, b], 1) => L::Vector::fold_pair::<L, false>(job, [a, b]),
            (&[a, b], ..=LARGEST_DIVISOR) if divisor.is_power_of_two() => {
                L::Vector::fold_pair::<L, true>(job, [a, b])
            }
            _ => job.start,
        };
        if start < job.end {
            L::Vector::fold::<L::Element, O>(&FoldJob { start, ..*job });
        }
    }
}
