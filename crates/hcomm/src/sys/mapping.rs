//! Shared files in memory, and mappings of those or of nothing.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags, SeekFrom};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
pub(crate) use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::fork::Descriptor;
use crate::error::{Error, Result, failed_to};

/// Mappings start on this boundary, so that the kernel can use huge pages in them.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// A sparse file in memory. Its length is sealed, so a mapping of it never faults.
pub(crate) struct Segment {
    file: Descriptor,
    len: usize,
}

impl Segment {
    /// A segment of `len` zeroes, or as many as the file size limit allows.
    pub fn new(name: &str, len: usize) -> Result<Self> {
        let failed = failed_to("create shared memory");
        // Past the limit, `ftruncate` would raise SIGXFSZ.
        let len = getrlimit(Resource::Fsize).current.map_or(len, |most| len.min(most as usize));
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = fs::memfd_create(name, flags).map_err(&failed)?;
        fs::ftruncate(&file, len as u64).map_err(&failed)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW).map_err(&failed)?;
        Ok(Self { file: file.into(), len })
    }

    /// A peer's segment, if `file` is one.
    pub fn adopt(file: OwnedFd) -> Option<Self> {
        let sealed = fs::fcntl_get_seals(&file).ok()?.contains(SealFlags::SHRINK);
        let len = fs::fstat(&file).ok()?.st_size.try_into().ok()?;
        sealed.then(|| Self { file: file.into(), len })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Gives the pages of a range back to the system. If that works, they read as zeroes.
    pub fn discard(&self, offset: usize, len: usize) -> bool {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fs::fallocate(&self.file, punch, offset as u64, len as u64).is_ok()
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> std::io::Result<usize> {
        Ok(rustix::io::pwrite(&self.file, bytes, offset as u64)?)
    }

    /// The bytes that have pages, in memory or in swap.
    pub fn committed(&self) -> usize {
        fs::fstat(&self.file).map_or(0, |status| status.st_blocks as usize * 512)
    }

    /// The first run of pages from `offset` on. All before it is a hole, which reads as zeroes.
    pub fn next_data(&self, offset: usize) -> Option<Range<usize>> {
        let seek = |to| fs::seek(&self.file, to).map(|offset| offset as usize);
        match seek(SeekFrom::Data(offset as u64)) {
            Ok(start) => Some(start..seek(SeekFrom::Hole(start as u64)).unwrap_or(self.len)),
            Err(Errno::NXIO) => None,
            Err(_) => Some(offset..self.len),
        }
    }

    /// Maps `len` bytes from `offset`, a multiple of the page size.
    pub fn map(&self, offset: usize, len: usize, access: Access) -> Result<Mapping> {
        if len > self.len.saturating_sub(offset) {
            return Err(Error::OutOfMemory(len).into());
        }
        let place = Mapping::reserve(len)?;
        // SAFETY: nothing refers to `place` yet.
        unsafe { self.map_over(place.start(), offset, len, access)? };
        Ok(place)
    }

    /// # Safety
    /// The `len` bytes at `start` are the caller's to replace.
    pub unsafe fn map_over(
        &self,
        start: *mut u8,
        offset: usize,
        len: usize,
        access: Access,
    ) -> Result<()> {
        let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the caller has given up what `FIXED` replaces, and the advice changes no
        // contents.
        unsafe {
            mm::mmap(start.cast(), len, access.protection(), flags, &self.file, offset as u64)
                .map_err(failed_to("map shared memory"))?;
            // A core dump would fill in every hole.
            let _ = mm::madvise(start.cast(), len, Advice::LinuxDontDump);
            // A child could spoil a running call, and would keep a dead rank's memory alive.
            let _ = mm::madvise(start.cast(), len, Advice::LinuxDontFork);
        }
        Ok(())
    }
}

impl AsFd for Segment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// `count` zeroes that last for good, and take memory only where they are used. No limit on a
/// process's data counts them. A forked child must not touch them.
pub(crate) fn sparse_table(count: usize) -> Result<&'static [AtomicUsize]> {
    let len = count * size_of::<usize>();
    let mapping = Segment::new("hccl-table", len)?.map(0, len, Access::Write)?;
    let start = ManuallyDrop::new(mapping).start();
    // SAFETY: `map` gave this many page-aligned zeroes, and `ManuallyDrop` keeps them mapped. The
    // segment has been closed, so only these atomics lead to them.
    Ok(unsafe { std::slice::from_raw_parts(start.cast(), count) })
}

#[derive(Clone, Copy)]
pub(crate) enum Access {
    Read,
    Write,
}

impl Access {
    fn protection(self) -> ProtFlags {
        match self {
            Self::Read => ProtFlags::READ,
            Self::Write => ProtFlags::READ | ProtFlags::WRITE,
        }
    }
}

/// Addresses that this value owns. One of a [`Segment`] can grow without its descriptor, which
/// keeps a rank with hundreds of peers within the usual descriptor limit.
pub(crate) struct Mapping {
    start: *mut c_void,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and hands out nothing but raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: no method that takes `&self` changes a field, or gives out a reference to the memory.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Inaccessible address space that starts on a huge page.
    pub fn reserve(len: usize) -> Result<Self> {
        let len = len.next_multiple_of(page_size());
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: without `FIXED`, the kernel picks unused addresses.
        let wide =
            unsafe { mm::mmap_anonymous(null_mut(), len + HUGE_PAGE, ProtFlags::empty(), flags) }
                .map_err(failed_to("reserve address space"))?;
        let before = wide.addr().next_multiple_of(HUGE_PAGE) - wide.addr();
        let start = wide.wrapping_byte_add(before);
        drop(Self { start: wide, len: before });
        drop(Self { start: start.wrapping_byte_add(len), len: HUGE_PAGE - before });
        Ok(Self { start, len })
    }

    /// `len` zeroes that a forked child inherits: shared with it, or else copied on write.
    pub fn anonymous(len: usize, is_shared: bool) -> Option<Self> {
        let flags =
            MapFlags::NORESERVE | if is_shared { MapFlags::SHARED } else { MapFlags::PRIVATE };
        // SAFETY: without `FIXED`, the kernel picks unused addresses.
        let start =
            unsafe { mm::mmap_anonymous(null_mut(), len, Access::Write.protection(), flags) };
        Some(Self { start: start.ok()?, len })
    }

    /// These addresses, inaccessible and for good, if nothing else has them.
    pub fn occupy(start: *mut u8, len: usize) -> Option<ManuallyDrop<Self>> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED_NOREPLACE;
        // SAFETY: with `FIXED_NOREPLACE`, the kernel leaves every existing mapping alone.
        let got = unsafe { mm::mmap_anonymous(start.cast(), len, ProtFlags::empty(), flags) };
        (got == Ok(start.cast())).then(|| ManuallyDrop::new(Self { start: start.cast(), len }))
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start.cast()
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Tells whether the kernel agreed.
    pub fn protect(&mut self, access: Access) -> bool {
        let flags = MprotectFlags::from_bits_retain(access.protection().bits());
        // SAFETY: `self` owns the range, and `&mut` ends every borrow of it.
        unsafe { mm::mprotect(self.start, self.len, flags) }.is_ok()
    }

    /// Changes an anonymous mapping's length. It may move.
    pub fn resize(&mut self, len: usize) -> bool {
        // SAFETY: `self` owns the range, and `&mut` ends every borrow of it.
        let moved = unsafe { mm::mremap(self.start, self.len, len, MremapFlags::MAYMOVE) };
        moved.map(|start| (self.start, self.len) = (start, len)).is_ok()
    }

    /// Says whether later faults should get huge pages.
    pub fn prefer_huge_pages(&self, is_so: bool) {
        let advice = if is_so { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage };
        // SAFETY: `self` owns the range, and neither advice changes contents.
        let _ = unsafe { mm::madvise(self.start, self.len, advice) };
    }

    /// Keeps it from children that are forked later, and tells whether that worked.
    pub fn keep_from_children(&self) -> bool {
        // SAFETY: `self` owns the range, and the advice changes nothing in this process.
        unsafe { mm::madvise(self.start, self.len, Advice::LinuxDontFork) }.is_ok()
    }

    /// Gives back pages of a private mapping, which then read as zeroes.
    ///
    /// # Safety
    /// The range is page-aligned, writable, and lies in this mapping.
    pub unsafe fn zero(&mut self, range: Range<usize>) {
        let start = self.start.wrapping_byte_add(range.start);
        // SAFETY: the caller has checked the range, and `&mut` ends every borrow of it.
        unsafe {
            // Locked memory cannot be discarded.
            if !range.is_empty() && mm::madvise(start, range.len(), Advice::LinuxDontNeed).is_err()
            {
                start.cast::<u8>().write_bytes(0, range.len());
            }
        }
    }

    /// Replaces all its pages with those at `from`, and tells whether that worked.
    ///
    /// # Safety
    /// As many bytes at `from` are the caller's, who neither uses nor unmaps them after a success.
    pub unsafe fn take_pages(&mut self, from: *mut u8) -> bool {
        let (from, len) = (from.cast(), self.len);
        // SAFETY: the caller gives up the source, `self` owns the target, and `&mut` ends its
        // borrows.
        unsafe { mm::mremap_fixed(from, len, len, MremapFlags::MAYMOVE, self.start) }.is_ok()
    }

    /// Maps `len` bytes of a segment that has as many. Earlier pointers into it stay valid only for
    /// as long as another `Arc` holds the old mapping.
    pub fn grow(self: &mut Arc<Self>, len: usize) -> Result<()> {
        if len <= self.len {
            return Ok(());
        }
        let (place, moved) = (Self::reserve(len)?, Arc::get_mut(self).map_or(0, |old| old.len));
        // SAFETY: it replaces only `place`, which nothing has used, and moves pages only if nobody
        // else holds them. With an old length of 0, Linux maps a shared mapping's pages a second
        // time and leaves the first alone.
        unsafe {
            mm::mremap_fixed(self.start, moved, place.len, MremapFlags::MAYMOVE, place.start)
        }
        .map_err(failed_to("map more shared memory"))?;
        if let Some(old) = Arc::get_mut(self) {
            // Addresses that have moved are no longer ours to unmap.
            old.len -= moved;
        }
        *self = Arc::new(place);
        Ok(())
    }

    /// A second, writable mapping of `len` bytes of this one's segment, from the page at `offset`.
    pub fn writable_alias(&self, offset: usize, len: usize) -> Result<Self> {
        assert!(offset.saturating_add(len) <= self.len);
        let (from, place) = (self.start.wrapping_byte_add(offset), Self::reserve(len)?);
        // SAFETY: both calls change only `place`, which nothing has used. With an old length of 0,
        // Linux maps a shared mapping's pages a second time and leaves the first alone.
        unsafe {
            mm::mremap_fixed(from, 0, place.len, MremapFlags::MAYMOVE, place.start).and_then(|_| {
                mm::mprotect(place.start, place.len, MprotectFlags::READ | MprotectFlags::WRITE)
            })
        }
        .map_err(failed_to("map a peer's memory"))?;
        Ok(place)
    }

    /// Puts zeroes of its own in place of all its pages, in one step for all threads. If the kernel
    /// refuses those, it becomes inaccessible. Tells whether the old pages are out of reach.
    pub fn detach(&mut self) -> bool {
        // Shared, so that `ulimit -d` does not count them.
        let zeroes = (Access::Write.protection(), MapFlags::SHARED);
        [zeroes, (ProtFlags::empty(), MapFlags::PRIVATE)].into_iter().any(|(protection, flags)| {
            let flags = flags | MapFlags::FIXED | MapFlags::NORESERVE;
            // SAFETY: `self` owns what `FIXED` replaces, `&mut` ends every borrow of it, and the
            // advice changes no contents.
            unsafe {
                let zeroes = mm::mmap_anonymous(self.start, self.len, protection, flags);
                // A core dump would fill in every page.
                zeroes.map(|start| _ = mm::madvise(start, self.len, Advice::LinuxDontDump)).is_ok()
            }
        })
    }

    /// Makes a range inaccessible again, as it was when reserved.
    ///
    /// # Safety
    /// The range is page-aligned, lies in this mapping, and is no longer in use.
    pub unsafe fn clear(&self, offset: usize, len: usize) {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
        // Replacing a whole mapping needs nothing that could run out.
        // SAFETY: `self` owns what `FIXED` replaces, and the caller has stopped using it.
        let _ = unsafe {
            mm::mmap_anonymous(self.start.byte_add(offset), len, ProtFlags::empty(), flags)
        };
    }

    /// Commits the huge page at `offset` as one, and tells whether the kernel did. It can even
    /// where shared memory gets none by default. Copies that outgrow the TLB run faster on them.
    pub fn make_huge(&self, offset: usize) -> bool {
        const MADV_POPULATE_READ: i32 = 22;
        const MADV_COLLAPSE: i32 = 25;
        let start = self.start.wrapping_byte_add(offset);
        // The kernel only collapses what is partly present.
        // SAFETY: neither advice changes contents, and the kernel refuses addresses that are
        // unmapped.
        unsafe {
            libc::madvise(start, 1, MADV_POPULATE_READ) == 0
                && libc::madvise(start, HUGE_PAGE, MADV_COLLAPSE) == 0
        }
    }

    /// How many bytes of the huge page at `offset` are in memory.
    pub fn resident(&self, offset: usize) -> usize {
        let mut pages = [0_u8; HUGE_PAGE / 4096];
        // SAFETY: the kernel writes a byte for each page, and no page is under 4 KiB.
        unsafe {
            libc::mincore(self.start.wrapping_byte_add(offset), HUGE_PAGE, pages.as_mut_ptr())
        };
        pages.iter().filter(|&&page| page & 1 == 1).count() * page_size()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: `self` owns the range. It gives out only raw pointers, whose unsafe users
            // must keep `self` alive.
            let _ = unsafe { mm::munmap(self.start, self.len) };
        }
    }
}

/// Copies `len` bytes unless they equal those at `old`, and tells whether it did. It uses the C
/// library, since Rust's own reads may assume that no other thread is writing.
///
/// # Safety
/// All three ranges are mapped. `into` is writable, apart from `from`, and in no other use.
pub(crate) unsafe fn copy_if_changed(
    from: *const u8,
    old: *const u8,
    into: *mut u8,
    len: usize,
) -> bool {
    // SAFETY: the caller keeps the ranges mapped, and has `into` to itself.
    unsafe {
        let has_changed = libc::memcmp(from.cast(), old.cast(), len) != 0;
        has_changed.then(|| libc::memcpy(into.cast(), from.cast(), len)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::view::View;

    #[test]
    fn a_mapping_grows_to_the_segments_end_without_its_descriptor() {
        let segment = Segment::new("test", 1 << 30).unwrap();
        let mut writer = View::new(&segment, 0, Access::Write).unwrap();
        let mut reader = View::new(&segment, 0, Access::Read).unwrap();
        drop(segment);
        for offset in [0, 1 << 20, (1 << 30) - 1] {
            // SAFETY: `reach` has just mapped each byte, and no other thread has the segment.
            unsafe {
                writer.reach(offset, 1).unwrap().unwrap().write(7);
                assert_eq!(reader.reach(offset, 1).unwrap().unwrap().read(), 7);
            }
        }
        assert!(reader.reach(1 << 30, 1).unwrap().is_none());
        assert!(reader.reach(usize::MAX, 2).unwrap().is_none());
    }

    #[test]
    fn a_hold_keeps_the_old_addresses_of_a_view_that_grows() {
        let segment = Segment::new("test", 1 << 30).unwrap();
        let mut view = View::new(&segment, 0, Access::Write).unwrap();
        let (old, _hold) = (view.start(), view.hold());
        let new = view.reach(0, 1 << 20).unwrap().unwrap();
        assert_ne!(old, new);
        // SAFETY: the hold and the view each keep one mapped, and no other thread has the segment.
        unsafe {
            old.write_volatile(7);
            assert_eq!(new.read_volatile(), 7);
        }
    }

    #[test]
    fn a_file_that_could_shrink_is_not_adopted() {
        let file = fs::memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
        assert!(Segment::adopt(file).is_none());
    }
}
