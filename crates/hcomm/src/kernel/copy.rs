//! Copies between memory that other cores use too.
//!
//! Long ones do not go to `memcpy`: on Zen 3 it runs ten times slower when the target lies a few
//! bytes further into its page than the source, as `malloc`'s memory does beside ours.

use std::ptr;

use super::Store;
use super::calibration::moves_strings_fast;
use super::isa::Isa;
use super::prefetch::{AHEAD, claim, fetch};
use super::vector::Vector;
use super::walk::{BLOCK, CACHE_LINE, blocks, unaligned_head};

/// Copies `bytes` bytes from `src` to `dst`.
///
/// # Safety
/// Unless `bytes` is zero, `src` is readable and `dst` is writable for that many bytes, at any
/// alignment, and they do not overlap.
#[inline]
pub unsafe fn copy(dst: *mut u8, src: *const u8, bytes: usize, store: Store) {
    // SAFETY: the caller vouches that both have `bytes` bytes and lie apart, which each arm needs.
    unsafe {
        match unaligned_head(dst, bytes) {
            Some(_) if store == Store::Cached && moves_strings_fast() => {
                move_string(dst, src, bytes)
            }
            Some(_) => move_vectors(dst, src, bytes, store),
            None => ptr::copy_nonoverlapping(src, dst, bytes),
        }
    }
}

/// As [`copy`], with a loop of vectors.
#[inline]
pub(super) unsafe fn move_vectors(dst: *mut u8, src: *const u8, bytes: usize, store: Store) {
    let isa = if store == Store::Prefetched { Isa::light() } else { Isa::best() };
    // SAFETY: the caller vouches that both have `bytes` bytes and lie apart.
    unsafe { isa.copy(CopyJob { dst, src, bytes, store, twin: None }) }
}

/// As [`copy`], with the processor's own instruction for it, if it has one.
#[inline]
pub(super) unsafe fn move_string(dst: *mut u8, src: *const u8, bytes: usize) {
    // SAFETY: the caller vouches for the buffers, and Rust keeps the direction flag clear. Later
    // stores are ordered after all of these.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "rep movsb",
            inout("rdi") dst => _,
            inout("rsi") src => _,
            inout("rcx") bytes => _,
            options(nostack, preserves_flags),
        );
        #[cfg(not(target_arch = "x86_64"))]
        ptr::copy_nonoverlapping(src, dst, bytes);
    }
}

/// Copies to two targets in one pass, so that their stores overlap and the source is read once.
///
/// # Safety
/// As for [`copy`], for each target. They do not overlap.
pub unsafe fn copy_twice(
    [(dst, store), twin]: [(*mut u8, Store); 2],
    src: *const u8,
    bytes: usize,
) {
    // SAFETY: the caller vouches that all three have `bytes` bytes and lie apart.
    unsafe { Isa::best().copy(CopyJob { dst, src, bytes, store, twin: Some(twin) }) }
}

/// The arguments of [`copy`] or [`copy_twice`], whose safety contract its method shares.
#[derive(Clone, Copy)]
pub(super) struct CopyJob {
    pub dst: *mut u8,
    pub src: *const u8,
    pub bytes: usize,
    pub store: Store,
    pub twin: Option<(*mut u8, Store)>,
}

impl CopyJob {
    /// Also requires a processor that has `V`'s instruction set.
    #[inline(always)]
    pub unsafe fn run<V: Vector>(self) {
        let Self { dst, src, bytes, store, twin } = self;
        if let Some(twin) = twin {
            // SAFETY: the caller of `copy_twice` vouches for all three buffers, and `Isa` for `V`.
            return unsafe { run_twice::<V>([(dst, store), twin], src, bytes) };
        }
        let head = unaligned_head(dst, bytes).unwrap_or(bytes);
        let (blocks, tail) = blocks::<V>(head, bytes);
        // SAFETY: each step stays below `bytes`. The head ends where a cache line of `dst` begins
        // and blocks are whole lines, so streaming is aligned, and it is fenced.
        unsafe {
            ptr::copy_nonoverlapping(src, dst, head);
            let load = |at| src.add(at).cast::<[V; BLOCK]>().read_unaligned();
            match store {
                Store::Cached | Store::Prefetched => {
                    for at in blocks {
                        // Not past the end, where a peer may be reading.
                        if at + AHEAD < tail {
                            claim::<V>(dst.add(at + AHEAD));
                            if store == Store::Prefetched {
                                fetch::<V>(src.add(at + AHEAD));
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

/// As [`copy_twice`], on a processor that has `V`'s instruction set.
#[inline(always)]
unsafe fn run_twice<V: Vector>(mut targets: [(*mut u8, Store); 2], src: *const u8, bytes: usize) {
    // Blocks follow the lines of a target that streams. The other may only if its own fall alike.
    if targets[0].1 != Store::Streaming {
        targets.reverse();
    }
    if !targets[0].0.addr().abs_diff(targets[1].0.addr()).is_multiple_of(CACHE_LINE) {
        targets[1].1 = Store::Cached;
    }
    let head = unaligned_head(targets[0].0, bytes).unwrap_or(bytes);
    let (blocks, tail) = blocks::<V>(head, bytes);
    // SAFETY: the caller vouches for `bytes` at each pointer, and each step stays below that. The
    // lines above let a target stream only if blocks start its cache lines, and it is fenced.
    unsafe {
        for at in blocks {
            let block = src.add(at).cast::<[V; BLOCK]>().read_unaligned();
            for (dst, store) in targets {
                if store == Store::Streaming {
                    V::stream(&block, dst.add(at));
                    continue;
                }
                if at + AHEAD < tail {
                    claim::<V>(dst.add(at + AHEAD));
                }
                dst.add(at).cast::<[V; BLOCK]>().write_unaligned(block);
            }
        }
        if targets[0].1 == Store::Streaming {
            V::fence();
        }
        for (dst, _) in targets {
            ptr::copy_nonoverlapping(src, dst, head);
            ptr::copy_nonoverlapping(src.add(tail), dst.add(tail), bytes - tail);
        }
    }
}
