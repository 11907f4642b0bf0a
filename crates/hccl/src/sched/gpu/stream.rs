//! Putting calls on a GPU's stream.

use std::sync::Arc;
use std::time::Duration;

use hcomm::cuda::Stream;
use smallvec::SmallVec;

use super::watchdog::{GpuComm, GpuRank};
use crate::base::{Effort, Error, Lock, Maker, Progress, Result, Signal, check_maker};
use crate::call::{Pattern, Request};
use crate::exec::Job;
use crate::exec::cuda::{Fault, GpuCall, PeerWait, Peers, from_driver, unsupported};
use crate::sched::driver::{sweep, wait};
use crate::sched::member::Member;

/// Nothing announces a change of the flags, so a sleeper looks again this often.
const NAP: Duration = Duration::from_micros(200);

pub(crate) struct GpuStream {
    pub stream: Stream,
    /// Those whose calls it has had since it was last synchronized.
    users: Lock<Vec<Arc<Member>>>,
    maker: Maker,
}

/// A call that has its number, and so must be polled to its end, or its communicator fail.
struct Running<'a> {
    call: GpuCall<'a>,
    /// The empty call in which the ranks agree on it, until that is over.
    handshake: Option<Box<Job>>,
    wait: PeerWait,
}

impl GpuStream {
    pub fn new(stream: Stream) -> Self {
        Self { stream, users: Lock::default(), maker: Maker::default() }
    }

    /// Returns once all the work of `requests` is on the stream.
    #[cold]
    pub fn enqueue(&self, member: &Arc<Member>, requests: &[Request<'_>]) -> Result<()> {
        member.check_maker()?;
        let Some(first) = requests.first() else { return Ok(()) };
        let refused = |error: Error| error.met_by(member.position.rank, first.signature.op);
        let GpuComm { rank, latest, .. } = gpu_of(member).map_err(refused)?;
        self.check(&rank.peers, requests).map_err(refused)?;
        let calls = requests.iter().map(|it| GpuCall::new(&rank.peers, &self.stream, it));
        let calls = calls.collect::<Result<Vec<_>>>().map_err(refused)?;

        let failed = |error| {
            let error = from_driver(error);
            rank.fail(&error);
            refused(error)
        };
        let latest = latest.lock();
        self.stream.wait(&latest).map_err(failed)?;
        let mut running = Vec::with_capacity(calls.len());
        let begun = calls.into_iter().zip(requests).try_for_each(|(mut call, request)| {
            let (job, envelope) = rank.runtime.lock().begin_handshake(rank.group, request)?;
            call.label().0 = envelope;
            running.push(Running { call, handshake: Some(job), wait: PeerWait::new() });
            Ok(())
        });
        let queued = begun.and_then(|()| run_all(rank, &mut running));
        for Running { call, mut handshake, .. } in running {
            rank.runtime.lock().glance(&mut handshake);
            call.abandon();
        }
        queued.and(self.stream.record(&latest).map_err(failed))?;
        drop(latest);
        let mut users = self.users.lock();
        if !users.iter().any(|user| Arc::ptr_eq(user, member)) {
            users.push(member.clone());
        }
        Ok(())
    }

    fn check(&self, peers: &Peers, requests: &[Request<'_>]) -> Result<()> {
        if self.stream.device() != peers.device {
            let (theirs, ours) = (self.stream.device().index(), peers.device.index());
            return Err(Error::invalid(format!(
                "the stream is on GPU {theirs}, but this rank has attached GPU {ours}; use a stream there"
            )));
        }
        if self.stream.is_capturing().map_err(from_driver)? {
            return Err(unsupported("CUDA graphs", "end the capture first"));
        }
        // A rank's calls take turns, so no later one could complete a transfer to the rank itself.
        let count = |pattern| requests.iter().filter(|request| request.pattern == pattern).count();
        let rank = peers.position.rank;
        if count(Pattern::Send { to: rank }) != count(Pattern::Recv { from: rank }) {
            let advice = "put the send and its receive in one `batch_send_recv`";
            return Err(unsupported("half of a transfer to the rank itself", advice));
        }
        Ok(())
    }

    pub fn synchronize(&self) -> Result<()> {
        check_maker(self.maker, "stream")?;
        let users = std::mem::take(&mut *self.users.lock());
        let finished = self.stream.synchronize().map_err(from_driver);
        let outcomes = users.iter().map(|user| {
            let outcome = gpu_of(user).and_then(|gpu| gpu.rank.conclude(&finished));
            outcome.map_err(|it| it.met_by(user.position.rank, "synchronizing a GPU's stream"))
        });
        outcomes.fold(Ok(()), Result::and).and(finished)
    }
}

/// A group's calls may not wait for their peers.
pub(crate) fn refuse_group() -> Error {
    unsupported("groups", "make them one by one, or use `batch_send_recv`")
}

fn gpu_of(member: &Member) -> Result<&GpuComm> {
    let missing = || Error::invalid("the communicator has no GPU; call `attach` on every rank");
    member.gpu.get().ok_or_else(missing)
}

/// Leaves in `calls` those that an error has cut short.
fn run_all(rank: &GpuRank, calls: &mut Vec<Running<'_>>) -> Result<()> {
    let never = Arc::default();
    wait(|effort| {
        // Transfers in one direction between two ranks go in order, and all others independently.
        let (mut busy, mut result) = (SmallVec::<[Pattern; 16]>::new(), Ok(()));
        let poll = |running: &mut Running<'_>| {
            let pattern = running.call.label().1;
            if result.is_err() || busy.contains(&pattern) {
                return Progress::Stuck { oversubscribed: false };
            }
            busy.push(pattern);
            running.poll(rank, effort, &never).unwrap_or_else(|error| {
                result = Err(error);
                Progress::Moved
            })
        };
        let progress = sweep(calls, NAP, poll, drop);
        if calls.is_empty() || result.is_err() { Progress::Done(result) } else { progress }
    })
}

impl Running<'_> {
    /// An error has failed the communicator.
    fn poll(&mut self, rank: &GpuRank, effort: Effort, news: &Arc<Signal>) -> Result<Progress<()>> {
        if self.handshake.is_some() {
            self.wait = PeerWait::new();
            let progress = rank.runtime.lock().poll(&mut self.handshake, effort).finished();
            return progress.map_or_else(Ok, |result| result.map(|()| Progress::Moved));
        }
        let label = *self.call.label();
        let progress = match self.call.advance() {
            Ok((None, _)) => Ok(Progress::Done(())),
            Ok((_, true)) => {
                self.wait = PeerWait::new();
                Ok(Progress::Moved)
            }
            Ok((Some(peer), false)) if effort >= Effort::Thorough => rank
                .judge(&mut self.wait, peer, &label)
                .map(|()| Progress::stuck_on(news, effort, NAP)),
            Ok(_) => Ok(Progress::stuck_on(news, effort, NAP)),
            Err(Fault::Driver(error)) => Err(from_driver(error)),
            Err(Fault::Length(peer, lengths)) => {
                Err(rank.runtime.lock().state.dispute(rank.group, label.0, peer, lengths))
            }
        };
        progress.map_err(|error| {
            rank.fail(&error);
            error.met_by(rank.peers.position.rank, label.name())
        })
    }
}
