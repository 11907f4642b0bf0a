//! One call in progress, and the backend that runs it.

use hcomm::kernel::CacheShare;
use hcomm::{Envelope, MAX_MESSAGE};

use super::executor::Cursor;
use super::group::Group;
use super::host::{Host, HostCall, Turn};
use super::program::Program;
use super::steps::Steps;
use crate::call::{CallName, Pattern, Request, Sender, Signature};

/// Reused from call to call, so that its vectors keep their room.
#[derive(Default)]
pub(super) struct Execution {
    /// With the pattern, what errors and questions to peers know it by.
    pub envelope: Envelope,
    pub pattern: Option<Pattern>,
    /// The endpoints that the last attempt waited for.
    pub awaited: Vec<usize>,
    pub cursor: Cursor,
    pub host: HostCall,
    pub kind: Kind,
    /// The index of its program in its group.
    program: usize,
    put_off: Vec<usize>,
}

#[derive(Default)]
pub(super) enum Kind {
    /// A collective, a send or a receive.
    #[default]
    Call,
    /// A receive that has yet to find its sender, on this lane.
    Search(Signature, u64, Sender),
    Steps(Box<Steps>),
    #[cfg(feature = "cuda")]
    Gpu(Box<super::cuda::GpuPart>),
    /// It only waits for its group to fail.
    Failed,
}

impl Execution {
    #[inline(always)]
    pub fn start(
        &mut self,
        (request, envelope): (&Request<'_>, Envelope),
        group: &mut Group,
        cache: CacheShare,
    ) {
        (self.envelope, self.pattern) = (envelope, Some(request.pattern));
        (self.program, self.cursor) = (group.program_for(request), Cursor::default());
        self.put_off.clear();
        self.host.start(request, self.program, group, cache);
        self.kind = match request.sender {
            Some(sender) => Kind::Search(request.signature, request.lane, sender.clone()),
            None => Kind::Call,
        };
    }

    pub fn start_steps(&mut self, steps: Steps) {
        (self.envelope, self.pattern, self.cursor) = (steps.envelope(0), None, Cursor::default());
        (self.host.scratch_bytes, self.host.is_repaying) = (0, false);
        self.awaited.clear();
        self.kind = Kind::Steps(Box::new(steps));
    }

    pub fn name(&self) -> CallName<'_> {
        CallName(&self.envelope, self.pattern)
    }

    /// Whether it is a send or a receive.
    pub fn is_transfer(&self) -> bool {
        self.pattern.is_some_and(|pattern| !matches!(pattern, Pattern::Collective(_)))
    }

    /// Does what can be done now, and tells whether the call is over.
    #[inline(always)]
    pub fn advance(&mut self, group: &mut Group, turn: &mut Turn<'_>) -> hcomm::Result<bool> {
        self.awaited.clear();
        let outcome = match &mut self.kind {
            Kind::Call => self.run_on_host(group, turn),
            Kind::Search(..) => self.search(group, turn),
            Kind::Steps(steps) => {
                let left = (&mut self.awaited, &mut self.host.unlocked);
                let is_over = steps.advance(&mut self.cursor, group, turn, left);
                self.envelope = steps.envelope(self.cursor.tasks);
                is_over
            }
            #[cfg(feature = "cuda")]
            Kind::Gpu(_) => self.advance_for_gpu(group, turn),
            Kind::Failed => Ok(false),
        };
        outcome.or_else(|error| self.shorten(error, group, turn))
    }

    /// The peer whose next message is likely to let it go on.
    #[inline(always)]
    pub fn peer_to_watch(&self) -> Option<usize> {
        match &self.kind {
            Kind::Call if !self.host.has_unlocked_work() => self.awaited.first().copied(),
            Kind::Steps(steps) if steps.is_waiting_for_peer => self.awaited.first().copied(),
            _ => None,
        }
    }

    #[inline(never)]
    fn run_on_host(&mut self, group: &Group, turn: &mut Turn<'_>) -> hcomm::Result<bool> {
        let Ok(context) = &group.health else { return Ok(false) };
        let Self { host: call, envelope, awaited, cursor, put_off, .. } = self;
        let Program { stages, senders, .. } = &group.programs[self.program];
        let (chunks, is_searching) = (call.chunks.count, matches!(self.kind, Kind::Search(..)));
        let mut host = Host { call, turn, context, envelope, awaited, senders, is_searching };
        cursor.run(&mut host, (stages, chunks), Some(put_off))
    }

    /// Poses as the next receive from each rank in turn, and becomes the first of those that finds
    /// its message. If none does, it awaits all that may still send.
    #[cold]
    fn search(&mut self, group: &mut Group, turn: &mut Turn<'_>) -> hcomm::Result<bool> {
        let Kind::Search(signature, lane, ref sender) = self.kind else { return Ok(false) };
        let (own, position, sender) = (self.envelope, group.position, sender.clone());
        let (mut present, mut lost) = (Vec::new(), None);
        turn.budget = turn.budget.max(MAX_MESSAGE);
        // Each search starts one rank further, so that a busy sender cannot starve the rest.
        for from in (0..position.ranks).map(|it| (own.key.sequence as usize + it) % position.ranks)
        {
            let request = Request::empty(signature, Pattern::Recv { from }, lane);
            (self.program, self.envelope) = (group.program_for(&request), group.foresee(&request));
            self.awaited.clear();
            let (outcome, member) = (self.run_on_host(group, turn), group.members[from]);
            let is_gone =
                matches!(&outcome, Err(error) if matches!(**error, hcomm::Error::Exited(_)));
            if turn.moved || (outcome.is_err() && !is_gone) {
                (self.envelope, self.pattern) = (group.renumber(&request), Some(request.pattern));
                self.kind = Kind::Call;
                sender.set(from);
                return outcome;
            }
            if is_gone || group.closed_by.contains(&member) {
                lost = Some(member);
            } else if from != position.rank || position.ranks == 1 {
                present.push(member);
            }
        }
        (self.envelope, self.awaited) = (own, present);
        match lost.filter(|_| self.awaited.is_empty()) {
            Some(member) => Err(hcomm::Error::Exited(member).into()),
            None => Ok(false),
        }
    }
}
