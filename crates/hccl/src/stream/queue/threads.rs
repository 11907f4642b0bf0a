//! Streams as the threads of a custom operator.
//!
//! Those wait for one another all the time, and a hand-over would cost more than most of their
//! steps. So whoever waits for one of them drives them all.

use std::sync::Arc;

use super::{Entry, Queue, Tasks};
use crate::call::Step;
use crate::engine::{Effort, Engine, GroupId, Progress};
use crate::error::Result;

/// How many polls in a row one of them gets, while it moves.
const TURN: usize = 8;

impl Queue {
    /// Queues `steps` as one job. It belongs to an operator that writes `output_bytes` in all.
    pub fn push_steps(
        self: &Arc<Self>,
        engine: &Arc<Engine>,
        group: GroupId,
        steps: &[Step],
        output_bytes: usize,
    ) -> Result<()> {
        let uses = steps.iter().flat_map(Step::uses);
        let uses = uses.clone().next().map(|_| uses);
        self.push_job(engine, group, uses, |state, _| {
            state.begin_steps(group, steps, output_bytes).map(Some)
        })
    }

    /// If it is a step that is `stuck`, polls the other streams of its communicator.
    #[inline(never)]
    pub(super) fn help_other_threads(
        self: &Arc<Self>,
        tasks: &Tasks,
        stuck: Progress<()>,
        effort: Effort,
    ) -> Progress<()> {
        let Some(Entry::Job(engine, Some(job))) = tasks.entries.front() else { return stuck };
        if !job.has_steps() {
            return stuck;
        }
        let others = engine.lock().busy_streams(job.group, self);
        others.iter().fold(stuck, |so_far, other| match (so_far, other.help(engine, effort)) {
            (_, Progress::Moved) => Progress::Moved,
            (Progress::Sleep(mut ours), Progress::Sleep(theirs)) => {
                ours.longest = ours.longest.min(theirs.longest);
                Progress::Sleep(ours)
            }
            (so_far, _) => so_far,
        })
    }

    /// The caller holds another queue's lock, so this never waits for its own.
    fn help(self: &Arc<Self>, engine: &Arc<Engine>, effort: Effort) -> Progress<()> {
        let mut outcome = Progress::Done(());
        let Some(mut tasks) = self.tasks.try_lock() else { return outcome };
        for _ in 0..TURN {
            let is_ours =
                matches!(tasks.entries.front(), Some(Entry::Job(it, _)) if Arc::ptr_eq(it, engine));
            tasks.is_helped = is_ours && tasks.drivers == 0;
            if !tasks.is_helped {
                self.hand_over(&tasks);
                break;
            }
            match (self.advance(&mut tasks, effort), &outcome) {
                (Progress::Moved, _) => outcome = Progress::Moved,
                (_, Progress::Moved) => break,
                (stuck, _) => return stuck,
            }
        }
        tasks.is_helped &= !tasks.entries.is_empty();
        outcome
    }
}
