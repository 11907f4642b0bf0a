//! The communicators that MPI's handles stand for.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use hccl::{Communicator, Config};

use crate::constants::{COMM_NULL, COMM_WORLD, Handle, UNDEFINED};
use crate::error::{Error, Result};

/// JAX does not check whether a split has failed. So a failed one gets a handle too, and each call
/// on that reports the error.
#[derive(Clone)]
pub struct Entry {
    pub rank: c_int,
    pub size: c_int,
    communicator: Result<Communicator>,
}

impl Entry {
    fn of(communicator: Communicator) -> Self {
        let (rank, size) = (communicator.rank() as c_int, communicator.size() as c_int);
        Self { rank, size, communicator: Ok(communicator) }
    }
}

static ENTRIES: Mutex<BTreeMap<Handle, Entry>> = Mutex::new(BTreeMap::new());
static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(COMM_WORLD + 1);

fn entries() -> MutexGuard<'static, BTreeMap<Handle, Entry>> {
    ENTRIES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes `world` the communicator behind `MPI_COMM_WORLD`.
pub fn serve(world: Communicator) {
    let _earlier = entries().insert(COMM_WORLD, Entry::of(world));
}

/// Fails every communicator that still works, on all of its ranks.
pub fn abort() {
    let all = Vec::from_iter(entries().values().flat_map(|entry| entry.communicator.clone()));
    all.iter().for_each(Communicator::abort);
}

pub fn entry(handle: Handle) -> Result<Entry> {
    entries().get(&handle).cloned().ok_or(match handle {
        COMM_WORLD => Error::NoJob,
        _ => Error::Invalid("the communicator"),
    })
}

pub fn find(handle: Handle) -> Result<Communicator> {
    entry(handle)?.communicator
}

/// The new handle, and whether it works. JAX's `key` is the rank that it expects to get.
pub fn split(parent: Handle, color: c_int, key: c_int) -> (Handle, Result<()>) {
    let made = match find(parent).and_then(|parent| subset(&parent, color, key)) {
        Ok(None) => return (COMM_NULL, Ok(())),
        Ok(Some(subset)) => Entry::of(subset),
        Err(error) => {
            let size = entry(parent).map_or(1, |parent| parent.size);
            Entry { rank: key, size, communicator: Err(error) }
        }
    };
    let (handle, outcome) = (NEXT_HANDLE.fetch_add(1, Relaxed), made.communicator.clone());
    entries().insert(handle, made);
    (handle, outcome.map(drop))
}

fn subset(parent: &Communicator, color: c_int, key: c_int) -> Result<Option<Communicator>> {
    let mut choices = vec![[0; 2]; parent.size()];
    parent.all_gather((&[color, key], choices.as_flattened_mut()))?;
    if color == UNDEFINED {
        return Ok(None);
    }
    let mut members = Vec::from_iter((0..parent.size()).filter(|&rank| choices[rank][0] == color));
    members.sort_by_key(|&rank| choices[rank][1]);
    if !members.iter().zip(0..).all(|(&rank, place)| choices[rank][1] == place) {
        return Err(Error::Groups { rank: parent.rank(), members });
    }
    Ok(Some(parent.subset(&members, &Config::new())?))
}

pub fn free(handle: Handle) -> Result<()> {
    let freed = (handle != COMM_WORLD).then(|| entries().remove(&handle)).flatten();
    freed.map(drop).ok_or(Error::Invalid("the communicator"))
}
