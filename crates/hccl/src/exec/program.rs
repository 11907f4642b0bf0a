//! From a schedule to the tasks that run it on links. A program serves every size and address.

mod compression;

use hccl_plan::chunking::MESSAGE_BITS;
use hccl_plan::{Buffer, Operand, Round, Schedule, Span};
use hcomm::kernel::{Compression, Reducer};
use hcomm::{Delivery, Target};
use rustc_hash::{FxHashMap, FxHashSet};

pub(super) use self::compression::compress;
use super::executor;
use crate::call::Pattern;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Block {
    Input(usize),
    Output(usize),
    /// Only the blocks that a program uses get a slot.
    Scratch {
        index: usize,
        slot: usize,
    },
    /// A block as it travels between servers, in a compressed program. It has slots of its own.
    Packed {
        index: usize,
        slot: usize,
    },
}

impl Block {
    /// Its number in the schedule, which decides its length.
    pub fn index(self) -> usize {
        let (Self::Input(index)
        | Self::Output(index)
        | Self::Scratch { index, .. }
        | Self::Packed { index, .. }) = self;
        index
    }
}

/// One message of each chunk, to or from the endpoint with this rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Message {
    pub rank: usize,
    number: u32,
}

impl Message {
    /// A step's low bits number a pair's messages within one chunk, and the rest count the chunks.
    pub fn in_chunk(self, chunk: usize) -> Target {
        Target { rank: self.rank, step: (chunk as u32) << MESSAGE_BITS | self.number }
    }
}

/// All of a round's sends of one block, so that it is staged only once.
#[derive(Debug)]
pub(super) struct SendTask {
    pub block: Block,
    pub to: Vec<Message>,
    pub delivery: Delivery,
    /// What a fold of its stage only copies it to. Staging may do that in the same pass.
    pub twin: Option<Block>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    Local(Block),
    Peer(Message),
}

#[derive(Debug)]
pub(super) struct FoldTask {
    pub into: Block,
    pub sources: Vec<Source>,
    /// The number of ranks, if it completes their reduction.
    pub completes: Option<u32>,
    /// Whether the call does not otherwise touch this block, which then need not enter the cache.
    pub write_only: bool,
    /// The message, if it just copies one into output that no earlier task touches. Such a block
    /// may be written ahead of its turn.
    pub early: Option<Message>,
    /// What it does, if it has no sources.
    pub coding: Option<Coding>,
}

/// How a compressed program makes a block from others with the same number.
#[derive(Clone, Copy, Debug)]
pub(super) enum Coding {
    /// Makes a [packed](Block::Packed) block of a plain one.
    Pack { from: Block },
    /// Makes a plain block of the sum of another, if any, and `count` packed ones from `slot` on.
    Unpack { plain: Option<Block>, slot: usize, count: usize, completes: Option<u32> },
}

impl FoldTask {
    fn new(into: Block, sources: Vec<Source>) -> Self {
        Self { into, sources, completes: None, write_only: false, early: None, coding: None }
    }

    fn copy(into: Block, from: Source) -> Self {
        Self::new(into, vec![from])
    }

    fn coded(into: Block, coding: Coding) -> Self {
        Self { coding: Some(coding), ..Self::new(into, Vec::new()) }
    }

    /// What [`hcomm::Endpoint::fold`] is to do with the sources, in a call that has this `reducer`.
    #[inline(always)]
    pub fn reduction(&self, reducer: Option<Reducer>) -> Option<(Reducer, Option<u32>)> {
        reducer.filter(|_| self.sources.len() > 1).map(|reducer| (reducer, self.completes))
    }

    /// In a [widened](Placement::Widened) program, the block that it widens or narrows, if it does.
    pub fn converts(&self) -> Option<Block> {
        match (self.into, &self.sources[..]) {
            (_, &[Source::Local(from @ Block::Input(_))]) => Some(from),
            (Block::Output(_), &[Source::Local(from)]) => Some(from),
            _ => None,
        }
    }
}

pub(super) type Stage = executor::Stage<SendTask, FoldTask>;

#[derive(Debug)]
pub(super) struct Program {
    pub blocks: usize,
    pub stages: Vec<Stage>,
    pub scratch_slots: usize,
    pub packed_slots: usize,
    pub compression: Option<Compression>,
    pub placement: Placement,
    /// The endpoints that it receives from.
    pub senders: Vec<usize>,
}

impl Program {
    /// Lets peers pull what they could read in place if it were in the heap.
    pub fn allow_pulls(&mut self) {
        let sends = self.stages.iter_mut().flat_map(|stage| &mut stage.tasks);
        for send in sends.filter(|send| send.delivery == Delivery::MayLend) {
            send.delivery = Delivery::MayPull;
        }
    }
}

/// Where a program finds the schedule's input and output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Placement {
    #[default]
    Apart,
    InPlace,
    /// In scratch, for a [`Widening`](hcomm::kernel::Widening). A first stage widens the caller's input
    /// into it, a last one narrows the output, and no other touches the caller's memory.
    Widened,
}

/// The schedule of a send or a receive. Until one from any rank has found its sender, it is only
/// given its shape, as if it were from this `rank`.
pub(super) fn transfer(pattern: Pattern, rank: usize) -> Schedule {
    let round = match pattern {
        Pattern::Send { to } => Round::new().send(to, Buffer::Input.block(0)),
        Pattern::Recv { from } => Round::new().recv(from, Buffer::Output.block(0)),
        _ => Round::new().recv(rank, Buffer::Output.block(0)),
    };
    Schedule::new(1, [round])
}

/// Lowers one rank's schedule. `members` gives each rank's endpoint.
pub(super) fn lower(schedule: &Schedule, members: &[usize], placement: Placement) -> Program {
    let mut lowering = Lowering { members, placement, ..Lowering::default() };
    let mut stages: Vec<_> = schedule.rounds.iter().map(|round| lowering.stage(round)).collect();
    if placement == Placement::Widened {
        let (widening, narrowing) = lowering.conversions();
        stages.insert(0, widening);
        stages.push(narrowing);
    }
    for fold in stages.iter_mut().flat_map(|stage| &mut stage.folds) {
        fold.write_only = !lowering.read.contains(&lowering.memory_of(fold.into));
    }
    for stage in stages.iter_mut().filter(|it| !it.awaits_loans && placement == Placement::Apart) {
        let [send] = &mut stage.tasks[..] else { continue };
        let copies =
            |fold: &&FoldTask| fold.write_only && fold.sources == [Source::Local(send.block)];
        send.twin = stage.folds.iter().find(copies).map(|fold| fold.into);
    }
    let senders = lowering.received.into_keys().map(|rank| members[rank]).collect();
    Program {
        blocks: schedule.blocks,
        stages,
        scratch_slots: lowering.slots.len(),
        packed_slots: 0,
        compression: None,
        placement,
        senders,
    }
}

#[derive(Default)]
struct Lowering<'a> {
    members: &'a [usize],
    placement: Placement,
    slots: FxHashMap<(Buffer, usize), usize>,
    /// Messages so far, by rank.
    sent: FxHashMap<usize, u32>,
    received: FxHashMap<usize, u32>,
    /// Memory that peers may still be reading.
    lent: FxHashSet<Block>,
    read: FxHashSet<Block>,
    written: FxHashSet<Block>,
}

impl Lowering<'_> {
    fn stage(&mut self, round: &Round) -> Stage {
        let mut folds = self.folds(round);
        let changes = |fold: &&FoldTask| match fold.sources[..] {
            [Source::Local(from)] => self.memory_of(from) != self.memory_of(fold.into),
            _ => true,
        };
        let written: FxHashSet<_> =
            folds.iter().filter(changes).map(|fold| self.memory_of(fold.into)).collect();
        let awaits_loans = !self.lent.is_disjoint(&written);
        if awaits_loans {
            self.lent.clear();
        }
        let sends = self.sends(round, &written);
        for fold in &mut folds {
            let is_untouched = self.written.insert(self.memory_of(fold.into))
                && !self.read.contains(&self.memory_of(fold.into));
            if let (Block::Output(_), &[Source::Peer(message)]) = (fold.into, &fold.sources[..]) {
                fold.early = is_untouched.then_some(message);
            }
        }
        // Those that need no peer are done while the messages are on their way.
        folds.sort_by_key(|fold| fold.sources.iter().any(|it| matches!(it, Source::Peer(_))));
        Stage { tasks: sends, awaits_loans, folds }
    }

    fn folds(&mut self, round: &Round) -> Vec<FoldTask> {
        let mut tasks = Vec::new();
        for fold in round.folds() {
            for k in 0..fold.into.count {
                let source = |operand: &Operand| match *operand {
                    Operand::Local(span) => Source::Local(self.block_to_read(span, k)),
                    Operand::Peer(rank) => {
                        Source::Peer(next(&mut self.received, self.members, rank))
                    }
                };
                let sources = fold.operands.iter().map(source).collect();
                let into = self.block(fold.into, k);
                let completes = fold.completes.then_some(self.members.len() as u32);
                tasks.push(FoldTask { completes, ..FoldTask::new(into, sources) });
            }
        }
        tasks
    }

    fn sends(&mut self, round: &Round, written: &FxHashSet<Block>) -> Vec<SendTask> {
        let mut tasks: Vec<SendTask> = Vec::new();
        let mut task_of = FxHashMap::default();
        let mut pairs = FxHashSet::default();
        for send in round.sends() {
            for k in 0..send.blocks.count {
                let block = self.block_to_read(send.blocks, k);
                let message = next(&mut self.sent, self.members, send.to);
                let is_new_peer = pairs.insert((block, send.to));
                if let Some(&task) = task_of.get(&block).filter(|_| is_new_peer) {
                    let task: &mut SendTask = &mut tasks[task];
                    task.to.push(message);
                    continue;
                }
                // Scratch is overwritten by the next chunk.
                let memory = self.memory_of(block);
                let delivery =
                    if written.contains(&memory) || matches!(block, Block::Scratch { .. }) {
                        Delivery::Copy
                    } else {
                        self.lent.insert(memory);
                        Delivery::MayLend
                    };
                task_of.entry(block).or_insert(tasks.len());
                tasks.push(SendTask { block, to: vec![message], delivery, twin: None });
            }
        }
        tasks
    }

    fn block_to_read(&mut self, span: Span, k: usize) -> Block {
        let block = self.block(span, k);
        self.read.insert(self.memory_of(block));
        block
    }

    fn block(&mut self, span: Span, k: usize) -> Block {
        let (index, unused) = (span.nth(k), self.slots.len());
        match span.buffer {
            Buffer::Input if self.placement != Placement::Widened => Block::Input(index),
            Buffer::Output if self.placement != Placement::Widened => Block::Output(index),
            buffer => {
                Block::Scratch { index, slot: *self.slots.entry((buffer, index)).or_insert(unused) }
            }
        }
    }

    /// The first and the last stage of a [widened](Placement::Widened) program.
    fn conversions(&mut self) -> (Stage, Stage) {
        let stage = || Stage { tasks: Vec::new(), awaits_loans: false, folds: Vec::new() };
        let (mut widening, mut narrowing) = (stage(), stage());
        for (&(buffer, index), &slot) in &self.slots {
            let wide = Block::Scratch { index, slot };
            let (stage, into, from) = match buffer {
                Buffer::Input => (&mut widening, wide, Block::Input(index)),
                Buffer::Output => (&mut narrowing, Block::Output(index), wide),
                Buffer::Scratch => continue,
            };
            stage.folds.push(FoldTask::copy(into, Source::Local(from)));
            self.read.insert(from);
        }
        (widening, narrowing)
    }

    /// One name for the blocks that share their memory.
    fn memory_of(&self, block: Block) -> Block {
        match block {
            Block::Input(index) if self.placement == Placement::InPlace => Block::Output(index),
            other => other,
        }
    }
}

fn next(counts: &mut FxHashMap<usize, u32>, members: &[usize], rank: usize) -> Message {
    let count = counts.entry(rank).or_default();
    *count += 1;
    Message { rank: members[rank], number: *count - 1 }
}

#[cfg(test)]
mod tests {
    use hccl_plan::{Collective, Policy, Topology, select};

    use super::*;

    fn mesh(collective: Collective, bytes: usize, in_place: bool) -> Program {
        let topology = Topology::one_server(4);
        let plan = select(collective, &topology, bytes, &Policy::default());
        let schedule = plan.schedule(collective, &topology, 1);
        lower(
            &schedule,
            &[0, 1, 2, 3],
            if in_place { Placement::InPlace } else { Placement::Apart },
        )
    }

    #[test]
    fn a_block_that_its_own_round_overwrites_is_copied_once_for_all_peers() {
        let [stage] = &mesh(Collective::AllReduce, 8, true).stages[..] else { panic!() };
        let [send] = &stage.tasks[..] else { panic!() };
        assert_eq!((send.delivery, send.to.len()), (Delivery::Copy, 3));
        assert_eq!(
            mesh(Collective::AllReduce, 8, false).stages[0].tasks[0].delivery,
            Delivery::MayLend
        );
    }

    #[test]
    fn a_block_lent_earlier_is_awaited_only_in_place() {
        for in_place in [false, true] {
            let program = mesh(Collective::AllReduce, 1 << 20, in_place);
            let awaits: Vec<_> = program.stages.iter().map(|stage| stage.awaits_loans).collect();
            assert_eq!(awaits, [false, in_place]);
        }
    }

    #[test]
    fn only_a_block_that_nothing_has_touched_may_be_written_early() {
        for (in_place, early) in [(false, [0, 3]), (true, [0, 0])] {
            let stages = mesh(Collective::AllReduce, 1 << 20, in_place).stages;
            let count = |stage: &Stage| stage.folds.iter().filter(|it| it.early.is_some()).count();
            assert_eq!(Vec::from_iter(stages.iter().map(count)), early);
        }
    }

    #[test]
    fn copying_a_block_onto_itself_is_no_hazard() {
        let program = mesh(Collective::AllGather, 1 << 20, true);
        assert_eq!(program.stages[0].tasks[0].delivery, Delivery::MayLend);
    }
}
