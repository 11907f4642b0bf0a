//! A block of a peer's heap that this process may write, until that is revoked.

use std::collections::VecDeque;
use std::sync::Mutex;

use super::heap::Heap;
use crate::error::Result;
use crate::sys::fork::PerProcess;
use crate::sys::mapping::{Mapping, page_size};
use crate::sys::view::View;
use crate::sys::{limits, lock};

/// The addresses of dropped blocks, the oldest first. They stay out of other use, so that a stale
/// pointer does no harm here either.
static RETIRED: PerProcess<Mutex<VecDeque<Mapping>>> = PerProcess::new(Mutex::default);

/// Small parts of the mappings and the addresses that Linux allows a process.
const MOST_RETIRED: usize = 4096;
const MOST_RETIRED_BYTES: usize = 1 << 40;

/// It gives out only a raw pointer, since the peer uses the memory too.
pub struct PeerBlock {
    /// `None` only while it is dropped.
    mapping: Option<Mapping>,
    /// Its offset in its first page.
    lead: usize,
}

impl PeerBlock {
    /// The `len` bytes at `offset`, unless `heap` lacks them.
    pub(crate) fn new(heap: &mut View, offset: usize, len: usize) -> Result<Option<Self>> {
        let lead = offset % page_size();
        let mapping = heap.writable_alias(offset - lead, len.max(1).saturating_add(lead))?;
        // A process that has windows has a heap, and so handles its forks.
        if let Some((mapping, own)) = mapping.as_ref().zip(Heap::existing()) {
            lock(&own.space).peer_blocks.insert(mapping.start().expose_provenance(), mapping.len());
        }
        Ok(mapping.map(|mapping| Self { mapping: Some(mapping), lead }))
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_ref().map_or(std::ptr::null_mut(), |it| it.start().wrapping_add(self.lead))
    }

    /// From now on its addresses lead to memory that nothing else uses. Tells whether that worked.
    #[must_use]
    pub fn revoke(&mut self) -> bool {
        self.mapping.as_mut().is_none_or(Mapping::detach)
    }
}

impl Drop for PeerBlock {
    fn drop(&mut self) {
        let Some(mut mapping) = self.mapping.take() else { return };
        // A forked child inherits the zeroes, so from here on it finds no hole.
        let is_detached = mapping.detach();
        if let Some(own) = Heap::existing() {
            lock(&own.space).peer_blocks.remove(&mapping.start().addr());
        }
        if !is_detached {
            return;
        }
        let (mut retired, room) = (lock(&RETIRED), limits::address_space() / 16);
        retired.push_back(mapping);
        let mut bytes: usize = retired.iter().map(Mapping::len).sum();
        while (retired.len() > MOST_RETIRED || bytes > MOST_RETIRED_BYTES.min(room))
            && let Some(oldest) = retired.pop_front()
        {
            bytes -= oldest.len();
        }
    }
}
