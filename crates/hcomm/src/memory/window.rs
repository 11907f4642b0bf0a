//! The HCCL buffer, which peers write.
//!
//! It is a segment of its own, so that a write that comes after its owner has let go hits nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::error::Result;
use crate::sys::mapping::{Access, HUGE_PAGE, Mapping, Segment};

/// After the data comes the lock: 0, or its holder's rank plus 1.
const LOCK_BYTES: usize = 64;

/// Huge pages cannot stay sparse, so only the start gets them, which is used most.
const HUGE_START: usize = 4 * HUGE_PAGE;

/// A rank's registered memory, as this process sees it.
#[derive(Clone)]
pub(crate) struct Window {
    mapping: Arc<Mapping>,
    len: usize,
    is_far: bool,
}

/// The right to reduce into a window.
pub(crate) struct Locked(Window);

impl Window {
    /// `len` zeroes, and the segment by which peers map them.
    pub fn new(len: usize) -> Result<(Self, Segment)> {
        let segment = Segment::new("hccl-window", lock_offset(len) + LOCK_BYTES)?;
        let window = Self::map(&segment, len)?;
        let huge_pages = HUGE_START.min(len) / HUGE_PAGE;
        let _ = (0..huge_pages).all(|page| window.mapping.make_huge(page * HUGE_PAGE));
        Ok((window, segment))
    }

    pub fn map(segment: &Segment, len: usize) -> Result<Self> {
        let mapping = segment.map(0, lock_offset(len) + LOCK_BYTES, Access::Write)?;
        Ok(Self { mapping: mapping.into(), len, is_far: false })
    }

    /// Addresses that stand for a window on another server, and must not be followed.
    pub fn far(len: usize) -> Result<Self> {
        Ok(Self { mapping: Mapping::reserve(len + LOCK_BYTES)?.into(), len, is_far: true })
    }

    pub fn start(&self) -> *mut u8 {
        self.mapping.start()
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The end of its addresses, which go a little beyond its data.
    pub fn end(&self) -> usize {
        self.start().addr() + lock_offset(self.len) + LOCK_BYTES
    }

    pub fn is_far(&self) -> bool {
        self.is_far
    }

    /// Locks it for `rank`, or tells which rank holds it. That may be any number.
    pub fn try_lock(&self, rank: usize) -> Result<Locked, usize> {
        match self.lock_word().compare_exchange(0, rank + 1, Ordering::Acquire, Ordering::Relaxed) {
            Ok(_) => Ok(Locked(self.clone())),
            Err(holder) => Err(holder - 1),
        }
    }

    fn lock_word(&self) -> &AtomicUsize {
        assert!(!self.is_far);
        // SAFETY: `map` gave `self.mapping` this aligned word after the data, and all ranks use it
        // only as an atomic.
        unsafe { AtomicUsize::from_ptr(self.start().add(lock_offset(self.len)).cast()) }
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        self.0.lock_word().store(0, Ordering::Release);
    }
}

fn lock_offset(len: usize) -> usize {
    len.next_multiple_of(LOCK_BYTES)
}
