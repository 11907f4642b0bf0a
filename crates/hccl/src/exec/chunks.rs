//! Where a running call's blocks lie, and how they are cut into chunks.

use std::ops::Range;

use super::program::Block;
use crate::call::{Blocks, Cut, Layout, Request};

/// In the host's memory, the blocks of a free cut start this far apart, so that no two ranks write
/// one cache line.
pub(super) const CACHE_LINE: usize = 64;

/// A buffer whose blocks lie at equal distances.
#[derive(Clone, Copy, Default)]
pub(super) struct Grid {
    base: *mut u8,
    /// The distance between blocks, which none is longer than.
    pub unit: usize,
    /// The length of all blocks together.
    pub total: usize,
}

// SAFETY: it only holds an address. The maker of a `Request` keeps the memory there valid until
// the call ends, for whichever thread runs it.
unsafe impl Send for Grid {}

impl Grid {
    /// `None` for an uneven cut.
    #[inline(always)]
    pub fn of(layout: &Layout<'_>, blocks: usize, alignment: usize) -> Option<Self> {
        let (unit, total) = match layout.cut {
            Cut::Free { bytes } if blocks == 1 => (bytes, bytes),
            Cut::Free { bytes } => (bytes.div_ceil(blocks).next_multiple_of(alignment), bytes),
            Cut::Equal { block } => (block, block * blocks),
            Cut::Uneven { .. } => return None,
        };
        Some(Self { base: layout.base, unit, total })
    }

    /// A block's start and length.
    #[inline(always)]
    pub fn block(&self, index: usize) -> (*mut u8, usize) {
        let offset = index * self.unit;
        (self.base.wrapping_add(offset), self.unit.min(self.total.saturating_sub(offset)))
    }
}

/// One buffer of a call, cut in any way.
#[derive(Default)]
struct Region {
    /// With a table, it gives only the base and the lengths.
    grid: Grid,
    table: Vec<Range<usize>>,
}

impl Region {
    #[inline(always)]
    fn bind(&mut self, layout: &Layout<'_>, blocks: usize, alignment: usize) {
        self.table.clear();
        self.grid = match layout.cut {
            Cut::Uneven { blocks, size } => self.bind_table(layout.base, blocks, size),
            _ => Grid::of(layout, blocks, alignment).unwrap_or_default(),
        };
    }

    #[inline(never)]
    fn bind_table(&mut self, base: *mut u8, blocks: Blocks<'_>, size: usize) -> Grid {
        self.table.extend(blocks.ranges().map(|range| range.start * size..range.end * size));
        let lengths = self.table.iter().map(Range::len);
        let unit = lengths.clone().max().unwrap_or(0);
        Grid { base, unit, total: lengths.fold(0, usize::saturating_add) }
    }

    #[inline(always)]
    fn block(&self, index: usize) -> (*mut u8, usize) {
        match self.table.get(index) {
            Some(range) => (self.grid.base.wrapping_add(range.start), range.len()),
            None => self.grid.block(index),
        }
    }
}

/// A call's input and output. Chunk `n` is the `n`th `length` bytes of every block.
#[derive(Default)]
pub(super) struct Chunks {
    input: Region,
    output: Region,
    pub length: usize,
    pub count: usize,
}

/// One chunk's part of one block.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub start: *mut u8,
    pub len: usize,
    /// The length of the whole block.
    pub whole: usize,
}

impl Chunks {
    /// `length` is told how long the longest block is.
    #[inline(always)]
    pub fn bind(
        &mut self,
        request: &Request<'_>,
        (blocks, alignment): (usize, usize),
        length: impl FnOnce(usize) -> usize,
    ) {
        self.input.bind(&request.input, blocks, alignment);
        self.output.bind(&request.output, blocks, alignment);
        let longest = self.input.grid.unit.max(self.output.grid.unit);
        self.length = length(longest);
        self.count = if self.length >= longest { 1 } else { longest.div_ceil(self.length) };
    }

    /// Cuts a receive down to its first `bytes`, in chunks of this `length`.
    pub fn truncate(&mut self, bytes: usize, length: usize) {
        for grid in [&mut self.input.grid, &mut self.output.grid] {
            (grid.unit, grid.total) = (grid.unit.min(bytes), grid.total.min(bytes));
        }
        (self.length, self.count) = (length, bytes.div_ceil(length.max(1)).max(1));
    }

    /// The size of the larger buffer.
    pub fn bytes(&self) -> usize {
        self.input.grid.total.max(self.output.grid.total)
    }

    /// For a block of scratch, that of the input with the same number.
    #[inline(always)]
    pub fn piece(&self, block: Block, chunk: usize) -> Piece {
        let (start, whole) = match block {
            Block::Input(index) | Block::Scratch { index, .. } | Block::Packed { index, .. } => {
                self.input.block(index)
            }
            Block::Output(index) => self.output.block(index),
        };
        let done = chunk * self.length;
        let len = whole.saturating_sub(done).min(self.length);
        Piece { start: start.wrapping_add(done), len, whole }
    }
}

impl Piece {
    /// Whether its block has ended. The first chunk has even an empty block, so that ranks always
    /// compare their calls.
    #[inline(always)]
    pub fn is_past_the_end(&self, chunk: usize) -> bool {
        self.len == 0 && chunk > 0
    }
}
