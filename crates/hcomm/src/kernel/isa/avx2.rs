//! AVX2 with F16C: 32-byte vectors.

use std::arch::x86_64::*;

use super::pair::{Marks, PairVector, pair_entry_point};
use super::partial;
use crate::kernel::DataType::*;
use crate::kernel::Reduction::*;
use crate::kernel::scalar::{
    BF16_INFINITY, BF16_NAN, F16_INFINITY, F16_NAN, F32_NAN, F64_NAN, Operator, Scalar,
};
use crate::kernel::vector::{Vector, entry_points};
use crate::kernel::walk::BLOCK;

pub(super) type Avx2 = __m256i;

// SAFETY: a register is plain bits, aligned to its size.
unsafe impl Vector for Avx2 {
    fn is_available() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
    }

    entry_points!("avx2,f16c");

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn load_partial(src: *const u8, bytes: usize) -> Self {
        // SAFETY: the caller vouches for `bytes` at `src`, and both branches read within them.
        unsafe {
            if bytes >= 16 {
                _mm256_loadu2_m128i(src.add(bytes - 16).cast(), src.cast())
            } else {
                let [first, last] = partial::load(src, bytes);
                _mm256_set_epi64x(0, 0, last as i64, first as i64)
            }
        }
    }

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn store_partial(self, dst: *mut u8, bytes: usize) {
        // SAFETY: the caller vouches for `bytes` at `dst`, and both branches write within them.
        unsafe {
            if bytes >= 16 {
                _mm256_storeu2_m128i(dst.add(bytes - 16).cast(), dst.cast(), self);
            } else {
                let words = [
                    _mm256_extract_epi64::<0>(self) as u64,
                    _mm256_extract_epi64::<1>(self) as u64,
                ];
                partial::store(words, dst, bytes);
            }
        }
    }

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn stream(block: &[Self; BLOCK], dst: *mut u8) {
        for (i, &vector) in block.iter().enumerate() {
            // SAFETY: the caller gives an aligned, writable block, and fences afterwards.
            unsafe { _mm256_stream_si256(dst.cast::<Self>().add(i), vector) };
        }
    }

    #[inline(always)]
    unsafe fn fence() {
        // SAFETY: every x86-64 processor has SSE.
        unsafe { _mm_sfence() }
    }

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn combine<T: Scalar, O: Operator>(self, other: Self) -> Self {
        let (a, b) = (self, other);
        match (O::REDUCTION, T::TYPE) {
            (_, F32) => _mm256_castps_si256(combine_f32::<O>(
                _mm256_castsi256_ps(a),
                _mm256_castsi256_ps(b),
            )),
            (_, F64) => _mm256_castpd_si256(combine_f64::<O>(
                _mm256_castsi256_pd(a),
                _mm256_castsi256_pd(b),
            )),
            (Sum, I8 | U8) => _mm256_add_epi8(a, b),
            (Sum, I16 | U16) => _mm256_add_epi16(a, b),
            (Sum, I32 | U32) => _mm256_add_epi32(a, b),
            (Sum, I64 | U64) => _mm256_add_epi64(a, b),
            (Product, I16 | U16) => _mm256_mullo_epi16(a, b),
            (Product, I32 | U32) => _mm256_mullo_epi32(a, b),
            (Min, I8) => _mm256_min_epi8(a, b),
            (Min, U8) => _mm256_min_epu8(a, b),
            (Min, I16) => _mm256_min_epi16(a, b),
            (Min, U16) => _mm256_min_epu16(a, b),
            (Min, I32) => _mm256_min_epi32(a, b),
            (Min, U32) => _mm256_min_epu32(a, b),
            (Max, I8) => _mm256_max_epi8(a, b),
            (Max, U8) => _mm256_max_epu8(a, b),
            (Max, I16) => _mm256_max_epi16(a, b),
            (Max, U16) => _mm256_max_epu16(a, b),
            (Max, I32) => _mm256_max_epi32(a, b),
            (Max, U32) => _mm256_max_epu32(a, b),
            (And, _) => _mm256_and_si256(a, b),
            (Or, _) => _mm256_or_si256(a, b),
            (Xor, _) => _mm256_xor_si256(a, b),
            _ => a.combine_lanes::<T, O>(b),
        }
    }

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn canonical<T: Scalar>(self) -> Self {
        match T::TYPE {
            F32 => {
                let value = _mm256_castsi256_ps(self);
                let is_nan = _mm256_cmp_ps::<_CMP_UNORD_Q>(value, value);
                _mm256_castps_si256(_mm256_blendv_ps(value, _mm256_set1_ps(F32_NAN), is_nan))
            }
            F64 => {
                let value = _mm256_castsi256_pd(self);
                let is_nan = _mm256_cmp_pd::<_CMP_UNORD_Q>(value, value);
                _mm256_castpd_si256(_mm256_blendv_pd(value, _mm256_set1_pd(F64_NAN), is_nan))
            }
            _ => self,
        }
    }

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn shift_right_i16(self, bits: i32) -> Self {
        _mm256_sra_epi16(self, _mm_cvtsi32_si128(bits))
    }

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn widen_bytes(self) -> [Self; 2] {
        let (quarters, zeros) = (swap_middle_quarters(self), _mm256_setzero_si256());
        [_mm256_unpacklo_epi8(zeros, quarters), _mm256_unpackhi_epi8(zeros, quarters)]
    }

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn narrow_bytes([low, high]: [Self; 2]) -> Self {
        let (low, high) = (_mm256_srli_epi16::<8>(low), _mm256_srli_epi16::<8>(high));
        swap_middle_quarters(_mm256_packus_epi16(low, high))
    }

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn widen_f16(self) -> [Self; 2] {
        let low = _mm256_cvtph_ps(_mm256_castsi256_si128(self));
        let high = _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(self));
        [_mm256_castps_si256(low), _mm256_castps_si256(high)]
    }

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn narrow_f16(wide: [Self; 2]) -> Self {
        // SAFETY: the caller has found this instruction set.
        let halves = unsafe { Self::round_f16(wide) };
        _mm256_blendv_epi8(halves, splat(F16_NAN), exceeds(halves, F16_INFINITY))
    }

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn widen_bf16(self) -> [Self; 2] {
        [_mm256_slli_epi32::<16>(self), _mm256_and_si256(self, _mm256_set1_epi32(!0xffff))]
    }

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn narrow_bf16(wide: [Self; 2]) -> Self {
        // SAFETY: the caller has found this instruction set.
        let rounded = unsafe { Self::round_bf16(wide) };
        _mm256_blendv_epi8(rounded, splat(BF16_NAN), exceeds(upper_halves(wide), BF16_INFINITY))
    }
}

impl PairVector for Avx2 {
    pair_entry_point!("avx2,f16c");

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn mark_nans([a, b]: [Self; 2]) -> Marks {
        let (a, b) = (_mm256_castsi256_ps(a), _mm256_castsi256_ps(b));
        _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_UNORD_Q>(a, b)) as Marks
    }

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn mark_full_bytes(self) -> Marks {
        _mm256_movemask_epi8(_mm256_cmpeq_epi8(self, _mm256_set1_epi8(-1))) as Marks
    }

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn round_f16([low, high]: [Self; 2]) -> Self {
        let low = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_castsi256_ps(low));
        let high = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_castsi256_ps(high));
        _mm256_set_m128i(high, low)
    }

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn round_bf16([even, odd]: [Self; 2]) -> Self {
        let kept = upper_halves([even, odd]);
        let dropped = _mm256_blend_epi16::<ODD_LANES>(even, _mm256_slli_epi32::<16>(odd));
        // Round up from a half. One less is dropped from an even number, so a tie stays there.
        let dropped = _mm256_subs_epu16(dropped, _mm256_andnot_si256(kept, splat(1)));
        _mm256_add_epi16(kept, _mm256_srli_epi16::<15>(dropped))
    }
}

const ODD_LANES: i32 = 0b1010_1010;

/// The upper half of each 32-bit lane, from the two vectors in turn.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn upper_halves([even, odd]: [Avx2; 2]) -> Avx2 {
    _mm256_blend_epi16::<ODD_LANES>(_mm256_srli_epi32::<16>(even), odd)
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
fn splat(bits: u16) -> Avx2 {
    _mm256_set1_epi16(bits as i16)
}

/// Packing and unpacking work on each half of a register apart, which this makes up for.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn swap_middle_quarters(vector: Avx2) -> Avx2 {
    _mm256_permute4x64_epi64::<0b11_01_10_00>(vector)
}

/// Which 16-bit floats have a magnitude above `limit`.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn exceeds(halves: Avx2, limit: u16) -> Avx2 {
    _mm256_cmpgt_epi16(_mm256_and_si256(halves, splat(0x7fff)), splat(limit))
}

// The min and max instructions return their second operand for a NaN or for two zeros, so both
// orders are taken and their bits merged.

#[inline]
#[target_feature(enable = "avx2,f16c")]
fn combine_f32<O: Operator>(a: __m256, b: __m256) -> __m256 {
    match O::REDUCTION {
        Sum | Average => _mm256_add_ps(a, b),
        Product => _mm256_mul_ps(a, b),
        Min => _mm256_or_ps(_mm256_min_ps(a, b), _mm256_min_ps(b, a)),
        Max => {
            let max = _mm256_and_ps(_mm256_max_ps(a, b), _mm256_max_ps(b, a));
            _mm256_or_ps(max, _mm256_cmp_ps::<_CMP_UNORD_Q>(a, b))
        }
        And | Or | Xor => unreachable!("for integers"),
    }
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
fn combine_f64<O: Operator>(a: __m256d, b: __m256d) -> __m256d {
    match O::REDUCTION {
        Sum | Average => _mm256_add_pd(a, b),
        Product => _mm256_mul_pd(a, b),
        Min => _mm256_or_pd(_mm256_min_pd(a, b), _mm256_min_pd(b, a)),
        Max => {
            let max = _mm256_and_pd(_mm256_max_pd(a, b), _mm256_max_pd(b, a));
            _mm256_or_pd(max, _mm256_cmp_pd::<_CMP_UNORD_Q>(a, b))
        }
        And | Or | Xor => unreachable!("for integers"),
    }
}
