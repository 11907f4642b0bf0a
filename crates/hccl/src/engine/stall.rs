//! What a job does when it makes no progress: it asks its peers why, and in the end gives up.

use std::time::{Duration, Instant};

use super::job::Job;
use super::report::CallName;
use super::state::State;
use crate::error::{Error, ErrorKind};

/// The first question also prompts a peer whose work is queued but not being driven. With more
/// ranks than cores, a wait of that length only means that the peer's turn has not come.
const FIRST_INQUIRY: Duration = Duration::from_millis(1);
const FIRST_INQUIRY_WHEN_CROWDED: Duration = Duration::from_millis(10);
const LONGEST_INQUIRY_GAP: Duration = Duration::from_millis(250);

/// A peer that has gone may have seen another rank fail first, and one that disagrees can tell
/// which setting differs. Such news gets this long to come.
const GRACE: Duration = Duration::from_millis(200);

/// A time without progress.
pub(super) struct Stall {
    since: Instant,
    /// Counted from `since`.
    next_inquiry: Duration,
    /// Its number among the waits that peers are told of.
    wait: Option<u64>,
}

#[derive(Default)]
pub(super) enum Hope {
    #[default]
    Alive,
    /// The job will fail with this error at this time, unless a better one comes first.
    Lost(Box<(Error, Instant)>),
}

impl Job {
    /// Deals with the error of an attempt.
    #[cold]
    pub(super) fn handle(&mut self, error: Box<hcomm::Error>, state: &mut State) {
        let group = state.groups.get(self.group);
        match *error {
            hcomm::Error::Departed(peer) | hcomm::Error::Revoked(peer) => self.lose(peer, state),
            hcomm::Error::Mismatch { peer, ours, theirs } => {
                match group.mismatch(&ours, peer, theirs) {
                    Ok(error) => state.fail(self.group, error),
                    Err(vague) if matches!(self.hope, Hope::Alive) => {
                        self.despair(vague.clone());
                        state.ask_for_difference(self.group, peer, vague);
                    }
                    Err(_) => {}
                }
            }
            hcomm::Error::Unreachable { peer, .. } => {
                let message = format!(
                    "on its way to {}, rank {} {error}",
                    group.name(peer),
                    group.position.rank
                );
                let error = Error::new(ErrorKind::PeerLost, message).blaming(group.rank_of(peer));
                state.fail(self.group, error);
            }
            _ => state.fail_locally(self.group, &Error::from_hcomm(error)),
        }
    }

    fn lose(&mut self, peer: usize, state: &mut State) {
        if let Hope::Alive = self.hope {
            let group = state.group(self.group);
            let message = format!(
                "{} has exited or closed its communicator, but is still needed; see its own output",
                group.name(peer)
            );
            self.despair(Error::new(ErrorKind::PeerLost, message).blaming(group.rank_of(peer)));
        }
    }

    fn despair(&mut self, error: Error) {
        self.hope = Hope::Lost(Box::new((error, Instant::now() + GRACE)));
    }

    /// Looks into a wait, and fails the group if it is hopeless. Returns when to look again.
    #[cold]
    pub(super) fn review(&mut self, state: &mut State) -> Duration {
        let closed_by = &state.groups.get(self.group).closed_by;
        let needy = self.calls[..self.live].iter().filter(|call| !call.is_only_repaying());
        if let Some(&peer) =
            needy.flat_map(|call| &call.awaited).find(|peer| closed_by.contains(peer))
        {
            self.lose(peer, state);
        }
        if let Hope::Lost(lost) = &self.hope {
            let left = lost.1.saturating_duration_since(Instant::now());
            if left.is_zero() {
                state.fail(self.group, lost.0.clone());
            }
            return left;
        }

        let crowded = state.endpoint.is_crowded();
        let next_inquiry = if crowded { FIRST_INQUIRY_WHEN_CROWDED } else { FIRST_INQUIRY };
        let stall =
            self.stall.get_or_insert(Stall { since: Instant::now(), next_inquiry, wait: None });
        let (waited, group) = (stall.since.elapsed(), state.groups.get(self.group));
        let (timeout, calls) =
            (self.timeout.unwrap_or(group.settings.timeout), &self.calls[..self.live]);
        let Some(first) = calls.iter().find(|call| !call.awaited.is_empty()) else {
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
            state.ask(calls);
        }
        stall.next_inquiry.min(timeout) - waited
    }

    #[cold]
    pub(super) fn end_stall(&mut self, state: &mut State) {
        if let Some(Stall { wait: Some(wait), .. }) = self.stall.take() {
            state.inquiries.end_wait(wait);
        }
    }
}
