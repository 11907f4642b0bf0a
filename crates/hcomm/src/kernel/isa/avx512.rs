//! AVX-512 (F, BW and DQ): 64-byte vectors.

use std::arch::x86_64::*;

use super::pair::{Marks, PairVector, pair_entry_point};
use crate::kernel::DataType::*;
use crate::kernel::Reduction::*;
use crate::kernel::scalar::{
    BF16_INFINITY, BF16_NAN, F16_INFINITY, F16_NAN, F32_NAN, F64_NAN, Operator, Scalar,
};
use crate::kernel::vector::{Vector, entry_points};
use crate::kernel::walk::BLOCK;

pub(super) type Avx512 = __m512i;

// SAFETY: a register is plain bits, aligned to its size.
unsafe impl Vector for Avx512 {
    fn is_available() -> bool {
        is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512dq")
    }

    entry_points!("avx512bw,avx512dq");

    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq")]
    unsafe fn load_partial(src: *const u8, bytes: usize) -> Self {
        // SAFETY: the caller vouches for `bytes` bytes, and the mask keeps all others untouched.
        unsafe { _mm512_maskz_loadu_epi8((1 << bytes) - 1, src.cast()) }
    }

    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq")]
    unsafe fn store_partial(self, dst: *mut u8, bytes: usize) {
        // SAFETY: the caller vouches for `bytes` bytes, and the mask keeps all others untouched.
        unsafe { _mm512_mask_storeu_epi8(dst.cast(), (1 << bytes) - 1, self) }
    }

    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq")]
    unsafe fn stream(block: &[Self; BLOCK], dst: *mut u8) {
        for (i, &vector) in block.iter().enumerate() {
            // SAFETY: the caller gives an aligned, writable block, and fences afterwards.
            unsafe { _mm512_stream_si512(dst.cast::<Self>().add(i), vector) };
        }
    }

    #[inline(always)]
    unsafe fn fence() {
        // SAFETY: every x86-64 processor has SSE.
        unsafe { _mm_sfence() }
    }

    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq")]
    unsafe fn combine<T: Scalar, O: Operator>(self, other: Self) -> Self {
        let (a, b) = (self, other);
        match (O::REDUCTION, T::TYPE) {
            (_, F32) => _mm512_castps_si512(combine_f32::<O>(
                _mm512_castsi512_ps(a),
                _mm512_castsi512_ps(b),
            )),
            (_, F64) => _mm512_castpd_si512(combine_f64::<O>(
                _mm512_castsi512_pd(a),
                _mm512_castsi512_pd(b),
            )),
            (Sum, I8 | U8) => _mm512_add_epi8(a, b),
            (Sum, I16 | U16) => _mm512_add_epi16(a, b),
            (Sum, I32 | U32) => _mm512_add_epi32(a, b),
            (Sum, I64 | U64) => _mm512_add_epi64(a, b),
            (Product, I16 | U16) => _mm512_mullo_epi16(a, b),
            (Product, I32 | U32) => _mm512_mullo_epi32(a, b),
            (Product, I64 | U64) => _mm512_mullo_epi64(a, b),
            (Min, I8) => _mm512_min_epi8(a, b),
            (Min, U8) => _mm512_min_epu8(a, b),
            (Min, I16) => _mm512_min_epi16(a, b),
            (Min, U16) => _mm512_min_epu16(a, b),
            (Min, I32) => _mm512_min_epi32(a, b),
            (Min, U32) => _mm512_min_epu32(a, b),
            (Min, I64) => _mm512_min_epi64(a, b),
            (Min, U64) => _mm512_min_epu64(a, b),
            (Max, I8) => _mm512_max_epi8(a, b),
            (Max, U8) => _mm512_max_epu8(a, b),
            (Max, I16) => _mm512_max_epi16(a, b),
            (Max, U16) => _mm512_max_epu16(a, b),
            (Max, I32) => _mm512_max_epi32(a, b),
            (Max, U32) => _mm512_max_epu32(a, b),
            (Max, I64) => _mm512_max_epi64(a, b),
            (Max, U64) => _mm512_max_epu64(a, b),
            (And, _) => _mm512_and_si512(a, b),
            (Or, _) => _mm512_or_si512(a, b),
            (Xor, _) => _mm512_xor_si512(a, b),
            _ => a.combine_lanes::<T, O>(b),
        }
    }

    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq")]
    unsafe fn canonical<T: Scalar>(self) -> Self {
        match T::TYPE {
            F32 => {
                let value = _mm512_castsi512_ps(self);
                let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(value, value);
                _mm512_castps_si512(_mm512_mask_mov_ps(value, is_nan, _mm512_set1_ps(F32_NAN)))
            }
            F64 => {
                let value = _mm512_castsi512_pd(self);
                let is_nan = _mm512_cmp_pd_mask::<_CMP_UNORD_Q>(value, value);
                _mm512_castpd_si512(_mm512_mask_mov_pd(value, is_nan, _mm512_set1_pd(F64_NAN)))
            }
            _ => self,
        }
    }

    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq")]
    unsafe fn shift_right_i16(self, bits: i32) -> Self {
        _mm512_sra_epi16(self, _mm_cvtsi32_si128(bits))
    }

    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq")]
    unsafe fn widen_bytes(self) -> [Self; 2] {
        let low = _mm512_cvtepu8_epi16(_mm512_castsi512_si256(self));
        let high = _mm512_cvtepu8_epi16(_mm512_extracti64x4_epi64::<1>(self));
        [_mm512_slli_epi16::<8>(low), _mm512_slli_epi16::<8>(high)]
    }

    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq")]
    unsafe fn narrow_bytes([low, high]: [Self; 2]) -> Self {
        let low = _mm512_cvtepi16_epi8(_mm512_srli_epi16::<8>(low));
        let high = _mm512_cvtepi16_epi8(_mm512_srli_epi16::<8>(high));
        _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high)
    }

    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq")]
    unsafe fn widen_f16(self) -> [Self; 2] {
        let low = _mm512_cvtph_ps(_mm512_castsi512_si256(self));
        let high = _mm512_cvtph_ps(_mm512_extracti64x4_epi64::<1>(self));
        [_mm512_castps_si512(low), _mm512_castps_si512(high)]
    }

    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq")]
    unsafe fn narrow_f16(wide: [Self; 2]) -> Self {
        // SAFETY: the caller has found this instruction set.
        let halves = unsafe { Self::round_f16(wide) };
        _mm512_mask_mov_epi16(halves, exceeds(halves, F16_INFINITY), splat(F16_NAN))
    }

    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq")]
    unsafe fn widen_bf16(self) -> [Self; 2] {
        [_mm512_slli_epi32::<16>(self), _mm512_and_si512(self, _mm512_set1_epi32(!0xffff))]
    }

    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq")]
    unsafe fn narrow_bf16(wide: [Self; 2]) -> Self {
        // SAFETY: the caller has found this instruction set.
        let rounded = unsafe { Self::round_bf16(wide) };
        _mm512_mask_mov_epi16(rounded, exceeds(upper_halves(wide), BF16_INFINITY), splat(BF16_NAN))
    }
}

impl PairVector for Avx512 {
    pair_entry_point!("avx512bw,avx512dq");

    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq")]
    unsafe fn mark_nans([a, b]: [Self; 2]) -> Marks {
        _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(_mm512_castsi512_ps(a), _mm512_castsi512_ps(b)).into()
    }

    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq")]
    unsafe fn mark_full_bytes(self) -> Marks {
        _mm512_cmpeq_epi8_mask(self, _mm512_set1_epi8(-1))
    }

    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq")]
    unsafe fn round_f16([low, high]: [Self; 2]) -> Self {
        const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
        let low = _mm512_cvtps_ph::<NEAREST>(_mm512_castsi512_ps(low));
        let high = _mm512_cvtps_ph::<NEAREST>(_mm512_castsi512_ps(high));
        _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high)
    }

    // The conversion instruction of AVX512-BF16 would flush subnormals.
    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq")]
    unsafe fn round_bf16([even, odd]: [Self; 2]) -> Self {
        let kept = upper_halves([even, odd]);
        let dropped = _mm512_mask_mov_epi16(even, ODD_LANES, _mm512_slli_epi32::<16>(odd));
        // Round up above a half, counting the last kept bit so that a tie goes to even.
        let excess = _mm512_or_si512(dropped, _mm512_and_si512(kept, splat(1)));
        let round_up = _mm512_cmpgt_epu16_mask(excess, splat(0x8000));
        _mm512_mask_add_epi16(kept, round_up, kept, splat(1))
    }
}

const ODD_LANES: __mmask32 = 0xaaaa_aaaa;

/// The upper half of each 32-bit lane, from the two vectors in turn.
#[inline]
#[target_feature(enable = "avx512bw,avx512dq")]
fn upper_halves([even, odd]: [Avx512; 2]) -> Avx512 {
    _mm512_mask_mov_epi16(_mm512_srli_epi32::<16>(even), ODD_LANES, odd)
}

#[inline]
#[target_feature(enable = "avx512bw,avx512dq")]
fn splat(bits: u16) -> Avx512 {
    _mm512_set1_epi16(bits as i16)
}

/// Which 16-bit floats have a magnitude above `limit`.
#[inline]
#[target_feature(enable = "avx512bw,avx512dq")]
fn exceeds(halves: Avx512, limit: u16) -> __mmask32 {
    _mm512_cmpgt_epu16_mask(_mm512_and_si512(halves, splat(0x7fff)), splat(limit))
}

// The min and max instructions return their second operand for a NaN or for two zeros, so both
// orders are taken and their bits merged.

#[inline]
#[target_feature(enable = "avx512bw,avx512dq")]
fn combine_f32<O: Operator>(a: __m512, b: __m512) -> __m512 {
    match O::REDUCTION {
        Sum | Average => _mm512_add_ps(a, b),
        Product => _mm512_mul_ps(a, b),
        Min => _mm512_or_ps(_mm512_min_ps(a, b), _mm512_min_ps(b, a)),
        Max => {
            let max = _mm512_and_ps(_mm512_max_ps(a, b), _mm512_max_ps(b, a));
            let has_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(a, b);
            _mm512_mask_mov_ps(max, has_nan, _mm512_set1_ps(F32_NAN))
        }
        And | Or | Xor => unreachable!("for integers"),
    }
}

#[inline]
#[target_feature(enable = "avx512bw,avx512dq")]
fn combine_f64<O: Operator>(a: __m512d, b: __m512d) -> __m512d {
    match O::REDUCTION {
        Sum | Average => _mm512_add_pd(a, b),
        Product => _mm512_mul_pd(a, b),
        Min => _mm512_or_pd(_mm512_min_pd(a, b), _mm512_min_pd(b, a)),
        Max => {
            let max = _mm512_and_pd(_mm512_max_pd(a, b), _mm512_max_pd(b, a));
            let has_nan = _mm512_cmp_pd_mask::<_CMP_UNORD_Q>(a, b);
            _mm512_mask_mov_pd(max, has_nan, _mm512_set1_pd(F64_NAN))
        }
        And | Or | Xor => unreachable!("for integers"),
    }
}
