//! The waits of a GPU's streams, which are watched as a job's are.

use std::fmt::Display;

use hcomm::Envelope;
use hcomm::log::Level;

use super::flags::Flag;
use super::peers::Peers;
use crate::base::Result;
use crate::call::lane::ON_GPU_STREAM;
use crate::exec::execution::Execution;
use crate::exec::state::{GroupId, State};
use crate::exec::watch::Watch;

/// One wait for a peer's stream.
pub(crate) struct StreamWait {
    signal: Option<(Flag, u32)>,
    watch: Watch,
    call: Execution,
}

impl StreamWait {
    pub fn new(id: GroupId) -> Self {
        Self { signal: None, watch: Watch::new(id), call: Execution::default() }
    }

    /// Fails the group for a `rank` that has given up, unless a better reason comes soon. Returns the
    /// group's failure.
    pub fn lose(&mut self, state: &mut State, rank: usize) -> Result<()> {
        let endpoint = state.group(self.watch.group).members[rank];
        self.watch.handle(hcomm::Error::Revoked(endpoint).into(), state);
        self.review(state)
    }

    fn review(&mut self, state: &mut State) -> Result<()> {
        state.health(self.watch.group)?;
        self.watch.review(std::slice::from_ref(&self.call), state);
        state.health(self.watch.group)
    }
}

impl State {
    /// The size of the buffers that a GPU is given, and whether a rank's kernels may use the buffers
    /// of other processes.
    pub fn gpu_settings(&mut self, id: GroupId) -> (usize, bool) {
        let settings = &self.group(id).settings;
        (settings.buffer_bytes, settings.maps_gpu_buffers)
    }

    /// Says why calls go through the host. If that `is_expected`, it does so only when asked to.
    pub fn log_relay(&mut self, id: GroupId, is_expected: bool, message: impl Display) {
        let group = self.group(id);
        if !is_expected || group.settings.diagnostics.logs_resources {
            group.log(if is_expected { Level::Info } else { Level::Warning }, message);
        }
    }

    pub fn has_exited(&mut self, id: GroupId, rank: usize) -> bool {
        self.exits.contains(self.groups.get(id).members[rank])
    }

    /// Looks into what this rank's streams are waiting for, and frees them once the group has failed.
    pub fn review_streams(&mut self, id: GroupId, peers: &Peers, waits: &mut Vec<StreamWait>) {
        let (next, failed_rank) = (peers.next_milestones(), peers.flags.failed_rank());
        let has_failed = self.health(id).is_err();
        let is_over = |wait: &mut StreamWait| {
            has_failed || !next.iter().any(|it| Some((it.flag, it.count)) == wait.signal)
        };
        waits.extract_if(.., is_over).for_each(|mut wait| wait.watch.end_stall(self));
        if has_failed && !next.is_empty() {
            let members = &self.groups.get(id).members;
            return peers.release(|rank| self.exits.contains(members[rank]));
        }
        // A rank's own stream may be busy for as long as its peers can bear.
        for it in
            next.iter().filter(|it| it.flag.giver != peers.position.rank || failed_rank.is_some())
        {
            let (signal, giver) = (Some((it.flag, it.count)), it.flag.giver);
            let index = waits.iter().position(|wait| wait.signal == signal).unwrap_or_else(|| {
                let (mut wait, (Envelope { mut key, fingerprint }, pattern)) =
                    (StreamWait { signal, ..StreamWait::new(id) }, it.call);
                key.step = ON_GPU_STREAM;
                (wait.call.envelope, wait.call.pattern) =
                    (Envelope { key, fingerprint }, Some(pattern));
                wait.call.awaited.push(self.group(id).members[giver]);
                waits.push(wait);
                waits.len() - 1
            });
            // The next review acts on a failure.
            let _ = match failed_rank.or(self.has_exited(id, giver).then_some(giver)) {
                Some(gone) => waits[index].lose(self, gone),
                None => waits[index].review(self),
            };
        }
    }

    pub fn end_stream_waits(&mut self, waits: Vec<StreamWait>) {
        waits.into_iter().for_each(|mut wait| wait.watch.end_stall(self));
    }
}
