//! Copies that can write past the cache, or to two places at once.

use std::ptr;

use super::Store;
use super::isa::Isa;
use super::vector::Vector;
use super::walk::{BLOCK, blocks, unaligned_head};

/// Copies `bytes` bytes from `src` to `dst`.
///
/// # Safety
/// Unless `bytes` is zero, `src` is readable and `dst` is writable for that many bytes, at any
/// alignment, and they do not overlap.
#[inline]
pub unsafe fn copy(dst: *mut u8, src: *const u8, bytes: usize, store: Store) {
    // SAFETY: the caller vouches for the buffers.
    unsafe {
        match store {
            Store::Cached => ptr::copy_nonoverlapping(src, dst, bytes),
            Store::Streaming => CopyJob { cached: None, dst, src, bytes, store }.start(Isa::best()),
        }
    }
}

/// Reads `src` once and writes it twice: to `cached` with ordinary stores, and to `dst` as `store`
/// says.
///
/// # Safety
/// As for [`copy`], for both destinations, which do not overlap each other.
#[inline]
pub unsafe fn copy_twice(
    cached: *mut u8,
    dst: *mut u8,
    src: *const u8,
    bytes: usize,
    store: Store,
) {
    // SAFETY: the caller vouches for the buffers.
    unsafe { CopyJob { cached: Some(cached), dst, src, bytes, store }.start(Isa::best()) }
}

/// The arguments of [`copy`] or [`copy_twice`], whose safety contract all methods share.
#[derive(Clone, Copy)]
pub(super) struct CopyJob {
    pub cached: Option<*mut u8>,
    pub dst: *mut u8,
    pub src: *const u8,
    pub bytes: usize,
    pub store: Store,
}

impl CopyJob {
    #[inline]
    pub unsafe fn start(self, isa: &Isa) {
        // SAFETY: the caller vouches for the buffers.
        unsafe {
            match unaligned_head(self.dst, self.bytes) {
                Some(_) => isa.copy(self),
                None => self.copy_plainly(0, self.bytes),
            }
        }
    }

    /// Also requires a processor that has `V`'s instruction set.
    #[inline(always)]
    pub unsafe fn run<V: Vector>(self) {
        let head = unaligned_head(self.dst, self.bytes).unwrap_or(self.bytes);
        let (blocks, tail) = blocks::<V>(head, self.bytes, self.store == Store::Streaming);
        // SAFETY: each step stays below `bytes`. The head ends where a cache line of `dst` begins
        // and blocks are whole lines, so streaming is aligned, and it is fenced.
        unsafe {
            self.copy_plainly(0, head);
            for at in blocks {
                let vectors = self.src.add(at).cast::<[V; BLOCK]>().read_unaligned();
                if let Some(cached) = self.cached {
                    cached.add(at).cast::<[V; BLOCK]>().write_unaligned(vectors);
                }
                match self.store {
                    Store::Cached => self.dst.add(at).cast::<[V; BLOCK]>().write_unaligned(vectors),
                    Store::Streaming => {
                        V::stream(&vectors, self.dst.add(at));
                    }
                }
            }
            self.copy_plainly(tail, self.bytes);
            if self.store == Store::Streaming {
                V::fence();
            }
        }
    }

    /// Copies bytes `start..end`, which are too few for a second read of them to matter.
    #[inline]
    unsafe fn copy_plainly(self, start: usize, end: usize) {
        // SAFETY: callers keep the range inside the buffers.
        unsafe {
            ptr::copy_nonoverlapping(self.src.add(start), self.dst.add(start), end - start);
            if let Some(cached) = self.cached {
                ptr::copy_nonoverlapping(self.src.add(start), cached.add(start), end - start);
            }
        }
    }
}
