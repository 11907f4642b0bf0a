//! Adding two vectors of floats, and the loop that does so block by block.

use std::marker::PhantomData;

use super::{Marks, PairLoop, PairVector};
use crate::kernel::Store;
use crate::kernel::element::{self, Element};
use crate::kernel::fold::FoldJob;
use crate::kernel::lanewise::lanewise;
use crate::kernel::prefetch::{AHEAD, claim, fetch};
use crate::kernel::vector::Vector;
use crate::kernel::walk::{BLOCK, blocks};

/// A way to add two vectors of one type.
pub(in crate::kernel::isa) trait Adder {
    type Vector: PairVector;
    type Element: Element;

    /// The bits that the general loop makes of `(a + b) * scale`, unless an element is marked.
    ///
    /// # Safety
    /// The processor has this adder's instructions.
    unsafe fn add(a: Self::Vector, b: Self::Vector, scale: Option<f32>) -> (Self::Vector, Marks);
}

impl<A: Adder> PairLoop for A {
    type Vector = A::Vector;
    type Element = A::Element;

    #[inline(always)]
    unsafe fn run(job: &FoldJob, [a, b]: [*const u8; 2], scale: Option<f32>) -> usize {
        let &FoldJob { out, start, end, store, .. } = job;
        let fetches = A::Element::IS_WIDENED || store != Store::Cached;
        let (blocks, mut stop) = blocks::<A::Vector>(start, end);
        // SAFETY: each block ends by `end`, and is read whole before it is written to `out`, which
        // may be an input. Blocks are whole cache lines, so streaming stays aligned. It is fenced.
        unsafe {
            for at in blocks {
                if fetches && at + AHEAD < end {
                    if store == Store::Prefetched {
                        claim::<A::Vector>(out.add(at + AHEAD));
                    }
                    fetch::<A::Vector>(a.add(at + AHEAD));
                    fetch::<A::Vector>(b.add(at + AHEAD));
                }
                let (a, b) = (a.add(at).cast::<A::Vector>(), b.add(at).cast::<A::Vector>());
                let (mut sums, mut marks) = ([a.read_unaligned(); BLOCK], 0);
                for (i, sum) in sums.iter_mut().enumerate() {
                    let added = A::add(a.add(i).read_unaligned(), b.add(i).read_unaligned(), scale);
                    (*sum, marks) = (added.0, marks | added.1);
                }
                if marks != 0 {
                    stop = at;
                    break;
                }
                match store {
                    Store::Cached | Store::Prefetched => {
                        out.add(at).cast::<[A::Vector; BLOCK]>().write_unaligned(sums)
                    }
                    Store::Streaming => A::Vector::stream(&sums, out.add(at)),
                }
            }
            if store == Store::Streaming {
                A::Vector::fence();
            }
        }
        stop
    }
}

/// `(a + b) * scale` in `f32`.
#[inline(always)]
unsafe fn sum<V: Vector>(a: V, b: V, scale: Option<f32>) -> V {
    // SAFETY: the caller vouches that the processor has `V`'s instructions.
    unsafe {
        let sum = lanewise!(Sum::<f32>(a, b));
        match scale {
            Some(scale) => lanewise!(Product::<f32>(sum, const scale)),
            None => sum,
        }
    }
}

/// Adds `f32`s.
pub(super) struct Singles<V>(PhantomData<V>);

impl<V: PairVector> Adder for Singles<V> {
    type Vector = V;
    type Element = f32;

    #[inline(always)]
    unsafe fn add(a: V, b: V, scale: Option<f32>) -> (V, Marks) {
        // SAFETY: the caller vouches that the processor has `V`'s instructions.
        unsafe { (sum(a, b, scale).canonical::<f32>(), 0) }
    }
}

/// Adds 16-bit floats in `f32`.
pub(in crate::kernel::isa) struct Halves<V, const BFLOAT: bool>(PhantomData<V>);

impl<V: PairVector, const BFLOAT: bool> Adder for Halves<V, BFLOAT> {
    type Vector = V;
    type Element = element::Half<BFLOAT>;

    #[inline(always)]
    unsafe fn add(a: V, b: V, scale: Option<f32>) -> (V, Marks) {
        // SAFETY: the caller vouches that the processor has `V`'s instructions.
        unsafe {
            let (a, b) = (element::Half::<BFLOAT>::widen(a), element::Half::<BFLOAT>::widen(b));
            let totals = [sum(a[0], b[0], scale), sum(a[1], b[1], scale)];
            let rounded = if BFLOAT { V::round_bf16(totals) } else { V::round_f16(totals) };
            (rounded, V::mark_nans(totals))
        }
    }
}
