//! Agreement and blame for calls whose data moves on a GPU.

use std::fmt::Display;
use std::time::Duration;

use hccl_plan::Collective;
use hcomm::Envelope;
use hcomm::sys::machine;

use crate::base::{Error, ErrorKind, Result};
use crate::call::{Pattern, Request};
use crate::exec::engine::Engine;
use crate::exec::job::Job;
use crate::exec::state::{GroupId, State};
use crate::health::Stopwatch;

/// Keeps such a call from matching the same one on the host's memory.
const MARK: u64 = u64::from_le_bytes(*b"on a GPU");

/// A rank that has gone may have seen another fail first. Such news gets this long to come.
const GRACE: Duration = Duration::from_millis(200);

impl Engine {
    /// Begins a job with `request`'s number and fingerprint, but no data. A collective's is over
    /// once every rank has begun the same one, and a receive's once its sender has.
    pub fn begin_handshake(
        &mut self,
        id: GroupId,
        request: &Request<'_>,
    ) -> Result<(Box<Job>, Envelope)> {
        let pattern = match request.pattern {
            Pattern::Collective(_) => Pattern::Collective(Collective::Barrier),
            transfer => transfer,
        };
        let empty = Request::empty(request.signature, pattern, request.lane);
        let job =
            self.begin(id, &[Request { shared_counts: request.shared_counts ^ MARK, ..empty }])?;
        let envelope = job.calls[0].envelope;
        Ok((job, envelope))
    }
}

impl State {
    pub fn buffer_bytes(&mut self, id: GroupId) -> usize {
        self.group(id).settings.buffer_bytes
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
}

/// One wait for a peer. The waiter looks at its condition between any two calls, so a peer that
/// does its part and then exits is not blamed.
pub(crate) struct PeerWait {
    stopwatch: Stopwatch,
    /// When it first found the peer gone.
    gone_at: Option<Duration>,
}

impl PeerWait {
    pub fn new() -> Self {
        Self { stopwatch: Stopwatch::start(machine::now()), gone_at: None }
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
            return self.note_gone(state, id, peer);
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
    pub fn note_gone(&mut self, state: &mut State, id: GroupId, peer: usize) -> Result<()> {
        let waited = self.stopwatch.read(machine::now());
        if waited >= *self.gone_at.get_or_insert(waited) + GRACE {
            let endpoint = state.group(id).members[peer];
            let error = state.loss_of(id, endpoint);
            state.fail(id, error);
        }
        state.health(id)
    }
}
