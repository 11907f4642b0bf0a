//! What a communicator keeps for calls on a GPU, and the signals between its ranks' streams.

use std::sync::Arc;

use hcomm::cuda::{Address, Event, Stream};

use super::board::{Board, Line, MAX_RANKS, News};
use super::staging::Staging;
use super::watchdog::{Label, Milestone, Post, Watchdog};
use super::{Device, from_driver, unsupported};
use crate::Communicator;
use crate::engine::{Engine, GroupId};
use crate::error::{Error, Result};
use crate::sync::Lock;

pub(crate) struct Team {
    pub(super) device: hcomm::cuda::Device,
    /// The length of each staging buffer.
    pub(super) capacity: usize,
    /// The end of the latest call. Calls share the staging buffer and the flags, so they take turns
    /// on the host, and on the device whatever their streams.
    pub(super) latest: Lock<Event>,
    stagings: Vec<Staging>,
    watchdog: Watchdog,
}

impl Team {
    /// The refusals on which all ranks agree, and which so need not fail the communicator.
    pub fn check_possible(world: &Communicator) -> Result<()> {
        if world.servers().iter().any(|&server| server > 0) {
            let advice = "use a subset of one server's ranks, and leave HCCL_LINK unset";
            return Err(unsupported("several servers", advice));
        }
        if world.size() > MAX_RANKS {
            return Err(unsupported(&format!("more than {MAX_RANKS} ranks"), "use a subset"));
        }
        Ok(())
    }

    /// All ranks call this.
    pub fn form(
        world: &Communicator,
        (engine, group): (Arc<Engine>, GroupId),
        Device(device): Device,
    ) -> Result<Self> {
        let capacity = engine.lock().buffer_bytes(group);
        // The board comes first, since a failure of `world` would not end the wait for it.
        let watchdog = Watchdog::start(engine, group, world.rank(), Board::share(world, device)?)?;
        let stagings = Staging::share(world, device, capacity)?;
        let latest = Lock::new(Event::new(device).map_err(from_driver)?);
        world.barrier()?;
        Ok(Self { device, capacity, latest, stagings, watchdog })
    }

    pub(super) fn post(&self) -> &Post {
        &self.watchdog.post
    }

    pub(super) fn ranks(&self) -> usize {
        self.stagings.len()
    }

    pub(super) fn staging_of(&self, rank: usize) -> Address {
        self.stagings[rank].address()
    }

    /// Has `stream` give news to a peer, about a block of `block_bytes`.
    pub(super) fn signal(
        &self,
        stream: &Stream,
        (news, to, block_bytes): (News, usize, usize),
        call: Label,
    ) -> Result<()> {
        let Post { rank, board, .. } = self.post();
        let line = Line { news, from: *rank, to };
        let count = board.queued(line).wrapping_add(1);
        // SAFETY: the board is dropped only after the latest call has passed its stream.
        unsafe { stream.write_value(board.address(line), count) }.map_err(from_driver)?;
        if let Some((own, _)) = self.stagings[*rank].station().zip(self.stagings[to].station()) {
            stream.record(own.event(news, to)).map_err(from_driver)?;
        }
        self.watchdog.expect(Milestone { line, count, call });
        board.note_queued(line, count, block_bytes);
        Ok(())
    }

    /// Has `stream` wait for the latest such news that a peer has queued.
    pub(super) fn wait(
        &self,
        stream: &Stream,
        (news, from): (News, usize),
        call: Label,
    ) -> Result<()> {
        let Post { rank, board, .. } = self.post();
        let line = Line { news, from, to: *rank };
        let count = board.queued(line);
        self.watchdog.expect(Milestone { line, count, call });
        let queued = match self.stagings[from].station() {
            // Within a process, CUDA may reorder work whose dependence it cannot see.
            Some(station) => stream.wait(station.event(news, *rank)),
            // SAFETY: as in `signal`.
            None => unsafe { stream.wait_for_value(board.address(line), count) },
        };
        queued.map_err(from_driver)
    }

    /// Fails the communicator on every rank, unless it has failed already.
    pub(super) fn fail(&self, error: &Error) {
        self.post().engine.lock().fail_here(self.post().group, error);
    }

    /// The outcome of its calls on a stream that has `finished`.
    pub(super) fn conclude(&self, finished: &Result<()>) -> Result<()> {
        finished.clone().inspect_err(|error| self.fail(error))?;
        self.post().check_unspoilt()
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        // The watchdog is still there to end this wait. An error means that nothing runs any more.
        let _ = self.latest.lock().synchronize();
    }
}
