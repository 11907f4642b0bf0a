//! A copy of the heap in ordinary memory, which a forked child inherits.

use std::ops::Range;

use super::heap::Heap;
use crate::sys::mapping::{Access, HUGE_PAGE, Mapping, copy_if_changed};

/// The unit that is compared and copied: the smallest page of any machine.
const PAGE: usize = 4096;

/// How much is written between two looks at the memory that is left. Other ranks may be forking too.
const STEP: usize = 32 << 20;

/// The start of the heap, offset for offset. An update writes only the pages that differ, so the
/// kernel's copy-on-write shares all others among the children of successive forks.
pub(super) struct Shadow {
    mapping: Mapping,
    /// From this offset on it has never been written.
    fresh_from: usize,
    /// How much of the heap had pages at the last update.
    pub committed: usize,
    /// False where `ulimit -d` refuses private memory. Then it can serve only one child.
    pub is_private: bool,
}

impl Shadow {
    /// `len` zeroes.
    pub fn new(len: usize) -> Option<Self> {
        [true, false].into_iter().find_map(|is_private| {
            let mapping = Mapping::anonymous(len, !is_private)?;
            Some(Self { mapping, fresh_from: 0, committed: 0, is_private })
        })
    }

    /// Until the next fork. Memory that is not writable does not count towards `ulimit -d`.
    pub fn put_aside(&mut self) {
        self.mapping.protect(Access::Read);
    }

    /// Readies one that was put aside, for `len` bytes.
    pub fn reopen(mut self, len: usize) -> Option<Self> {
        self.fresh_from = self.fresh_from.min(len);
        (self.mapping.resize(len) && self.mapping.protect(Access::Write)).then_some(self)
    }

    /// Makes it equal to `heap`, unless that needs more memory than `spare` says is left. The
    /// heap's holes stay holes in both.
    pub fn update(mut self, heap: &Heap, spare: impl Fn() -> usize) -> Option<Self> {
        let committed = heap.segment.committed();
        let (growth, step) = (committed.saturating_sub(self.committed), STEP.min(committed));
        let (mut offset, mut written, mut approved) = (0, 0, 0);
        let len = self.mapping.len();
        self.mapping.prefer_huge_pages(false);
        while offset < len {
            let data = heap.segment.next_data(offset).unwrap_or(len..len);
            let data = data.start.min(len)..data.end.min(len);
            // SAFETY: `lseek` finds whole pages, the line above keeps them within the mapping, and
            // `new` or `reopen` has made it writable.
            unsafe { self.mapping.zero(offset..data.start.min(self.fresh_from)) };
            offset = data.start;
            while offset < data.end {
                if written >= approved {
                    if spare() < growth.saturating_sub(written).max(step) + step {
                        return None;
                    }
                    approved = written + step;
                }
                let end = data.end.min((offset + 1).next_multiple_of(HUGE_PAGE));
                written += self.copy(heap, offset..end);
                offset = end;
            }
        }
        (self.fresh_from, self.committed) = (len, committed);
        Some(self)
    }

    /// Copies the pages of `range` that differ, and returns their bytes.
    fn copy(&mut self, heap: &Heap, range: Range<usize>) -> usize {
        static ZEROES: [u8; PAGE] = [0; PAGE];
        // A huge page takes one fault for 512. The advice is for all the mapping, since `mremap`
        // needs that in one piece.
        let is_huge = range.len() == HUGE_PAGE && range.start >= self.fresh_from;
        if is_huge {
            self.mapping.prefer_huge_pages(true);
        }
        let mut written = 0;
        for offset in range.step_by(PAGE) {
            let [from, into] =
                [&heap.mapping, &self.mapping].map(|it| it.start().wrapping_add(offset));
            let old = if offset < self.fresh_from { into } else { ZEROES.as_ptr() };
            // SAFETY: `update` keeps the page within the shadow, which is writable and no longer
            // than the heap. Other threads write only the heap's.
            written += PAGE * usize::from(unsafe { copy_if_changed(from, old, into, PAGE) });
        }
        if is_huge {
            self.mapping.prefer_huge_pages(false);
        }
        written
    }

    /// Moves it to `place`, which is as long, and tells whether that worked.
    pub fn install(self, place: &mut Mapping) -> bool {
        let mapping = std::mem::ManuallyDrop::new(self.mapping);
        (self.is_private || mapping.keep_from_children())
            && mapping.len() == place.len()
            // SAFETY: `mapping` owns that many bytes, and is neither used again nor dropped.
            && unsafe { place.take_pages(mapping.start()) }
    }
}
