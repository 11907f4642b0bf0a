//! Anonymous shared files and their mappings.

use std::ffi::c_void;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::null_mut;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::error::{Error, Result, failed_to};
use crate::fork::Descriptor;

/// Mappings start on this boundary, so that the kernel can use huge pages in them.
pub(super) const HUGE_PAGE: usize = 2 << 20;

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

    /// Maps `len` bytes from `offset`, a multiple of the page size.
    pub fn map(&self, offset: usize, len: usize, access: Access) -> Result<Mapping> {
        let limit = self.len.saturating_sub(offset);
        if len > limit {
            return Err(Error::OutOfMemory(len).into());
        }
        let place = Mapping::reserve(len, limit)?;
        // SAFETY: nothing refers to `place` yet.
        unsafe { self.map_over(place.start(), offset, len, access)? };
        Ok(place)
    }

    /// # Safety
    /// The `len` bytes at `start` are the caller's to replace.
    pub(super) unsafe fn map_over(
        &self,
        start: *mut u8,
        offset: usize,
        len: usize,
        access: Access,
    ) -> Result<()> {
        let protection = match access {
            Access::Read => ProtFlags::READ,
            Access::Write => ProtFlags::READ | ProtFlags::WRITE,
        };
        let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the caller's. The advice changes no contents.
        unsafe {
            mm::mmap(start.cast(), len, protection, flags, &self.file, offset as u64)
                .map_err(failed_to("map shared memory"))?;
            // A core dump would fill in every hole.
            let _ = mm::madvise(start.cast(), len, mm::Advice::LinuxDontDump);
            // A child could spoil a running call, and would keep a dead rank's memory alive.
            let _ = mm::madvise(start.cast(), len, mm::Advice::LinuxDontFork);
        }
        Ok(())
    }
}

impl AsFd for Segment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Access {
    Read,
    Write,
}

/// Part of a [`Segment`] in this process. It can grow without the segment's descriptor, which
/// keeps a rank with hundreds of peers within the usual descriptor limit.
pub(crate) struct Mapping {
    start: *mut c_void,
    len: usize,
    /// The distance to the segment's end.
    limit: usize,
}

// SAFETY: a mapping belongs to no thread, and hands out nothing but raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Inaccessible address space that starts on a huge page.
    pub(super) fn reserve(len: usize, limit: usize) -> Result<Self> {
        let len = len.next_multiple_of(rustix::param::page_size());
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks unused addresses.
        let wide =
            unsafe { mm::mmap_anonymous(null_mut(), len + HUGE_PAGE, ProtFlags::empty(), flags) }
                .map_err(failed_to("reserve address space"))?;
        let before = wide.addr().next_multiple_of(HUGE_PAGE) - wide.addr();
        let start = wide.wrapping_byte_add(before);
        drop(Self { start: wide, len: before, limit });
        drop(Self { start: start.wrapping_byte_add(len), len: HUGE_PAGE - before, limit });
        Ok(Self { start, len, limit })
    }

    pub fn start(&self) -> *mut u8 {
        self.start.cast()
    }

    /// The address of `len` bytes at `offset`, or `None` past the segment's end. The mapping may
    /// move to reach them, which ends the life of every earlier pointer into it.
    #[inline]
    pub fn reach(&mut self, offset: usize, len: usize) -> Result<Option<*mut u8>> {
        match offset.checked_add(len) {
            Some(end) if end <= self.limit => {
                if end > self.len {
                    self.grow(end.next_power_of_two().min(self.limit))?;
                }
                Ok(Some(self.start().wrapping_add(offset)))
            }
            _ => Ok(None),
        }
    }

    #[cold]
    fn grow(&mut self, len: usize) -> Result<()> {
        let place = Self::reserve(len, self.limit)?;
        // SAFETY: both ranges are ours, and `reach` tells callers that old pointers die.
        unsafe {
            mm::mremap_fixed(self.start, self.len, place.len, MremapFlags::MAYMOVE, place.start)
        }
        .map_err(failed_to("map more shared memory"))?;
        // The old addresses are no longer ours to unmap.
        std::mem::forget(std::mem::replace(self, place));
        Ok(())
    }

    /// Makes a range inaccessible again, as it was when reserved.
    ///
    /// # Safety
    /// The range is page-aligned, lies in this mapping, and is no longer in use.
    pub(super) unsafe fn clear(&self, offset: usize, len: usize) {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
        // SAFETY: the caller's. Replacing a whole mapping needs nothing that could run out.
        let _ = unsafe {
            mm::mmap_anonymous(self.start.byte_add(offset), len, ProtFlags::empty(), flags)
        };
    }

    /// Backs a range with huge pages where the kernel can, even if it does not for shared memory
    /// by default. Copies that outgrow the TLB run faster on them.
    ///
    /// # Safety
    /// The range lies in this writable mapping, on huge page boundaries, and holds nothing yet.
    pub(super) unsafe fn prefer_huge_pages(&self, offset: usize, len: usize) {
        const MADV_COLLAPSE: i32 = 25;
        for page in (offset..offset + len).step_by(HUGE_PAGE) {
            // SAFETY: the caller owns the range. The kernel only collapses what is partly present.
            let refused = unsafe {
                self.start().add(page).write_volatile(0);
                libc::madvise(self.start.byte_add(page), HUGE_PAGE, MADV_COLLAPSE) != 0
            };
            if refused {
                return;
            }
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the range is ours, and its pointers are not used past this value's life.
            let _ = unsafe { mm::munmap(self.start, self.len) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapping_grows_to_the_segments_end_without_its_descriptor() {
        let segment = Segment::new("test", 1 << 30).unwrap();
        let mut writer = segment.map(0, 1, Access::Write).unwrap();
        let mut reader = segment.map(0, 1, Access::Read).unwrap();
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
    fn a_file_that_could_shrink_is_not_adopted() {
        let file = fs::memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
        assert!(Segment::adopt(file).is_none());
    }
}
