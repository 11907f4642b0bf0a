//! A communicator's GPU, and the thread that frees its streams from a hopeless wait.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::base::{Error, Result, spawn};
use crate::exec::GroupId;
use crate::exec::cuda::{AttachedGpu, StreamWait, from_driver};
use crate::sched::member::Member;
use crate::sched::runtime::Runtime;

pub(super) const TICK: Duration = Duration::from_millis(5);

pub(crate) struct GpuComm {
    rank: Arc<GpuRank>,
    watchdog: Option<JoinHandle<()>>,
}

/// What a rank's callers share with its watchdog.
pub(super) struct GpuRank {
    pub runtime: Arc<Runtime>,
    pub group: GroupId,
    pub gpu: AttachedGpu,
    is_closed: AtomicBool,
}

impl GpuComm {
    pub fn start(runtime: Arc<Runtime>, group: GroupId, gpu: AttachedGpu) -> Result<Self> {
        let rank = Arc::new(GpuRank { runtime, group, gpu, is_closed: false.into() });
        let watched = rank.clone();
        Ok(Self { rank, watchdog: Some(spawn("hccl-gpu", move || watched.watch())?) })
    }
}

impl Drop for GpuComm {
    fn drop(&mut self) {
        // The watchdog is still there to end this wait.
        if let Err(error) = self.rank.gpu.device.synchronize() {
            self.rank.fail(&from_driver(error));
        }
        self.rank.is_closed.store(true, Release);
        self.rank.gpu.peers.iter().for_each(|peers| peers.has_milestones.raise());
        self.watchdog.take().map(JoinHandle::join);
    }
}

pub(super) fn gpu_of(member: &Member) -> Result<&Arc<GpuRank>> {
    let missing = || Error::invalid("the communicator has no GPU; call `attach` on every rank");
    member.gpu.get().map(|gpu| &gpu.rank).ok_or_else(missing)
}

impl GpuRank {
    /// Fails the communicator on every rank, unless it has failed already.
    pub fn fail(&self, error: &Error) {
        self.runtime.lock().state.fail_locally(self.group, error);
        if let (Some(_), Some(peers)) = (self.gpu.device.fault(), &self.gpu.peers) {
            peers.flags.end_serving(peers.position.rank);
        }
    }

    /// Fails it if any of the process's calls to the driver has found that the GPU runs no more.
    pub fn heed_fault(&self) {
        if let Some(fault) = self.gpu.device.fault() {
            self.fail(&from_driver(fault.clone()));
        }
    }

    /// The outcome of its calls on a stream that has `finished`. They may have read nonsense.
    pub fn conclude(&self, finished: &Result<()>) -> Result<()> {
        finished.clone().inspect_err(|error| self.fail(error))?;
        let Some(failed_rank) = self.gpu.peers.as_ref().and_then(|it| it.flags.failed_rank())
        else {
            return Ok(());
        };
        let mut wait = StreamWait::new(self.group);
        loop {
            wait.lose(&mut self.runtime.lock().state, failed_rank)?;
            thread::sleep(TICK);
        }
    }

    /// Sleeps while this rank's streams have no calls. It never calls the driver, which may block.
    fn watch(&self) {
        let (Some(peers), mut waits) = (&self.gpu.peers, Vec::new()) else { return };
        loop {
            let seen = peers.has_milestones.count();
            if self.is_closed.load(Acquire) {
                return self.runtime.lock().state.end_stream_waits(waits);
            }
            if peers.milestones.lock().is_empty() {
                peers.has_milestones.wait(seen, Duration::MAX);
                continue;
            }
            peers.has_milestones.wait(seen, TICK);
            self.heed_fault();
            self.runtime.lock().state.review_streams(self.group, peers, &mut waits);
        }
    }
}
