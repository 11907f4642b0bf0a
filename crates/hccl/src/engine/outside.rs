//! Agreement and blame for calls whose data moves outside the engine, on a GPU.

use std::fmt::Display;
use std::time::Duration;

use hccl_plan::Collective;
use hcomm::Envelope;
use hcomm::sys::machine;

use super::job::Job;
use super::state::{GroupId, State};
use crate::call::{Cut, Layout, Pattern, Request};
use crate::error::{Error, ErrorKind, Result};
use crate::recovery::Stopwatch;

/// Keeps such a call from matching the same one on the host's memory.
const MARK: u64 = u64::from_le_bytes(*b"on a GPU");

/// A rank that has gone may have seen another fail first. Such news gets this long to come.
const GRACE: Duration = Duration::from_millis(200);

impl State {
    /// What a group's ranks have in common, and no other group's.
    pub fn identity(&mut self, id: GroupId) -> (u64, u64) {
        (self.node.job, self.group(id).id)
    }

    pub fn buffer_bytes(&mut self, id: GroupId) -> usize {
        self.group(id).settings.buffer_bytes
    }

    /// Begins a job with `request`'s number and fingerprint, but no data. A collective's is over
    /// once every rank has begun the same one, and a receive's once its sender has.
    pub fn meet(&mut self, id: GroupId, request: &Request<'_>) -> Result<(Box<Job>, Envelope)> {
        let nothing = Layout { base: std::ptr::null_mut(), cut: Cut::Free { bytes: 0 } };
        let empty = Request {
            pattern: match request.pattern {
                Pattern::Collective(_) => Pattern::Collective(Collective::Barrier),
                transfer => transfer,
            },
            reducer: None,
            shared_counts: request.shared_counts ^ MARK,
            shared_bytes: 0,
            input: nothing,
            output: nothing,
            in_place: false,
            storage: [None, None],
            ..*request
        };
        let job = self.begin(id, &[empty])?;
        let envelope = job.calls[0].envelope;
        Ok((job, envelope))
    }

    /// Fails a group in whose `call` this rank and `peer` give their block different lengths.
    pub fn dispute(
        &mut self,
        id: GroupId,
        mut call: Envelope,
        peer: usize,
        (ours, theirs): (usize, usize),
    ) -> Error {
        let group = self.group(id);
        call.fingerprint[0] = ours as u64;
        let theirs = [theirs as u64, call.fingerprint[1]];
        let (Ok(error) | Err(error)) = group.mismatch(&call, group.members[peer], theirs);
        self.fail(id, error.clone());
        error
    }

    /// Fails a group for this rank's own trouble, unless it has failed already.
    pub fn fail_here(&mut self, id: GroupId, error: &Error) {
        self.fail_locally(id, error);
    }
}

/// One wait for a peer. The waiter looks at its condition between any two calls, so a peer that
/// does its part and then exits is not blamed.
pub(crate) struct Vigil {
    stopwatch: Stopwatch,
    /// When it first found the peer gone.
    bereft_at: Option<Duration>,
}

impl Vigil {
    pub fn new() -> Self {
        Self { stopwatch: Stopwatch::start(machine::now()), bereft_at: None }
    }

    /// Fails the group if `peer` has gone or is too late, and returns the group's failure.
    pub fn judge(
        &mut self,
        state: &mut State,
        id: GroupId,
        peer: usize,
        call: impl Display,
    ) -> Result<()> {
        let (waited, group) = (self.stopwatch.read(machine::now()), state.groups.get(id));
        let (rank, endpoint, timeout) =
            (group.position.rank, group.members[peer], group.settings.timeout);
        if state.exits.contains(endpoint) {
            return self.mourn(state, id, peer);
        }
        // A rank's own stream may be busy for as long as its peers can bear.
        if peer != rank && waited >= timeout.length {
            let message = format!(
                "nothing has moved for {:.1?}: rank {rank} waits in {call} for rank {peer} \
                 (host {}), which has not got there, or whose stream has not; \
                 see what holds it up, or raise {}",
                timeout.length,
                state.endpoint.host(endpoint),
                timeout.name
            );
            state.fail(id, Error::new(ErrorKind::Timeout, message).blaming([peer]));
        }
        state.health(id)
    }

    /// As [`judge`](Self::judge), for a `peer` that is known to have given up.
    pub fn mourn(&mut self, state: &mut State, id: GroupId, peer: usize) -> Result<()> {
        let waited = self.stopwatch.read(machine::now());
        if waited >= *self.bereft_at.get_or_insert(waited) + GRACE {
            let endpoint = state.group(id).members[peer];
            let error = state.loss_of(id, endpoint);
            state.fail(id, error);
        }
        state.health(id)
    }
}
