//! Where all that is given to a stream arrives, to be queued or captured.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::node::{Call, Script, Work};
use super::recorder::{Recorder, ended};
use crate::base::{Error, ErrorKind, Lock, Result, Use};
use crate::call::{Pattern, Request, Step};
use crate::exec::State;
use crate::sched::{Batch, Member, Queue, Task, Write};

#[derive(Default)]
pub(crate) struct StreamState {
    pub queue: Arc<Queue>,
    pub(super) is_capturing: AtomicBool,
    /// Its lock is never held while the recorder's is taken.
    pub(super) recorder: Lock<Weak<Lock<Recorder>>>,
    /// What takes its calls and copies instead, if it stands for a GPU's stream.
    #[cfg(feature = "cuda")]
    pub gpu: std::sync::OnceLock<super::OnGpu>,
}

impl StreamState {
    #[inline(always)]
    pub fn is_capturing(&self) -> bool {
        self.is_capturing.load(Relaxed)
    }

    /// Whether its stream has been dropped.
    pub fn is_abandoned(&self) -> bool {
        self.queue.done.is_abandoned.load(Relaxed)
    }

    /// Refuses what a graph cannot hold, such as "a callback".
    pub fn refuse_in_capture(&self, what: &str) -> Result<()> {
        if self.is_capturing() { Err(uncapturable(what)) } else { Ok(()) }
    }

    /// Spoils a capture, since the caller expects its calls to have run.
    #[inline(always)]
    pub fn check_synchronize(&self) -> Result<()> {
        self.queue.check_maker()?;
        if self.is_capturing() { self.with_recorder(|it| Err(it.spoil())) } else { Ok(()) }
    }

    /// The `requests` run together.
    #[inline(never)]
    pub fn enqueue(&self, member: &Arc<Member>, requests: &[Request<'_>]) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = self.gpu.get() {
            return gpu.push_calls(&[Batch { member, requests: requests.to_vec() }]);
        }
        if !self.is_capturing() {
            return self.queue.push_calls(member, requests);
        }
        self.record(member, "capturing a call", |recorder| {
            if requests.iter().any(|request| request.pattern == Pattern::RecvAny) {
                return Err(uncapturable("a receive from any rank"));
            }
            let index = recorder.index_of(member)?;
            requests.iter().try_for_each(|request| {
                let work = Work::Call(index, Call::of(request, member.position.rank).into());
                recorder.add(self, work, request.storage.into_iter().flatten())
            })
        })
    }

    /// The `batches` run side by side.
    pub fn enqueue_together(&self, batches: &[Batch<'_>]) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = self.gpu.get() {
            return gpu.push_calls(batches);
        }
        match batches {
            [first, others @ ..] if !others.is_empty() && !self.is_capturing() => {
                self.queue.push_together(first, others)
            }
            _ => batches.iter().try_for_each(|it| self.enqueue(it.member, &it.requests)),
        }
    }

    /// The steps are part of an operator that writes `output_bytes` outside the windows.
    pub fn enqueue_steps(
        &self,
        member: &Arc<Member>,
        steps: &[Step],
        output_bytes: usize,
    ) -> Result<()> {
        member.check_maker()?;
        if self.is_abandoned() {
            let gone = Error::invalid("the thread's stream is gone; make a thread on another");
            return Err(gone.met_by(member.position.rank, "queueing a step"));
        }
        if !self.is_capturing() {
            return self.queue.push_steps(member, steps, output_bytes);
        }
        self.record(member, "capturing a step", |recorder| {
            let index = recorder.index_of(member)?;
            recorder.add_script(self, index, Script { steps: steps.to_vec(), output_bytes })
        })
    }

    pub fn enqueue_write(&self, write: Write, uses: &[Use<'_>]) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = self.gpu.get() {
            return gpu.push_write(write);
        }
        match self.is_capturing() {
            true => self.with_recorder(|it| it.add(self, Work::Write(write), uses.iter().copied())),
            false => self.queue.push_local(Task::Write(write), uses).map(drop),
        }
    }

    #[cold]
    fn record(
        &self,
        member: &Member,
        activity: &str,
        add: impl FnOnce(&mut Recorder) -> Result<()>,
    ) -> Result<()> {
        member.with_state(State::health)?;
        self.with_recorder(add).map_err(|error| error.met_by(member.position.rank, activity))
    }

    #[cold]
    pub(super) fn with_recorder<T>(
        &self,
        action: impl FnOnce(&mut Recorder) -> Result<T>,
    ) -> Result<T> {
        self.queue.check_maker()?;
        let recorder = self.recorder.lock().upgrade().ok_or_else(ended)?;
        action(&mut recorder.lock())
    }
}

#[cold]
fn uncapturable(what: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("a graph cannot hold {what}; end the capture first"))
}
