//! A call that goes through the host: between servers, or between GPUs that cannot reach each other.
//!
//! The host's backend runs it, on a ring of chunks in pinned memory. The stream copies later chunks
//! into the ring and earlier ones out of it meanwhile. It never waits for a peer.

use hccl_plan::chunking::WINDOW;
use hcomm::cuda::{Address, Event, PinnedMemory, Result, Stream};

use super::footprint::{Footprint, address};
use super::pool::{Pool, Pooled};
use crate::call::{Blocks, Cut, Layout, Request};
use crate::exec::chunks::{CACHE_LINE, Chunks};
use crate::exec::execution::Execution;
use crate::exec::group::Group;
use crate::exec::host::{Host, Turn};
use crate::exec::program::{Block, Program};

/// The chunks that peers may still be reading, the one that is running, and two ahead of it.
const DEPTH: usize = WINDOW + 2;

/// So that calls of many small sizes share one ring.
const SMALLEST_RING: usize = 64 << 10;

pub(super) struct Ring {
    memory: PinnedMemory,
    /// For each place, the end of the copies that have made it ready for its chunk.
    events: Vec<Event>,
}

/// The call's part under the engine's lock.
pub(in crate::exec) struct Relayed {
    program: usize,
    /// How many chunks may have run, and whether that has just risen.
    limit: usize,
    has_risen: bool,
    put_off: Vec<usize>,
}

pub(super) struct RelayedCall {
    request: Request<'static>,
    on_device: Footprint,
    /// For the input and the output: each block's length, and where in the ring its pieces lie.
    layouts: [(Vec<usize>, Vec<usize>); 2],
    ring_bytes: usize,
    ring: Option<Pooled<Ring>>,
    /// How many chunks have been queued for the ring, have arrived there, and are queued to leave it.
    fetched: usize,
    arrived: usize,
    stored: usize,
    lap: Option<usize>,
}

impl RelayedCall {
    /// Takes over a `call` that has been begun as if the device's addresses were the host's.
    pub fn new(request: &Request<'_>, call: &mut Execution, group: &mut Group) -> (Self, Relayed) {
        let Request { signature, pattern, lane, .. } = *request;
        let program = group.program_for(request);
        let (blocks, chunks) =
            (group.programs[program].blocks, std::mem::take(&mut call.host.chunks));
        let on_device = Footprint::new(pattern, group.position.rank, blocks, chunks);
        let (chunks, mut ring_bytes) = (&on_device.chunks, 0);
        let layouts = [Block::Input, Block::Output].map(|side| {
            let lengths = Vec::from_iter((0..blocks).map(|it| chunks.piece(side(it), 0).whole));
            let mut places = vec![0; blocks];
            for block in on_device.used.iter().flatten().filter(|it| **it == side(it.index())) {
                places[block.index()] = ring_bytes;
                let room = lengths[block.index()].min(DEPTH * chunks.length);
                ring_bytes += room.next_multiple_of(CACHE_LINE);
            }
            (lengths, places)
        });
        let call = Self {
            request: Request::empty(signature, pattern, lane),
            on_device,
            layouts,
            ring_bytes: ring_bytes.next_power_of_two().max(SMALLEST_RING),
            ring: None,
            fetched: 0,
            arrived: 0,
            stored: 0,
            lap: None,
        };
        (call, Relayed { program, limit: 0, has_risen: false, put_off: Vec::new() })
    }

    /// Whether its job may be waiting for the stream, of which no peer will bring news.
    pub fn awaits_stream(&self) -> bool {
        self.arrived <= self.stored
    }

    /// Queues the copies that are due once `done` chunks have run, and lets the job run further.
    pub fn advance(
        &mut self,
        (stream, rings): (&Stream, &Pool<Ring>),
        done: usize,
        (on_host, part): (&mut Chunks, &mut Relayed),
    ) -> Result<()> {
        if self.ring.is_none() {
            let (device, bytes) = (stream.device(), self.ring_bytes);
            self.ring = rings.take((stream, self.request.lane), bytes, |_| {
                let events = (0..DEPTH).map(|_| Event::new(device)).collect::<Result<_>>()?;
                Ok(Ring { memory: PinnedMemory::new(device, bytes)?, events })
            })?;
        }
        self.store(stream, done)?;
        let Some(ring) = &self.ring else { return Ok(()) };
        // The host's backend has its loans back from all but the last chunks.
        let returned = (done + 1).saturating_sub(WINDOW);
        while self.fetched < self.on_device.chunks.count.min(returned + DEPTH) {
            for (device, host, bytes) in self.pieces(ring, 0, self.fetched) {
                // SAFETY: `check_memory` found the block on this device, and `new` made room for it.
                // A `Buffer` or a ring is freed only once its device is idle.
                unsafe { stream.copy_anywhere(host, device, bytes)? };
            }
            stream.record(&ring.events[self.fetched % DEPTH])?;
            self.fetched += 1;
        }
        while self.arrived < self.fetched && ring.events[self.arrived % DEPTH].is_reached()? {
            self.arrived += 1;
        }
        let lap = done / DEPTH;
        if self.lap.replace(lap) != Some(lap) {
            self.bind(ring, lap, on_host);
        }
        let limit = self.arrived.min((lap + 1) * DEPTH);
        part.has_risen |= limit > std::mem::replace(&mut part.limit, limit);
        Ok(())
    }

    pub fn end(&mut self, (stream, rings): (&Stream, &Pool<Ring>), has_run: bool) -> Result<()> {
        let stored = if has_run { self.store(stream, self.on_device.chunks.count) } else { Ok(()) };
        stored.and(rings.give_back(stream, self.ring.take()))
    }

    fn store(&mut self, stream: &Stream, done: usize) -> Result<()> {
        let Some(ring) = &self.ring else { return Ok(()) };
        for (device, host, bytes) in (self.stored..done).flat_map(|it| self.pieces(ring, 1, it)) {
            // SAFETY: as in `advance`. The host touches that place again only after a later event.
            unsafe { stream.copy_anywhere(device, host, bytes)? };
        }
        self.stored = done;
        Ok(())
    }

    /// A chunk's pieces that the call reads (`side` 0) or writes: where each is on the device and in
    /// the ring, and its length.
    fn pieces(
        &self,
        ring: &Ring,
        side: usize,
        chunk: usize,
    ) -> impl Iterator<Item = (Address, Address, usize)> {
        let Footprint { chunks, used, .. } = &self.on_device;
        let start = ring.memory.as_ptr().expose_provenance() + chunk % DEPTH * chunks.length;
        used[side].iter().filter_map(move |&block| {
            let (_, places) = &self.layouts[usize::from(matches!(block, Block::Output(_)))];
            let piece = chunks.piece(block, chunk);
            let in_ring = (start + places[block.index()]) as Address;
            (piece.len > 0).then_some((address(piece), in_ring, piece.len))
        })
    }

    /// Lays the blocks out so that the chunks of this `lap` fall on the ring.
    fn bind(&self, ring: &Ring, lap: usize, on_host: &mut Chunks) {
        let Footprint { chunks, blocks, .. } = &self.on_device;
        let base = ring.memory.as_ptr().wrapping_sub(lap * DEPTH * chunks.length);
        let [input, output] = self.layouts.each_ref().map(|(lengths, places)| Layout {
            base,
            cut: Cut::Uneven { blocks: Blocks::displaced(lengths, places), size: 1 },
        });
        on_host.bind(&Request { input, output, ..self.request }, (*blocks, 1), |_| chunks.length);
        on_host.count = chunks.count;
    }
}

impl Relayed {
    /// Runs the chunks that are in the ring, and tells whether the call is over.
    pub(super) fn run(
        &mut self,
        call: &mut Execution,
        group: &Group,
        turn: &mut Turn<'_>,
    ) -> hcomm::Result<bool> {
        let Ok(context) = &group.health else { return Ok(false) };
        turn.moved |= std::mem::take(&mut self.has_risen);
        let Execution { host: call, envelope, awaited, cursor, .. } = call;
        let Program { stages, senders, .. } = &group.programs[self.program];
        let count = call.chunks.count;
        // Like a search, it must not offer a sender the whole of a block: the ring has only a part.
        let mut host = Host { call, turn, context, envelope, awaited, senders, is_searching: true };
        Ok(cursor.run(&mut host, (stages, self.limit), Some(&mut self.put_off))?
            && self.limit == count)
    }
}
