//! Buffers that catch stray accesses.

use std::{ptr, slice};

use crate::kernel::walk::CACHE_LINE;

const GUARD: u8 = 0xa5;
const GUARD_BYTES: usize = 256;

/// Bytes at a chosen offset from a cache line, between guard bytes.
pub struct Guarded {
    storage: Vec<u8>,
    start: usize,
    len: usize,
}

impl Guarded {
    pub fn new(contents: &[u8], offset: usize) -> Self {
        let mut storage = vec![GUARD; contents.len() + 2 * GUARD_BYTES + CACHE_LINE];
        let start = GUARD_BYTES + offset.wrapping_sub(storage.as_ptr().addr()) % CACHE_LINE;
        storage[start..][..contents.len()].copy_from_slice(contents);
        Self { storage, start, len: contents.len() }
    }

    pub fn pointer(&mut self) -> *mut u8 {
        self.storage.as_mut_ptr().wrapping_add(self.start)
    }

    /// The contents, or `None` if a guard byte has changed.
    pub fn contents(&self) -> Option<&[u8]> {
        let (before, rest) = self.storage.split_at(self.start);
        let (contents, after) = rest.split_at(self.len);
        let intact = |guard: &[u8]| guard == &[GUARD; GUARD_BYTES + CACHE_LINE][..guard.len()];
        (intact(before) && intact(after)).then_some(contents)
    }
}

/// Zeroed memory between inaccessible pages, so that even a stray read faults.
pub struct Fenced {
    mapping: *mut u8,
}

impl Fenced {
    /// A multiple of every page size.
    pub const BYTES: usize = 64 << 10;

    pub fn new() -> Self {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: this makes a new mapping and opens its middle third.
        unsafe {
            let mapping =
                libc::mmap(ptr::null_mut(), 3 * Self::BYTES, libc::PROT_NONE, flags, -1, 0);
            assert_ne!(mapping, libc::MAP_FAILED);
            let access = libc::PROT_READ | libc::PROT_WRITE;
            assert_eq!(libc::mprotect(mapping.add(Self::BYTES), Self::BYTES, access), 0);
            Self { mapping: mapping.cast() }
        }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: `new` opened these bytes, and `self` keeps them mapped.
        unsafe { slice::from_raw_parts_mut(self.mapping.add(Self::BYTES), Self::BYTES) }
    }

    /// Where `bytes` bytes touch the lower fence, and where they touch the upper one.
    pub fn edges(&mut self, bytes: usize) -> [*mut u8; 2] {
        let start = self.bytes().as_mut_ptr();
        [start, start.wrapping_add(Self::BYTES - bytes)]
    }
}

impl Drop for Fenced {
    fn drop(&mut self) {
        // SAFETY: `new` made this mapping, and no borrow of it remains.
        unsafe { libc::munmap(self.mapping.cast(), 3 * Self::BYTES) };
    }
}
