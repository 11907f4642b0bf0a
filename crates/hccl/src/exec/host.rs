//! The backend for the host's memory: sends and folds on an endpoint's links.

use std::collections::VecDeque;

use hccl_plan::chunking::{LARGEST_PIECE, MESSAGE_BITS, WINDOW};
use hcomm::bootstrap::MAX_RANKS;
use hcomm::kernel::compression::{pack, packed_len, unpack};
use hcomm::kernel::{CacheShare, Compression, Reducer, Store, Widening};
use hcomm::roce::DIRECT_FROM;
use hcomm::{
    Context, Delivery, Endpoint, Envelope, Fold, Loan, MAX_MESSAGE, Operand, Outcome, Staging,
};

use super::chunks::{CACHE_LINE, Chunks, Piece};
use super::executor::Backend;
use super::group::Group;
use super::program::{
    Block, Coding, FoldTask, Message, Placement, Program, SendTask, Source, Stage,
};
use crate::Reduction;
use crate::base::Effort;
use crate::call::Request;

const _: () = assert!(LARGEST_PIECE <= MAX_MESSAGE && MAX_RANKS <= u16::MAX as usize);

/// A shorter piece takes less time than giving up the lock and taking it again.
const UNLOCK_FROM: usize = 16 << 10;

/// One poll's use of an endpoint.
pub(super) struct Turn<'a> {
    pub endpoint: &'a mut Endpoint,
    pub effort: Effort,
    /// How many more bytes may be moved before others get a turn.
    pub budget: usize,
    /// Whether long copies and reductions are left for when the lock is released.
    pub may_unlock: bool,
    /// Whether anything has been done.
    pub moved: bool,
    /// Whether something was put off that waits for no peer.
    pub has_more: bool,
}

impl Turn<'_> {
    #[inline(always)]
    pub fn unlocks(&self, bytes: usize) -> bool {
        self.may_unlock && bytes >= UNLOCK_FROM
    }
}

/// What a call keeps between turns.
#[derive(Default)]
pub(super) struct HostCall {
    pub chunks: Chunks,
    pub scratch: Vec<u8>,
    pub scratch_bytes: usize,
    pub loans: VecDeque<Loan>,
    /// Whether it has all that it needs, and waits only to tell its lenders so.
    pub is_repaying: bool,
    /// Whether it is a receive that would take a shorter send.
    pub may_be_shorter: bool,
    counts_by_pair: bool,
    reducer: Option<Reducer>,
    /// For a widened program, with the number of ranks.
    widening: Option<(&'static Widening, u16)>,
    /// How many times as long as the caller's blocks those in scratch are.
    growth: usize,
    packing: Option<Packing>,
    outgrows_cache: bool,
    /// Loans are counted from the call's start: those reclaimed, those made before this stage,
    /// and those made before each of the last chunks.
    reclaimed: usize,
    before_stage: usize,
    before_chunk: [usize; WINDOW],
    /// While there is such work, the call does nothing else.
    pub unlocked: Option<Unlocked>,
    fold: Fold,
    staging: Staging,
    /// The block that staging has filled as a twin, until its fold is passed over.
    copied: Option<Block>,
}

/// What a compressed call knows of its packed blocks.
#[derive(Clone, Copy)]
struct Packing {
    compression: Compression,
    averages: bool,
    /// Where in scratch their slots begin, and the length of each.
    offset: usize,
    stride: usize,
}

/// Work that needs no endpoint, and so no lock.
pub(super) enum Unlocked {
    /// It is dropped once it has run, since it may hold a window's lock.
    Step(Option<hcomm::rma::Part>),
    Fold,
    Staging,
    Conversion {
        into: Block,
        from: Block,
        chunk: usize,
    },
    Coding {
        into: Block,
        coding: Coding,
        chunk: usize,
    },
}

impl HostCall {
    #[inline(always)]
    pub fn start(
        &mut self,
        request: &Request<'_>,
        program: usize,
        group: &Group,
        cache: CacheShare,
    ) {
        let Program { blocks, scratch_slots, placement, compression, .. } = group.programs[program];
        self.counts_by_pair = request.signature.op.counts_by_pair();
        self.may_be_shorter = group.may_be_shorter(request);
        let widening =
            (placement == Placement::Widened).then(|| request.signature.widening()).flatten();
        self.reducer = widening.map(|it| it.reducer).or(request.signature.reducer());
        self.widening = widening.map(|it| (it, group.position.ranks as u16));
        self.growth = widening.map_or(1, |it| it.growth);
        self.chunks.bind(request, (blocks, CACHE_LINE), |longest| match self.growth {
            1 => group.piece_length(request.pattern, longest),
            growth => group.piece_length(request.pattern, longest.saturating_mul(growth)) / growth,
        });
        self.outgrows_cache = cache.is_outgrown_by(self.chunks.bytes());
        self.scratch_bytes = scratch_slots * self.chunks.length * self.growth;
        self.packing = compression.map(|compression| {
            let offset = self.scratch_bytes;
            let stride = packed_len(compression, self.chunks.length).next_multiple_of(CACHE_LINE);
            self.scratch_bytes += group.programs[program].packed_slots * stride;
            let averages = request.signature.reduction == Some(Reduction::Average);
            Packing { compression, averages, offset, stride }
        });
        (self.reclaimed, self.before_stage, self.before_chunk) = (0, 0, [0; WINDOW]);
        (self.is_repaying, self.copied) = (false, None);
        self.loans.clear();
    }

    /// Only a running call has scratch, however many are queued.
    pub fn take_scratch(&mut self, scratch: Vec<u8>) -> hcomm::Result<()> {
        self.scratch = scratch;
        let more = self.scratch_bytes.saturating_sub(self.scratch.len());
        let no_memory = |_| hcomm::Error::OutOfMemory(self.scratch_bytes);
        self.scratch.try_reserve_exact(more).map_err(no_memory)?;
        self.scratch.resize(self.scratch.len() + more, 0);
        Ok(())
    }

    pub fn has_unlocked_work(&self) -> bool {
        self.unlocked.is_some()
    }

    /// # Safety
    /// It is called once after the turn that left the work, and before [`Self::relock`].
    pub unsafe fn work_unlocked(&mut self) {
        match self.unlocked {
            // SAFETY: `Job::work_unlocked` comes here once for each started fold, by its flag.
            Some(Unlocked::Fold) => unsafe { self.fold.run() },
            // SAFETY: the payload and a twin are the request's memory. Its call cannot end, since
            // its poller holds the job, and `Member::end` waits for that.
            Some(Unlocked::Staging) => unsafe { self.staging.fill() },
            Some(Unlocked::Conversion { into, from, chunk }) => self.convert(into, from, chunk),
            Some(Unlocked::Coding { into, coding, chunk }) => self.code(into, coding, chunk),
            Some(Unlocked::Step(ref mut part)) => {
                // SAFETY: it is taken, so it runs once. Its job cannot end while its poller holds it.
                part.take().into_iter().for_each(|part| unsafe { part.run() })
            }
            None => {}
        }
    }

    /// Gives back the messages that the unlocked work has read.
    pub fn relock(&mut self, endpoint: &mut Endpoint) -> hcomm::Result<()> {
        self.unlocked = None;
        endpoint.finish_fold(&mut self.fold)
    }

    /// Lets go of what a call that has failed holds of the endpoint.
    pub fn abandon(&mut self, endpoint: &mut Endpoint) {
        // Its first error is the one that counts.
        let _ = self.relock(endpoint);
        endpoint.cancel_send(&mut self.staging);
    }

    #[inline(always)]
    fn store(&self, is_write_only: bool) -> Store {
        if self.outgrows_cache { Store::beyond_cache(is_write_only) } else { Store::Cached }
    }

    /// Widens the input into scratch, or narrows the output out of that.
    #[inline(never)]
    fn convert(&mut self, into: Block, from: Block, chunk: usize) {
        let Some((widening, ranks)) = self.widening else { return };
        let (target, source) = (self.piece(into, chunk), self.piece(from, chunk));
        // SAFETY: the request's maker keeps its blocks valid. Lowering pairs each with a block of
        // the same number in this call's own scratch, which `piece` makes `growth` times as long.
        unsafe {
            match from {
                Block::Input(_) => widening.widen(target.start, source.start, source.len),
                _ => widening.narrow(target.start, source.start, target.len, ranks),
            }
        }
    }

    /// Packs a block, or adds packed ones up.
    #[inline(never)]
    fn code(&mut self, into: Block, coding: Coding, chunk: usize) {
        let Some(Packing { compression, averages, .. }) = self.packing else { return };
        let target = self.piece(into, chunk);
        match coding {
            Coding::Pack { from } => {
                let source = self.piece(from, chunk);
                // SAFETY: the request's maker keeps its blocks valid. `compress` gives the packed
                // block the same number, and a slot that `start` has made room for in scratch.
                unsafe { pack(compression, target.start, source.start, source.len) }
            }
            Coding::Unpack { plain, slot, count, completes } => {
                let mut sum = plain.map(|block| self.piece(block, chunk).start.cast_const());
                for term in 0..count {
                    let packed = Block::Packed { index: into.index(), slot: slot + term };
                    let terms = (sum, self.piece(packed, chunk).start.cast_const());
                    let divisor = completes.filter(|_| averages && term + 1 == count).unwrap_or(1);
                    // SAFETY: as above. Plain blocks of one number are the same memory or apart.
                    unsafe { unpack(compression, target.start, terms, target.len, divisor) };
                    sum = Some(target.start);
                }
            }
        }
    }

    #[inline(always)]
    fn piece(&mut self, block: Block, chunk: usize) -> Piece {
        let piece = self.chunks.piece(block, chunk);
        match block {
            Block::Input(_) | Block::Output(_) => piece,
            Block::Scratch { slot, .. } => {
                let offset = slot * self.chunks.length * self.growth;
                let start = self.scratch.as_mut_ptr().wrapping_add(offset);
                Piece { start, len: piece.len * self.growth, whole: piece.whole * self.growth }
            }
            Block::Packed { slot, .. } => self.packed(piece, slot),
        }
    }

    /// What a `piece` is packed into.
    #[inline(never)]
    fn packed(&mut self, piece: Piece, slot: usize) -> Piece {
        let Packing { compression, offset, stride, .. } =
            self.packing.expect("only a compressed program has packed blocks");
        let start = self.scratch.as_mut_ptr().wrapping_add(offset + slot * stride);
        Piece { start, len: packed_len(compression, piece.len), ..piece }
    }
}

/// One call during one turn.
pub(super) struct Host<'a, 'e> {
    pub call: &'a mut HostCall,
    pub turn: &'a mut Turn<'e>,
    pub context: &'a Context,
    pub envelope: &'a mut Envelope,
    /// Gets the endpoints that it waits for.
    pub awaited: &'a mut Vec<usize>,
    /// The endpoints that it receives from.
    pub senders: &'a [usize],
    /// A receive that has yet to find its sender must not offer one place to them all.
    pub is_searching: bool,
}

impl Backend for Host<'_, '_> {
    type Task = SendTask;
    type Fold = FoldTask;
    type Error = Box<hcomm::Error>;

    #[inline(always)]
    fn run(&mut self, task: &SendTask, chunk: usize) -> hcomm::Result<bool> {
        let Some(Piece { start, len, .. }) = self.piece(task.block, chunk) else { return Ok(true) };
        // Its peers would give a pull no destination.
        let is_blind = self.is_searching && task.delivery == Delivery::MayPull;
        let delivery = if is_blind { Delivery::MayLend } else { task.delivery };
        let (payload, is_staged) = ((start.cast_const(), len), self.call.staging.is_started());
        let is_lent = len > self.turn.budget && self.turn.endpoint.would_lend(payload, delivery);
        let cost = if is_lent || is_staged { 0 } else { len };
        if !self.affords(cost) {
            return Ok(false);
        }
        let targets = task.to.iter().map(|message| message.in_chunk(chunk));
        let unlocks = self.turn.unlocks(cost);
        let twin =
            task.twin.filter(|_| !is_staged).map(|it| (it, self.call.piece(it, chunk).start));
        let store = self.call.store(true);
        let (HostCall { staging, loans, unlocked, copied, .. }, endpoint) =
            (&mut *self.call, &mut *self.turn.endpoint);
        if (unlocks || twin.is_some())
            && endpoint.start_send(staging, targets.clone(), payload, delivery)?
        {
            *copied = twin.filter(|&(_, start)| staging.add_twin((start, store))).map(|it| it.0);
            if unlocks {
                *unlocked = Some(Unlocked::Staging);
                return Ok(!self.note(Outcome::Done, cost));
            }
            // SAFETY: the request's maker keeps both blocks valid, and the call is not in place.
            unsafe { staging.fill() };
        }
        let (context, envelope) = (self.context, &*self.envelope);
        // SAFETY: the request's maker keeps its memory valid. Lowering lends only what no fold
        // overwrites before it is returned, and names a peer once in a task. `end_chunk` does not
        // let the call end with loans out, and a failure closes the context. A staging is this
        // task's, since the cursor has not moved, and it is filled, or `affords` would have refused.
        let outcome = unsafe {
            match staging.is_started() {
                true => endpoint.finish_send(staging, context, envelope, targets, loans)?,
                false => endpoint.send(context, envelope, targets, payload, delivery, loans)?,
            }
        };
        Ok(self.note(outcome, cost))
    }

    #[inline(always)]
    fn before_folds(&mut self, stage: &Stage, _: usize) -> hcomm::Result<bool> {
        if stage.awaits_loans { self.reclaim(self.call.before_stage) } else { Ok(true) }
    }

    #[inline(never)]
    fn fold(&mut self, task: &FoldTask, chunk: usize) -> hcomm::Result<bool> {
        let Some(piece) = self.piece(task.into, chunk) else { return Ok(true) };
        if self.call.copied.take_if(|block| *block == task.into).is_some() {
            return Ok(true);
        }
        if !self.affords(piece.len) {
            return Ok(false);
        }
        let (into, unlocks) = ((piece.start, piece.len), self.turn.unlocks(piece.len));
        if let Some(from) = self.call.widening.and_then(|_| task.converts()) {
            match unlocks {
                true => {
                    self.call.unlocked = Some(Unlocked::Conversion { into: task.into, from, chunk })
                }
                false => self.call.convert(task.into, from, chunk),
            }
            return Ok(self.note(Outcome::Done, piece.len));
        }
        if let Some(coding) = task.coding {
            match unlocks {
                true => {
                    self.call.unlocked = Some(Unlocked::Coding { into: task.into, coding, chunk })
                }
                false => self.call.code(task.into, coding, chunk),
            }
            return Ok(self.note(Outcome::Done, piece.len));
        }
        let is_copy = task.sources.len() == 1 && !self.is_searching;
        let is_long = self.call.chunks.count > 1 && (chunk > 0 || !self.call.may_be_shorter);
        if let Some(message) = task.early.filter(|_| is_copy && is_long) {
            self.expect(piece, message, chunk)?;
        }
        let (call, endpoint, envelope) =
            (&mut *self.call, &mut *self.turn.endpoint, &*self.envelope);
        let reduction = task.reduction(call.reducer);
        let store = call.store(task.write_only);
        let mut fold = unlocks.then(|| std::mem::take(&mut call.fold));
        let operands = task.sources.iter().map(|source| match *source {
            Source::Local(block) => Operand::Local(call.piece(block, chunk).start),
            Source::Peer(message) if is_copy => Operand::Copied(message.in_chunk(chunk)),
            Source::Peer(message) => Operand::Peer(message.in_chunk(chunk)),
        });
        // SAFETY: the request's maker keeps its memory valid, and its job finishes a started fold
        // before it ends. The verifier proves that a fold's blocks have one number, and so one
        // length, and that it names a peer once. The request's blocks are the same memory or apart.
        let outcome = unsafe {
            match &mut fold {
                Some(fold) => endpoint.start_fold(fold, envelope, into, operands, reduction, store),
                None => endpoint.fold(envelope, into, operands, reduction, store),
            }
        };
        if let Some(fold) = fold {
            call.fold = fold;
            call.unlocked = matches!(outcome, Ok(Outcome::Done)).then_some(Unlocked::Fold);
        }
        Ok(self.note(outcome?, piece.len))
    }

    #[inline(always)]
    fn after_folds(&mut self, _: &Stage, _: usize) -> hcomm::Result<()> {
        self.call.before_stage = self.call.reclaimed + self.call.loans.len();
        Ok(())
    }

    /// A rank runs at most [`WINDOW`] chunks ahead of the readers of its data.
    #[inline(always)]
    fn end_chunk(&mut self, chunk: usize) -> hcomm::Result<bool> {
        self.call.before_chunk[chunk % WINDOW] = self.call.before_stage;
        if chunk + 1 < self.call.chunks.count {
            return self.reclaim(self.call.before_chunk[(chunk + 1) % WINDOW]);
        }
        if !(self.affords(0) && self.reclaim(self.call.before_stage)?) {
            return Ok(false);
        }
        self.call.is_repaying = true;
        for &sender in self.senders {
            if let Outcome::Waiting(rank) = self.turn.endpoint.repay(sender)? {
                self.awaited.push(rank);
            }
        }
        Ok(self.awaited.is_empty())
    }
}

impl Host<'_, '_> {
    /// The piece that a task works on, unless its block has ended.
    #[inline(always)]
    fn piece(&mut self, block: Block, chunk: usize) -> Option<Piece> {
        let piece = self.call.piece(block, chunk);
        if self.call.counts_by_pair {
            self.envelope.fingerprint[0] = piece.whole as u64;
        }
        (!piece.is_past_the_end(chunk)).then_some(piece)
    }

    #[inline(always)]
    fn affords(&mut self, bytes: usize) -> bool {
        let must_wait = bytes > self.turn.budget || self.call.has_unlocked_work();
        self.turn.has_more |= must_wait;
        !must_wait
    }

    /// Tells whether it is done.
    #[inline(always)]
    fn note(&mut self, outcome: Outcome, cost: usize) -> bool {
        match outcome {
            Outcome::Done => (self.turn.moved, self.turn.budget) = (true, self.turn.budget - cost),
            Outcome::Waiting(rank) => self.awaited.push(rank),
        }
        outcome == Outcome::Done
    }

    /// Tells whether the call's first `count` loans are back.
    #[inline(always)]
    fn reclaim(&mut self, count: usize) -> hcomm::Result<bool> {
        while self.call.reclaimed < count {
            let outcome = self.turn.endpoint.reclaim(self.call.loans[0])?;
            if !self.note(outcome, 0) {
                return Ok(false);
            }
            self.call.loans.pop_front();
            self.call.reclaimed += 1;
        }
        Ok(true)
    }

    /// Lets the sender of a long block write the rest of it in place.
    #[inline(never)]
    fn expect(&mut self, piece: Piece, from: Message, chunk: usize) -> hcomm::Result<()> {
        let (length, next) = (self.call.chunks.length, (from.in_chunk(chunk), 1 << MESSAGE_BITS));
        let rest = (piece.start, piece.whole.saturating_sub(chunk * length));
        if rest.1 < DIRECT_FROM {
            return Ok(());
        }
        // SAFETY: the request's maker keeps the block valid, and lowering has found that no task
        // touches a piece of it before its fold. Each is folded, or a failure closes the context.
        unsafe { self.turn.endpoint.expect(self.envelope, next, rest, length) }
    }
}
