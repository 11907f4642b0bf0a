//! Where a running call's blocks lie.

use std::ops::Range;

use crate::call::{Blocks, Cut, Layout};

/// Blocks of a free cut start this far apart, so that no two ranks write one cache line.
const BLOCK_ALIGNMENT: usize = 64;

/// One buffer of a call.
pub(super) struct Region {
    base: *mut u8,
    /// The distance between blocks, and the end of the last, unless there is a table.
    unit: usize,
    end: usize,
    table: Vec<Range<usize>>,
}

// SAFETY: whoever made the call keeps the memory valid until it ends, on whichever thread.
unsafe impl Send for Region {}

impl Default for Region {
    fn default() -> Self {
        Self { base: std::ptr::null_mut(), unit: 0, end: 0, table: Vec::new() }
    }
}

impl Region {
    #[inline(always)]
    pub fn bind(&mut self, layout: &Layout<'_>, blocks: usize) {
        self.base = layout.base;
        self.table.clear();
        (self.unit, self.end) = match layout.cut {
            Cut::Free { bytes } if blocks == 1 => (bytes, bytes),
            Cut::Free { bytes } => {
                (bytes.div_ceil(blocks).next_multiple_of(BLOCK_ALIGNMENT), bytes)
            }
            Cut::Equal { block } => (block, block * blocks),
            Cut::Uneven { blocks, size } => self.bind_table(blocks, size),
        };
    }

    #[inline(never)]
    fn bind_table(&mut self, blocks: Blocks<'_>, size: usize) -> (usize, usize) {
        self.table.extend(blocks.ranges().map(|range| range.start * size..range.end * size));
        let lengths = self.table.iter().map(Range::len);
        (lengths.clone().max().unwrap_or(0), lengths.fold(0, usize::saturating_add))
    }

    /// No block is longer than this.
    pub fn longest(&self) -> usize {
        self.unit
    }

    /// The length of all blocks together.
    pub fn total(&self) -> usize {
        self.end
    }

    /// A block's start and length.
    #[inline(always)]
    pub fn block(&self, index: usize) -> (*mut u8, usize) {
        let (offset, len) = match self.table.get(index) {
            Some(range) => (range.start, range.len()),
            None => (index * self.unit, self.unit.min(self.end.saturating_sub(index * self.unit))),
        };
        (self.base.wrapping_add(offset), len)
    }
}
