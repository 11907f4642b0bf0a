//! Asking for cache lines before they are used.

use std::arch::asm;

use super::walk::{BLOCK, CACHE_LINE};

/// How far ahead of its position a loop asks.
pub(super) const AHEAD: usize = 2048;

/// Starts taking a block's lines from the caches of the cores that last read them.
#[inline(always)]
pub(super) fn claim<V>(block: *const u8) {
    for line in lines::<V>(block) {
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
    for line in lines::<V>(block) {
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
fn lines<V>(block: *const u8) -> impl Iterator<Item = *const u8> {
    (0..size_of::<[V; BLOCK]>() / CACHE_LINE).map(move |line| block.wrapping_add(line * CACHE_LINE))
}
