//! Asking for cache lines before they are used.

use std::arch::asm;

use super::walk::{BLOCK, CACHE_LINE};

/// How far ahead of its position a loop asks.
pub(super) const AHEAD: usize = 2048;

/// Starts taking a block's lines from the caches of the cores that last read them.
#[inline(always)]
pub(super) fn claim<V>(block: *const u8) {
    claim_lines(block, size_of::<[V; BLOCK]>());
}

/// As [`claim`], for `bytes` from the start of a line.
#[inline(always)]
pub(crate) fn claim_lines(start: *const u8, bytes: usize) {
    for line in lines(start, bytes) {
        // SAFETY: a prefetch of any address changes nothing and never faults. Processors without
        // this one ignore it.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("prefetchw [{}]", in(reg) line, options(readonly, nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("prfm pstl1keep, [{}]", in(reg) line, options(readonly, nostack, preserves_flags));
        }
    }
}

/// Starts reading a block's lines.
#[inline(always)]
pub(super) fn fetch<V>(block: *const u8) {
    for line in lines(block, size_of::<[V; BLOCK]>()) {
        // SAFETY: a prefetch of any address changes nothing and never faults.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("prefetcht0 [{}]", in(reg) line, options(readonly, nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("prfm pldl1keep, [{}]", in(reg) line, options(readonly, nostack, preserves_flags));
        }
    }
}

#[inline(always)]
fn lines(start: *const u8, bytes: usize) -> impl Iterator<Item = *const u8> {
    (0..bytes.div_ceil(CACHE_LINE)).map(move |line| start.wrapping_add(line * CACHE_LINE))
}
