//! A communicator's GPU, and the thread that frees its streams from a hopeless wait.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use hcomm::cuda::Event;

use crate::base::{Error, Lock, Result, spawn};
use crate::exec::GroupId;
use crate::exec::cuda::{Label, Milestone, PeerWait, Peers, from_driver};
use crate::sched::runtime::Runtime;

const TICK: Duration = Duration::from_millis(5);

pub(crate) struct GpuComm {
    pub(super) rank: Arc<GpuRank>,
    /// The end of the latest call. Calls share the staging buffer and the flags, so they take turns
    /// on the host, and on the device whatever their streams.
    pub(super) latest: Lock<Event>,
    watchdog: Option<JoinHandle<()>>,
}

/// What a rank's callers share with its watchdog.
pub(super) struct GpuRank {
    pub runtime: Arc<Runtime>,
    pub group: GroupId,
    pub peers: Peers,
    is_closed: AtomicBool,
}

impl GpuComm {
    pub fn start(runtime: Arc<Runtime>, group: GroupId, peers: Peers) -> Result<Self> {
        let latest = Lock::new(Event::new(peers.device).map_err(from_driver)?);
        let rank = Arc::new(GpuRank { runtime, group, peers, is_closed: false.into() });
        let watched = rank.clone();
        Ok(Self { rank, latest, watchdog: Some(spawn("hccl-gpu", move || watched.watch())?) })
    }
}

impl Drop for GpuComm {
    fn drop(&mut self) {
        // The watchdog is still there to end this wait. An error means that nothing runs any more.
        let _ = self.latest.lock().synchronize();
        self.rank.is_closed.store(true, Release);
        self.rank.peers.has_milestones.raise();
        self.watchdog.take().map(JoinHandle::join);
    }
}

impl GpuRank {
    /// Fails the communicator on every rank, unless it has failed already.
    pub fn fail(&self, error: &Error) {
        self.runtime.lock().state.fail_locally(self.group, error);
    }

    /// Fails the communicator if a wait for `peer` has become hopeless, and returns its failure.
    pub fn judge(&self, wait: &mut PeerWait, peer: usize, call: &Label) -> Result<()> {
        let state = &mut self.runtime.lock().state;
        match self.peers.flags.failed_rank() {
            Some(failed_rank) => wait.note_gone(state, self.group, failed_rank),
            None => wait.judge(state, self.group, peer, call.name()),
        }
    }

    /// The outcome of its calls on a stream that has `finished`. They may have read nonsense.
    pub fn conclude(&self, finished: &Result<()>) -> Result<()> {
        finished.clone().inspect_err(|error| self.fail(error))?;
        let mut wait = PeerWait::new();
        while let Some(failed_rank) = self.peers.flags.failed_rank() {
            wait.note_gone(&mut self.runtime.lock().state, self.group, failed_rank)?;
            thread::sleep(TICK);
        }
        Ok(())
    }

    /// Sleeps while this rank's streams have no calls.
    fn watch(&self) {
        let Peers { flags, milestones, has_milestones, position, .. } = &self.peers;
        let (mut wait, mut has_failed) = (PeerWait::new(), false);
        loop {
            let seen = has_milestones.count();
            if self.is_closed.load(Acquire) {
                return;
            }
            let mut milestones = milestones.lock();
            while milestones.front().is_some_and(|it| flags.is_given(it.counter, it.count)) {
                milestones.pop_front();
                wait = PeerWait::new();
            }
            let next = milestones.front().copied();
            drop(milestones);
            match next {
                _ if has_failed => flags.release(position.rank),
                Some(Milestone { counter, count, call }) => {
                    // By now the call may have ended well, and its caller closed the communicator.
                    has_failed = self.judge(&mut wait, counter.from, &call).is_err()
                        && !flags.is_given(counter, count);
                }
                None => {
                    has_milestones.wait(seen, Duration::MAX);
                    wait = PeerWait::new();
                    continue;
                }
            }
            has_milestones.wait(seen, TICK);
        }
    }
}
