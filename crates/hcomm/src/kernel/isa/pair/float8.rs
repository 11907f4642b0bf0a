//! Adding two inputs of 8-bit floats as `f16`s.
//!
//! That rounds twice, which gives a sum of two the bits of rounding once, since an `f16` has more
//! than twice their precision.

use std::marker::PhantomData;

use super::adder::Adder;
use super::{PairLoop, PairVector};
use crate::kernel::float8::Float8;
use crate::kernel::fold::{FoldJob, keep_rolled};
use crate::kernel::lanewise::{lanewise, splat};
use crate::kernel::prefetch::{AHEAD, fetch};
use crate::kernel::walk::BLOCK;

/// How many vectors are widened, then added, then rounded. One loop for all three would be a chain
/// too long for the processor to overlap with the next, and a quarter slower.
const BATCH: usize = 16;

/// The loop, with this adder of `f16`s. As in the general one, its stores are ordinary.
pub(super) struct Bytes<F16, const IS_E4M3: bool>(PhantomData<F16>);

impl<V: PairVector, F16: Adder<Vector = V>, const IS_E4M3: bool> PairLoop for Bytes<F16, IS_E4M3> {
    type Vector = V;
    type Element = Float8<IS_E4M3>;

    #[inline(always)]
    unsafe fn run(job: &FoldJob, [a, b]: [*const u8; 2], scale: Option<f32>) -> usize {
        let &FoldJob { out, start: mut at, end, .. } = job;
        // The even and the odd elements of `a`, and then of their sums; and those of `b`.
        let mut halves = [[[splat::<V, u16, 32>(0); 2]; 2]; BATCH];
        // SAFETY: each batch ends by `end`, and is read whole before it is written to `out`, which
        // may be an input. The caller vouches for the processor.
        unsafe {
            while end - at >= size_of::<V>() {
                let batch = &mut halves[..BATCH.min((end - at) / size_of::<V>())];
                let mut marks = 0;
                for (i, halves) in batch.iter_mut().enumerate() {
                    keep_rolled();
                    let at = at + i * size_of::<V>();
                    if i % BLOCK == 0 && at + AHEAD < end {
                        fetch::<V>(a.add(at + AHEAD));
                        fetch::<V>(b.add(at + AHEAD));
                    }
                    let a = a.add(at).cast::<V>().read_unaligned();
                    let b = b.add(at).cast::<V>().read_unaligned();
                    *halves = [Self::split(a), Self::split(b)];
                    if IS_E4M3 {
                        // Its NaN has every bit but the sign set, and is a number as an `f16`.
                        let a = lanewise!(Or::<u8>(a, const 0x80));
                        let b = lanewise!(Or::<u8>(b, const 0x80));
                        marks |= lanewise!(Max::<u8>(a, b)).mark_full_bytes();
                    }
                }
                for [a, b] in &mut *batch {
                    let (even, odd) = (F16::add(a[0], b[0], scale), F16::add(a[1], b[1], scale));
                    *a = [even.0, odd.0];
                    if !IS_E4M3 {
                        marks |= even.1 | odd.1;
                    }
                }
                if marks != 0 {
                    break;
                }
                for [sums, _] in batch {
                    out.add(at).cast::<V>().write_unaligned(Self::join(*sums));
                    at += size_of::<V>();
                }
            }
        }
        at
    }
}

/// The methods require a processor that has `V`'s instruction set.
impl<V: PairVector, F16: Adder<Vector = V>, const IS_E4M3: bool> Bytes<F16, IS_E4M3> {
    /// The even and the odd elements as `f16`s.
    #[inline(always)]
    unsafe fn split(floats: V) -> [V; 2] {
        // SAFETY: the caller vouches for the processor.
        unsafe {
            let even = lanewise!(Product::<u16>(floats, const 0x100));
            [Float8::<IS_E4M3>::to_f16(even), Float8::<IS_E4M3>::to_f16(floats)]
        }
    }

    /// Rounds the even and the odd elements, of which none is NaN.
    #[inline(always)]
    unsafe fn join([even, odd]: [V; 2]) -> V {
        // SAFETY: the caller vouches for the processor.
        unsafe {
            let even = Float8::<IS_E4M3>::round_f16::<V, false>(even).shift_right_i16(8);
            let odd = Float8::<IS_E4M3>::round_f16::<V, false>(odd);
            let even = lanewise!(And::<u16>(even, const 0xff));
            lanewise!(Or::<u16>(even, lanewise!(And::<u16>(odd, const 0xff00))))
        }
    }
}
