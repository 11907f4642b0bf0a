//! Address space that users fill with allocations of their choice.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::allocation::Allocation;
use super::heap::Heap;
use super::reserved::Page;
use crate::error::Result;
use crate::sys::mapping::{HUGE_PAGE, Mapping};

/// A range of addresses, in which [`Allocation`]s can appear a second time. Peers read them there
/// in place too.
pub struct Reservation {
    heap: &'static Heap,
    space: Mapping,
    len: usize,
    /// By offset, with their lengths.
    placed: BTreeMap<usize, (usize, Arc<Allocation>)>,
}

impl Reservation {
    /// Offsets and lengths are multiples of this.
    pub const GRANULARITY: usize = HUGE_PAGE;

    /// Reserves `len` bytes, rounded up to the granularity, with no memory behind them.
    pub fn new(len: usize) -> Result<Self> {
        let len = len.clamp(1, isize::MAX as usize).next_multiple_of(Self::GRANULARITY);
        // The last page stays vacant, so that no buffer runs on into another reservation.
        let (heap, space) = (Heap::get()?, Mapping::reserve(len + HUGE_PAGE)?);
        heap.reserved.set(space.start().addr(), len + HUGE_PAGE, |_| Page::Vacant);
        Ok(Self { heap, space, len, placed: BTreeMap::new() })
    }

    /// The reserved addresses.
    pub fn addresses(&self) -> std::ops::Range<*mut u8> {
        self.space.start()..self.space.start().wrapping_add(self.len)
    }

    /// The offset and length of each place that holds an allocation, in order.
    pub fn places(&self) -> impl Iterator<Item = (usize, usize)> {
        self.placed.iter().map(|(&offset, &(len, _))| (offset, len))
    }

    /// Shows the first `len` bytes of `allocation` at `offset`. Returns `false`, having done
    /// nothing, unless that place is aligned, vacant, and within both.
    pub fn place(
        &mut self,
        offset: usize,
        len: usize,
        allocation: Arc<Allocation>,
    ) -> Result<bool> {
        let end = offset.saturating_add(len);
        let fits = (offset | len).is_multiple_of(Self::GRANULARITY)
            && (1..=allocation.range.len()).contains(&len)
            && end <= self.len
            && self.placed.range(..end).next_back().is_none_or(|(at, (n, _))| at + n <= offset);
        if fits {
            let address = self.space.start().wrapping_add(offset);
            // SAFETY: the place is vacant and ours, and `placed` keeps the allocation until it is
            // vacated again.
            unsafe { self.heap.alias(address, allocation.range.start, len)? };
            self.placed.insert(offset, (len, allocation));
        }
        Ok(fits)
    }

    /// Vacates the place that starts at `offset`, and tells whether there was one.
    pub fn vacate(&mut self, offset: usize) -> bool {
        let Some((len, _allocation)) = self.placed.remove(&offset) else { return false };
        self.heap.forget_alias(self.space.start().wrapping_add(offset), len);
        // SAFETY: `place` checked that the range is aligned and in `space`. No reference leads into
        // it, and whoever has a raw pointer promises to stop using it before vacating.
        unsafe { self.space.clear(offset, len) };
        true
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        while let Some(&offset) = self.placed.keys().next() {
            self.vacate(offset);
        }
        self.heap.reserved.set(self.space.start().addr(), self.len + HUGE_PAGE, |_| Page::Foreign);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: usize = Reservation::GRANULARITY;

    #[test]
    fn a_placed_allocation_is_the_same_memory_and_can_be_lent() {
        let (heap, allocation) = (Heap::get().unwrap(), Arc::new(Allocation::new(PAGE).unwrap()));
        let mut reservation = Reservation::new(3 * PAGE).unwrap();
        assert!(reservation.place(PAGE, PAGE, allocation.clone()).unwrap());
        let alias = reservation.addresses().start.wrapping_add(PAGE + 5);
        // SAFETY: both addresses are mapped, and no other thread has them.
        unsafe {
            alias.write_volatile(9);
            assert_eq!(allocation.as_ptr().add(5).read_volatile(), 9);
        }
        assert_eq!(heap.locate(alias, 8), heap.locate(allocation.as_ptr(), 8).map(|at| at + 5));
        assert_eq!(heap.locate(alias, PAGE), None);

        for (offset, len) in [(PAGE, PAGE), (1, PAGE), (3 * PAGE, PAGE), (0, 0), (0, 2 * PAGE)] {
            assert!(!reservation.place(offset, len, allocation.clone()).unwrap());
        }
        assert!(reservation.vacate(PAGE) && !reservation.vacate(PAGE));
        assert_eq!(heap.locate(alias, 8), None);
    }
}
