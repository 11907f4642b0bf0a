//! The backend for a custom operator's steps: one stage, whose tasks they are.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hcomm::kernel::Store;
use hcomm::rma::{self, Advance, Carrier, Transfer};
use hcomm::{Context, Envelope, Key};

use super::executor;
use super::executor::{Backend, Cursor};
use super::group::{Group, Resources};
use super::host::{Turn, Unlocked};
use crate::base::Effort;
use crate::call::lane::{CHANNEL_LANES, PAIRWISE};
use crate::call::{Action, Step};

/// What even an empty step takes of a poll's budget.
const STEP_COST: usize = 256;

pub(super) struct Steps {
    stage: executor::Stage<StepTask, Infallible>,
    context: u64,
    store: Store,
    /// How far the current step has got.
    progress: rma::Cursor,
    /// What replaces the job's timeout while the current step waits.
    pub timeout: Option<Duration>,
    pub is_waiting_for_peer: bool,
}

struct StepTask {
    step: Step,
    /// The next step, if the two read one source and so run as one.
    twin: Option<Transfer>,
    /// Among all of its communicator's steps.
    number: u32,
}

impl Steps {
    /// There is at least one step. `store` is for what they write outside the windows.
    pub fn new(steps: &[Step], group: &mut Group, store: Store) -> Self {
        let mut tasks = Vec::<StepTask>::with_capacity(steps.len());
        for step in steps {
            let number = group.resources.steps_begun;
            group.resources.steps_begun = number.wrapping_add(1);
            if let (Some(last), Action::Transfer(second)) = (tasks.last_mut(), &step.action)
                && let (Action::Transfer(first), None) = (&last.step.action, last.twin)
                && first.has_twin(second)
            {
                last.twin = Some(*second);
            } else {
                tasks.push(StepTask { step: step.clone(), twin: None, number });
            }
        }
        let stage = executor::Stage { tasks, awaits_loans: false, folds: Vec::new() };
        let (progress, timeout, is_waiting_for_peer) = Default::default();
        Self { stage, context: group.id, store, progress, timeout, is_waiting_for_peer }
    }

    /// What stands for a task in errors and in questions to peers.
    pub fn envelope(&self, task: usize) -> Envelope {
        let StepTask { step, number, .. } = &self.stage.tasks[task.min(self.stage.tasks.len() - 1)];
        // The flag keeps peers from comparing it with a call of their own.
        let (context, sequence) = (self.context, number | PAIRWISE);
        let key = Key { context, lane: CHANNEL_LANES, sequence, step: 0 };
        Envelope { key, fingerprint: step.signature.fingerprint(0) }
    }

    #[inline(never)]
    pub fn advance(
        &mut self,
        cursor: &mut Cursor,
        group: &mut Group,
        turn: &mut Turn<'_>,
        (awaited, unlocked): (&mut Vec<usize>, &mut Option<Unlocked>),
    ) -> hcomm::Result<bool> {
        let own = group.members[group.position.rank];
        // The progress thread copies for peers on other servers, and only the lock keeps it out.
        turn.may_unlock &= group.is_local;
        let Group { health: Ok(context), resources, .. } = group else { return Ok(false) };
        // Sooner than the progress thread would, and on a core that is only waiting anyway.
        if let Some(channels) = &mut resources.channels {
            channels.serve(&mut Carrier { endpoint: turn.endpoint, context })?;
        }
        let Self { stage, store, progress, .. } = self;
        let mut backend =
            Rma { turn, context, resources, store: *store, progress, unlocked, own, awaited: None };
        let is_over = cursor.run_stage(&mut backend, stage, None)?;
        let peer = backend.awaited.filter(|&it| it != own);
        let is_waiting = backend.awaited.is_some();
        if std::mem::replace(&mut self.is_waiting_for_peer, peer.is_some()) || peer.is_some() {
            resources.awaited = peer;
        }
        // A thread that waits for another is most likely held up by what that waits for.
        awaited.extend(is_waiting.then(|| resources.awaited.unwrap_or(own)));
        self.timeout = stage.tasks.get(cursor.tasks).and_then(|task| task.step.timeout);
        Ok(is_over)
    }
}

/// One job's steps during one turn.
struct Rma<'a, 'e> {
    turn: &'a mut Turn<'e>,
    context: &'a Context,
    resources: &'a mut Resources,
    store: Store,
    progress: &'a mut rma::Cursor,
    unlocked: &'a mut Option<Unlocked>,
    /// This rank's endpoint. A wait for another thread is one for that.
    own: usize,
    awaited: Option<usize>,
}

impl Backend for Rma<'_, '_> {
    type Task = StepTask;
    type Fold = Infallible;
    type Error = Box<hcomm::Error>;

    fn run(&mut self, task: &StepTask, _: usize) -> hcomm::Result<bool> {
        while self.turn.budget > 0 && self.unlocked.is_none() {
            if self.resources.has_unlocked_step && matches!(task.step.action, Action::Transfer(_)) {
                // Nothing would wake it, so it yields instead of sleeping.
                self.turn.has_more |= self.turn.effort == Effort::BeforeSleep;
                return Ok(false);
            }
            let advance = self.advance(task)?;
            let bytes = match advance {
                Advance::Over(bytes) | Advance::Moved(bytes) => bytes,
                Advance::Waiting(peer) => {
                    self.awaited = Some(peer);
                    return Ok(false);
                }
            };
            match self.progress.part.take() {
                Some(part) if self.turn.unlocks(bytes) => {
                    (*self.unlocked, self.resources.has_unlocked_step) =
                        (Some(Unlocked::Step(Some(part))), true);
                }
                // SAFETY: it has just been taken from the transfer that `advance` vouches for.
                Some(part) => unsafe { part.run() },
                None => {}
            }
            self.turn.moved = true;
            self.turn.budget = self.turn.budget.saturating_sub(bytes.max(STEP_COST));
            if let Advance::Over(_) = advance {
                // A peer should not wait for its wake-up while the next step copies.
                self.turn.endpoint.flush();
                return Ok(true);
            }
        }
        self.turn.has_more = true;
        Ok(false)
    }

    fn before_folds(&mut self, _: &executor::StageOf<Self>, _: usize) -> hcomm::Result<bool> {
        Ok(self.unlocked.is_none())
    }

    fn fold(&mut self, fold: &Infallible, _: usize) -> hcomm::Result<bool> {
        match *fold {}
    }
}

impl Rma<'_, '_> {
    fn advance(&mut self, StepTask { step, twin, .. }: &StepTask) -> hcomm::Result<Advance> {
        let on = &mut Carrier { endpoint: self.turn.endpoint, context: self.context };
        let channels = self.resources.channels.as_deref_mut();
        let channels = || channels.expect("a window is made before any step that may use one");
        Ok(match step.action {
            // SAFETY: `primitives::Arguments::check` has located both ends and checked their shapes,
            // and the job keeps its buffers alive. It does not end before the transfer is over,
            // unless a failure closes the context.
            Action::Transfer(ref transfer) => unsafe {
                channels().transfer(on, (transfer, twin.as_ref()), self.store, self.progress)?
            },
            Action::Record(peer, signal) => channels().record(on, (peer, signal), self.progress)?,
            Action::Wait(peer, signal) => channels().wait(on, (peer, signal))?.into(),
            Action::Offer(peer) => channels().offer(on, peer)?.into(),
            Action::Attach(peer) => channels().attach(on, peer)?.into(),
            Action::RecordHere(ref notifies, index) => {
                notifies.count(index, on.context.id()).fetch_add(1, Relaxed);
                if notifies.has_sleeper.swap(false, Relaxed) {
                    on.endpoint.poller().wake();
                }
                Advance::Over(0)
            }
            Action::WaitHere(ref notifies, index) => {
                let take = |count: u64| count.checked_sub(1);
                let is_over = notifies
                    .count(index, on.context.id())
                    .fetch_update(Relaxed, Relaxed, take)
                    .is_ok();
                let sleeps = !is_over && self.turn.effort == Effort::BeforeSleep;
                notifies.has_sleeper.fetch_or(sleeps, Relaxed);
                if is_over { Advance::Over(0) } else { Advance::Waiting(self.own) }
            }
        })
    }
}
