//! The backend for a GPU's memory. Its work is done once it is queued on the caller's stream.
//!
//! In each stage it copies what it sends into its staging buffer and signals the receivers. Then it
//! waits for its senders' signals, folds straight from their staging buffers, and signals back.
//!
//! The schedule is always Mesh's. It has the fewest rounds, each of which costs a turn on a shared
//! GPU, and its one fold takes the ranks in order, so every result has strict mode's bits. A round
//! of it sends each peer at most one block, and no block is sent in two rounds.

use hccl_plan::{Algorithm, Collective, Policy, Schedule, Topology, select};
use hcomm::cuda::{Address, Stream};
use smallvec::SmallVec;

use super::flags::{MAX_RANKS, News};
use super::peers::{Label, Peers};
use super::{from_driver, unsupported};
use crate::base::{Error, Result};
use crate::call::{Pattern, Position, Request, Signature};
use crate::exec::chunks::{Chunks, Piece};
use crate::exec::executor::{Backend, Cursor};
use crate::exec::program::{
    Block, FoldTask, Message, Placement, Program, SendTask, Source, Stage, lower, transfer,
};

/// Blocks and slots start this far apart, so that kernels can use vectors.
const ALIGNMENT: usize = 256;

/// While a rank reads no more than this of its peers' data, an all-reduce takes one round instead
/// of two. It is a guess.
const WHOLE_MAX_BYTES: usize = 16 << 20;

/// One collective, send or receive.
pub(crate) struct GpuCall<'a> {
    program: Program,
    cursor: Cursor,
    backend: Gpu<'a>,
}

#[derive(derive_more::From)]
pub(crate) enum Fault {
    #[from]
    Driver(hcomm::cuda::Error),
    /// A sender's block has another length than this rank's: its rank, our length and its own.
    Length(usize, (usize, usize)),
}

struct Gpu<'a> {
    peers: &'a Peers,
    stream: &'a Stream,
    signature: Signature,
    label: Label,
    chunks: Chunks,
    /// Whether slots go by the receiver, since a block's number differs between the two ends.
    is_by_pair: bool,
    has_sent_in_stage: bool,
    /// The peers that have been offered a piece of this chunk.
    readers: SmallVec<[usize; MAX_RANKS]>,
    awaited: Option<usize>,
    has_moved: bool,
}

impl<'a> GpuCall<'a> {
    /// A kernel that meets a bad address ends every stream of the process, so the likely ones are
    /// refused here. This has no effect.
    pub fn new(peers: &'a Peers, stream: &'a Stream, request: &Request<'_>) -> Result<Self> {
        let Position { rank, ranks } = peers.position;
        let Signature { data_type, reduction, .. } = request.signature;
        let (schedule, is_by_pair) = match request.pattern {
            _ if reduction.is_some() && !Stream::can_fold(data_type) => {
                let what = format!("reductions of {data_type}");
                return Err(unsupported(&what, "convert the data, or reduce it on the host"));
            }
            _ if request.lane != 0 => {
                return Err(unsupported("lanes", "use a communicator for each"));
            }
            Pattern::RecvAny => {
                return Err(unsupported("a receive from any rank", "name the rank"));
            }
            Pattern::Collective(it) => {
                (mesh(it, peers.position, request.shared_bytes), it == Collective::AllToAll)
            }
            pattern => (transfer(pattern, rank), true),
        };
        let program = lower(&schedule, &Vec::from_iter(0..ranks), Placement::Apart);
        let (mut chunks, slots) =
            (Chunks::default(), if is_by_pair { ranks } else { program.blocks });
        chunks.bind(request, (program.blocks, ALIGNMENT), |_| {
            peers.capacity / slots / ALIGNMENT * ALIGNMENT
        });
        check_memory(peers, request, &program, &chunks)?;
        let backend = Gpu {
            peers,
            stream,
            signature: request.signature,
            label: Label(Default::default(), request.pattern),
            chunks,
            is_by_pair,
            has_sent_in_stage: false,
            readers: SmallVec::new(),
            awaited: None,
            has_moved: false,
        };
        Ok(Self { program, cursor: Cursor::default(), backend })
    }

    pub fn label(&mut self) -> &mut Label {
        &mut self.backend.label
    }

    /// Queues what can be queued now. Returns the peer that it then awaits, unless it is over, and
    /// whether it has moved.
    pub fn advance(&mut self) -> Result<(Option<usize>, bool), Fault> {
        let Self { program, cursor, backend } = self;
        (backend.awaited, backend.has_moved) = (None, false);
        cursor.run(backend, (&program.stages, backend.chunks.count), None)?;
        Ok((backend.awaited, backend.has_moved))
    }

    /// Ends it, in a communicator that has failed.
    pub fn abandon(self) {
        if !self.backend.readers.is_empty() {
            // Nothing will keep the staging buffer as it is until they have read it.
            self.backend.peers.flags.spoil(self.backend.peers.position.rank);
        }
    }
}

impl Backend for Gpu<'_> {
    type Task = SendTask;
    type Fold = FoldTask;
    type Error = Fault;

    fn run(&mut self, task: &SendTask, chunk: usize) -> Result<bool, Fault> {
        let Some(piece) = self.piece(task.block, chunk) else { return Ok(true) };
        if !self.has_sent_in_stage && !self.is_all_taken() {
            return Ok(false);
        }
        let (peers, rank) = (self.peers, self.peers.position.rank);
        let slot = peers.stagings[rank].address() + self.slot(task.block, task.to[0].rank);
        // SAFETY: `check_memory` found the piece on this device, and `new` made a chunk fit a slot.
        // A `Buffer` is freed only once its device is idle, and a staging buffer never.
        unsafe { self.stream.copy(slot, address(piece), piece.len)? };
        for &Message { rank: to, .. } in &task.to {
            if !self.readers.contains(&to) {
                self.readers.push(to);
            }
            peers.signal(self.stream, (News::Staged, to, piece.whole), self.label)?;
        }
        (self.has_sent_in_stage, self.has_moved) = (true, true);
        Ok(true)
    }

    /// All waits come first, so that the kernels run in one turn on the GPU.
    fn before_folds(&mut self, stage: &Stage, chunk: usize) -> Result<bool, Fault> {
        let (senders, flags) = (self.senders(stage, chunk), &self.peers.flags);
        let rank = self.peers.position.rank;
        self.awaited = senders.iter().map(|it| it.0).find(|&it| !flags.is_on_offer(it, rank));
        if self.awaited.is_some() {
            return Ok(false);
        }
        // The handshake has compared all else, but only each pair knows an all-to-all's lengths.
        for &(sender, ours) in &senders {
            let theirs = flags.offered_bytes(sender, rank);
            if theirs != ours {
                return Err(Fault::Length(sender, (ours, theirs)));
            }
        }
        for &(sender, _) in &senders {
            self.peers.wait(self.stream, (News::Staged, sender), self.label)?;
        }
        Ok(true)
    }

    fn fold(&mut self, task: &FoldTask, chunk: usize) -> Result<bool, Fault> {
        let Some(piece) = self.piece(task.into, chunk) else { return Ok(true) };
        let (into, slot) = (address(piece), self.slot(task.into, self.peers.position.rank));
        let inputs = task.sources.iter().map(|source| match *source {
            Source::Local(block) => address(self.chunks.piece(block, chunk)),
            Source::Peer(message) => self.peers.stagings[message.rank].address() + slot,
        });
        let inputs: SmallVec<[Address; MAX_RANKS]> = inputs.collect();
        let Signature { data_type, reduction, .. } = self.signature;
        // SAFETY: as in `run`, and `GpuComm` keeps the peers' staging buffers mapped until its latest
        // call is over. The verifier proves that a fold's blocks have one length, `check_memory`
        // that they are aligned, and the request's checks that they are the same memory or apart.
        unsafe {
            match (&inputs[..], reduction) {
                (&[from], _) if from != into => self.stream.copy(into, from, piece.len)?,
                ([_, _, ..], Some(reduction)) => {
                    let (memory, divisor) = ((into, &inputs[..], piece.len), task.completes);
                    self.stream.fold(memory, (data_type, reduction), divisor.unwrap_or(1))?
                }
                // A block that is in place already, or a barrier's.
                _ => {}
            }
        }
        Ok(true)
    }

    fn after_folds(&mut self, stage: &Stage, chunk: usize) -> Result<(), Fault> {
        for (sender, bytes) in self.senders(stage, chunk) {
            self.peers.signal(self.stream, (News::Taken, sender, bytes), self.label)?;
        }
        (self.has_sent_in_stage, self.has_moved) = (false, true);
        Ok(())
    }

    /// The next chunk reuses the slots, and after the last the process may exit.
    fn end_chunk(&mut self, _: usize) -> Result<bool, Fault> {
        if !self.is_all_taken() {
            return Ok(false);
        }
        for &reader in &self.readers {
            self.peers.wait(self.stream, (News::Taken, reader), self.label)?;
        }
        self.readers.clear();
        Ok(true)
    }
}

impl Gpu<'_> {
    fn piece(&self, block: Block, chunk: usize) -> Option<Piece> {
        Some(self.chunks.piece(block, chunk)).filter(|piece| !piece.is_past_the_end(chunk))
    }

    /// Where in its sender's staging buffer a block's pieces wait for `receiver`.
    fn slot(&self, block: Block, receiver: usize) -> Address {
        let index = block.index();
        (if self.is_by_pair { receiver } else { index } * self.chunks.length) as Address
    }

    /// Whether every reader has queued its reading of the last piece that it was offered.
    fn is_all_taken(&mut self) -> bool {
        let Peers { flags, position, .. } = self.peers;
        self.awaited =
            self.readers.iter().copied().find(|&it| flags.is_on_offer(position.rank, it));
        self.awaited.is_none()
    }

    /// Each with the length that its block should have.
    fn senders(&self, stage: &Stage, chunk: usize) -> SmallVec<[(usize, usize); MAX_RANKS]> {
        let folds = stage.folds.iter().filter_map(|it| Some((it, self.piece(it.into, chunk)?)));
        let senders = folds.flat_map(|(fold, piece)| {
            fold.sources.iter().filter_map(move |source| match source {
                Source::Peer(message) => Some((message.rank, piece.whole)),
                Source::Local(_) => None,
            })
        });
        senders.collect()
    }
}

fn address(piece: Piece) -> Address {
    piece.start.addr() as Address
}

fn mesh(collective: Collective, Position { rank, ranks }: Position, bytes: usize) -> Schedule {
    let splits =
        collective == Collective::AllReduce && bytes.saturating_mul(ranks - 1) > WHOLE_MAX_BYTES;
    let (topology, policy) =
        (Topology::one_server(ranks), Policy::new(true, Some(Algorithm::Mesh)));
    // The plan for no data is the uncut one.
    let plan = select(collective, &topology, if splits { bytes } else { 0 }, &policy);
    plan.schedule(collective, &topology, rank)
}

fn check_memory(
    peers: &Peers,
    request: &Request<'_>,
    program: &Program,
    chunks: &Chunks,
) -> Result<()> {
    let alignment =
        request.signature.reduction.map_or(1, |_| request.signature.data_type.size() as u64);
    let sent = program.stages.iter().flat_map(|stage| &stage.tasks).map(|task| task.block);
    let folded = program.stages.iter().flat_map(|stage| &stage.folds).flat_map(|fold| {
        let local = |source: &Source| if let Source::Local(it) = *source { Some(it) } else { None };
        fold.sources.iter().filter_map(local).chain([fold.into])
    });
    let blocks = sent.chain(folded);
    for (name, is_input) in [("input", true), ("output", false)] {
        let blocks = blocks.clone().filter(|it| matches!(it, Block::Input(_)) == is_input);
        let mut pieces = blocks.map(|block| chunks.piece(block, 0));
        let Some(start) = pieces.find(|piece| piece.len > 0).map(address) else { continue };
        if !peers.device.owns(start).map_err(from_driver)? {
            let index = peers.device.index();
            return Err(Error::invalid(format!(
                "the {name} buffer is not memory of GPU {index}; copy it there first"
            )));
        }
        if !start.is_multiple_of(alignment) {
            return Err(Error::invalid(format!(
                "the {name} buffer's address is not a multiple of {alignment}; align its elements"
            )));
        }
    }
    Ok(())
}
