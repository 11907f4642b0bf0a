//! The memory of users' buffers, which a call finds by address and keeps until its work is queued.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use hcomm::cuda::{Address, Device, Memory, Result};

use crate::base::{Lock, PerProcess};

static ALL: PerProcess<Lock<BTreeMap<Address, Weak<Allocation>>>> = PerProcess::new(Lock::default);

#[derive(derive_more::Deref)]
pub(crate) struct Allocation(Memory);

impl Allocation {
    pub fn new(device: Device, bytes: usize) -> Result<Arc<Self>> {
        let new = Arc::new(Self(Memory::new(device, bytes)?));
        ALL.lock().insert(new.address(), Arc::downgrade(&new));
        Ok(new)
    }

    pub(super) fn around(address: Address) -> Option<Arc<Self>> {
        let nearest = ALL.lock().range(..=address).next_back()?.1.upgrade()?;
        (address - nearest.address() < nearest.bytes() as Address).then_some(nearest)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        ALL.lock().remove(&self.address());
    }
}
