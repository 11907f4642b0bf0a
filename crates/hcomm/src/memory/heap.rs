//! The process's shareable memory, which peers read in place.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};

use rustix::process::{Resource, getrlimit};

use super::free_list::FreeList;
use super::mapping::{Access, HUGE_PAGE, Mapping, Segment};
use super::pins::{Keys, PIN_FROM, Pin, Pins};
use crate::error::{Error, Result};
use crate::fork::{self, Maker, PerProcess};

/// Two cache lines, which processors fetch together.
const ALIGNMENT: usize = 128;

/// One sparse segment, mapped whole and for good, so that an address is found by subtraction.
pub(crate) struct Heap {
    pub segment: Segment,
    mapping: Mapping,
    maker: Maker,
    space: Mutex<Space>,
    pins: Mutex<Pins>,
    /// Ranges of the segment that are mapped a second time, by address, and whether any ever was.
    aliases: RwLock<BTreeMap<usize, Range<usize>>>,
    has_aliases: AtomicBool,
}

struct Space {
    free: FreeList,
    /// How much more the machine could hold, were it otherwise empty.
    allowance: usize,
}

impl Heap {
    /// This process's heap.
    pub fn get() -> Result<&'static Self> {
        static HEAP: PerProcess<Mutex<Option<&Heap>>> = PerProcess::new(Mutex::default);
        let mut current = HEAP.lock().unwrap_or_else(PoisonError::into_inner);
        match *current {
            Some(heap) => Ok(heap),
            None => Ok(current.insert(Box::leak(Box::new(Self::new()?)))),
        }
    }

    fn new() -> Result<Self> {
        let system = rustix::system::sysinfo();
        let allowance = (system.totalram + system.totalswap) as usize * system.mem_unit as usize;
        let address_space = getrlimit(Resource::As).current.map_or(usize::MAX, |n| n as usize);
        // Twice the memory leaves room for fragments.
        let len = (2 * allowance).min(address_space / 4).next_multiple_of(HUGE_PAGE);
        let segment = Segment::new("hccl-heap", len)?;
        let mapping = segment.map(0, segment.len(), Access::Write)?;
        let start = mapping.start().expose_provenance();
        fork::copy_on_write(start..start + segment.len(), segment.as_fd());
        let mut free = FreeList::default();
        free.give(0..segment.len());
        let space = Mutex::new(Space { free, allowance });
        let (pins, aliases, has_aliases) = Default::default();
        Ok(Self { segment, mapping, maker: Maker::default(), space, pins, aliases, has_aliases })
    }

    /// Where `len` bytes at `address` lie in the segment, if they do.
    #[inline]
    pub fn locate(&self, address: *const u8, len: usize) -> Option<usize> {
        let offset = address.addr().wrapping_sub(self.mapping.start().addr());
        if offset.saturating_add(len) <= self.segment.len() {
            return Some(offset);
        }
        self.has_aliases.load(Ordering::Relaxed).then(|| self.locate_alias(address.addr(), len))?
    }

    /// The address at which `owner` has registered these bytes, and its keys. On first use, `make`
    /// registers the whole allocation, if that is large.
    pub fn pin(
        &self,
        address: *const u8,
        len: usize,
        owner: usize,
        make: impl FnOnce(*mut u8, usize) -> Option<Box<dyn Pin>>,
    ) -> Option<(*mut u8, Keys)> {
        let at = |offset| self.mapping.start().wrapping_add(offset);
        let offset = self.locate(address, len)?;
        let make = |whole: Range<usize>| make(at(whole.start), whole.len());
        Some((at(offset), self.pins().get(offset..offset + len, owner, make)?))
    }

    /// Drops all of `owner`'s registrations.
    pub fn unpin(&self, owner: usize) {
        if self.maker.is_this_process() {
            self.pins().forget_owner(owner);
        }
    }

    fn pins(&self) -> MutexGuard<'_, Pins> {
        self.pins.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn locate_alias(&self, address: usize, len: usize) -> Option<usize> {
        let aliases = self.aliases.read().unwrap_or_else(PoisonError::into_inner);
        let (start, range) = aliases.range(..=address).next_back()?;
        let offset = range.start + (address - start);
        (offset.checked_add(len)? <= range.end).then_some(offset)
    }
}

/// Bytes, zero at first, that peers can read without a copy.
pub struct Allocation {
    heap: &'static Heap,
    range: Range<usize>,
}

impl Allocation {
    /// Allocates at least `len` bytes, aligned for any element type.
    pub fn new(len: usize) -> Result<Self> {
        let heap = Heap::get()?;
        let align = if len >= HUGE_PAGE { HUGE_PAGE } else { ALIGNMENT };
        let range = len.max(1).checked_next_multiple_of(align).and_then(|padded| {
            let mut space = heap.space.lock().unwrap_or_else(PoisonError::into_inner);
            let left = space.allowance.checked_sub(padded)?;
            let start = space.free.take(padded, align)?;
            space.allowance = left;
            Some(start..start + padded)
        });
        let range = range.ok_or(Error::OutOfMemory(len))?;
        if align == HUGE_PAGE {
            // SAFETY: the free list has just given this aligned range to us alone.
            unsafe { heap.mapping.prefer_huge_pages(range.start, range.len()) };
        }
        if range.len() >= PIN_FROM {
            heap.pins().add(&range);
        }
        Ok(Self { heap, range })
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.heap.mapping.start().wrapping_add(self.range.start)
    }

    pub(super) fn padded_len(&self) -> usize {
        self.range.len()
    }

    /// Maps the first `len` bytes, whole huge pages, at `address` too.
    ///
    /// # Safety
    /// The addresses are the caller's to replace. It calls [`forget_alias`](Self::forget_alias)
    /// before it uses them for anything else, and before this allocation is dropped.
    pub(super) unsafe fn alias(&self, address: *mut u8, len: usize) -> Result<()> {
        let Self { heap, range: Range { start, .. } } = *self;
        // SAFETY: the caller's.
        unsafe { heap.segment.map_over(address, start, len, Access::Write)? };
        let mut aliases = heap.aliases.write().unwrap_or_else(PoisonError::into_inner);
        aliases.insert(address.addr(), start..start + len);
        heap.has_aliases.store(true, Ordering::Relaxed);
        Ok(())
    }

    pub(super) fn forget_alias(&self, address: *mut u8) {
        self.heap.aliases.write().unwrap_or_else(PoisonError::into_inner).remove(&address.addr());
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if !self.heap.maker.is_this_process() {
            return;
        }
        if self.range.len() >= PIN_FROM {
            self.heap.pins().remove(&self.range);
        }
        let mut space = self.heap.space.lock().unwrap_or_else(PoisonError::into_inner);
        space.allowance += self.range.len();
        let free = space.free.give(self.range.clone());
        // Only pages that no neighbour shares, and under the lock, before anyone takes them again.
        let page = rustix::param::page_size();
        let start = free.start.next_multiple_of(page).max(self.range.start / page * page);
        let end = (free.end / page * page).min(self.range.end.next_multiple_of(page));
        let mut stale = [self.range.clone(), 0..0];
        if start < end && self.heap.segment.discard(start, end - start) {
            stale = [self.range.start..start, end..self.range.end];
        }
        for edge in stale {
            // SAFETY: the edge is part of this allocation, and the lock keeps it from others.
            unsafe { self.heap.mapping.start().add(edge.start).write_bytes(0, edge.len()) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freeing_spares_the_neighbours_in_the_same_page() {
        let mut blocks: Vec<_> = (0..64).map(|_| Allocation::new(3000).unwrap()).collect();
        for block in &blocks {
            // SAFETY: the allocation is ours and this long.
            unsafe { block.as_ptr().write_bytes(9, 3000) };
        }
        let mut index = 0;
        blocks.retain(|_| (index += 1, index % 4 == 0).1);
        for block in &blocks {
            // SAFETY: as above.
            assert_eq!(unsafe { std::slice::from_raw_parts(block.as_ptr(), 3000) }, [9; 3000]);
        }
    }

    #[test]
    fn memory_is_zero_however_it_was_used_before() {
        let _neighbour = Allocation::new(1).unwrap();
        for len in [1, 1, 5000, 5000, 100, 3 << 20, 3 << 20] {
            let block = Allocation::new(len).unwrap();
            // SAFETY: the allocation is ours and this long.
            let bytes = unsafe { std::slice::from_raw_parts_mut(block.as_ptr(), len) };
            assert!(bytes.iter().all(|&byte| byte == 0));
            bytes.fill(1);
        }
    }

    #[test]
    fn more_than_the_machine_has_is_refused() {
        for len in [1 << 50, usize::MAX] {
            assert!(
                matches!(*Allocation::new(len).err().unwrap(), Error::OutOfMemory(n) if n == len)
            );
        }
    }
}
