//! Copies and fills in the host's memory.

use std::ops::Range;

#[derive(Clone, Copy)]
pub(crate) enum Bytes {
    From(*const u8),
    Repeated(u8),
}

/// Copies or fills memory, a part at a time.
#[derive(Clone, Copy)]
pub(crate) struct Write {
    pub into: *mut u8,
    pub bytes: Bytes,
    pub left: usize,
}

// SAFETY: it only holds addresses. The stream that queues it claims its buffers until it ends, and
// the caller of `copy_raw` or `fill_raw` keeps raw memory valid, for whichever thread runs it.
unsafe impl Send for Write {}
// SAFETY: only a graph shares one, and only the holder of its runner runs that.
unsafe impl Sync for Write {}

impl Write {
    pub fn copy(from: *const u8, into: *mut u8, len: usize) -> Self {
        Self { into, bytes: Bytes::From(from), left: len }
    }

    pub fn reads(&self) -> Range<usize> {
        match self.bytes {
            Bytes::From(source) => source.addr()..source.addr() + self.left,
            Bytes::Repeated(_) => 0..0,
        }
    }

    pub fn writes(&self) -> Range<usize> {
        self.into.addr()..self.into.addr() + self.left
    }

    /// Does all of it, and leaves it to be done again.
    pub fn run(&self) {
        { *self }.advance(usize::MAX);
    }

    /// Does at most `budget` bytes of it, and tells how many.
    pub fn advance(&mut self, budget: usize) -> usize {
        let len = self.left.min(budget);
        self.left -= len;
        // SAFETY: `Stream::write` has checked that `left` bytes at both pointers are valid and apart,
        // or a graph has taken them from checked requests. `left` falls as they advance.
        unsafe {
            match &mut self.bytes {
                Bytes::From(source) => {
                    self.into.copy_from_nonoverlapping(*source, len);
                    *source = source.add(len);
                }
                Bytes::Repeated(byte) => self.into.write_bytes(*byte, len),
            }
            self.into = self.into.add(len);
        }
        len
    }
}
