//! One block of the heap.

use std::ops::Range;

use super::heap::Heap;
use super::snapshot;
use crate::error::Result;

/// Bytes, zero at first, that peers can read without a copy. They take memory as they are used.
pub struct Allocation {
    heap: &'static Heap,
    /// Its offsets in the heap, with padding.
    pub(super) range: Range<usize>,
    len: usize,
}

impl Allocation {
    /// Allocates `len` bytes, aligned for any element type. It may read the cgroup's files, to
    /// refuse what would pass a container's limit.
    pub fn new(len: usize) -> Result<Self> {
        let heap = Heap::get()?;
        snapshot::handle_forks();
        Ok(Self { heap, range: heap.take(len)?, len })
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.heap.mapping.start().wrapping_add(self.range.start)
    }

    /// Where it lies in the heap, by which a peer [maps](crate::Endpoint::map_block) it.
    pub fn offset(&self) -> usize {
        self.range.start
    }

    /// In a forked child, the [number](super::snapshot_under_way) of the snapshot that is at this
    /// allocation's addresses. Without one, they must not be followed.
    pub fn snapshot(&self) -> Option<u64> {
        let &(number, only_in) = self.heap.snapshot.get()?;
        only_in.is_none_or(|process| process.is_this_process()).then_some(number)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.heap.maker.is_this_process() {
            // SAFETY: `Heap::take` gave this range for this length. The unsafe users of `as_ptr`
            // keep `self` alive, as a queued job does with its buffers.
            unsafe { self.heap.give(self.range.clone(), self.len) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Error;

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
            // SAFETY: the block is this long, and this test alone has it.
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
            let refusal = Allocation::new(len).err().unwrap();
            assert!(matches!(*refusal, Error::OutOfMemory(n) if n == len));
        }
    }
}
