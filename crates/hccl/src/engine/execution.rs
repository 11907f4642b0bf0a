//! One call in progress: a state machine that never blocks.
//!
//! A program runs once for each slice of its blocks. That keeps what one stage writes in the cache
//! for the next, and bounds the scratch and staging memory whatever the call's size.

use std::collections::VecDeque;

use hccl_plan::slicing::{LARGEST_SLICE, MESSAGE_BITS, SMALLEST_SLICE, WINDOW, slice_bytes};
use hcomm::bootstrap::MAX_RANKS;
use hcomm::kernel::{CacheShare, Mean, Reducer, Store};
use hcomm::roce::DIRECT_FROM;
use hcomm::{Context, Endpoint, Envelope, Loan, MAX_MESSAGE, Operand, Outcome};

use super::fast_path::Reached;
use super::group::Group;
use super::lower::{Block, FoldTask, Message, Program, SendTask, Source, Stage};
use super::region::Region;
use crate::call::{Pattern, Request};

const _: () = assert!(LARGEST_SLICE <= MAX_MESSAGE && MAX_RANKS <= u16::MAX as usize);

/// What a call runs on.
pub(super) struct Means<'a> {
    pub endpoint: &'a mut Endpoint,
    pub context: &'a Context,
    /// How many more bytes may be moved before others get a turn.
    pub budget: usize,
    /// Set when anything gets done.
    pub moved: bool,
    /// Set when a task is put off for lack of budget.
    pub exhausted: bool,
}

impl Means<'_> {
    #[inline(always)]
    fn affords(&mut self, bytes: usize) -> bool {
        self.exhausted |= bytes > self.budget;
        bytes <= self.budget
    }
}

/// The most of a block that one pass handles.
#[inline(always)]
pub(super) fn slice_for(pattern: Pattern, group: &Group, longest_block: usize) -> usize {
    if longest_block <= SMALLEST_SLICE {
        return longest_block;
    }
    let collective = match pattern {
        Pattern::Collective(collective) => Some(collective),
        Pattern::Send { .. } | Pattern::Recv { .. } | Pattern::RecvAny => None,
    };
    let (ranks, buffer) = (group.position.ranks, group.settings.buffer_bytes);
    slice_bytes(collective, ranks, longest_block, buffer).min(longest_block)
}

#[derive(Default)]
pub(super) struct Execution {
    /// The index of its program in its group.
    pub program: usize,
    pub pattern: Option<Pattern>,
    pub envelope: Envelope,
    /// The endpoints that the last attempt waited for.
    pub awaited: Vec<usize>,
    counts_by_pair: bool,
    reducer: Option<Reducer>,
    /// For an average of integers, with the number of ranks.
    mean: Option<(Mean, u16)>,
    /// How many times as long as the caller's blocks those in scratch are.
    growth: usize,
    outgrows_cache: bool,
    input: Region,
    output: Region,
    scratch: Vec<u8>,
    scratch_bytes: usize,
    slice: usize,
    passes: usize,

    pass: usize,
    stage: usize,
    sends_done: usize,
    /// The stage's folds that are still to do, once its sends are.
    folds_left: Vec<usize>,
    loans: VecDeque<Loan>,
    /// Loans are counted from the call's start: those reclaimed, those made before this stage,
    /// and those made before each of the last passes.
    reclaimed: usize,
    before_stage: usize,
    before_pass: [usize; WINDOW],
}

impl Execution {
    #[inline(always)]
    pub fn start(&mut self, request: &Request<'_>, group: &Group, cache: CacheShare) {
        let program = &group.programs[self.program];
        self.input.bind(&request.input, program.blocks);
        self.output.bind(&request.output, program.blocks);
        self.pattern = Some(request.pattern);
        self.counts_by_pair = request.signature.op.counts_by_pair();
        self.reducer = request.reducer;
        self.mean = request.signature.mean().map(|mean| (mean, group.position.ranks as u16));
        self.growth = self.mean.map_or(1, |(mean, _)| mean.growth());
        self.outgrows_cache = cache.is_outgrown_by(self.bytes());

        let longest = self.input.grid.longest().max(self.output.grid.longest());
        self.slice = match self.mean {
            None => slice_for(request.pattern, group, longest),
            Some(_) => {
                slice_for(request.pattern, group, longest.saturating_mul(self.growth)) / self.growth
            }
        };
        self.passes = if self.slice == longest { 1 } else { longest.div_ceil(self.slice) };
        self.scratch_bytes = program.scratch_slots * self.slice * self.growth;

        (self.pass, self.stage, self.sends_done) = (0, 0, 0);
        (self.reclaimed, self.before_stage, self.before_pass) = (0, 0, [0; WINDOW]);
        self.folds_left.clear();
        self.loans.clear();
    }

    /// Goes on from where the fast path has got to, and takes over its `loans`.
    pub fn resume(&mut self, program: &Program, reached: Reached, loans: &mut VecDeque<Loan>) {
        let Stage { sends, folds, .. } = &program.stages[0];
        std::mem::swap(&mut self.loans, loans);
        if (reached.sends, reached.folds) == (sends.len(), folds.len()) {
            (self.pass, self.before_stage) = (1, self.loans.len());
        } else {
            self.sends_done = reached.sends;
            self.folds_left.extend(reached.folds..folds.len());
        }
    }

    /// Makes it stand for a step of a custom operator, in errors and in questions to peers.
    pub fn stand_for(&mut self, envelope: Envelope) {
        (self.envelope, self.pattern) = (envelope, None);
        (self.scratch_bytes, self.pass, self.passes) = (0, 0, 1);
        self.awaited.clear();
    }

    #[inline]
    pub fn needs_scratch(&self) -> bool {
        self.scratch_bytes > 0
    }

    /// Only a running call has scratch, however many are queued.
    pub fn take_scratch(&mut self, scratch: Vec<u8>) -> hcomm::Result<()> {
        self.scratch = scratch;
        let (needed, more) =
            (self.scratch_bytes, self.scratch_bytes.saturating_sub(self.scratch.len()));
        self.scratch.try_reserve_exact(more).map_err(|_| hcomm::Error::OutOfMemory(needed))?;
        self.scratch.resize(self.scratch.len() + more, 0);
        Ok(())
    }

    pub fn give_up_scratch(&mut self) -> Vec<u8> {
        self.scratch_bytes = 0;
        std::mem::take(&mut self.scratch)
    }

    /// Whether it has all that it needs, and waits only to tell its lenders so.
    pub fn is_only_repaying(&self) -> bool {
        self.pass == self.passes && self.loans.is_empty()
    }

    /// The size of the larger buffer.
    pub fn bytes(&self) -> usize {
        self.input.grid.total().max(self.output.grid.total())
    }

    /// Does what can be done now, and tells whether the call is over.
    ///
    /// The request's memory must still be as its caller promised, and `program` the same.
    #[inline(never)]
    pub fn advance(&mut self, program: &Program, means: &mut Means<'_>) -> hcomm::Result<bool> {
        self.awaited.clear();
        while self.pass < self.passes {
            if !self.reclaim(self.before_pass[self.pass % WINDOW], means)? {
                return Ok(false);
            }
            while let Some(stage) = program.stages.get(self.stage) {
                while let Some(send) = stage.sends.get(self.sends_done) {
                    if !self.send(send, means)? {
                        return Ok(false);
                    }
                    self.sends_done += 1;
                }
                if stage.awaits_loans && !self.reclaim(self.before_stage, means)? {
                    return Ok(false);
                }
                if !self.fold_all(&stage.folds, means)? {
                    return Ok(false);
                }
                (self.stage, self.sends_done) = (self.stage + 1, 0);
                self.before_stage = self.reclaimed + self.loans.len();
            }
            self.before_pass[self.pass % WINDOW] = self.before_stage;
            (self.pass, self.stage) = (self.pass + 1, 0);
        }
        if !self.reclaim(self.before_stage, means)? {
            return Ok(false);
        }
        for &sender in &program.senders {
            if let Outcome::Waiting(rank) = means.endpoint.repay(sender)? {
                self.awaited.push(rank);
            }
        }
        Ok(self.awaited.is_empty())
    }

    #[inline(always)]
    fn reclaim(&mut self, count: usize, means: &mut Means<'_>) -> hcomm::Result<bool> {
        if self.reclaimed >= count { Ok(true) } else { self.reclaim_more(count, means) }
    }

    #[inline(never)]
    fn reclaim_more(&mut self, count: usize, means: &mut Means<'_>) -> hcomm::Result<bool> {
        while self.reclaimed < count {
            let outcome = means.endpoint.reclaim(self.loans[0])?;
            if !self.note(outcome, 0, means) {
                return Ok(false);
            }
            self.loans.pop_front();
            self.reclaimed += 1;
        }
        Ok(true)
    }

    #[inline(always)]
    fn send(&mut self, task: &SendTask, means: &mut Means<'_>) -> hcomm::Result<bool> {
        let Some((data, len)) = self.next_piece(task.block) else { return Ok(true) };
        let (payload, pass) = ((data.cast_const(), len), self.pass);
        let is_free = len > means.budget && means.endpoint.would_lend(payload, task.delivery);
        let cost = if is_free { 0 } else { len };
        if !means.affords(cost) {
            return Ok(false);
        }
        let targets = task.to.iter().map(|message| message.in_pass(pass));
        // SAFETY: the request was checked, and its caller keeps the memory valid. Lowering lends
        // only what no fold overwrites before it is returned, and names a peer once per task.
        // The call does not end with loans out, unless its context is closed.
        let outcome = unsafe {
            let Self { envelope, loans, .. } = self;
            means.endpoint.send(means.context, envelope, targets, payload, task.delivery, loans)?
        };
        Ok(self.note(outcome, cost, means))
    }

    #[inline(always)]
    fn fold_all(&mut self, folds: &[FoldTask], means: &mut Means<'_>) -> hcomm::Result<bool> {
        if let [only] = folds {
            return self.fold(only, means);
        }
        if self.folds_left.is_empty() {
            self.folds_left.extend(0..folds.len());
        }
        let mut kept = 0;
        for position in 0..self.folds_left.len() {
            let index = self.folds_left[position];
            match self.fold(&folds[index], means) {
                Ok(true) => {}
                Ok(false) => (self.folds_left[kept], kept) = (index, kept + 1),
                Err(error) => {
                    self.folds_left.drain(kept..position);
                    return Err(error);
                }
            }
        }
        self.folds_left.truncate(kept);
        Ok(kept == 0)
    }

    fn fold(&mut self, task: &FoldTask, means: &mut Means<'_>) -> hcomm::Result<bool> {
        let Some(into) = self.next_piece(task.into) else { return Ok(true) };
        if !means.affords(into.1) {
            return Ok(false);
        }
        if self.mean.is_some() && self.convert(task) {
            return Ok(self.note(Outcome::Done, into.1, means));
        }
        // A receive that has yet to find its sender would offer one place to them all.
        let is_copy = task.sources.len() == 1 && self.pattern != Some(Pattern::RecvAny);
        if self.passes > 1
            && is_copy
            && let Some(message) = task.early
        {
            self.expect(task.into, message, means)?;
        }
        let reduction = task.reduction(self.reducer);
        let store =
            if self.outgrows_cache { Store::beyond_cache(task.write_only) } else { Store::Cached };
        let envelope = self.envelope;
        let operands = task.sources.iter().map(|source| match *source {
            Source::Local(block) => Operand::Local(self.piece(block).0),
            Source::Peer(message) if is_copy => Operand::Copied(message.in_pass(self.pass)),
            Source::Peer(message) => Operand::Peer(message.in_pass(self.pass)),
        });
        // SAFETY: as in `send`. The verifier proves that a fold's blocks have one number, and so one
        // length, and that it names a peer once; blocks are the same memory or apart.
        let outcome = unsafe { means.endpoint.fold(&envelope, into, operands, reduction, store)? };
        Ok(self.note(outcome, into.1, means))
    }

    /// Does a task that widens a mean's input or divides its output, and tells whether it is one.
    #[inline(never)]
    fn convert(&mut self, task: &FoldTask) -> bool {
        let (Some((mean, ranks)), &[Source::Local(source)]) = (self.mean, &task.sources[..]) else {
            return false;
        };
        let ((into, room, _), (from, given, _)) = (self.piece(task.into), self.piece(source));
        // SAFETY: the request's caller keeps its blocks valid. Lowering pairs each with a block of
        // the same number in this call's own scratch, which `piece` makes `growth` times as long.
        unsafe {
            match (task.into, source) {
                (_, Block::Input(_)) => mean.widen(into, from, given),
                (Block::Output(_), _) => mean.divide(into, from, room, ranks),
                _ => return false,
            }
        }
        true
    }

    /// Lets the sender of a long block write the rest of it in place.
    #[inline(never)]
    fn expect(&mut self, block: Block, from: Message, means: &mut Means<'_>) -> hcomm::Result<()> {
        let (start, _, whole) = self.piece(block);
        let (next, left) = (from.in_pass(self.pass), whole.saturating_sub(self.pass * self.slice));
        if left < DIRECT_FROM {
            return Ok(());
        }
        // SAFETY: as in `send`. Lowering has found that no task touches a slice before its fold.
        unsafe {
            means.endpoint.expect(
                &self.envelope,
                (next, 1 << MESSAGE_BITS),
                (start, left),
                self.slice,
            )
        }
    }

    #[inline(always)]
    fn note(&mut self, outcome: Outcome, cost: usize, means: &mut Means<'_>) -> bool {
        match outcome {
            Outcome::Done => (means.moved, means.budget) = (true, means.budget - cost),
            Outcome::Waiting(rank) => self.awaited.push(rank),
        }
        outcome == Outcome::Done
    }

    /// The piece that a task works on, unless the block has ended. The first pass handles even an
    /// empty block, so that fingerprints are always compared.
    #[inline(always)]
    fn next_piece(&mut self, block: Block) -> Option<(*mut u8, usize)> {
        let (start, len, whole) = self.piece(block);
        if self.counts_by_pair {
            self.envelope.fingerprint[0] = whole as u64;
        }
        (len > 0 || self.pass == 0).then_some((start, len))
    }

    /// This pass's part of a block, and the length of the whole block.
    #[inline(always)]
    fn piece(&mut self, block: Block) -> (*mut u8, usize, usize) {
        let done = self.pass * self.slice;
        let (start, whole) = match block {
            Block::Input(index) => self.input.block(index),
            Block::Output(index) => self.output.block(index),
            Block::Scratch { index, slot } => {
                let (whole, growth) = (self.input.block(index).1, self.growth);
                let piece = self.scratch.as_mut_ptr().wrapping_add(slot * self.slice * growth);
                return (
                    piece,
                    whole.saturating_sub(done).min(self.slice) * growth,
                    whole * growth,
                );
            }
        };
        (start.wrapping_add(done), whole.saturating_sub(done).min(self.slice), whole)
    }
}
