//! Calls that run together and end together.

use std::sync::Arc;
use std::time::Duration;

use hcomm::sys::machine;

use super::execution::{Execution, Means};
use super::group::Group;
use super::lower::Program;
use super::script::Script;
use super::search::Search;
use super::stall::{Hope, Stall};
use super::state::{GroupId, State};
use super::waits::Thread;
use super::{Effort, Nap, Progress};
use crate::call::{CallName, Pattern};
use crate::error::{Error, Result};
use crate::storage::Storage;
use crate::trace::{self, Span};

/// A quick poll tries again at most this often, each time after news from the awaited peer.
const ATTEMPTS: usize = 64;

/// How often it looks for that news: a few microseconds' worth.
pub(super) const WATCH_SPINS: usize = 128;

/// A long batch empties the links this often, so that its peers' sends keep pace with its own.
const DRAIN_EVERY: usize = 32;

/// What hangs on a job. Sends and receives may stay posted for as long as no thread does.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Attention {
    /// The thread that polls it.
    #[default]
    Thread,
    /// Only the later tasks of its stream.
    Stream,
    Nothing,
}

/// Reused from call to call, so that its vectors keep their room.
#[derive(Default)]
pub(crate) struct Job {
    pub group: GroupId,
    /// The size of its calls together.
    pub bytes: usize,
    /// The buffers that it keeps alive.
    pub storage: Vec<Arc<Storage>>,
    /// What replaces its communicator's timeout.
    pub timeout: Option<Duration>,
    pub attention: Attention,
    pub(super) search: Option<Box<Search>>,
    /// The steps of a custom operator, for which its one call then only stands.
    pub(super) script: Script,
    /// The first `live` are not over. The rest are spare.
    pub(super) calls: Vec<Execution>,
    pub(super) live: usize,
    pub(super) has_started: bool,
    pub(super) issuer: Thread,
    pub(super) stall: Option<Stall>,
    pub(super) hope: Hope,
    pub(super) span: Option<Box<Span>>,
}

impl Job {
    /// Whether its calls are sends and receives.
    pub fn is_transfer(&self) -> bool {
        let pattern = self.calls.first().and_then(|call| call.pattern);
        pattern.is_some_and(|pattern| !matches!(pattern, Pattern::Collective(_)))
    }

    /// The error to end with, if the group has failed.
    #[inline(always)]
    pub(super) fn failure(&self, state: &mut State) -> Option<Error> {
        let group = state.group(self.group);
        if group.health.is_ok() { None } else { self.name_failure(group) }
    }

    #[cold]
    fn name_failure(&self, group: &Group) -> Option<Error> {
        let error = group.health.as_ref().err()?.clone();
        let call = self.calls[..self.live].first()?;
        Some(error.met_by(group.position.rank, CallName(&call.envelope, call.pattern)))
    }

    /// Does what can be done now. After `Done`, the calls' memory is their caller's again.
    #[inline(always)]
    pub(super) fn poll(&mut self, state: &mut State, effort: Effort) -> Progress<Result<()>> {
        if !self.has_started {
            self.start(state);
        }
        let seen = (effort == Effort::BeforeSleep).then(|| state.announce_nap());
        let is_searching = self.search.is_some();
        let moved = match self.span {
            _ if is_searching => self.find_sender(state, effort),
            None => self.attempt(state, effort, effort == Effort::Quick),
            Some(_) => self.attempt_traced(state, effort),
        };
        state.endpoint.flush();
        if (moved || self.live == 0) && self.stall.is_some() {
            self.end_stall(state);
        }
        if self.live == 0 {
            return self.end(state, Ok(()));
        }

        let look_again = (!moved && effort >= Effort::Thorough).then(|| self.review(state));
        if let Some(error) = self.failure(state) {
            self.end_stall(state);
            return self.end(state, Err(error));
        }
        match seen.zip(look_again) {
            _ if moved => Progress::Moved,
            Some((seen, longest)) => {
                Progress::Sleep(Nap { news: state.news.clone(), seen, longest })
            }
            None => Progress::Stuck { oversubscribed: state.endpoint.is_oversubscribed() },
        }
    }

    #[inline(always)]
    fn start(&mut self, state: &mut State) {
        self.has_started = true;
        let group = state.groups.get(self.group);
        let mut result = Ok(());
        for call in &mut self.calls[..self.live] {
            group.note_start(&call.envelope);
            if call.needs_scratch() && result.is_ok() {
                result = call.take_scratch(state.scratch.pop().unwrap_or_default());
            }
        }
        if let Some(call) = self.calls[..self.live].first() {
            state.page.start_call(&call.envelope, call.pattern);
            if trace::is_recording() {
                let name = CallName(&call.envelope, call.pattern);
                self.span = group.start_span(name, self.live, self.bytes);
            }
        }
        if let Err(error) = result {
            self.handle(error, state);
        }
    }

    #[inline(always)]
    fn end(&mut self, state: &mut State, result: Result<()>) -> Progress<Result<()>> {
        state.page.end_call();
        if let Some(span) = self.span.take() {
            state.group(self.group).end_span(*span, result.as_ref().err());
        }
        // Only a collective has scratch, and it is alone in its job.
        if let Some(call) = self.calls.first_mut().filter(|call| call.needs_scratch()) {
            state.scratch.push(call.give_up_scratch());
        }
        Progress::Done(result)
    }

    #[cold]
    fn attempt_traced(&mut self, state: &mut State, effort: Effort) -> bool {
        // Without spinning, which would pass for a transfer.
        let (since, moved) = (machine::now(), self.attempt(state, effort, false));
        let awaited = self.awaited().next().and_then(|peer| state.group(self.group).rank_of(peer));
        if let Some(span) = &mut self.span {
            span.note_attempt(since, moved, awaited);
        }
        moved
    }

    /// Advances every call, and tells whether any moved or could have.
    #[inline(always)]
    fn attempt(&mut self, state: &mut State, effort: Effort, may_spin: bool) -> bool {
        if self.has_steps() {
            return self.attempt_steps(state, effort, may_spin);
        }
        let State { endpoint, groups, .. } = state;
        let group = groups.get(self.group);
        let Ok(context) = &group.health else { return false };
        let spins = may_spin && !endpoint.is_oversubscribed();
        let mut means =
            Means { endpoint, context, budget: effort.budget(), moved: false, exhausted: false };
        let mut advance = || {
            if effort >= Effort::Thorough {
                means.endpoint.drain()?;
            }
            if self.live != 1 {
                return self.advance_batch(&group.programs, &mut means);
            }
            let call = &mut self.calls[0];
            for _ in 0..ATTEMPTS {
                if call.advance(&group.programs[call.program], &mut means)? {
                    self.live = 0;
                    break;
                }
                // An attempt costs far more than a look at the link that stopped the last one.
                means.endpoint.flush();
                let awaited = call.awaited.first().filter(|_| spins && !means.exhausted);
                if !awaited.is_some_and(|&peer| means.endpoint.watch(peer, &mut { WATCH_SPINS })) {
                    break;
                }
            }
            Ok(())
        };
        match advance() {
            Ok(()) => means.moved || means.exhausted,
            Err(error) => {
                self.handle(error, state);
                false
            }
        }
    }

    #[inline(never)]
    fn advance_batch(&mut self, programs: &[Program], means: &mut Means<'_>) -> hcomm::Result<()> {
        // `live` changes last, so that a job cannot look finished after a panic.
        let (mut result, mut left) = (Ok(()), 0);
        for index in 0..self.live {
            let call = &mut self.calls[index];
            let mut is_over = false;
            result = result.and_then(|()| {
                if (index + 1).is_multiple_of(DRAIN_EVERY) {
                    means.endpoint.drain()?;
                }
                is_over = call.advance(&programs[call.program], means)?;
                Ok(())
            });
            if !is_over {
                self.calls.swap(left, index);
                left += 1;
            }
        }
        self.live = left;
        result
    }

    /// The endpoints that the last attempt waited for.
    pub(super) fn awaited(&self) -> impl Iterator<Item = usize> {
        self.calls[..self.live].iter().flat_map(|call| call.awaited.iter().copied())
    }
}
