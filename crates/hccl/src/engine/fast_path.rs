//! Running a short call in one go.
//!
//! Setting up a job, and coming back to it, takes several times as long as a cache line takes to
//! cross between cores. So a call of one round and one pass first runs without one. It becomes a
//! job only if a peer keeps it waiting, and goes on from where it got to.

use std::collections::VecDeque;

use hcomm::kernel::{Reducer, Store};
use hcomm::{Context, Endpoint, Envelope, Fingerprint, Loan, Operand, Outcome};

use super::Effort;
use super::execution::slice_for;
use super::group::Group;
use super::job::Job;
use super::lower::{Block, Program, Source, Stage};
use super::region::Grid;
use super::state::{GroupId, State};
use super::waits::Thread;
use crate::call::{CallName, Pattern, Request};
use crate::error::Result;
use crate::trace;

/// How often a call may look for its peers before it is left for later: a microsecond or two.
const SPINS: usize = 48;

/// How many of its round's tasks a call has done.
#[derive(Clone, Copy, Default)]
pub(super) struct Reached {
    pub sends: usize,
    pub folds: usize,
}

/// All that decides a call's program and whether it is short, in words that compare quickly.
type Shape = (Fingerprint, u64, bool);

/// The shape of a group's last call, and its program if it was short.
pub(super) type LastCall = Option<(Shape, Option<usize>)>;

struct FastPath<'a> {
    envelope: &'a Envelope,
    reducer: Option<Reducer>,
    input: Grid,
    output: Grid,
    endpoint: &'a mut Endpoint,
    loans: &'a mut VecDeque<Loan>,
    reached: Reached,
}

impl Group {
    /// The index of the request's program, if the call is short.
    #[inline(always)]
    fn short_program(&mut self, request: &Request<'_>) -> Option<usize> {
        let shape = (request.signature.fingerprint(0), request.pattern.code(), request.in_place);
        match self.last_call {
            Some((last, program)) if last == shape => {
                debug_assert_eq!(program, self.find_short_program(request));
                program
            }
            _ => {
                let program = self.find_short_program(request);
                self.last_call.insert((shape, program)).1
            }
        }
    }

    #[inline(never)]
    fn find_short_program(&mut self, request: &Request<'_>) -> Option<usize> {
        if self.settings.diagnostics.logs_calls || request.pattern == Pattern::RecvAny {
            return None;
        }
        let index = self.program_for(request);
        let Program { blocks, ref stages, scratch_slots, .. } = self.programs[index];
        let [input, output] = [&request.input, &request.output].map(|it| Grid::of(it, blocks));
        let longest = input?.longest().max(output?.longest());
        let is_short = input?.total().max(output?.total()) <= Effort::Glance.budget()
            && slice_for(request.pattern, self, longest) == longest;
        (is_short && stages.len() == 1 && scratch_slots == 0).then_some(index)
    }
}

impl State {
    /// As [`begin`](Self::begin), for calls whose turn has come. They are over if there is no job.
    #[inline(always)]
    pub fn launch(&mut self, id: GroupId, requests: &[Request<'_>]) -> Result<Option<Box<Job>>> {
        match trace::is_recording() {
            false => self.launch_as::<false>(id, requests),
            true => self.launch_as::<true>(id, requests),
        }
    }

    /// Compiled twice, so that a call that is not traced pays nothing for it.
    #[inline(never)]
    fn launch_as<const TRACED: bool>(
        &mut self,
        id: GroupId,
        requests: &[Request<'_>],
    ) -> Result<Option<Box<Job>>> {
        let Self { groups, endpoint, loans, page, waits, .. } = self;
        let group = groups.get(id);
        let is_eligible = group.health.is_ok() & group.is_local;
        let (true, [request]) = (is_eligible, requests) else {
            return self.begin_long(id, requests);
        };
        let Some(index) = group.short_program(request) else {
            return self.begin_long(id, requests);
        };

        let envelope = &group.number(request);
        group.note_start(envelope);
        let blocks = group.programs[index].blocks;
        let grid = |layout| Grid::of(layout, blocks).expect("a short call is cut evenly");
        let (input, output) = (grid(&request.input), grid(&request.output));
        let mut span = None;
        if TRACED {
            let name = CallName(envelope, Some(request.pattern));
            span = group.start_span(name, 1, input.total().max(output.total()));
        }
        // In a trace, spinning would pass for a transfer.
        let spins = if endpoint.is_oversubscribed() || TRACED { 0 } else { SPINS };
        let program = &group.programs[index];
        let (reducer, reached) = (request.reducer, Reached::default());
        let mut fast_path = FastPath { envelope, reducer, input, output, endpoint, loans, reached };
        let sent =
            group.health.as_ref().map_or(Ok(false), |it| fast_path.send(&program.stages[0], it));
        // While the messages are on their way.
        page.start_call(envelope, Some(request.pattern));
        waits.caller = Thread::current();
        let is_over = match sent {
            Ok(true) => fast_path.finish(program, spins),
            unsent => unsent,
        };
        let reached = fast_path.reached;
        endpoint.flush();
        if let Some(span) = &mut span {
            span.note_transfer();
        }
        if let Ok(true) = is_over {
            page.end_call();
            if let Some(span) = span {
                group.end_span(*span, None);
            }
            return Ok(None);
        }
        let mut job = self.resume(id, request, (*envelope, reached), is_over.err())?;
        job.span = span;
        Ok(Some(job))
    }

    #[inline(never)]
    fn begin_long(&mut self, id: GroupId, requests: &[Request<'_>]) -> Result<Option<Box<Job>>> {
        self.begin(id, requests).map(Some)
    }

    #[inline(never)]
    fn resume(
        &mut self,
        id: GroupId,
        request: &Request<'_>,
        (envelope, reached): (Envelope, Reached),
        error: Option<Box<hcomm::Error>>,
    ) -> Result<Box<Job>> {
        let mut job = self.begin_numbered(id, std::slice::from_ref(request), |_, _| envelope)?;
        job.has_started = true;
        let call = &mut job.calls[0];
        call.resume(&self.groups.get(id).programs[call.program], reached, &mut self.loans);
        if let Some(error) = error {
            job.handle(error, self);
        }
        Ok(job)
    }
}

impl FastPath<'_> {
    /// Tells whether all is sent.
    #[inline(always)]
    fn send(&mut self, stage: &Stage, context: &Context) -> hcomm::Result<bool> {
        let Self { endpoint, envelope, loans, input, output, reached, .. } = self;
        for task in &stage.sends {
            let (data, len) = locate(task.block, input, output);
            let targets = task.to.iter().map(|message| message.in_pass(0));
            // SAFETY: as in `Execution::send`. A job takes over the loans that are left out.
            let outcome = unsafe {
                endpoint.send(context, envelope, targets, (data, len), task.delivery, loans)?
            };
            if outcome != Outcome::Done {
                return Ok(false);
            }
            reached.sends += 1;
        }
        Ok(true)
    }

    /// Does the folds and settles the loans, and tells whether the call is over.
    #[inline(always)]
    fn finish(&mut self, program: &Program, mut spins: usize) -> hcomm::Result<bool> {
        let Self { endpoint, envelope, loans, input, output, reducer, reached } = self;
        let spins = &mut spins;
        for task in &program.stages[0].folds {
            let (into, reduction) = (locate(task.into, input, output), task.reduction(*reducer));
            let operands = task.sources.iter().map(|source| match *source {
                Source::Local(block) => Operand::Local(locate(block, input, output).0),
                Source::Peer(message) => Operand::Peer(message.in_pass(0)),
            });
            // SAFETY: as in `Execution::fold`.
            while let Outcome::Waiting(peer) = unsafe {
                endpoint.fold(envelope, into, operands.clone(), reduction, Store::Cached)?
            } {
                if !endpoint.watch(peer, spins) {
                    return Ok(false);
                }
            }
            reached.folds += 1;
        }
        while let Some(&loan) = loans.front() {
            match endpoint.reclaim(loan)? {
                Outcome::Done => _ = loans.pop_front(),
                Outcome::Waiting(peer) if endpoint.watch(peer, spins) => {}
                Outcome::Waiting(_) => return Ok(false),
            }
        }
        for &sender in &program.senders {
            if endpoint.repay(sender)? != Outcome::Done {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

#[inline(always)]
fn locate(block: Block, input: &Grid, output: &Grid) -> (*mut u8, usize) {
    match block {
        Block::Input(index) => input.block(index),
        Block::Output(index) => output.block(index),
        Block::Scratch { .. } => unreachable!("a program that has scratch runs as a job"),
    }
}
