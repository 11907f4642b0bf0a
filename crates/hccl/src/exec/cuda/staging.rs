//! The device memory through which a rank's data reaches its peers. Each call has a slot of its own.

use std::sync::Arc;

use bytemuck::Zeroable;
use hcomm::cuda::{Address, Device, Memory, Result, Stream};
use rustc_hash::FxHashMap;

use super::flags::MAX_SLOTS;
use super::mappings::Location;
use super::pool::{Pool, Pooled};
use crate::base::{Lock, PerProcess};

/// CUDA IPC shares whole blocks of this size, so a smaller allocation would expose its neighbours.
const GRANULE: usize = 2 << 20;

/// The most that a send stages at once.
const LARGEST_TRANSFER: usize = 16 << 20;

/// Memory must not be freed while another process maps it, and peers close when they like. So it is
/// kept for the next communicator.
static SPARE: PerProcess<Lock<Vec<Arc<Memory>>>> = PerProcess::new(Lock::default);

pub(super) struct Slot {
    pub number: u8,
    memory: Arc<Memory>,
    /// It is empty if no other process is to map the memory.
    pub location: Location,
    /// The counts that its flags will reach, by their givers.
    counts: FxHashMap<usize, u32>,
}

impl Slot {
    fn new(device: Device, number: usize, bytes: usize) -> Result<Self> {
        let fits = |spare: &mut Arc<Memory>| spare.device() == device && spare.bytes() == bytes;
        let spare = SPARE.lock().extract_if(.., fits).next();
        let memory = spare.map_or_else(|| Memory::new(device, bytes).map(Arc::new), Ok)?;
        let (location, counts) = (Location::zeroed(), FxHashMap::default());
        Ok(Self { number: number as u8, memory, location, counts })
    }

    pub fn address(&self) -> Address {
        self.memory.address()
    }

    /// The count that [`advance`](Self::advance) would give.
    pub fn next(&self, giver: usize) -> u32 {
        self.counts.get(&giver).map_or(1, |count| count.wrapping_add(1))
    }

    /// Takes the next count of `giver`'s flag.
    pub fn advance(&mut self, giver: usize) -> u32 {
        let count = self.next(giver);
        self.counts.insert(giver, count);
        count
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        SPARE.lock().push(self.memory.clone());
    }
}

/// One rank's.
pub(crate) struct Slots {
    pool: Pool<Slot>,
    /// The most that a collective stages at once, and that a send does.
    pub(super) collective_bytes: usize,
    pub(super) transfer_bytes: usize,
    is_exported: bool,
}

impl Slots {
    /// Makes a first one that any call fits, and tells where it is if other processes can map it.
    /// `local` of the communicator's `ranks` are on this server.
    pub fn new(
        device: Device,
        buffer_bytes: usize,
        (local, ranks): (usize, usize),
        has_other_processes: bool,
    ) -> Result<(Self, Location)> {
        let transfer_bytes = (buffer_bytes / local).min(LARGEST_TRANSFER);
        let collective_bytes = if local == ranks { buffer_bytes } else { transfer_bytes };
        let bytes = collective_bytes.next_multiple_of(GRANULE);
        let mut first = Slot::new(device, 0, bytes)?;
        let location = has_other_processes.then(|| Location::of(device, first.address()).ok());
        first.location = location.flatten().unwrap_or(first.location);
        let (location, is_exported) = (first.location, !first.location.is_empty());
        let pool = Pool::starting_with(MAX_SLOTS, device, first, bytes)?;
        Ok((Self { pool, collective_bytes, transfer_bytes, is_exported }, location))
    }

    /// As [`Pool::take`].
    pub(super) fn take(&self, user: (&Stream, u64), bytes: usize) -> Result<Option<Pooled<Slot>>> {
        let bytes = bytes.next_power_of_two().min(self.collective_bytes).next_multiple_of(GRANULE);
        let device = user.0.device();
        self.pool.take(user, bytes, |number| {
            let mut slot = Slot::new(device, number, bytes)?;
            if self.is_exported {
                slot.location = Location::of(device, slot.address())?;
            }
            Ok(slot)
        })
    }

    pub(super) fn give_back(&self, stream: &Stream, slot: Option<Pooled<Slot>>) -> Result<()> {
        self.pool.give_back(stream, slot)
    }
}
