//! A copy of the heap in ordinary memory, which a forked child inherits.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

use super::heap::Heap;
use super::mapping::HUGE_PAGE;

/// The unit that is compared and copied: the smallest page of any machine.
const PAGE: usize = 4096;

/// How much is written between two looks at the memory that is left. Other ranks may be forking too.
const STEP: usize = 32 << 20;

/// The start of the heap, offset for offset. An update writes only the pages that differ, so the
/// kernel's copy-on-write shares all others among the children of successive forks.
pub(super) struct Shadow {
    start: *mut c_void,
    len: usize,
    /// From this offset on it has never been written.
    fresh_from: usize,
    /// How much of the heap had pages at the last update.
    pub committed: usize,
    /// False where `ulimit -d` refuses private memory. Then it can serve only one child.
    pub is_private: bool,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Shadow {}

impl Shadow {
    /// `len` zeroes.
    pub fn new(len: usize) -> Option<Self> {
        let map = |sharing| {
            let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::NORESERVE);
            // SAFETY: the kernel picks unused addresses.
            let start = unsafe { mm::mmap_anonymous(null_mut(), len, access, flags | sharing) };
            let is_private = sharing == MapFlags::PRIVATE;
            Some(Self { start: start.ok()?, len, fresh_from: 0, committed: 0, is_private })
        };
        map(MapFlags::PRIVATE).or_else(|| map(MapFlags::SHARED))
    }

    /// Until the next fork. Memory that is not writable does not count towards `ulimit -d`.
    pub fn put_aside(&mut self) {
        // SAFETY: the mapping is ours, and `reopen` comes before its next use.
        let _ = unsafe { mm::mprotect(self.start, self.len, MprotectFlags::READ) };
    }

    /// Readies one that was put aside, for `len` bytes.
    pub fn reopen(mut self, len: usize) -> Option<Self> {
        // SAFETY: the mapping is ours, and nothing points into it.
        unsafe {
            self.start = mm::mremap(self.start, self.len, len, MremapFlags::MAYMOVE).ok()?;
            (self.len, self.fresh_from) = (len, self.fresh_from.min(len));
            mm::mprotect(self.start, len, MprotectFlags::READ | MprotectFlags::WRITE).ok()?;
        }
        Some(self)
    }

    /// Makes it equal to `heap`, unless that needs more memory than `spare` says is left. The
    /// heap's holes stay holes in both.
    pub fn update(mut self, heap: &Heap, spare: impl Fn() -> usize) -> Option<Self> {
        let committed = heap.segment.committed();
        let (growth, step) = (committed.saturating_sub(self.committed), STEP.min(committed));
        let (mut offset, mut written, mut approved) = (0, 0, 0);
        self.advise(0..self.len, Advice::LinuxNoHugepage);
        while offset < self.len {
            let data = heap.segment.next_data(offset).unwrap_or(self.len..self.len);
            let data = data.start.min(self.len)..data.end.min(self.len);
            self.advise(offset..data.start.min(self.fresh_from), Advice::LinuxDontNeed);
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
        (self.fresh_from, self.committed) = (self.len, committed);
        Some(self)
    }

    /// Copies the pages of `range` that differ, and returns their bytes.
    fn copy(&mut self, heap: &Heap, range: Range<usize>) -> usize {
        static ZEROES: [u8; PAGE] = [0; PAGE];
        // A huge page takes one fault for 512. The advice is for all the mapping, since `mremap`
        // needs that in one piece.
        let is_huge = range.len() == HUGE_PAGE && range.start >= self.fresh_from;
        if is_huge {
            self.advise(0..self.len, Advice::LinuxHugepage);
        }
        let mut written = 0;
        for offset in range.step_by(PAGE) {
            // SAFETY: both mappings have this page. Other threads may be writing the heap's, so
            // only the C library reads it, and no decision but whether to copy rests on that.
            unsafe {
                let (from, into) = (heap.mapping.start().add(offset), self.start.byte_add(offset));
                let old = if offset < self.fresh_from { into } else { ZEROES.as_ptr() as *mut _ };
                if libc::memcmp(from.cast(), old, PAGE) != 0 {
                    libc::memcpy(into, from.cast(), PAGE);
                    written += PAGE;
                }
            }
        }
        if is_huge {
            self.advise(0..self.len, Advice::LinuxNoHugepage);
        }
        written
    }

    fn advise(&mut self, range: Range<usize>, advice: Advice) {
        if range.is_empty() {
            return;
        }
        let start = self.start.wrapping_byte_add(range.start);
        // SAFETY: the range is ours, and nothing points into it.
        unsafe {
            // Locked memory cannot be discarded.
            if mm::madvise(start, range.len(), advice).is_err() && advice == Advice::LinuxDontNeed {
                start.cast::<u8>().write_bytes(0, range.len());
            }
        }
    }

    /// Moves it to `address` for good, and tells whether that worked.
    ///
    /// # Safety
    /// As many bytes there are the caller's to replace.
    pub unsafe fn install(self, address: *mut c_void) -> bool {
        let Self { start, len, is_private, .. } = *std::mem::ManuallyDrop::new(self);
        // SAFETY: the caller's, and nothing points into the old place.
        unsafe {
            (is_private || mm::madvise(start, len, Advice::LinuxDontFork).is_ok())
                && mm::mremap_fixed(start, len, len, MremapFlags::MAYMOVE, address).is_ok()
        }
    }
}

impl Drop for Shadow {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing points into it.
        let _ = unsafe { mm::munmap(self.start, self.len) };
    }
}
