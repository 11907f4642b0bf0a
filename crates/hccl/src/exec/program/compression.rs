//! Rewrites a program so that its messages between servers travel packed.
//!
//! A send becomes a packing and a send. A fold of messages becomes their receipt and an unpacking,
//! and is put off until its block is next needed, so that the stages in between overlap the network.
//! That cannot deadlock: the network takes any message at once, and no stage waits for a loan.

use std::collections::VecDeque;

use hcomm::Delivery;
use hcomm::kernel::Compression;
use rustc_hash::FxHashSet;

use super::{Block, Coding, FoldTask, Message, Placement, Program, SendTask, Source, Stage};

/// For the program of a [`CompressedPlan`](hccl_plan::CompressedPlan). `is_remote` tells which
/// endpoints are on other servers.
pub(in crate::exec) fn compress(
    mut program: Program,
    compression: Compression,
    is_remote: impl Fn(usize) -> bool,
) -> Program {
    lend_only_what_stays(&mut program);
    let is_packed = |message: &Message| is_remote(message.rank);
    let mut rewriting = Rewriting::default();
    for Stage { tasks, folds, .. } in program.stages {
        let (far, near): (Vec<_>, Vec<_>) = folds.into_iter().partition(|fold| {
            fold.sources.iter().any(|it| matches!(it, Source::Peer(message) if is_packed(message)))
        });
        let sent = tasks.iter().map(|task| task.block);
        let needed = sent.chain(near.iter().map(|fold| fold.into)).map(Block::index).collect();
        rewriting.catch_up(&needed);
        rewriting.send(tasks, near, is_packed);
        rewriting.totals.extend(far.iter().filter(|it| it.completes.is_some()).map(|it| it.into));
        rewriting.put_off.push_back(far);
    }
    rewriting.receive(rewriting.put_off.len());
    let Rewriting { stages, slots: packed_slots, .. } = rewriting;
    Program { stages, packed_slots, compression: Some(compression), ..program }
}

/// Sends a copy of any block that is written later, so that no stage need await its loans.
fn lend_only_what_stays(program: &mut Program) {
    let mut written = FxHashSet::default();
    for stage in program.stages.iter_mut().rev() {
        written.extend(stage.folds.iter().map(|fold| fold.into));
        for task in &mut stage.tasks {
            let is_output = program.placement == Placement::InPlace;
            let memory = if is_output { Block::Output(task.block.index()) } else { task.block };
            if written.contains(&memory) {
                task.delivery = Delivery::Copy;
            }
        }
    }
}

/// Packed blocks live only from one stage to the next, so each stage's take the same slots.
#[derive(Default)]
struct Rewriting {
    stages: Vec<Stage>,
    slots: usize,
    /// Each earlier stage's folds of packed messages.
    put_off: VecDeque<Vec<FoldTask>>,
    /// The blocks in which this rank completes a sum.
    totals: FxHashSet<Block>,
}

impl Rewriting {
    /// Adds a stage with these sends, and these folds within the server.
    fn send(
        &mut self,
        tasks: Vec<SendTask>,
        mut folds: Vec<FoldTask>,
        is_packed: impl Fn(&Message) -> bool,
    ) {
        let (mut packings, mut sends) = (Vec::new(), Vec::new());
        for SendTask { block, to, delivery, .. } in tasks {
            let (far, near): (Vec<_>, Vec<_>) = to.into_iter().partition(&is_packed);
            if !near.is_empty() {
                sends.push(SendTask { block, to: near, delivery, twin: None });
            }
            if far.is_empty() {
                continue;
            }
            let slot = packings.len();
            let packed = Block::Packed { index: block.index(), slot };
            packings.push(FoldTask::coded(packed, Coding::Pack { from: block }));
            sends.push(SendTask { block: packed, to: far, delivery: Delivery::Copy, twin: None });
            // An owner must end with the bits that the others get.
            if matches!(block, Block::Output(_)) && self.totals.contains(&block) {
                let coding = Coding::Unpack { plain: None, slot, count: 1, completes: None };
                folds.push(FoldTask::coded(block, coding));
            }
        }
        self.slots = self.slots.max(packings.len());
        self.push(Vec::new(), packings);
        self.push(sends, folds);
    }

    /// Adds what has been put off, as far as the last that touches a block with one of these
    /// numbers. A fold's blocks all have the same one.
    fn catch_up(&mut self, needed: &FxHashSet<usize>) {
        let touches =
            |it: &Vec<FoldTask>| it.iter().any(|fold| needed.contains(&fold.into.index()));
        self.receive(self.put_off.iter().rposition(touches).map_or(0, |last| last + 1));
    }

    /// Adds what this many of the earliest stages have put off.
    fn receive(&mut self, stages: usize) {
        for folds in Vec::from_iter(self.put_off.drain(..stages)) {
            let (mut receipts, mut unpackings) = (Vec::new(), Vec::new());
            for FoldTask { into, sources, completes, .. } in folds {
                let (slot, mut plain) = (receipts.len(), None);
                for source in sources {
                    let packed = Block::Packed { index: into.index(), slot: receipts.len() };
                    match source {
                        Source::Local(block) => plain = Some(block),
                        Source::Peer(_) => receipts.push(FoldTask::copy(packed, source)),
                    }
                }
                let coding =
                    Coding::Unpack { plain, slot, count: receipts.len() - slot, completes };
                unpackings.push(FoldTask::coded(into, coding));
            }
            self.slots = self.slots.max(receipts.len());
            self.push(Vec::new(), receipts);
            self.push(Vec::new(), unpackings);
        }
    }

    fn push(&mut self, tasks: Vec<SendTask>, folds: Vec<FoldTask>) {
        if !(tasks.is_empty() && folds.is_empty()) {
            self.stages.push(Stage { tasks, awaits_loans: false, folds });
        }
    }
}
