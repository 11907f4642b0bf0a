//! Where a running call's blocks lie.

use std::ops::Range;

use crate::call::{Blocks, Cut, Layout};

/// Blocks of a free cut start this far apart, so that no two ranks write one cache line.
const BLOCK_ALIGNMENT: usize = 64;

/// A buffer whose blocks lie at equal distances.
#[derive(Clone, Copy, Default)]
pub(super) struct Grid {
    base: *mut u8,
    /// The distance between blocks, and the end of the last.
    unit: usize,
    end: usize,
}

// SAFETY: whoever made the call keeps the memory valid until it ends, on whichever thread.
unsafe impl Send for Grid {}

impl Grid {
    /// `None` for an uneven cut.
    #[inline(always)]
    pub fn of(layout: &Layout<'_>, blocks: usize) -> Option<Self> {
        let (unit, end) = match layout.cut {
            Cut::Free { bytes } if blocks == 1 => (bytes, bytes),
            Cut::Free { bytes } => {
                (bytes.div_ceil(blocks).next_multiple_of(BLOCK_ALIGNMENT), bytes)
            }
            Cut::Equal { block } => (block, block * blocks),
            Cut::Uneven { .. } => return None,
        };
        Some(Self { base: layout.base, unit, end })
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
        let offset = index * self.unit;
        (self.base.wrapping_add(offset), self.unit.min(self.end.saturating_sub(offset)))
    }
}

/// One buffer of a call, cut in any way.
#[derive(Default)]
pub(super) struct Region {
    /// With a table, it gives only the base and the lengths.
    pub grid: Grid,
    table: Vec<Range<usize>>,
}

impl Region {
    #[inline(always)]
    pub fn bind(&mut self, layout: &Layout<'_>, blocks: usize) {
        self.table.clear();
        self.grid = match layout.cut {
            Cut::Uneven { blocks, size } => self.bind_table(layout.base, blocks, size),
            _ => Grid::of(layout, blocks).unwrap_or_default(),
        };
    }

    #[inline(never)]
    fn bind_table(&mut self, base: *mut u8, blocks: Blocks<'_>, size: usize) -> Grid {
        self.table.extend(blocks.ranges().map(|range| range.start * size..range.end * size));
        let lengths = self.table.iter().map(Range::len);
        let unit = lengths.clone().max().unwrap_or(0);
        Grid { base, unit, end: lengths.fold(0, usize::saturating_add) }
    }

    /// A block's start and length.
    #[inline(always)]
    pub fn block(&self, index: usize) -> (*mut u8, usize) {
        match self.table.get(index) {
            Some(range) => (self.grid.base.wrapping_add(range.start), range.len()),
            None => self.grid.block(index),
        }
    }
}
