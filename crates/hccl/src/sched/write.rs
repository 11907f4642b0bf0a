//! Copies and fills in the host's memory.

use std::ops::Range;

#[derive(Clone, Copy)]
pub(crate) enum Bytes {
    From(*const u8),
    Repeated(u8),
    /// Rows of `width` bytes, with these gaps between them in the source and in the target.
    Rows {
        from: *const u8,
        width: usize,
        gaps: (usize, usize),
    },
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
            Bytes::Rows { from, width, gaps } => self.rows_at(from, width, gaps.0),
        }
    }

    pub fn writes(&self) -> Range<usize> {
        match self.bytes {
            Bytes::Rows { width, gaps, .. } => self.rows_at(self.into, width, gaps.1),
            _ => self.into.addr()..self.into.addr() + self.left,
        }
    }

    fn rows_at(&self, start: *const u8, width: usize, gap: usize) -> Range<usize> {
        start.addr()..start.addr() + self.left + self.left.saturating_sub(1) / width * gap
    }

    /// Does all of it, and leaves it to be done again.
    pub fn run(&self) {
        { *self }.advance(usize::MAX);
    }

    /// Does at most `budget` bytes of it, and tells how many.
    pub fn advance(&mut self, budget: usize) -> usize {
        let (before, end) = (self.left, self.left.saturating_sub(budget));
        while self.left > end {
            self.advance_in_row(self.left - end);
        }
        before - end
    }

    fn advance_in_row(&mut self, budget: usize) {
        let mut len = budget;
        // SAFETY: `Stream::write` has checked that `left` bytes at both pointers are valid and apart,
        // or a graph has taken them from checked requests. The caller of `copy_rows` vouches for
        // its rows. `left` falls as they advance, and `advance` keeps `budget` within it.
        unsafe {
            match &mut self.bytes {
                Bytes::From(source) => {
                    self.into.copy_from_nonoverlapping(*source, len);
                    *source = source.add(len);
                }
                Bytes::Repeated(byte) => self.into.write_bytes(*byte, len),
                Bytes::Rows { from, width, gaps } => {
                    let rest = (self.left - 1) % *width + 1;
                    len = len.min(rest);
                    self.into.copy_from(*from, len);
                    let gaps = if len == rest { *gaps } else { (0, 0) };
                    *from = from.wrapping_add(len).wrapping_add(gaps.0);
                    self.into = self.into.wrapping_add(gaps.1);
                }
            }
        }
        (self.into, self.left) = (self.into.wrapping_add(len), self.left - len);
    }
}
