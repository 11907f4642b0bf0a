//! Copies between memory that other cores use too.
//!
//! Long ones do not go to `memcpy`: on Zen 3 it runs ten times slower when the target lies a few
//! bytes further into its page than the source, as `malloc`'s memory does beside ours.

use std::arch::asm;
use std::ptr;

use super::Store;
use super::isa::Isa;
use super::vector::Vector;
use super::walk::{BLOCK, CACHE_LINE, blocks, unaligned_head};

/// How far ahead of its stores a cached copy asks for its target's lines.
const CLAIM_AHEAD: usize = 2048;

/// Copies `bytes` bytes from `src` to `dst`.
///
/// # Safety
/// Unless `bytes` is zero, `src` is readable and `dst` is writable for that many bytes, at any
/// alignment, and they do not overlap.
#[inline]
pub unsafe fn copy(dst: *mut u8, src: *const u8, bytes: usize, store: Store) {
    // SAFETY: the caller vouches for the buffers.
    unsafe {
        match unaligned_head(dst, bytes) {
            Some(_) => Isa::best().copy(CopyJob { dst, src, bytes, store }),
            None => ptr::copy_nonoverlapping(src, dst, bytes),
        }
    }
}

/// The arguments of [`copy`], whose safety contract its method shares.
#[derive(Clone, Copy)]
pub(super) struct CopyJob {
    pub dst: *mut u8,
    pub src: *const u8,
    pub bytes: usize,
    pub store: Store,
}

impl CopyJob {
    /// Also requires a processor that has `V`'s instruction set.
    #[inline(always)]
    pub unsafe fn run<V: Vector>(self) {
        let Self { dst, src, bytes, store } = self;
        let head = unaligned_head(dst, bytes).unwrap_or(bytes);
        let (blocks, tail) = blocks::<V>(head, bytes);
        // SAFETY: each step stays below `bytes`. The head ends where a cache line of `dst` begins
        // and blocks are whole lines, so streaming is aligned, and it is fenced.
        unsafe {
            ptr::copy_nonoverlapping(src, dst, head);
            let load = |at| src.add(at).cast::<[V; BLOCK]>().read_unaligned();
            match store {
                Store::Cached => {
                    for at in blocks {
                        // Not past the end, where a peer may be reading.
                        if at + CLAIM_AHEAD < tail {
                            for line in (0..size_of::<[V; BLOCK]>()).step_by(CACHE_LINE) {
                                claim(dst.add(at + CLAIM_AHEAD + line));
                            }
                        }
                        dst.add(at).cast::<[V; BLOCK]>().write_unaligned(load(at));
                    }
                }
                Store::Streaming => {
                    for at in blocks {
                        V::stream(&load(at), dst.add(at));
                    }
                    V::fence();
                }
            }
            ptr::copy_nonoverlapping(src.add(tail), dst.add(tail), bytes - tail);
        }
    }
}

/// Starts taking a line from the caches of the cores that last read it.
#[inline(always)]
fn claim(line: *const u8) {
    // SAFETY: a prefetch changes nothing and never faults. Processors without this one ignore it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) line, options(readonly, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) line, options(readonly, nostack, preserves_flags));
    }
}
