//! The signals between ranks of one process.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Weak};

use hcomm::cuda::{Device, Event, Result};
use rustc_hash::FxHashMap;

use super::flags::Flag;
use crate::base::{Lock, PerProcess};
use crate::exec::replays::Identity;

/// A job, one of its communicators, and a rank of that.
type Name = (Identity, usize);

type Neighbour = (Name, Weak<Events>);

/// The ranks of a process find each other here.
static NEIGHBOURS: PerProcess<Lock<Vec<Neighbour>>> = PerProcess::new(Lock::default);

/// A rank's latest signal on each flag, for the ranks of its own process. There, CUDA may reorder
/// work whose dependence it cannot see.
pub(crate) struct Events {
    pub device: Device,
    latest: Lock<FxHashMap<Flag, Arc<Event>>>,
}

impl Events {
    pub fn new(device: Device, name: Name) -> Arc<Self> {
        let own = Arc::new(Self { device, latest: Lock::default() });
        let mut neighbours = NEIGHBOURS.lock();
        neighbours.retain(|(_, other)| other.strong_count() > 0);
        neighbours.push((name, Arc::downgrade(&own)));
        own
    }

    /// Those of a rank of this process.
    pub fn find(name: Name) -> Option<Arc<Self>> {
        NEIGHBOURS.lock().iter().find(|it| it.0 == name)?.1.upgrade()
    }

    pub(super) fn of(&self, flag: Flag) -> Result<Arc<Event>> {
        Ok(match self.latest.lock().entry(flag) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => new.insert(Arc::new(Event::new(self.device)?)).clone(),
        })
    }
}
