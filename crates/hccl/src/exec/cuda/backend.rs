//! The backend for ranks that can read one another's device memory. Its work is done once it is
//! queued on the caller's stream.
//!
//! In each stage it copies what it sends into its slot, signals, and tells the receivers so. Once its
//! senders have told it the same, it waits for their signals, folds straight from their slots,
//! signals back, and replies.
//!
//! The schedule is Mesh's or Star's. They have the fewest rounds, and their one fold takes the ranks
//! in order, so every result has strict mode's bits. A round sends each peer at most one block.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable, bytes_of};
use hccl_plan::{Algorithm, Collective, Policy, Topology, select};
use hcomm::cuda::{Address, Error, Fold, Result};
use rustc_hash::FxHashMap;

use super::footprint::address;
use super::mailbox::{Label, Mailbox};
use super::mappings::Location;
use super::peers::{Peers, Reached, Sharing, Signals};
use super::pool::Pooled;
use super::staging::Slot;
use crate::base::Lock;
use crate::call::{Pattern, Position, Request, Signature};
use crate::exec::chunks::{Chunks, Piece};
use crate::exec::executor::{Backend, Cursor};
use crate::exec::program::{
    Block, FoldTask, Message, Placement, Program, SendTask, Source, Stage, lower, transfer,
};

/// Blocks and pieces start this far apart, so that kernels can use vectors.
const ALIGNMENT: usize = 256;

/// While a rank reads no more than this of its peers' data, an all-reduce takes one round instead
/// of two. It is a guess.
const WHOLE_MAX_BYTES: usize = 16 << 20;

/// By their pattern, and whether they split the data.
#[derive(Default)]
pub(super) struct Programs(Lock<FxHashMap<(Pattern, bool), Arc<Program>>>);

/// What a sender tells a receiver of a piece.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Notice {
    location: Location,
    address: Address,
    slot: u64,
    /// The counts of the sender's signal, and of the receiver's.
    staged: u32,
    taken: u32,
}

pub(super) struct StagedCall {
    program: Arc<Program>,
    cursor: Cursor,
    state: State,
}

struct State {
    signature: Signature,
    chunks: Chunks,
    shares_gpu: bool,
    slot: Option<Pooled<Slot>>,
    slot_bytes: usize,
    /// How much of the slot this stage has filled, and the pieces that it has yet to announce.
    filled: usize,
    unannounced: Vec<(Label, Address)>,
    /// The pieces that peers may still be reading, with the counts that end that.
    unread: Vec<(Label, u32)>,
    received: Vec<(Label, Notice, Reached)>,
}

struct Staged<'a> {
    call: &'a mut State,
    signals: Signals<'a>,
    mailbox: &'a mut Mailbox,
}

impl Programs {
    fn get(&self, request: &Request<'_>, position: Position, shares_gpu: bool) -> Arc<Program> {
        let (Position { rank, ranks }, bytes) = (position, request.shared_bytes);
        let is_all_reduce = request.pattern == Pattern::Collective(Collective::AllReduce);
        let splits =
            is_all_reduce && !shares_gpu && bytes.saturating_mul(ranks - 1) > WHOLE_MAX_BYTES;
        let make = || {
            let schedule = match request.pattern {
                Pattern::Collective(collective) => {
                    let is_star = is_all_reduce && shares_gpu;
                    let algorithm = if is_star { Algorithm::Star } else { Algorithm::Mesh };
                    let (topology, policy) =
                        (Topology::one_server(ranks), Policy::new(false, Some(algorithm)));
                    // The plan for no data is the uncut one.
                    let plan =
                        select(collective, &topology, if splits { bytes } else { 0 }, &policy);
                    plan.schedule(collective, &topology, rank)
                }
                pattern => transfer(pattern, rank),
            };
            Arc::new(lower(&schedule, &Vec::from_iter(0..ranks), Placement::Apart))
        };
        self.0.lock().entry((request.pattern, splits)).or_insert_with(make).clone()
    }
}

impl StagedCall {
    pub fn new(
        peers: &Peers,
        programs: &Programs,
        request: &Request<'_>,
        sharing: Sharing,
    ) -> Self {
        let shares_gpu = sharing >= Sharing::Gpu;
        let (program, mut chunks) =
            (programs.get(request, peers.position, shares_gpu), Chunks::default());
        let room = match request.pattern {
            Pattern::Collective(_) => peers.slots.collective_bytes / program.blocks,
            _ => peers.slots.transfer_bytes,
        };
        chunks.bind(request, (program.blocks, ALIGNMENT), |longest| {
            longest.next_multiple_of(ALIGNMENT).min(room / ALIGNMENT * ALIGNMENT)
        });
        let pieces = program.stages.iter().map(|stage| stage.tasks.len()).max().unwrap_or(0);
        let state = State {
            signature: request.signature,
            slot_bytes: pieces * chunks.length,
            chunks,
            shares_gpu,
            slot: None,
            filled: 0,
            unannounced: Vec::new(),
            unread: Vec::new(),
            received: Vec::new(),
        };
        Self { program, cursor: Cursor::default(), state }
    }

    /// Queues what can be queued now, and tells whether that was all.
    pub fn advance(&mut self, signals: Signals<'_>, mailbox: &mut Mailbox) -> Result<bool> {
        let work = (&self.program.stages[..], self.state.chunks.count);
        self.cursor.run(&mut Staged { call: &mut self.state, signals, mailbox }, work, None)
    }

    /// Whether it is over or has been cut short.
    pub fn end(&mut self, signals: Signals<'_>) -> Result<()> {
        if !self.state.unread.is_empty() {
            // Nothing will keep the slot as it is until they have read it.
            signals.peers.flags.spoil(signals.rank());
        }
        signals.peers.slots.give_back(signals.stream, self.state.slot.take())
    }
}

impl Backend for Staged<'_> {
    type Task = SendTask;
    type Fold = FoldTask;
    type Error = Error;

    fn run(&mut self, task: &SendTask, chunk: usize) -> Result<bool> {
        let Some(piece) = self.piece(task.block, chunk) else { return Ok(true) };
        if !self.await_readers()? {
            return Ok(false);
        }
        if self.call.slot.is_none() {
            let slots = &self.signals.peers.slots;
            self.call.slot = slots.take(self.signals.user(), self.call.slot_bytes)?;
        }
        let Some(slot) = &self.call.slot else { return Ok(false) };
        let place = slot.address() + self.call.filled as Address;
        // SAFETY: `check_memory` found the piece on this device, and the slot has room for a stage.
        // A `Buffer` is freed only once its device is idle, and a slot never.
        unsafe { self.copy(place, address(piece), piece.len)? };
        self.call.filled += self.call.chunks.length;
        for &message in &task.to {
            let label = self.label(message, chunk, piece);
            self.call.unannounced.push((label, place));
        }
        Ok(true)
    }

    /// All waits come first, so that the kernels run in one turn on the GPU.
    fn before_folds(&mut self, stage: &Stage, chunk: usize) -> Result<bool> {
        self.announce()?;
        let mut labels = Vec::new();
        for fold in &stage.folds {
            let Some(piece) = self.piece(fold.into, chunk) else { continue };
            for source in &fold.sources {
                if let Source::Peer(message) = *source {
                    labels.push(self.label(message, chunk, piece));
                }
            }
        }
        let Some(notices) = self.mailbox.receive::<Notice>(&labels, size_of::<Notice>()) else {
            return Ok(false);
        };
        for (label, notice) in labels.into_iter().zip(notices) {
            let reached = self.signals.reach(label.peer, &notice.location)?;
            self.signals.wait(label.peer, (label.peer, notice.slot as u8), notice.staged)?;
            self.call.received.push((label, notice, reached));
        }
        Ok(true)
    }

    fn fold(&mut self, task: &FoldTask, chunk: usize) -> Result<bool> {
        let Some(piece) = self.piece(task.into, chunk) else { return Ok(true) };
        let inputs = task.sources.iter().filter_map(|source| match *source {
            Source::Local(block) => Some(address(self.call.chunks.piece(block, chunk))),
            Source::Peer(message) => {
                let sent = self.call.received.iter().find(|it| it.0.peer == message.rank);
                sent.map(|(_, notice, reached)| reached.translate(notice.address))
            }
        });
        let (into, inputs) = (address(piece), Vec::from_iter(inputs));
        let Signature { data_type, reduction, .. } = self.call.signature;
        // SAFETY: as in `run`, and a mapping ends only once the device is idle. The verifier proves
        // that a fold's blocks have one length, `check_memory` that they are aligned, and the
        // request's checks that they are the same memory or apart.
        unsafe {
            match (&inputs[..], reduction) {
                (&[from], _) if from != into => self.copy(into, from, piece.len)?,
                ([_, _, ..], Some(reduction)) => self.signals.stream.fold(Fold {
                    outputs: &[into],
                    inputs: &inputs,
                    bytes: piece.len,
                    reduction: Some((data_type, reduction, task.completes.unwrap_or(1))),
                    guard: None,
                })?,
                // A block that is in place already, or a barrier's.
                _ => {}
            }
        }
        Ok(true)
    }

    fn after_folds(&mut self, _: &Stage, _: usize) -> Result<()> {
        for (label, notice, _) in self.call.received.drain(..) {
            self.signals.signal((label.peer, notice.slot as u8), notice.taken)?;
            self.mailbox.send(label.reply(), &[]);
        }
        Ok(())
    }

    /// The next chunk reuses the slot, and after the last the process may exit.
    fn end_chunk(&mut self, _: usize) -> Result<bool> {
        self.await_readers()
    }
}

impl Staged<'_> {
    fn piece(&self, block: Block, chunk: usize) -> Option<Piece> {
        Some(self.call.chunks.piece(block, chunk)).filter(|piece| !piece.is_past_the_end(chunk))
    }

    fn label(&self, message: Message, chunk: usize, piece: Piece) -> Label {
        let pair_bytes = self.call.signature.op.counts_by_pair().then_some(piece.whole);
        Label { peer: message.rank, step: message.in_chunk(chunk).step, pair_bytes }
    }

    /// Processes that share a GPU take turns to run kernels, so there the driver is left to copy.
    ///
    /// # Safety
    /// The device can reach both ranges until the stream has passed here, and they are apart.
    unsafe fn copy(&self, into: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both.
        unsafe {
            match self.call.shares_gpu && bytes > 0 {
                true => self.signals.stream.copy_anywhere(into, from, bytes),
                false => self.signals.stream.copy(into, from, bytes),
            }
        }
    }

    /// Tells the receivers of what this stage has staged.
    fn announce(&mut self) -> Result<()> {
        let State { slot, filled, unannounced, unread, .. } = &mut *self.call;
        let Some(slot) = slot.as_mut().filter(|_| !unannounced.is_empty()) else { return Ok(()) };
        let rank = self.signals.rank();
        let staged = slot.advance(rank);
        self.signals.signal((rank, slot.number), staged)?;
        for (label, address) in unannounced.drain(..) {
            let (location, taken) = (slot.location, slot.advance(label.peer));
            let notice = Notice { location, address, slot: slot.number.into(), staged, taken };
            self.mailbox.send(label, bytes_of(&notice));
            unread.push((label.reply(), taken));
        }
        *filled = 0;
        Ok(())
    }

    /// Has the stream wait for the readers of the slot, once all have queued their reading.
    fn await_readers(&mut self) -> Result<bool> {
        let State { slot: Some(slot), unread, .. } = &mut *self.call else { return Ok(true) };
        let replies = Vec::from_iter(unread.iter().map(|&(label, _)| label));
        if self.mailbox.receive::<u8>(&replies, 0).is_none() {
            return Ok(false);
        }
        for &(label, taken) in &*unread {
            self.signals.wait(label.peer, (self.signals.rank(), slot.number), taken)?;
        }
        unread.clear();
        Ok(true)
    }
}
