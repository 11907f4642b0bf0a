//! A mapping that can grow while a thread outside the endpoint's lock is using it.

use std::sync::Arc;

use super::mapping::{Access, Mapping, Segment};
use crate::error::Result;

/// Keeps the addresses that a [`View`] has given so far valid.
pub(crate) type Hold = Arc<Mapping>;

/// A segment from some offset to its end, mapped as far as it has been used.
pub(crate) struct View {
    mapping: Arc<Mapping>,
    mapped: usize,
    limit: usize,
}

impl View {
    pub fn new(segment: &Segment, offset: usize, access: Access) -> Result<Self> {
        let mapping = Arc::new(segment.map(offset, 1, access)?);
        Ok(Self { mapping, mapped: 1, limit: segment.len() - offset })
    }

    pub fn start(&self) -> *mut u8 {
        self.mapping.start()
    }

    /// The address of `len` bytes at `offset`, or `None` past the segment's end. Earlier addresses
    /// stay valid only under a [`hold`](Self::hold).
    #[inline]
    pub fn reach(&mut self, offset: usize, len: usize) -> Result<Option<*mut u8>> {
        let Some(end) = offset.checked_add(len).filter(|&end| end <= self.limit) else {
            return Ok(None);
        };
        if end > self.mapped {
            self.grow(end.next_power_of_two().min(self.limit))?;
        }
        Ok(Some(self.start().wrapping_add(offset)))
    }

    /// A writable mapping of its own for `len` bytes from the page at `offset`, or `None` past the
    /// segment's end.
    pub fn writable_alias(&mut self, offset: usize, len: usize) -> Result<Option<Mapping>> {
        self.reach(offset, len)?.map(|_| self.mapping.writable_alias(offset, len)).transpose()
    }

    pub fn hold(&self) -> Hold {
        self.mapping.clone()
    }

    #[cold]
    fn grow(&mut self, len: usize) -> Result<()> {
        self.mapping.grow(len)?;
        self.mapped = len;
        Ok(())
    }
}
