//! Where the block around any offset of the heap ends. A look-up takes no lock.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::Result;
use crate::sys::mapping::{HUGE_PAGE, sparse_table};

/// Of every block, and of its padding. Two cache lines, which processors fetch together.
pub(super) const ALIGNMENT: usize = 128;

/// The bytes that one entry of each table covers.
const SPANS: [usize; 3] = [HUGE_PAGE, 16 << 10, ALIGNMENT];

/// As in a page table, each part of a block is entered in the coarsest table that it fills an
/// entry of. So a block has few entries, whatever its size. Its start is in the finest table
/// too, since most calls are given that. All other entries are 0.
pub(super) struct BlockEnds([&'static [AtomicUsize]; 3]);

impl BlockEnds {
    /// For a heap of `len` bytes.
    pub fn new(len: usize) -> Result<Self> {
        let [coarse, middle, fine] = SPANS.map(|span| sparse_table(len.div_ceil(span)));
        Ok(Self([coarse?, middle?, fine?]))
    }

    /// Enters `end` for all of `block`, which is aligned and not empty.
    pub fn set(&self, mut block: Range<usize>, end: usize) {
        self.0[2][block.start / ALIGNMENT].store(end, Relaxed);
        let fills =
            |block: &Range<usize>, span| block.start.is_multiple_of(span) && block.len() >= span;
        while let Some(level) = SPANS.iter().position(|&span| fills(&block, span)) {
            self.0[level][block.start / SPANS[level]].store(end, Relaxed);
            block.start += SPANS[level];
        }
    }

    /// What is entered for `offset`.
    pub fn get(&self, offset: usize) -> usize {
        let entry = |level: usize| self.entry(level, offset);
        entry(0).or_else(|| entry(1)).or_else(|| entry(2)).unwrap_or(0)
    }

    /// As [`get`](Self::get) with one load, but 0 for most offsets after a block's start. `None`
    /// beyond the heap.
    #[inline(always)]
    pub fn get_at_start(&self, offset: usize) -> Option<usize> {
        Some(self.0[2].get(offset / ALIGNMENT)?.load(Relaxed))
    }

    /// Whether one block has the whole huge page around `offset`.
    pub fn fills_huge_page(&self, offset: usize) -> bool {
        self.entry(0, offset).is_some()
    }

    fn entry(&self, level: usize, offset: usize) -> Option<usize> {
        Some(self.0[level].get(offset / SPANS[level])?.load(Relaxed)).filter(|&end| end != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_found_from_all_its_offsets_and_no_others() {
        let ends = BlockEnds::new(4 * HUGE_PAGE).unwrap();
        for block in [0..128, 128..40_960, 16_256..3 * HUGE_PAGE + 16_512, 0..4 * HUGE_PAGE] {
            ends.set(block.clone(), 7);
            for offset in (0..4 * HUGE_PAGE).step_by(ALIGNMENT).flat_map(|at| [at, at + 127]) {
                assert_eq!(ends.get(offset), if block.contains(&offset) { 7 } else { 0 });
            }
            assert_eq!(ends.get_at_start(block.start), Some(7));
            ends.set(block, 0);
        }
    }
}
