//! Beginning calls, and polling them.

use std::collections::VecDeque;
use std::sync::Arc;

use hcomm::kernel::Store;
use hcomm::log::Level;
use hcomm::{Endpoint, Envelope, Loan, Reached};

use super::execution::Kind;
use super::executor::Cursor;
use super::fast_path::{Blocks, FastPath, Repeat, SPINS, YIELDS, spins};
use super::group::Group;
use super::job::Job;
use super::state::{GroupId, State};
use super::status::Page;
use super::steps::Steps;
use super::waits::{Thread, Waits};
use super::watch::Watch;
use crate::base::{Effort, Error, Progress, Result, Signal, trace};
use crate::call::{CallName, Position, Request, Step, Summary};

/// How many finished jobs are kept for reuse, and how many calls each has room for.
const SPARE_JOBS: usize = 256;
const SPARE_CALLS: usize = 64;

/// One rank's endpoint, shared by a communicator and all that are made from it.
pub(crate) struct Engine {
    pub state: State,
    /// Those of a call that has no job yet.
    loans: VecDeque<Loan>,
    #[expect(clippy::vec_box, reason = "a job is too large to move on every call")]
    spare: Vec<Box<Job>>,
}

impl Engine {
    pub fn new(endpoint: Endpoint, position: Position, news: Arc<Signal>) -> Self {
        let state = State::new(endpoint, position, news);
        Self { state, loans: VecDeque::new(), spare: Vec::new() }
    }

    /// As [`begin`](Self::begin), for calls whose turn has come. They are over if there is no job.
    #[inline(always)]
    pub fn launch(&mut self, id: GroupId, requests: &[Request<'_>]) -> Result<Option<Box<Job>>> {
        let [request] = requests else { return self.begin_long(id, requests) };
        match self.repeat(id, &request.summary()) {
            Repeat::Over => Ok(None),
            start => self.go_on(id, request, start),
        }
    }

    /// Runs a call whose turn has come, if it has the shape of a recent one that makes an exchange.
    /// Unless it is over, [go on](Self::go_on) at once.
    #[inline(always)]
    pub fn repeat(&mut self, id: GroupId, call: &Summary) -> Repeat {
        let State { groups, endpoint, page, waits, .. } = &mut self.state;
        let Group { short_calls, series, history, numbered, id, settings_digest, health, .. } =
            groups.get(id);
        if health.is_err() || trace::is_recording() {
            return Repeat::Declined;
        }
        let Some(exchange) = short_calls.exchange(&call.shape) else { return Repeat::Declined };
        *numbered += 1;
        let envelope = history.note_start(series.number((*id, *settings_digest), call));
        let mut spins = if endpoint.is_oversubscribed() { YIELDS } else { SPINS };
        // SAFETY: as in `Host::run` and `Host::fold`, since the exchange is the program of any
        // request of this shape, and the buffers are this one's.
        let reached = unsafe {
            endpoint.exchange(
                exchange,
                (envelope, &call.buffers),
                &mut spins,
                #[inline(always)]
                || show_start((page, waits), envelope, call),
            )
        };
        match reached {
            Reached::Nothing => Repeat::Numbered,
            Reached::Folds => Repeat::Sent { may_spin: spins > 0 },
            Reached::End => {
                page.end_call();
                Repeat::Over
            }
        }
    }

    /// As [`launch`](Self::launch), for a call that [`repeat`](Self::repeat) has not finished.
    #[inline(never)]
    pub fn go_on(
        &mut self,
        id: GroupId,
        request: &Request<'_>,
        start: Repeat,
    ) -> Result<Option<Box<Job>>> {
        let Self { state: State { groups, endpoint, page, waits, .. }, loans, .. } = self;
        let group = groups.get(id);
        let Some(short) = group.health.is_ok().then(|| group.short_call(request)).flatten() else {
            return self.begin_long(id, std::slice::from_ref(request));
        };
        let (call, mut cursor, mut span) = (request.summary(), Cursor::default(), None);
        let envelope = match start {
            Repeat::Declined => {
                let envelope = group.number(request);
                *group.history.note_start(envelope)
            }
            _ => *group.history.latest(),
        };
        if trace::is_recording() {
            span = group.start_span(CallName(&envelope, Some(request.pattern)), 1, short.bytes);
        }
        let program = &group.programs[short.program];
        match start {
            Repeat::Sent { .. } => cursor.tasks = program.stages[0].tasks.len(),
            _ => show_start((page, waits), &envelope, &call),
        }
        // In a trace, spinning would pass for a transfer.
        let may_spin = span.is_none() && start != Repeat::Sent { may_spin: false };
        let spins = if may_spin { spins(endpoint, group.is_local) } else { 0 };
        let mut backend = FastPath {
            context: group.health.as_ref().map_err(Error::clone)?,
            blocks: Blocks::of(&call, &short),
            envelope: &envelope,
            endpoint,
            loans,
            spins,
            copied: None,
        };
        let is_over = match cursor.run_stage(&mut backend, &program.stages[0], None) {
            Ok(true) => backend.settle(&program.senders),
            unfinished => unfinished,
        };
        endpoint.flush();
        if let Some(span) = &mut span {
            span.note_transfer();
        }
        if let Ok(true) = is_over {
            page.end_call();
            span.into_iter().for_each(|span| group.end_span(*span, None));
            return Ok(None);
        }
        let mut job = self.resume(id, request, (envelope, cursor), is_over.err())?;
        job.span = span;
        Ok(Some(job))
    }

    #[inline(never)]
    fn begin_long(&mut self, id: GroupId, requests: &[Request<'_>]) -> Result<Option<Box<Job>>> {
        self.begin(id, requests).map(Some)
    }

    /// Makes a job of a call that the fast path could not finish.
    #[inline(never)]
    fn resume(
        &mut self,
        id: GroupId,
        request: &Request<'_>,
        (envelope, cursor): (Envelope, Cursor),
        error: Option<Box<hcomm::Error>>,
    ) -> Result<Box<Job>> {
        let mut job = self.begin_numbered(id, std::slice::from_ref(request), |_, _| envelope)?;
        (job.has_started, job.calls[0].cursor) = (true, cursor);
        std::mem::swap(&mut job.calls[0].host.loans, &mut self.loans);
        let error = error.filter(|error| job.calls[0].shorter_send(error).is_none());
        error.into_iter().for_each(|error| job.watch.handle(error, &mut self.state));
        Ok(job)
    }

    /// Numbers the requests and readies them to run. They get no further here.
    #[inline(always)]
    pub fn begin(&mut self, id: GroupId, requests: &[Request<'_>]) -> Result<Box<Job>> {
        self.begin_numbered(id, requests, Group::number)
    }

    /// As [`begin`](Self::begin), for a step of a replay, with the key and the digest of `mark`.
    pub fn begin_in_graph(
        &mut self,
        id: GroupId,
        requests: &[Request<'_>],
        mark: Envelope,
    ) -> Result<Box<Job>> {
        self.begin_numbered(id, requests, |group, request| {
            let digest = (mark.fingerprint[1] ^ request.shared_counts) >> 32;
            group.numbered += 1;
            Envelope { fingerprint: request.signature.fingerprint(digest as u32), ..mark }
        })
    }

    #[inline(always)]
    fn begin_numbered(
        &mut self,
        id: GroupId,
        requests: &[Request<'_>],
        number: impl Fn(&mut Group, &Request<'_>) -> Envelope,
    ) -> Result<Box<Job>> {
        let mut job = self.new_job(id, requests.len());
        let group = self.state.groups.get(id);
        for (call, request) in job.calls.iter_mut().zip(requests) {
            call.start((request, number(group, request)), group, self.state.cache_share);
            job.bytes = job.bytes.saturating_add(call.host.chunks.bytes());
            if group.settings.diagnostics.logs_calls {
                group.log_call(Level::Debug, "Entry-Hccl", &call.envelope, call.pattern);
            }
        }
        job.failure(group).map_or(Ok(job), Err)
    }

    /// Readies at least one step, of an operator that writes `output_bytes` outside the windows.
    pub fn begin_steps(
        &mut self,
        id: GroupId,
        steps: &[Step],
        output_bytes: usize,
    ) -> Result<Box<Job>> {
        let mut job = self.new_job(id, 1);
        let outgrows_cache = self.state.cache_share.is_outgrown_by(output_bytes);
        let store = if outgrows_cache { Store::beyond_cache(true) } else { Store::Cached };
        let group = self.state.groups.get(id);
        group.numbered += 1;
        job.bytes = steps.iter().map(Step::bytes).fold(0, usize::saturating_add);
        job.calls[0].start_steps(Steps::new(steps, group, store));
        job.failure(group).map_or(Ok(job), Err)
    }

    #[inline(always)]
    fn new_job(&mut self, id: GroupId, calls: usize) -> Box<Job> {
        let mut job = self.spare.pop().unwrap_or_default();
        (job.watch, job.bytes, job.live, job.has_started) = (Watch::new(id), 0, calls, false);
        job.context = self.state.groups.get(id).id;
        self.state.waits.caller = Thread::current();
        if job.calls.len() < calls {
            job.calls.resize_with(calls, Default::default);
        }
        job
    }

    /// Polls a job, and takes it back when it is over. More than a [glance](Effort::Glance) may
    /// leave it with [unlocked work](Job::has_unlocked_work).
    #[inline(never)]
    pub fn poll(&mut self, slot: &mut Option<Box<Job>>, effort: Effort) -> Progress<Result<()>> {
        let Some(job) = slot else { return Progress::Done(Ok(())) };
        let progress = job.poll(&mut self.state, effort);
        if let Progress::Done(_) = progress
            && let Some(mut job) = slot.take()
            && self.spare.len() < SPARE_JOBS
            && job.calls.len() <= SPARE_CALLS
        {
            // Steps hold buffers too.
            job.storage.clear();
            job.calls.iter_mut().take(1).for_each(|call| call.kind = Kind::Call);
            self.spare.push(job);
        }
        progress
    }
}

/// Lets `hccl status` and chains of waits find a call that has no job.
#[inline(always)]
fn show_start((page, waits): (&Page, &mut Waits), envelope: &Envelope, call: &Summary) {
    page.start_call(envelope, call.shape.pattern);
    waits.caller = Thread::current();
}
