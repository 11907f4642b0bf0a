//! The process's shareable memory, which peers read in place.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::ptr::{self, null_mut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Mutex, OnceLock, RwLock};

use super::block_ends::{ALIGNMENT, BlockEnds};
use super::free_list::FreeList;
use super::pins::{Keys, PIN_FROM, Pin, Pins};
use super::reserved::{Page, Reserved};
use crate::error::{Error, Result, failed_to};
use crate::sys::fork::{Maker, PerProcess};
use crate::sys::limits::{self, Room};
use crate::sys::lock;
use crate::sys::mapping::{Access, HUGE_PAGE, Mapping, Segment, page_size, sparse_table};

/// The most that is allocated between two looks at the cgroup, each of which reads several files.
const UNCHECKED: usize = 16 << 20;

/// The heap that was made last, which may be a parent's.
static NEWEST: AtomicPtr<Heap> = AtomicPtr::new(null_mut());

/// One sparse segment, mapped whole and for good, so that an address is found by subtraction.
pub(crate) struct Heap {
    pub segment: Segment,
    pub(super) mapping: Mapping,
    pub(super) maker: Maker,
    /// Where each allocation ends, without its padding.
    pub(super) ends: BlockEnds,
    /// A word for each huge page, on how calls have used it since it was allocated.
    pub(super) uses: &'static [AtomicUsize],
    /// Shared to make a huge page, and exclusive for a snapshot. Before Linux 6.4, `lseek` takes a
    /// page that is being made huge for a hole.
    pub(super) collapsing: RwLock<()>,
    pub(super) reserved: Reserved,
    /// In a forked child: the snapshot's number, and the process that has it, unless all do.
    pub(super) snapshot: OnceLock<(u64, Option<Maker>)>,
    /// What the machine could hold, were it otherwise empty.
    capacity: usize,
    pub(super) space: Mutex<Space>,
    pins: Mutex<Pins>,
}

#[derive(Default)]
pub(super) struct Space {
    pub free: FreeList,
    /// The ranges that are mapped a second time, by address.
    pub aliases: BTreeMap<usize, Range<usize>>,
    /// The lengths of the blocks of peers' heaps that are mapped for users, by address.
    pub peer_blocks: BTreeMap<usize, usize>,
    /// The bytes in allocations, and how many there may be before the cgroup is asked again.
    allocated: usize,
    approved: usize,
}

impl Heap {
    /// This process's heap.
    pub fn get() -> Result<&'static Self> {
        static MAKING: PerProcess<Mutex<()>> = PerProcess::new(Mutex::default);
        let _turn = lock(&MAKING);
        if let Some(heap) = Self::existing() {
            return Ok(heap);
        }
        let heap: &Self = Box::leak(Box::new(Self::new()?));
        NEWEST.store(ptr::from_ref(heap).cast_mut(), Release);
        Ok(heap)
    }

    /// This process's heap, if it has made one.
    #[inline(always)]
    pub(super) fn existing() -> Option<&'static Self> {
        // SAFETY: only `get` sets `NEWEST`, to a heap that it has leaked.
        unsafe { NEWEST.load(Acquire).as_ref() }.filter(|heap| heap.maker.is_this_process())
    }

    fn new() -> Result<Self> {
        let capacity = limits::capacity();
        // Twice the memory leaves room for fragments.
        let len = (2 * capacity).min(limits::address_space() / 4).next_multiple_of(HUGE_PAGE);
        let segment = Segment::new("hccl-heap", len)?;
        let mut space = Space::default();
        space.free.give(0..segment.len());
        Ok(Self {
            mapping: segment.map(0, segment.len(), Access::Write)?,
            maker: Maker::default(),
            ends: BlockEnds::new(segment.len())?,
            uses: sparse_table(segment.len().div_ceil(HUGE_PAGE))?,
            collapsing: RwLock::default(),
            reserved: Reserved::default(),
            snapshot: OnceLock::new(),
            capacity,
            space: Mutex::new(space),
            pins: Mutex::default(),
            segment,
        })
    }

    /// Takes a padded range of zeroes for `len` bytes. To ask the cgroup, it may read files.
    pub(super) fn take(&self, len: usize) -> Result<Range<usize>> {
        let (mut space, mut room) = (lock(&self.space), None);
        if space.allocated.saturating_add(len) > space.approved {
            // Without the lock, which a thread that frees under the engine's may need.
            drop(space);
            room = Some(Room::in_cgroup());
            space = lock(&self.space);
        }
        if len > self.capacity - space.allocated {
            return Err(Error::OutOfMemory(len).into());
        }
        room.map_or(Ok(()), |room| self.approve(&mut space, len, room))?;
        let align = if len >= HUGE_PAGE { HUGE_PAGE } else { ALIGNMENT };
        let padded = len.max(1).next_multiple_of(align);
        let start = space.free.take(padded, align).ok_or(Error::OutOfMemory(len))?;
        space.allocated += len;
        drop(space);
        let range = start..start + padded;
        self.ends.set(range.clone(), start + len);
        if padded >= PIN_FROM {
            lock(&self.pins).add(&range);
        }
        Ok(range)
    }

    /// Linux charges a page when it is first touched, and can then only kill the process.
    fn approve(&self, space: &mut Space, len: usize, cgroup: Option<Room>) -> Result<()> {
        let room = cgroup.map_or(usize::MAX, |room| room.less(self.untouched(space)).with_swap());
        let Some(spare) = room.checked_sub(len) else {
            let reason = format!(
                "{len} bytes are needed, but the cgroup's memory limit leaves {room}; \
                 free some, or raise the container's limit"
            );
            let source = io::Error::new(io::ErrorKind::OutOfMemory, reason);
            return Err(failed_to("allocate shareable memory")(source));
        };
        space.approved = space.allocated + len + UNCHECKED.min(spare / 2);
        Ok(())
    }

    /// The bytes of allocations that the cgroup has yet to be charged for.
    pub(super) fn untouched(&self, space: &Space) -> usize {
        space.allocated.saturating_sub(self.segment.committed())
    }

    /// # Safety
    /// [`take`](Self::take) gave `range` for `len`, and nothing uses it any more.
    pub(super) unsafe fn give(&self, range: Range<usize>, len: usize) {
        if range.len() >= PIN_FROM {
            lock(&self.pins).remove(&range);
        }
        self.ends.set(range.clone(), 0);
        for page in range.start.div_ceil(HUGE_PAGE)..range.end / HUGE_PAGE {
            self.uses[page].store(0, Relaxed);
        }
        let mut space = lock(&self.space);
        space.allocated -= len;
        space.approved = space.approved.min(space.allocated + UNCHECKED);
        let free = space.free.give(range.clone());
        // Only pages that no neighbour shares, and under the lock, before anyone takes them again.
        let page = page_size();
        let start = free.start.next_multiple_of(page).max(range.start / page * page);
        let end = (free.end / page * page).min(range.end.next_multiple_of(page));
        let mut stale = [range.clone(), 0..0];
        if start < end && self.segment.discard(start, end - start) {
            stale = [range.start..start, end..range.end];
        }
        for edge in stale {
            // SAFETY: the edge is part of the caller's range, and the lock keeps it from others.
            unsafe { self.mapping.start().add(edge.start).write_bytes(0, edge.len()) };
        }
    }

    /// Maps `len` bytes from `offset`, whole huge pages, at `address` too.
    ///
    /// # Safety
    /// The addresses are the caller's to replace. It calls [`forget_alias`](Self::forget_alias)
    /// before it uses them for anything else, and before it frees those bytes.
    pub(super) unsafe fn alias(&self, address: *mut u8, offset: usize, len: usize) -> Result<()> {
        let mut space = lock(&self.space);
        // SAFETY: the caller has given up the addresses that this replaces.
        unsafe { self.segment.map_over(address, offset, len, Access::Write)? };
        space.aliases.insert(address.expose_provenance(), offset..offset + len);
        self.reserved.set(address.addr(), len, |distance| Page::Mapped(offset + distance));
        Ok(())
    }

    pub(super) fn forget_alias(&self, address: *mut u8, len: usize) {
        if self.maker.is_this_process() {
            self.reserved.set(address.addr(), len, |_| Page::Vacant);
            lock(&self.space).aliases.remove(&address.addr());
        }
    }

    /// Where `len` bytes at `address` lie in the segment, if they do.
    #[inline]
    pub fn locate(&self, address: *const u8, len: usize) -> Option<usize> {
        let offset = address.addr().wrapping_sub(self.mapping.start().addr());
        if offset.saturating_add(len) <= self.segment.len() {
            return Some(offset);
        }
        self.reserved.is_used().then(|| self.reserved.locate(address.addr(), len))?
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
        Some((at(offset), lock(&self.pins).get(offset..offset + len, owner, make)?))
    }

    /// Drops all of `owner`'s registrations.
    pub fn unpin(&self, owner: usize) {
        if self.maker.is_this_process() {
            lock(&self.pins).forget_owner(owner);
        }
    }
}

/// The bytes that are left for allocations, and the bytes that there are: the machine's, or the
/// cgroup's if it has fewer. Swap is left out. `None` if `/proc` cannot be read.
pub fn free_and_total_memory() -> Option<(usize, usize)> {
    let machine = Room::in_machine()?;
    let room = Room::in_cgroup().map_or(machine, |cgroup| cgroup.min(machine));
    let untouched = Heap::existing().map_or(0, |heap| heap.untouched(&lock(&heap.space)));
    Some((room.less(untouched).free, room.total))
}
