//! Which ranges of an address space are unused.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// A best-fit allocator of ranges, which merges free neighbours.
#[derive(Default)]
pub(super) struct FreeList {
    ends: BTreeMap<usize, usize>,
    by_length: BTreeSet<(usize, usize)>,
}

impl FreeList {
    /// Takes `len` bytes that start at a multiple of `align`.
    pub fn take(&mut self, len: usize, align: usize) -> Option<usize> {
        let (free, start) = self.by_length.range((len, 0)..).find_map(|&(room, first)| {
            let start = first.next_multiple_of(align);
            (start + len <= first + room).then_some((first..first + room, start))
        })?;
        self.remove(&free);
        self.insert(free.start..start);
        self.insert(start + len..free.end);
        Some(start)
    }

    /// Frees `range`, and returns the whole free range that it is now part of.
    pub fn give(&mut self, mut range: Range<usize>) -> Range<usize> {
        if let Some((&start, &end)) = self.ends.range(..range.start).next_back()
            && end == range.start
        {
            self.remove(&(start..end));
            range.start = start;
        }
        if let Some(&end) = self.ends.get(&range.end) {
            self.remove(&(range.end..end));
            range.end = end;
        }
        self.insert(range.clone());
        range
    }

    /// Where the last taken range ends, in a space of `len` bytes.
    pub fn end_of_taken(&self, len: usize) -> usize {
        self.ends.last_key_value().filter(|&(_, &end)| end == len).map_or(len, |(&start, _)| start)
    }

    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.ends.insert(range.start, range.end);
            self.by_length.insert((range.len(), range.start));
        }
    }

    fn remove(&mut self, range: &Range<usize>) {
        self.ends.remove(&range.start);
        self.by_length.remove(&(range.len(), range.start));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn ranges_never_overlap_and_all_come_back(
            steps in prop::collection::vec((1..300_usize, 0..7_u32, any::<bool>()), 1..100),
        ) {
            let mut list = FreeList::default();
            list.give(0..4096);
            let mut taken: Vec<Range<usize>> = Vec::new();
            for (len, shift, frees) in steps {
                if frees && !taken.is_empty() {
                    list.give(taken.swap_remove(len % taken.len()));
                } else if let Some(start) = list.take(len, 1 << shift) {
                    prop_assert!(start % (1 << shift) == 0 && start + len <= 4096);
                    prop_assert!(taken.iter().all(|t| t.end <= start || start + len <= t.start));
                    taken.push(start..start + len);
                }
                let end = taken.iter().map(|range| range.end).max().unwrap_or(0);
                prop_assert_eq!(list.end_of_taken(4096), end);
            }
            for range in taken {
                list.give(range);
            }
            prop_assert_eq!(list.take(4096, 1), Some(0));
        }
    }
}
