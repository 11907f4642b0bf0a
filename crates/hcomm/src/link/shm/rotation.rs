//! An area whose pages take turns as slots.
//!
//! A line that its last reader still has in its own cache takes longer to write than one that has
//! moved on to a shared cache. So the area is twice as large as a core's own cache.

use std::ops::Range;

use crate::wire::MAX_MESSAGE;

const PAGE: usize = 4 << 10;

pub(super) struct Rotation {
    /// Its offset among the slots.
    start: usize,
    is_taken: Box<[bool]>,
    next: usize,
    /// Whether all its pages have been used.
    pub is_warm: bool,
}

impl Rotation {
    /// A longer message empties its reader's cache by itself.
    pub const LENGTHS: Range<usize> = PAGE..MAX_MESSAGE / 2 + 1;

    /// The size that suits cores with caches of their `own` of this size.
    pub fn bytes_for(own: usize) -> usize {
        (2 * own).clamp(MAX_MESSAGE, 4 << 20).next_multiple_of(PAGE)
    }

    pub fn new(start: usize, bytes: usize) -> Self {
        Self { start, is_taken: vec![false; bytes / PAGE].into(), next: 0, is_warm: false }
    }

    /// The offset of the next pages, unless one of them has yet to be given back.
    #[inline]
    pub fn take(&mut self, len: usize) -> Option<usize> {
        let count = len.div_ceil(PAGE);
        let wraps = self.next + count > self.is_taken.len();
        let first = if wraps { 0 } else { self.next };
        (self.next, self.is_warm) = (first + count, self.is_warm || wraps);
        let pages = Some(&mut self.is_taken[first..self.next]).filter(|it| !it.contains(&true))?;
        pages.fill(true);
        Some(self.start + first * PAGE)
    }

    #[inline]
    pub fn give(&mut self, offset: usize, len: usize) {
        self.is_taken[(offset - self.start) / PAGE..][..len.div_ceil(PAGE)].fill(false);
    }
}

#[test]
fn pages_take_turns_and_those_that_are_out_are_passed_over() {
    let mut rotation = Rotation::new(100, 5 * PAGE);
    let mut take = |len| rotation.take(len).map(|offset| (offset - 100) / PAGE);
    assert_eq!([PAGE + 1, 2 * PAGE, 2 * PAGE].map(&mut take), [Some(0), Some(2), None]);
    rotation.give(100 + 2 * PAGE, 2 * PAGE);
    assert_eq!(rotation.take(3 * PAGE), Some(100 + 2 * PAGE));
    assert_eq!(rotation.take(PAGE), None);
}
