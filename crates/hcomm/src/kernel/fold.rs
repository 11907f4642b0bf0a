//! The reduction loop.
//!
//! All of it is inlined into one function per instruction set, type and operator, where that
//! instruction set is enabled. Closures would be compiled without it, so there are none.

use super::element::Element;
use super::scalar::Operator;
use super::store::CACHE_LINE;
use super::vector::{BLOCK, Vector};
use super::{Reduction, Store};

/// How far ahead of its loads a streaming fold prefetches each input.
const PREFETCH_BYTES: usize = 1024;

/// [`FoldJob::run`] for one instruction set, type and operator. The C convention lets assembly
/// call it.
pub(super) type FoldKernel = unsafe extern "C" fn(&FoldJob);

/// Folds bytes `start..end` of `inputs` into the same bytes of `out`.
#[derive(Clone, Copy)]
pub(super) struct FoldJob<'a> {
    pub out: *mut u8,
    pub inputs: &'a [*const u8],
    pub start: usize,
    pub end: usize,
    /// What an average divides by: 1 until the reduction is complete.
    pub divisor: u32,
    pub store: Store,
}

impl FoldJob<'_> {
    /// # Safety
    /// As for `Reducer::fold`. The processor has `V`'s instruction set, and if the job streams,
    /// `out + start` begins a cache line.
    #[inline(always)]
    pub unsafe fn run<V: Vector, E: Element, O: Operator>(&self) {
        let (vector, block) = (size_of::<V>(), size_of::<[V; BLOCK]>());
        let mut at = self.start;
        // SAFETY: each step stays below `end`, and reads every input before it writes the same
        // bytes of `out`, which may be one of them. Blocks are whole cache lines, so streaming
        // stays aligned, and it is fenced.
        unsafe {
            while self.end - at >= block {
                if self.store == Store::Streaming {
                    self.prefetch::<V>(at + PREFETCH_BYTES);
                }
                let result = self.fold_at::<V, E, O, BLOCK>(at, None);
                match self.store {
                    Store::Cached => self.out.add(at).cast::<[V; BLOCK]>().write_unaligned(result),
                    Store::Streaming => V::stream(&result, self.out.add(at)),
                }
                at += block;
            }
            if self.store == Store::Streaming {
                V::fence();
            }
            while self.end - at >= vector {
                let [result] = self.fold_at::<V, E, O, 1>(at, None);
                self.out.add(at).cast::<V>().write_unaligned(result);
                at += vector;
            }
            if at < self.end {
                let [result] = self.fold_at::<V, E, O, 1>(at, Some(self.end - at));
                result.store_partial(self.out.add(at), self.end - at);
            }
        }
    }

    /// Folds the `N` vectors at offset `at`, or just the `partial` bytes there.
    #[inline(always)]
    unsafe fn fold_at<V: Vector, E: Element, O: Operator, const N: usize>(
        &self,
        at: usize,
        partial: Option<usize>,
    ) -> [V; N] {
        // SAFETY: `run` keeps these bytes inside the inputs, and its caller vouches for the
        // instruction set and that there is a first input.
        unsafe {
            let (first, rest) = self.inputs.split_first().unwrap_unchecked();
            let mut vectors = [load::<V>(first.add(at), 0, partial); N];
            let mut totals = [E::widen(vectors[0]); N];
            for (i, total) in totals.iter_mut().enumerate().skip(1) {
                *total = E::widen(load(first.add(at), i, partial));
            }
            for input in rest {
                for (i, total) in totals.iter_mut().enumerate() {
                    E::combine::<V, O>(total, load(input.add(at), i, partial));
                }
            }
            for (vector, total) in vectors.iter_mut().zip(&mut totals) {
                if matches!(O::REDUCTION, Reduction::Average) && self.divisor > 1 {
                    E::divide(total, self.divisor);
                }
                *vector = E::narrow(*total);
            }
            vectors
        }
    }

    #[inline(always)]
    unsafe fn prefetch<V: Vector>(&self, at: usize) {
        for input in self.inputs {
            for line in 0..size_of::<[V; BLOCK]>() / CACHE_LINE {
                // SAFETY: the caller vouches for the instruction set, and any address will do.
                unsafe { V::prefetch(input.wrapping_add(at + line * CACHE_LINE)) };
            }
        }
    }
}

/// The vector at `index` from `src`, or just the `partial` bytes at `src`.
#[inline(always)]
unsafe fn load<V: Vector>(src: *const u8, index: usize, partial: Option<usize>) -> V {
    // SAFETY: the caller vouches for these bytes and for the instruction set.
    unsafe {
        match partial {
            Some(bytes) => V::load_partial(src, bytes),
            None => src.cast::<V>().add(index).read_unaligned(),
        }
    }
}
