//! The device memory through which a rank's data reaches its peers, and their ways to it.

use std::sync::{Arc, Weak};

use hcomm::cuda::{Address, Device, Event, Imported, IpcHandle, Memory};

use super::board::News;
use super::from_driver;
use crate::Communicator;
use crate::error::Result;
use crate::sync::{Lock, PerProcess};

/// A job, one of its communicators, and a rank of that.
type Name = ((u64, u64), usize);

type Neighbour = (Name, Weak<Station>);

/// CUDA IPC does not work within a process, so its ranks find each other here.
static NEIGHBOURS: PerProcess<Lock<Vec<Neighbour>>> = PerProcess::new(Lock::default);

/// Memory must not be freed while another process maps it, and peers close when they like. So it is
/// kept for the next communicator.
static SPARE: PerProcess<Lock<Vec<Arc<Memory>>>> = PerProcess::new(Lock::default);

/// What a rank shares with those of its own process.
pub(super) struct Station {
    memory: Arc<Memory>,
    /// For each peer, an event for each kind of news.
    events: Vec<[Event; 2]>,
}

impl Station {
    fn new(device: Device, bytes: usize, ranks: usize) -> hcomm::cuda::Result<Self> {
        let events = (0..ranks).map(|_| Ok([Event::new(device)?, Event::new(device)?]));
        let events = events.collect::<hcomm::cuda::Result<_>>()?;
        let fits = |spare: &mut Arc<Memory>| spare.device() == device && spare.bytes() == bytes;
        let spare = SPARE.lock().extract_if(.., fits).next();
        let memory = spare.map_or_else(|| Memory::new(device, bytes).map(Arc::new), Ok)?;
        Ok(Self { memory, events })
    }

    pub fn event(&self, news: News, peer: usize) -> &Event {
        &self.events[peer][news as usize]
    }
}

impl Drop for Station {
    fn drop(&mut self) {
        SPARE.lock().push(self.memory.clone());
    }
}

/// One rank's staging buffer, as this rank reaches it.
pub(super) enum Staging {
    ThisProcess(Arc<Station>),
    OtherProcess(Imported),
}

impl Staging {
    /// Makes this rank's, and returns every rank's. All ranks call this, and must meet again before
    /// any drops the result.
    pub fn share(world: &Communicator, device: Device, bytes: usize) -> Result<Vec<Self>> {
        let name = world.with_state(|state, group| Ok(state.identity(group)))?;
        let own = Arc::new(Station::new(device, bytes, world.size()).map_err(from_driver)?);
        let mut neighbours = NEIGHBOURS.lock();
        neighbours.retain(|(_, station)| station.strong_count() > 0);
        neighbours.push(((name, world.rank()), Arc::downgrade(&own)));
        drop(neighbours);
        world.barrier()?;

        let find = |rank| NEIGHBOURS.lock().iter().find(|it| it.0 == (name, rank))?.1.upgrade();
        let stations = Vec::from_iter((0..world.size()).map(find));
        let mut handles: Vec<IpcHandle> = vec![[0; _]; world.size()];
        if stations.iter().any(Option::is_none) {
            handles[world.rank()] = own.memory.export().map_err(from_driver)?;
        }
        world.all_gather(handles.as_flattened_mut())?;

        let reach = |(station, handle): (Option<Arc<Station>>, _)| match station {
            Some(station) => {
                device.reach(station.memory.device()).map(|()| Self::ThisProcess(station))
            }
            None => Imported::new(device, handle).map(Self::OtherProcess),
        };
        stations.into_iter().zip(handles).map(|peer| reach(peer).map_err(from_driver)).collect()
    }

    pub fn address(&self) -> Address {
        match self {
            Self::ThisProcess(station) => station.memory.address(),
            Self::OtherProcess(imported) => imported.address(),
        }
    }

    pub fn station(&self) -> Option<&Station> {
        match self {
            Self::ThisProcess(station) => Some(station),
            Self::OtherProcess(_) => None,
        }
    }
}
