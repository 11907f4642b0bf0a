//! The device memory through which a rank's data reaches its peers, and their ways to it.

use std::sync::{Arc, Weak};

use hcomm::cuda::{Address, Device, Event, Imported, IpcHandle, Memory};

use super::flags::News;
use crate::base::{Lock, PerProcess};
use crate::exec::replays::Identity;

/// A job, one of its communicators, and a rank of that.
type Name = (Identity, usize);

type Neighbour = (Name, Weak<Exported>);

/// CUDA IPC does not work within a process, so its ranks find each other here.
static NEIGHBOURS: PerProcess<Lock<Vec<Neighbour>>> = PerProcess::new(Lock::default);

/// Memory must not be freed while another process maps it, and peers close when they like. So it is
/// kept for the next communicator.
static SPARE: PerProcess<Lock<Vec<Arc<Memory>>>> = PerProcess::new(Lock::default);

/// What a rank shares with those of its own process.
pub(crate) struct Exported {
    pub memory: Arc<Memory>,
    /// For each peer, an event for each kind of news.
    events: Vec<[Event; 2]>,
}

impl Exported {
    pub fn new(
        device: Device,
        bytes: usize,
        name: Name,
        ranks: usize,
    ) -> hcomm::cuda::Result<Arc<Self>> {
        let events = (0..ranks).map(|_| Ok([Event::new(device)?, Event::new(device)?]));
        let events = events.collect::<hcomm::cuda::Result<_>>()?;
        let fits = |spare: &mut Arc<Memory>| spare.device() == device && spare.bytes() == bytes;
        let spare = SPARE.lock().extract_if(.., fits).next();
        let memory = spare.map_or_else(|| Memory::new(device, bytes).map(Arc::new), Ok)?;
        let (own, mut neighbours) = (Arc::new(Self { memory, events }), NEIGHBOURS.lock());
        neighbours.retain(|(_, other)| other.strong_count() > 0);
        neighbours.push((name, Arc::downgrade(&own)));
        Ok(own)
    }

    /// That of a rank of this process.
    pub fn find(name: Name) -> Option<Arc<Self>> {
        NEIGHBOURS.lock().iter().find(|it| it.0 == name)?.1.upgrade()
    }

    pub fn event(&self, news: News, peer: usize) -> &Event {
        &self.events[peer][news as usize]
    }
}

impl Drop for Exported {
    fn drop(&mut self) {
        SPARE.lock().push(self.memory.clone());
    }
}

/// One rank's staging buffer, as this rank reaches it.
pub(crate) enum Staging {
    ThisProcess(Arc<Exported>),
    OtherProcess(Imported),
}

impl Staging {
    /// A rank that is not of this process is reached by its `handle`.
    pub fn reach(
        device: Device,
        near: Option<Arc<Exported>>,
        handle: IpcHandle,
    ) -> hcomm::cuda::Result<Self> {
        match near {
            Some(near) => device.reach(near.memory.device()).map(|()| Self::ThisProcess(near)),
            None => Imported::new(device, handle).map(Self::OtherProcess),
        }
    }

    pub fn address(&self) -> Address {
        match self {
            Self::ThisProcess(exported) => exported.memory.address(),
            Self::OtherProcess(imported) => imported.address(),
        }
    }
}
