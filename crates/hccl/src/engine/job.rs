//! Calls that run together and end together, and what happens when they stall.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::execution::{Execution, Means};
use super::group::CallName;
use super::state::{GroupId, State};
use super::{Effort, Nap, Progress};
use crate::error::{Error, ErrorKind, Result};

/// The bytes that one poll may move: when queueing, and when waiting.
const GLANCE_BUDGET: usize = 64 << 10;
const BUDGET: usize = 2 << 20;

/// Attempts in one quick poll.
const ATTEMPTS: usize = 64;

/// A long batch empties the links this often, so that its peers' sends keep pace with its own.
const DRAIN_EVERY: usize = 32;

/// The first question also prompts a peer whose work is queued but not being driven. With more
/// ranks than cores, a wait of that length only means that the peer's turn has not come.
const FIRST_INQUIRY: Duration = Duration::from_millis(1);
const FIRST_INQUIRY_WHEN_CROWDED: Duration = Duration::from_millis(10);
const LONGEST_INQUIRY_GAP: Duration = Duration::from_millis(250);

/// A peer that has gone may have seen another rank fail first. That news gets this long to come.
const GRACE: Duration = Duration::from_millis(50);

pub(super) struct Job {
    group: GroupId,
    /// Those that are not over.
    executions: SmallVec<[Box<Execution>; 1]>,
    started: bool,
    stall: Option<Stall>,
    /// An endpoint that a call needs and will never hear from.
    lost: Option<usize>,
}

/// A time without progress.
struct Stall {
    since: Instant,
    /// Counted from `since`.
    next_inquiry: Duration,
    /// Its number among the waits that peers are told of.
    wait: Option<u64>,
}

impl Job {
    #[inline]
    pub fn new(group: GroupId) -> Self {
        Self { group, executions: SmallVec::new(), started: false, stall: None, lost: None }
    }

    #[inline]
    pub fn add(&mut self, execution: Box<Execution>) {
        self.executions.push(execution);
    }

    pub fn bytes(&self) -> usize {
        self.executions.iter().fold(0, |sum, execution| sum.saturating_add(execution.bytes()))
    }

    /// The error to end with, if the group has failed.
    #[inline]
    pub fn failure(&self, state: &mut State) -> Option<Error> {
        let group = state.group(self.group);
        let error = group.health.as_ref().err()?.clone();
        let call = self.executions.first()?;
        Some(error.met_by(group.position.rank, CallName(&call.envelope, call.pattern)))
    }

    /// Does what can be done now. After `Done`, the calls' memory is their caller's again.
    #[inline]
    pub fn poll(&mut self, state: &mut State, effort: Effort) -> Progress<Result<()>> {
        let seen = (effort == Effort::BeforeSleep).then(|| {
            let seen = state.news.count();
            state.endpoint.announce_nap();
            seen
        });
        let moved = self.attempt(state, effort).unwrap_or_else(|error| self.handle(error, state));
        state.endpoint.flush();

        let mut longest = Duration::ZERO;
        if moved || self.executions.is_empty() {
            self.end_stall(state);
        } else if effort >= Effort::Thorough {
            longest = self.review(state);
        }
        if self.executions.is_empty() {
            return Progress::Done(Ok(()));
        }
        if let Some(error) = self.failure(state) {
            self.end_stall(state);
            return Progress::Done(Err(error));
        }
        match seen {
            _ if moved => Progress::Moved,
            Some(seen) => Progress::Sleep(Nap { news: state.news.clone(), seen, longest }),
            None => Progress::Stuck { crowded: state.endpoint.is_crowded() },
        }
    }

    /// Advances every call, and tells whether any moved.
    #[inline]
    fn attempt(&mut self, state: &mut State, effort: Effort) -> hcomm::Result<bool> {
        let State { endpoint, groups, spare, .. } = state;
        let group = groups.get(self.group);
        if !std::mem::replace(&mut self.started, true) {
            self.executions.iter().for_each(|call| group.note_start(&call.envelope));
        }
        let Ok(context) = &group.health else { return Ok(false) };
        if effort >= Effort::Thorough {
            endpoint.drain()?;
        }
        let spins = effort == Effort::Quick && !endpoint.is_crowded() && self.executions.len() == 1;
        let budget = if effort == Effort::Glance { GLANCE_BUDGET } else { BUDGET };
        let mut means = Means { endpoint, context, budget, moved: false, exhausted: false };

        if let [call] = &mut self.executions[..] {
            let program = &group.programs[call.program];
            for _ in 0..if spins { ATTEMPTS } else { 1 } {
                if call.advance(program, &mut means)? {
                    spare.keep(self.executions.pop());
                    break;
                }
                if means.exhausted {
                    break;
                }
                means.endpoint.flush();
                std::hint::spin_loop();
            }
            return Ok(means.moved || means.exhausted);
        }

        let (mut result, mut visited) = (Ok(()), 0_usize);
        let over = self.executions.drain_filter(|call| {
            visited += 1;
            if result.is_ok() && visited.is_multiple_of(DRAIN_EVERY) {
                result = means.endpoint.drain();
            }
            result.is_ok()
                && call.advance(&group.programs[call.program], &mut means).unwrap_or_else(|error| {
                    result = Err(error);
                    false
                })
        });
        over.for_each(|call| spare.keep(Some(call)));
        result.map(|()| means.moved || means.exhausted)
    }

    /// Deals with a call's error, and tells that nothing moved.
    #[cold]
    fn handle(&mut self, error: hcomm::Error, state: &mut State) -> bool {
        match error {
            hcomm::Error::Departed(peer) | hcomm::Error::Revoked(peer) => {
                self.lost.get_or_insert(peer);
            }
            hcomm::Error::Mismatch { peer, ours, theirs } => {
                let error = state.group(self.group).mismatch(&ours, peer, theirs);
                state.fail(self.group, error);
            }
            other => state.fail_locally(self.group, &Error::from_hcomm(other)),
        }
        false
    }

    /// Looks into a wait, and fails the group if it is hopeless. Returns when to look again.
    #[cold]
    fn review(&mut self, state: &mut State) -> Duration {
        let crowded = state.endpoint.is_crowded();
        let next_inquiry = if crowded { FIRST_INQUIRY_WHEN_CROWDED } else { FIRST_INQUIRY };
        let stall =
            self.stall.get_or_insert(Stall { since: Instant::now(), next_inquiry, wait: None });
        let (waited, group) = (stall.since.elapsed(), state.groups.get(self.group));
        let timeout = group.settings.timeout;
        let awaited = || self.executions.iter().flat_map(|call| call.awaited.iter().copied());

        if let Some(peer) = self.lost.or_else(|| awaited().find(|p| group.closed_by.contains(p))) {
            if waited >= GRACE {
                let message = format!(
                    "{} has exited or closed its communicator, but is still needed; \
                     see its own output",
                    group.name(peer)
                );
                let error = Error::new(ErrorKind::PeerLost, message).blaming(group.rank_of(peer));
                state.fail(self.group, error);
            }
            return GRACE.saturating_sub(waited);
        }
        let Some(first) = self.executions.iter().find(|call| !call.awaited.is_empty()) else {
            return next_inquiry;
        };
        let describe = || (CallName(&first.envelope, first.pattern).to_string(), first.awaited[0]);
        if waited >= timeout {
            let (call, peer) = describe();
            let error = state.inquiries.blame(call, peer, stall.since).into_timeout(group, timeout);
            state.fail(self.group, error);
            return Duration::ZERO;
        }
        if waited >= stall.next_inquiry {
            stall.next_inquiry = waited + waited.min(LONGEST_INQUIRY_GAP).min(timeout / 16);
            state.inquiries.note_wait(&mut stall.wait, &first.envelope, describe(), stall.since);
            state.ask(&self.executions);
        }
        stall.next_inquiry.min(timeout) - waited
    }

    #[inline]
    fn end_stall(&mut self, state: &mut State) {
        if let Some(Stall { wait: Some(wait), .. }) = self.stall.take() {
            state.inquiries.end_wait(wait);
        }
    }
}
