//! Other processes' device memory, which is mapped on first use.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use hcomm::cuda::{Address, Device, Imported, IpcHandle, Result};

use crate::base::Lock;

/// An allocation, as its owner tells other processes of it.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Location {
    handle: IpcHandle,
    start: Address,
    end: Address,
}

impl Location {
    /// That of the allocation around `address`.
    pub(super) fn of(device: Device, address: Address) -> Result<Self> {
        let (handle, range) = device.export(address)?;
        Ok(Self { handle, start: range.start, end: range.end })
    }

    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    pub(super) fn contains(&self, start: Address, bytes: u64) -> bool {
        self.start <= start && start.saturating_add(bytes) <= self.end
    }
}

/// Dropping it waits for all of the device's streams.
pub(super) struct Mapping {
    device: Device,
    rank: usize,
    location: Location,
    imported: Imported,
}

impl Mapping {
    /// This process's address for one of the owner's.
    pub fn translate(&self, address: Address) -> Address {
        self.imported.address().wrapping_add(address.wrapping_sub(self.location.start))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // An error means that nothing runs any more.
        let _ = self.device.synchronize();
    }
}

#[derive(Default)]
pub(crate) struct Mappings(Lock<Vec<Arc<Mapping>>>);

impl Mappings {
    pub(super) fn get(
        &self,
        device: Device,
        rank: usize,
        location: &Location,
    ) -> Result<Arc<Mapping>> {
        let mut all = self.0.lock();
        if let Some(known) = all.iter().find(|it| it.rank == rank && it.location == *location) {
            return Ok(known.clone());
        }
        // Its owner has freed whatever lay at those addresses.
        let is_apart = |old: &Location| old.end <= location.start || location.end <= old.start;
        all.retain(|it| it.rank != rank || is_apart(&it.location));
        let imported = Imported::new(device, location.handle)?;
        let new = Arc::new(Mapping { device, rank, location: *location, imported });
        all.push(new.clone());
        Ok(new)
    }

    /// Fails unless `device`'s kernels can use that memory of `rank`.
    pub fn probe(&self, device: Device, rank: usize, location: &Location) -> Result<()> {
        self.get(device, rank, location).map(drop)
    }
}
