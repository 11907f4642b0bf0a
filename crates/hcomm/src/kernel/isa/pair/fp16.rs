//! Adding two vectors of `f16`s with AVX512-FP16.
//!
//! AVX512-BF16 is not used. Its conversion flushes subnormals, and with the test for those, LLVM's
//! models of Sapphire Rapids and Zen 4 make it no faster than rounding with integers.

use std::arch::asm;
use std::arch::x86_64::__mmask32;

use super::Marks;
use super::adder::{Adder, Halves};
use crate::kernel::element;
use crate::kernel::isa::avx512::Avx512;

/// The instruction keeps subnormals. An `f32` has more than twice the precision of an `f16`, so a
/// sum of two that goes through one has the same bits.
pub(in crate::kernel::isa) struct Fp16;

impl Adder for Fp16 {
    type Vector = Avx512;
    type Element = element::F16;

    // It is assembly because the intrinsics need a newer Rust than we do.
    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq")]
    unsafe fn add(a: Avx512, b: Avx512, scale: Option<f32>) -> (Avx512, Marks) {
        // The sum could overflow where the average does not.
        if scale.is_some() {
            // SAFETY: the caller has found AVX-512.
            return unsafe { Halves::<Avx512, false>::add(a, b, scale) };
        }
        let (sum, nans): (Avx512, __mmask32);
        // SAFETY: it touches no memory, and the caller has found AVX512-FP16.
        unsafe {
            asm!(
                "vaddph {sum}, {a}, {b}",
                "vcmpunordph {nans}, {sum}, {sum}",
                a = in(zmm_reg) a,
                b = in(zmm_reg) b,
                sum = lateout(zmm_reg) sum,
                nans = lateout(kreg) nans,
                options(pure, nomem, nostack),
            );
        }
        (sum, nans.into())
    }
}
