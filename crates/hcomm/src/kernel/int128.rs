//! 128-bit integers, for which no instruction set has vector arithmetic.

use bytemuck::{Pod, Zeroable};

use super::Reduction;
use super::fold::FoldJob;
use super::scalar::Operator;

/// The kernel for every instruction set. It ignores the job's way to store.
pub(super) unsafe extern "C" fn fold<O: Operator>(job: &FoldJob) {
    let combine = |a: i128, b: i128| match O::REDUCTION {
        Reduction::Sum => a.wrapping_add(b),
        Reduction::Product => a.wrapping_mul(b),
        Reduction::Min => a.min(b),
        Reduction::Max => a.max(b),
        _ => unreachable!("averages are widened, and bits are folded as bytes"),
    };
    for at in (job.start..job.end).step_by(size_of::<i128>()) {
        // SAFETY: `Reducer::fold`'s caller vouches for every buffer up to `end`. An element of the
        // output is written only after that of each input, which it may be, has been read.
        unsafe {
            let terms = job.inputs.iter().map(|it| it.add(at).cast::<i128>().read_unaligned());
            job.out.add(at).cast::<i128>().write_unaligned(terms.reduce(combine).unwrap_or(0));
        }
    }
}

/// The two halves of a number, each with room for the sum of many.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Halves {
    low: i128,
    high: i128,
}

const LOW: i128 = u64::MAX as i128;

impl Halves {
    pub fn of(number: i128) -> Self {
        Self { low: number & LOW, high: number >> 64 }
    }

    /// Long division, truncated toward zero. Only a peer's damaged bytes can wrap.
    pub fn divided_by(self, ranks: i128) -> i128 {
        let high = self.high.wrapping_add(self.low >> 64);
        let low = high.rem_euclid(ranks) << 64 | self.low & LOW;
        let floor = (high.div_euclid(ranks) << 64) | (low / ranks);
        floor + i128::from(floor < 0 && low % ranks != 0)
    }
}
