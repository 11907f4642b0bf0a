//! One rank of one communicator: its calls that block, its subsets, and its end.

use std::sync::{Arc, OnceLock};
use std::thread;

use hcomm::Endpoint;

use super::driver::wait;
use super::elastic::Elastic;
use super::progress::ProgressThread;
use super::queue::Queue;
use super::runtime::{Locked, Runtime};
use crate::base::{Config, Maker, Point, Result, Settings, check_maker};
use crate::call::{Position, Request, Step, Summary};
use crate::exec::{GroupId, Job, Repeat, State, Stop};

/// Dropping it waits for its queued calls.
pub(crate) struct Member {
    pub runtime: Arc<Runtime>,
    pub group: GroupId,
    pub position: Position,
    pub config: Config,
    #[cfg(feature = "cuda")]
    pub gpu: OnceLock<super::gpu::GpuComm>,
    maker: Maker,
    pub(super) elastic: OnceLock<Elastic>,
    pub(super) progress: Arc<ProgressThread>,
}

impl Member {
    /// The first communicator of an endpoint that has just joined.
    pub fn start(
        endpoint: Endpoint,
        position: Position,
        config: Config,
        settings: Settings,
    ) -> Result<Self> {
        let runtime = Arc::new(Runtime::new(endpoint, position));
        let progress = Arc::new(ProgressThread::start(runtime.clone())?);
        let members = (0..position.ranks).collect();
        let group = runtime.lock().state.open(0, position.rank, members, settings)?;
        super::clock::note_join(&runtime, position.ranks);
        Ok(Self::new(progress, group, position, config))
    }

    fn new(
        progress: Arc<ProgressThread>,
        group: GroupId,
        position: Position,
        config: Config,
    ) -> Self {
        Self {
            runtime: progress.runtime.clone(),
            group,
            position,
            config,
            #[cfg(feature = "cuda")]
            gpu: Default::default(),
            maker: Maker::default(),
            elastic: OnceLock::new(),
            progress,
        }
    }

    /// The member for another `group` of the same runtime.
    pub fn sibling(&self, group: GroupId, position: Position, config: Config) -> Self {
        Self::new(self.progress.clone(), group, position, config)
    }

    #[inline(always)]
    pub fn check_maker(&self) -> Result<()> {
        check_maker(self.maker, "communicator")
    }

    /// Runs `action` under the runtime's lock.
    pub fn with_state<T>(
        &self,
        action: impl FnOnce(&mut State, GroupId) -> Result<T>,
    ) -> Result<T> {
        self.check_maker()?;
        action(&mut self.runtime.lock().state, self.group)
    }

    /// Runs `requests` together, and returns when all are over.
    #[inline(never)]
    pub fn run(&self, requests: &[Request<'_>]) -> Result<()> {
        self.check_maker()?;
        let mut engine = self.runtime.lock();
        match engine.launch(self.group, requests)? {
            None => Ok(()),
            job => self.finish(engine, job),
        }
    }

    /// As [`run`](Self::run). A short call that repeats a recent one needs only its summary, so the
    /// rest of the request is put together only for others.
    #[inline(always)]
    pub fn run_one(&self, request: &Request<'_>) -> Result<()> {
        self.check_maker()?;
        match self.repeat(&request.summary()) {
            None => Ok(()),
            Some((engine, start)) => self.go_on(engine, &{ *request }, start),
        }
    }

    /// Keeps the lock, unless the call is over.
    #[inline(never)]
    fn repeat(&self, call: &Summary) -> Option<(Locked<'_>, Repeat)> {
        let mut engine = self.runtime.lock();
        match engine.repeat(self.group, call) {
            Repeat::Over => None,
            start => Some((engine, start)),
        }
    }

    #[inline(never)]
    fn go_on(&self, mut engine: Locked<'_>, request: &Request<'_>, start: Repeat) -> Result<()> {
        match engine.go_on(self.group, request, start)? {
            None => Ok(()),
            job => self.finish(engine, job),
        }
    }

    /// Runs `steps`, and returns when all are over.
    pub fn run_steps(&self, steps: &[Step]) -> Result<()> {
        let mut engine = self.runtime.lock();
        let job = engine.begin_steps(self.group, steps, 0)?;
        self.finish(engine, Some(job))
    }

    fn finish(&self, engine: Locked<'_>, mut job: Option<Box<Job>>) -> Result<()> {
        let mut held = Some(engine);
        wait(|effort| held.take().unwrap_or_else(|| self.runtime.lock()).poll(&mut job, effort))
    }

    /// Waits until all ranks but the `excluded` have called this, and opens their group.
    pub fn shrink(&self, excluded: &[bool]) -> Result<GroupId> {
        let shrink = self.with_state(|state, group| state.begin_shrink(group, excluded))?;
        wait(|_| self.runtime.lock().state.poll_shrink(&shrink))
    }

    /// Fails the communicator on every rank, saying `how` this one caused that.
    pub fn abort(&self, how: &str) {
        self.end(|engine| engine.state.abort(self.group, how));
    }

    /// Ends the communicator here, and on every rank if that cuts short any of its queued calls.
    pub fn close(&self) {
        self.end(|engine| {
            if engine.streams(self.group).unfinished().next().is_some() {
                engine.state.abort(self.group, "closed the communicator with calls unfinished");
            }
            engine.state.leave(self.group);
        });
    }

    /// Ends the communicator here alone.
    pub fn leave(&self) {
        self.end(|engine| engine.state.leave(self.group));
    }

    /// Drops the communicator's calls here, and on every rank if any was unfinished. It takes no
    /// more until it is resumed.
    pub fn suspend(&self) {
        self.end(|engine| match engine.streams(self.group).unfinished().count() {
            0 => engine.state.suspend(self.group),
            _ => engine.state.stop(self.group, Stop::SUSPEND),
        });
        let streams = Vec::from_iter(self.runtime.lock().streams(self.group).unfinished());
        streams.iter().for_each(|last| self.drop_calls(&last.queue));
    }

    /// Suspends it, and goes on in a new context. The ranks meet there without waiting, since each
    /// counts its calls of this.
    pub fn resume(&self) -> Result<()> {
        self.suspend();
        let streams = std::mem::take(self.runtime.lock().streams(self.group));
        for queue in streams.all() {
            // Again, for a replay that another thread was queueing.
            self.drop_calls(&queue);
            queue.excuse();
        }
        self.runtime.lock().state.resume(self.group)
    }

    fn drop_calls(&self, queue: &Queue) {
        let health = self.runtime.lock().state.health(self.group);
        health.unwrap_or_else(|error| queue.suspend(&self.runtime, self.group, &error));
    }

    /// Waits for a job that is in the middle of a piece, so that none touches its memory afterwards.
    fn end(&self, fail: impl FnOnce(&mut Locked<'_>)) {
        fail(&mut self.runtime.lock());
        while self.runtime.lock().state.has_unlocked_jobs(self.group) {
            thread::yield_now();
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if !self.maker.is_this_process() {
            #[cfg(feature = "cuda")]
            std::mem::forget(self.gpu.take());
            return std::mem::forget((self.elastic.take(), self.progress.clone()));
        }
        if thread::panicking() {
            self.abort("panicked");
        }
        #[cfg(feature = "cuda")]
        drop(self.gpu.take());
        let mut engine = self.runtime.lock();
        let streams = Vec::from_iter(engine.streams(self.group).unfinished());
        let has_failed = engine.state.health(self.group).is_err();
        drop(engine);
        for Point { queue, ticket } in streams {
            match has_failed {
                // They may be queued behind anything, and nobody is left to wait for that.
                true => queue.forget(&self.runtime, self.group),
                false => _ = queue.wait_until(ticket, None),
            }
        }
        let mut engine = self.runtime.lock();
        std::mem::take(engine.streams(self.group));
        engine.state.remove(self.group);
    }
}
