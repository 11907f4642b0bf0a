//! Calls on GPUs that one thread drives together: a single one, a batch, or a group's.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use hcomm::cuda::{self as driver, Stream};
use rustc_hash::FxHashSet;

use super::stream::GpuStream;
use super::watchdog::{GpuRank, TICK, gpu_of};
use crate::base::{Effort, Error, Progress, Result};
use crate::call::{Cut, Layout, Pattern, Request, check_apart};
use crate::exec::Job;
use crate::exec::cuda::{GpuCall, from_driver, unsupported};
use crate::sched::driver::{LONGEST_SHARED_NAP, sweep, wait};
use crate::sched::member::Member;

/// Nothing announces that a stream has moved, so a sleeper that waits for one looks again this often.
const NAP: Duration = Duration::from_micros(200);

#[derive(Default)]
pub(crate) struct GpuCalls(Vec<Running>);

struct Running {
    call: GpuCall,
    /// A send or a receive is not begun until all have been checked.
    transfer: Option<Request<'static>>,
    job: Option<Box<Job>>,
    stream: GpuStream,
    rank: Arc<GpuRank>,
    member: Arc<Member>,
}

/// Calls that are queued one after another: a stream's collectives, or the transfers of a member in
/// one direction with one peer on one lane.
type Order = (usize, u64, u64);

impl GpuCalls {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A collective gets its number here, so it must be [run](Self::run).
    pub fn add(
        &mut self,
        member: &Arc<Member>,
        stream: &GpuStream,
        request: &Request<'_>,
    ) -> Result<()> {
        member.check_maker()?;
        let refused = |error: Error| error.met_by(member.position.rank, request.signature.op);
        let rank = gpu_of(member).map_err(refused)?.clone();
        let call = check_stream(&rank, &stream.stream)
            .and_then(|()| GpuCall::new(&rank.gpu, request))
            .inspect_err(|_| rank.heed_fault())
            .map_err(refused)?;
        let (stream, member) = (stream.clone(), member.clone());
        let mut running = Running { call, transfer: None, job: None, stream, rank, member };
        match request.pattern {
            Pattern::Collective(_) => running.begin(request)?,
            _ => running.transfer = Some(detached(request)),
        }
        self.0.push(running);
        Ok(())
    }

    /// Finds the caller's mistakes among the sends and receives, before any has begun.
    pub fn check(&self) -> Result<()> {
        let Some(first) = self.0.iter().find(|it| it.transfer.is_some()) else { return Ok(()) };
        let refused = |error: Error| error.met_by(first.member.position.rank, "Send/Recv");
        check_apart(self.0.iter().filter_map(|it| it.transfer.as_ref())).map_err(refused)?;
        // This thread waits for such a call, and so could not make its other half.
        let own = |pattern: fn(usize) -> Pattern| {
            let own =
                self.0.iter().filter(|it| it.call.pattern == pattern(it.member.position.rank));
            let mut lanes = Vec::from_iter(own.map(|it| (Arc::as_ptr(&it.member), it.call.lane)));
            lanes.sort_unstable();
            lanes
        };
        if own(|to| Pattern::Send { to }) != own(|from| Pattern::Recv { from }) {
            let advice = "put the send and its receive in one group or `batch_send_recv`";
            return Err(refused(unsupported("half of a transfer to the rank itself", advice)));
        }
        Ok(())
    }

    /// Returns once all their work is on their streams. Each goes on whatever happens to the others,
    /// since peers count on it.
    pub fn run(self) -> Result<()> {
        let (mut calls, mut result) = (self.0, Ok(()));
        let mut note =
            |outcome: Result<()>| result = std::mem::replace(&mut result, Ok(())).and(outcome);
        calls.retain_mut(|running| {
            note(running.transfer.take().map_or(Ok(()), |request| running.begin(&request)));
            running.job.is_some()
        });
        let mut busy = FxHashSet::default();
        wait(|effort| {
            busy.clear();
            let poll = |running: &mut Running| match busy.insert(running.order()) {
                true => running.poll(effort).finished().map_or_else(
                    |unfinished| unfinished,
                    |outcome| {
                        note(outcome);
                        Progress::Done(())
                    },
                ),
                false => Progress::Stuck { oversubscribed: false },
            };
            let progress = sweep(&mut calls, LONGEST_SHARED_NAP, poll, drop);
            if calls.is_empty() { Progress::Done(()) } else { progress }
        });
        result
    }
}

impl Running {
    fn begin(&mut self, request: &Request<'_>) -> Result<()> {
        let begun = self.call.begin(&mut self.rank.runtime.lock(), self.rank.group, request);
        begun.map(|job| self.job = Some(job))
    }

    fn order(&self) -> Order {
        let stream = &self.stream.stream;
        match self.call.pattern {
            Pattern::Collective(_) => (stream.handle().addr(), stream.device().index() as u64, 0),
            transfer => (Arc::as_ptr(&self.member).addr(), self.call.lane, transfer.code()),
        }
    }

    fn poll(&mut self, effort: Effort) -> Progress<Result<()>> {
        if let Some(job) = &mut self.job
            && let Err(error) = self.call.advance(&self.rank.gpu, &self.stream.stream, job)
        {
            self.rank.fail(&from_driver(error));
        }
        let progress = self.rank.runtime.lock().poll(&mut self.job, effort);
        match progress {
            Progress::Done(outcome) => Progress::Done(self.end(outcome)),
            Progress::Sleep(_) if self.call.awaits_stream() => {
                progress.until(Some(Instant::now() + NAP))
            }
            _ => progress,
        }
    }

    fn end(&mut self, outcome: Result<()>) -> Result<()> {
        let (GpuRank { runtime, group, gpu, .. }, stream) = (&*self.rank, &self.stream.stream);
        while let Some(leader) = self.call.shut_out(gpu, stream)
            && !runtime.lock().state.has_exited(*group, leader)
            // The leader may be of this process, whose other threads need not call the driver again.
            && !matches!(stream.is_idle(), Err(driver::Error::Faulted { .. }))
        {
            thread::sleep(TICK);
        }
        let ended = self.call.end(gpu, stream, outcome.is_ok()).map_err(|error| {
            let error = from_driver(error);
            self.rank.fail(&error);
            error.met_by(gpu.position.rank, "ending a call on a GPU")
        });
        outcome.and(ended).map(|()| self.stream.note_user(&self.member))
    }
}

impl Drop for Running {
    /// Only a panic leaves a job unfinished.
    fn drop(&mut self) {
        if self.job.is_some() && self.member.check_maker().is_ok() {
            self.member.abort("panicked");
            let progress = self.rank.runtime.lock().glance(&mut self.job);
            let _ = progress.finished::<()>().map(|outcome| self.end(outcome));
        }
    }
}

fn check_stream(rank: &GpuRank, stream: &Stream) -> Result<()> {
    if stream.device() != rank.gpu.device {
        let (theirs, ours) = (stream.device().index(), rank.gpu.device.index());
        return Err(Error::invalid(format!(
            "the stream is on GPU {theirs}, but this rank has attached GPU {ours}; use a stream there"
        )));
    }
    if stream.is_capturing().map_err(from_driver)? {
        return Err(unsupported("CUDA graphs", "end the capture first"));
    }
    Ok(())
}

/// A send or a receive on a GPU borrows nothing but its addresses.
fn detached(request: &Request<'_>) -> Request<'static> {
    let Request { signature, pattern, lane, shared_bytes, output, .. } = *request;
    let buffer = Layout { base: output.base, cut: Cut::Free { bytes: shared_bytes } };
    Request {
        shared_bytes,
        input: buffer,
        output: buffer,
        ..Request::empty(signature, pattern, lane)
    }
}
