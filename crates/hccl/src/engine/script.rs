//! Running a custom operator's steps, one after another, as a job.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hcomm::kernel::Store;
use hcomm::rma::{Advance, Carrier, Channels, Cursor, Transfer};
use hcomm::{Envelope, Key};

use super::group::Group;
use super::job::{Job, WATCH_SPINS};
use super::state::{GroupId, State};
use super::{Effort, Engine, wait};
use crate::call::lane::{CHANNEL_LANES, PAIRWISE};
use crate::call::{Action, Step};
use crate::error::Result;

/// What even an empty step takes of a poll's budget.
const STEP_COST: usize = 256;

#[derive(Default)]
pub(super) struct Script {
    steps: VecDeque<Step>,
    /// That of the first of them, among all of its communicator's.
    number: u32,
    cursor: Cursor,
    outgrows_cache: bool,
    /// The job's timeout from before any step's replaced it.
    usual_timeout: Option<Option<Duration>>,
    is_waiting_for_peer: bool,
}

impl Engine {
    /// Runs `steps`, and returns when all are over.
    pub fn run_steps(&self, group: GroupId, steps: &[Step]) -> Result<()> {
        let mut job = Some(self.lock().begin_steps(group, steps, 0)?);
        wait(|effort| self.lock().poll(&mut job, effort))
    }
}

impl State {
    /// Readies steps to run, of which there is at least one.
    pub fn begin_steps(
        &mut self,
        id: GroupId,
        steps: &[Step],
        output_bytes: usize,
    ) -> Result<Box<Job>> {
        let mut job = self.begin(id, &[])?;
        let (group, script) = (self.groups.get(id), &mut job.script);
        group.numbered += 1;
        let begun = &mut group.resources.steps_begun;
        script.number = std::mem::replace(begun, begun.wrapping_add(steps.len() as u32));
        script.steps.extend(steps.iter().cloned());
        script.outgrows_cache = self.cache_share.is_outgrown_by(output_bytes);
        script.usual_timeout = None;
        job.bytes = steps.iter().map(Step::bytes).fold(0, usize::saturating_add);
        job.calls.resize_with(job.calls.len().max(1), Default::default);
        job.live = 1;
        job.show_step(group.id);
        job.failure(self).map_or(Ok(job), Err)
    }
}

impl Job {
    #[inline(always)]
    pub fn has_steps(&self) -> bool {
        !self.script.steps.is_empty()
    }

    /// Does the steps that can be done now, and tells whether any moved.
    #[inline(never)]
    pub(super) fn attempt_steps(
        &mut self,
        state: &mut State,
        effort: Effort,
        may_spin: bool,
    ) -> bool {
        let State { endpoint, groups, .. } = state;
        let spins = if may_spin && !endpoint.is_oversubscribed() { WATCH_SPINS } else { 0 };
        self.advance_steps(endpoint, groups.get(self.group), effort, spins).unwrap_or_else(
            |error| {
                self.handle(error, state);
                false
            },
        )
    }

    fn advance_steps(
        &mut self,
        endpoint: &mut hcomm::Endpoint,
        group: &mut Group,
        effort: Effort,
        mut spins: usize,
    ) -> hcomm::Result<bool> {
        let Group { health: Ok(context), resources, .. } = group else { return Ok(false) };
        let on = &mut Carrier { endpoint, context };
        let usual_timeout = *self.script.usual_timeout.get_or_insert(self.timeout);
        if effort >= Effort::Thorough {
            on.endpoint.drain()?;
        }
        // Sooner than the progress thread would, and on a core that is only waiting anyway.
        resources.channels.as_mut().map_or(Ok(()), |channels| channels.serve(on))?;

        let mut budget = effort.budget();
        while budget > 0 {
            let (script, channels) = (&mut self.script, resources.channels.as_deref_mut());
            let own = group.members[group.position.rank];
            let advance = script.advance(on, channels, own, effort)?;
            if let Advance::Waiting(peer) = advance {
                on.endpoint.flush();
                if peer != own && on.endpoint.watch(peer, &mut std::mem::take(&mut spins)) {
                    continue;
                }
                // A thread that waits for another is most likely held up by what that waits for.
                script.is_waiting_for_peer = peer != own;
                resources.awaited = Some(peer).filter(|&it| it != own).or(resources.awaited);
                self.timeout = script.steps[0].timeout.or(usual_timeout);
                self.calls[0].awaited.clear();
                self.calls[0].awaited.push(resources.awaited.unwrap_or(own));
                return Ok(budget < effort.budget());
            }
            if std::mem::take(&mut script.is_waiting_for_peer) {
                resources.awaited = None;
            }
            if let Advance::Over(bytes) | Advance::Moved(bytes) = advance {
                budget = budget.saturating_sub(bytes.max(STEP_COST));
            }
            if let Advance::Over(_) = advance {
                // A peer should not wait for its wake-up while the next step copies.
                on.endpoint.flush();
                let over = 1 + usize::from(twin(&script.steps).is_some());
                script.steps.drain(..over);
                script.number = script.number.wrapping_add(over as u32);
                if !self.has_steps() {
                    self.live = 0;
                    break;
                }
                self.show_step(group.id);
            }
        }
        Ok(true)
    }

    fn show_step(&mut self, context: u64) {
        let Script { steps, number, .. } = &self.script;
        // The flag keeps peers from comparing it with a call of their own.
        let key = Key { context, lane: CHANNEL_LANES, sequence: number | PAIRWISE, step: 0 };
        self.calls[0].stand_for(Envelope { key, fingerprint: steps[0].signature.fingerprint(0) });
    }
}

impl Script {
    /// Works on the first step. A wait for another thread is one for this rank's `own` endpoint.
    fn advance(
        &mut self,
        on: &mut Carrier<'_>,
        channels: Option<&mut Channels>,
        own: usize,
        effort: Effort,
    ) -> hcomm::Result<Advance> {
        let channels = || channels.expect("a window is made before any step that may use one");
        let store = if self.outgrows_cache { Store::beyond_cache(true) } else { Store::Cached };
        Ok(match self.steps[0].action {
            // SAFETY: the step was checked, and its job keeps its buffers alive. It does not end
            // before the transfer is over, unless its context is closed.
            Action::Transfer(ref transfer) => unsafe {
                channels().transfer(on, (transfer, twin(&self.steps)), store, &mut self.cursor)?
            },
            Action::Record(peer, signal) => {
                channels().record(on, (peer, signal), &mut self.cursor)?
            }
            Action::Wait(peer, signal) => channels().wait(on, (peer, signal))?.into(),
            Action::Offer(peer) => channels().offer(on, peer)?.into(),
            Action::Attach(peer) => channels().attach(on, peer)?.into(),
            Action::RecordHere(ref notifies, index) => {
                notifies.counts[index].fetch_add(1, Relaxed);
                if notifies.has_sleeper.swap(false, Relaxed) {
                    on.endpoint.poller().wake();
                }
                Advance::Over(0)
            }
            Action::WaitHere(ref notifies, index) => {
                let take = |count: u64| count.checked_sub(1);
                let is_over = notifies.counts[index].fetch_update(Relaxed, Relaxed, take).is_ok();
                notifies.has_sleeper.fetch_or(!is_over && effort == Effort::BeforeSleep, Relaxed);
                if is_over { Advance::Over(0) } else { Advance::Waiting(own) }
            }
        })
    }
}

/// The second step, if it runs in one pass with the first.
fn twin(steps: &VecDeque<Step>) -> Option<&Transfer> {
    match (&steps[0].action, &steps.get(1)?.action) {
        (Action::Transfer(first), Action::Transfer(second)) => {
            first.has_twin(second).then_some(second)
        }
        _ => None,
    }
}
