//! The reduction loop.
//!
//! All of it is inlined into one function per instruction set, type and operator, where that
//! instruction set is enabled. A closure would be compiled without it, so none touches a vector.

use std::arch::asm;

use super::element::Element;
use super::prefetch::{AHEAD, claim, fetch};
use super::scalar::Operator;
use super::vector::Vector;
use super::walk::{BLOCK, blocks};
use super::{Reduction, Store};

/// [`FoldJob::run`] for one instruction set, type and operator. The C convention lets assembly
/// call it.
pub(super) type FoldKernel = unsafe extern "C" fn(&FoldJob);

/// Folds bytes `start..end` of `inputs` into the same bytes of `out`.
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
        if !E::IS_UNROLLED {
            // SAFETY: the caller vouches for the same.
            return unsafe { self.run_rolled::<V, E, O>() };
        }
        let vector = size_of::<V>();
        let (blocks, mut at) = blocks::<V>(self.start, self.end);
        // Conversions fill the processor's window, which then holds too few loads to hide a miss.
        let fetches = E::IS_WIDENED || self.store != Store::Cached;
        // SAFETY: each step stays below `end`, and reads every input before it writes the same
        // bytes of `out`, which may be one of them. Blocks are whole cache lines, so streaming
        // stays aligned, and it is fenced.
        unsafe {
            for at in blocks {
                if fetches && at + AHEAD < self.end {
                    if self.store == Store::Prefetched {
                        claim::<V>(self.out.add(at + AHEAD));
                    }
                    for input in self.inputs {
                        keep_rolled();
                        fetch::<V>(input.add(at + AHEAD));
                    }
                }
                let result = self.fold_at::<V, E, O, BLOCK>(at, None);
                match self.store {
                    Store::Cached | Store::Prefetched => {
                        self.out.add(at).cast::<[V; BLOCK]>().write_unaligned(result)
                    }
                    Store::Streaming => V::stream(&result, self.out.add(at)),
                }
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

    /// One vector at a time, with ordinary stores.
    #[inline(always)]
    unsafe fn run_rolled<V: Vector, E: Element, O: Operator>(&self) {
        let mut at = self.start;
        // SAFETY: each step stays below `end`, and reads every input before it writes the same
        // bytes of `out`, which may be one of them.
        unsafe {
            while at < self.end {
                keep_rolled();
                let partial = (self.end - at < size_of::<V>()).then_some(self.end - at);
                let [result] = self.fold_at::<V, E, O, 1>(at, partial);
                match partial {
                    Some(bytes) => result.store_partial(self.out.add(at), bytes),
                    None => self.out.add(at).cast::<V>().write_unaligned(result),
                }
                at += size_of::<V>();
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
            if const { N > 1 } {
                for (i, total) in totals.iter_mut().enumerate().skip(1) {
                    *total = E::widen(load(first.add(at), i, partial));
                }
            }
            for input in rest {
                keep_rolled();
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
}

/// Stops the compiler from unrolling the enclosing loop. Inputs are usually few, so unrolling over
/// them only slows short folds and multiplies the code.
#[inline(always)]
pub(super) fn keep_rolled() {
    // SAFETY: there are no instructions.
    unsafe { asm!("", options(nomem, nostack, preserves_flags)) };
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
