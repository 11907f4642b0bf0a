//! Calls that run together and end together.

use std::sync::Arc;

use hcomm::sys::machine;

use super::execution::{Execution, Kind};
use super::group::Group;
use super::host::Turn;
use super::state::State;
use super::suspension::outlived;
use super::watch::Watch;
use crate::base::{Effort, Error, Nap, Progress, Result, Storage, trace};
use crate::call::Pattern;

/// A quick poll tries again at most this often, each time after news from the awaited peer.
const ATTEMPTS: usize = 64;

/// How often it looks for that news: a few microseconds' worth.
const WATCH_SPINS: usize = 128;

/// A long batch empties the links this often, so that its peers' sends keep pace with its own.
const DRAIN_EVERY: usize = 32;

/// Reused from call to call, so that its vectors keep their room.
#[derive(Default)]
pub(crate) struct Job {
    pub watch: Watch,
    /// The size of its calls together.
    pub bytes: usize,
    /// The buffers that it keeps alive.
    pub storage: Vec<Arc<Storage>>,
    /// Its group's context when it was begun.
    pub(super) context: u64,
    /// The first `live` are not over. The rest are spare.
    pub(super) calls: Vec<Execution>,
    pub(super) live: usize,
    pub(super) has_started: bool,
    pub(super) span: Option<Box<trace::Span>>,
    has_unlocked_work: bool,
}

impl Job {
    /// Whether its calls are sends and receives.
    pub fn is_transfer(&self) -> bool {
        self.calls.first().is_some_and(Execution::is_transfer)
    }

    pub fn has_steps(&self) -> bool {
        self.calls.first().is_some_and(|call| matches!(call.kind, Kind::Steps(_)))
    }

    /// Whether the last poll has left copies or reductions that need no lock. The poller must then
    /// [do them](Self::work_unlocked) and [relock](Self::relock), before anything else.
    #[inline(always)]
    pub fn has_unlocked_work(&self) -> bool {
        self.has_unlocked_work
    }

    pub fn work_unlocked(&mut self) {
        if std::mem::take(&mut self.has_unlocked_work) {
            // SAFETY: `poll` sets the flag once for each turn that leaves work, and
            // `Locked::work_unlocked` relocks only after this.
            self.calls[..self.live].iter_mut().for_each(|it| unsafe { it.host.work_unlocked() });
        }
    }

    pub fn relock(&mut self, state: &mut State) {
        let group = state.group(self.watch.group);
        group.unlocked_jobs -= 1;
        group.resources.has_unlocked_step &= !self.has_steps();
        for call in &mut self.calls[..self.live] {
            if let Err(error) = call.host.relock(&mut state.endpoint) {
                self.watch.handle(error, state);
                // The executor has counted the fold as done, so the call must not go on.
                call.kind = Kind::Failed;
            }
        }
        state.endpoint.flush();
    }

    /// The error to end with, if the group has failed.
    #[inline(always)]
    pub(super) fn failure(&self, group: &Group) -> Option<Error> {
        let (error, call) = (group.health.as_ref().err()?, self.calls[..self.live].first()?);
        Some(error.clone().met_by(group.position.rank, call.name()))
    }

    /// Does what can be done now. After `Done`, the calls' memory is their caller's again.
    #[inline(always)]
    pub(super) fn poll(&mut self, state: &mut State, effort: Effort) -> Progress<Result<()>> {
        if self.context != state.group(self.watch.group).id {
            return self.fail(state, outlived());
        }
        if !self.has_started {
            self.start(state);
        }
        let seen = (effort == Effort::BeforeSleep).then(|| state.announce_nap());
        let moved = match self.span {
            None => self.attempt(state, effort, effort == Effort::Quick),
            Some(_) => self.attempt_traced(state, effort),
        };
        state.endpoint.flush();
        if moved || self.live == 0 {
            self.watch.end_stall(state);
        }
        if self.live == 0 {
            return self.end(state, Ok(()));
        }

        let calls = &mut self.calls[..self.live];
        let look_again =
            (!moved && effort >= Effort::Thorough).then(|| self.watch.review(calls, state));
        if let Some(error) = self.failure(state.group(self.watch.group)) {
            return self.fail(state, error);
        }
        if self.calls[..self.live].iter().any(|call| call.host.has_unlocked_work()) {
            state.group(self.watch.group).unlocked_jobs += 1;
            self.has_unlocked_work = true;
        }
        match seen.zip(look_again) {
            _ if moved || self.has_unlocked_work => Progress::Moved,
            Some((seen, longest)) => {
                Progress::Sleep(Nap { news: state.news.clone(), seen, longest })
            }
            None => Progress::Stuck { oversubscribed: state.endpoint.is_oversubscribed() },
        }
    }

    #[inline(always)]
    fn start(&mut self, state: &mut State) {
        self.has_started = true;
        let group = state.groups.get(self.watch.group);
        self.calls[..self.live].iter().for_each(|call| _ = group.history.note_start(call.envelope));
        let Some(call) = self.calls[..self.live].first_mut() else { return };
        state.page.start_call(&call.envelope, call.pattern.map_or(0, Pattern::code));
        if trace::is_recording() {
            self.span = group.start_span(call.name(), self.live, self.bytes);
        }
        // Only a collective has scratch, and it is alone in its job.
        if call.host.scratch_bytes > 0
            && let Err(error) = call.host.take_scratch(state.scratch.pop().unwrap_or_default())
        {
            self.watch.handle(error, state);
        }
    }

    #[cold]
    fn fail(&mut self, state: &mut State, error: Error) -> Progress<Result<()>> {
        self.calls.iter_mut().for_each(|call| call.host.abandon(&mut state.endpoint));
        self.watch.end_stall(state);
        if self.has_started { self.end(state, Err(error)) } else { Progress::Done(Err(error)) }
    }

    #[inline(always)]
    fn end(&mut self, state: &mut State, result: Result<()>) -> Progress<Result<()>> {
        state.page.end_call();
        if let Some(span) = self.span.take() {
            state.group(self.watch.group).end_span(*span, result.as_ref().err());
        }
        if let Some(call) = self.calls.first_mut().filter(|call| call.host.scratch.capacity() > 0) {
            state.scratch.push(std::mem::take(&mut call.host.scratch));
        }
        Progress::Done(result)
    }

    #[cold]
    fn attempt_traced(&mut self, state: &mut State, effort: Effort) -> bool {
        // Without spinning, which would pass for a transfer.
        let (since, moved) = (machine::now(), self.attempt(state, effort, false));
        let peer = self.calls[..self.live].iter().find_map(|call| call.awaited.first());
        let awaited = peer.and_then(|&peer| state.group(self.watch.group).rank_of(peer));
        self.span.iter_mut().for_each(|span| span.note_attempt(since, moved, awaited));
        moved
    }

    /// Advances every call, and tells whether any moved or could have.
    #[inline(always)]
    fn attempt(&mut self, state: &mut State, effort: Effort, may_spin: bool) -> bool {
        // With one group, no other thread is likely to want the lock. A job that is about to fail
        // would stage the same send for ever, and take that for progress.
        let may_unlock =
            effort > Effort::Glance && state.groups.is_shared() && !self.watch.is_failing();
        let State { endpoint, groups, .. } = state;
        let (group, may_spin) =
            (groups.get(self.watch.group), may_spin && !endpoint.is_oversubscribed());
        if group.health.is_err() {
            return false;
        }
        let budget = effort.budget();
        let mut turn = Turn { endpoint, effort, budget, may_unlock, moved: false, has_more: false };
        let mut advance = || {
            if effort >= Effort::Thorough {
                turn.endpoint.drain()?;
            }
            let [call] = &mut self.calls[..self.live] else {
                return self.advance_batch(group, &mut turn);
            };
            for _ in 0..ATTEMPTS {
                if call.advance(group, &mut turn)? {
                    self.live = 0;
                    break;
                }
                // An attempt costs far more than a look at the link that stopped the last one.
                turn.endpoint.flush();
                let peer = call.peer_to_watch().filter(|_| may_spin && !turn.has_more);
                if !peer.is_some_and(|peer| turn.endpoint.watch(peer, &mut { WATCH_SPINS })) {
                    break;
                }
            }
            Ok(())
        };
        match advance() {
            Ok(()) => turn.moved || turn.has_more,
            Err(error) => {
                self.watch.handle(error, state);
                false
            }
        }
    }

    #[inline(never)]
    fn advance_batch(&mut self, group: &mut Group, turn: &mut Turn<'_>) -> hcomm::Result<()> {
        // `live` changes last, so that a job cannot look finished after a panic.
        let (mut outcome, mut left) = (Ok(false), 0);
        for index in 0..self.live {
            outcome = outcome.and_then(|_| {
                if (index + 1).is_multiple_of(DRAIN_EVERY) {
                    turn.endpoint.drain()?;
                }
                self.calls[index].advance(group, turn)
            });
            if !matches!(outcome, Ok(true)) {
                if left != index {
                    self.calls.swap(left, index);
                }
                left += 1;
            }
        }
        self.live = left;
        outcome.map(drop)
    }
}
