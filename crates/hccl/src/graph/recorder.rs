//! The nodes of a capture, and what each must follow.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::exposed::is_exposed;
use super::hazards::Hazards;
use super::in_flight::MemberRef;
use super::node::{Node, Script, Work};
use super::stream::StreamState;
use crate::base::{Access, Error, ErrorKind, Lock, Result, Storage, Use};
use crate::call::{Op, Step};
use crate::sched::Member;

/// All that has been captured.
#[derive(Default)]
pub(super) struct Recording {
    pub nodes: Vec<Node>,
    pub members: Vec<MemberRef>,
    pub uses: Vec<(Arc<Storage>, Access)>,
}

#[derive(Default)]
pub(super) struct Recorder {
    pub recording: Recording,
    hazards: Hazards,
    /// The capturing streams. It is empty once the capture is over.
    branches: Vec<(Weak<StreamState>, Frontier)>,
    /// The buffers that scripts use, and those that other nodes do, each with its node.
    script_uses: Vec<(usize, BufferUse)>,
    other_uses: Vec<(usize, BufferUse)>,
    pub spoilt_by: Option<Error>,
}

/// The address of a buffer's storage, and what is done to it.
type BufferUse = (usize, Access);

/// What lies behind a point in a stream. Only a fence, such as a barrier, is ordered by that.
#[derive(Clone, Default)]
pub(super) struct Frontier {
    fences: Vec<usize>,
    /// The nodes that no fence has followed yet.
    loose: Vec<usize>,
    /// The script at this point, which further steps may join unless an event marks its end.
    pub open_script: Option<usize>,
}

impl Frontier {
    /// Has what comes from now on follow all that lies behind `other` too.
    pub fn follow(&mut self, other: &Self) {
        self.open_script = None;
        for (own, more) in [(&mut self.fences, &other.fences), (&mut self.loose, &other.loose)] {
            own.extend(more);
            own.sort_unstable();
            own.dedup();
        }
    }
}

impl Recorder {
    /// The frontier of `stream`, which is drawn into the capture if it is not in it.
    pub fn branch(
        &mut self,
        this: &Arc<Lock<Self>>,
        stream: &Arc<StreamState>,
    ) -> Result<&mut Frontier> {
        if self.frontier(stream).is_none() {
            if stream.is_capturing.swap(true, Relaxed) {
                return Err(Error::invalid("the stream is in another capture; end that first"));
            }
            *stream.recorder.lock() = Arc::downgrade(this);
            self.branches.push((Arc::downgrade(stream), Frontier::default()));
        }
        self.frontier(stream).ok_or_else(ended)
    }

    pub fn frontier(&mut self, stream: &StreamState) -> Option<&mut Frontier> {
        let branch = self.branches.iter_mut().find(|(own, _)| std::ptr::eq(own.as_ptr(), stream));
        branch.map(|(_, frontier)| frontier)
    }

    pub fn is_active(&self) -> bool {
        !self.branches.is_empty()
    }

    pub fn release(&mut self) {
        for stream in self.branches.drain(..).filter_map(|(stream, _)| stream.upgrade()) {
            stream.is_capturing.store(false, Relaxed);
        }
    }

    pub fn spoil(&mut self) -> Error {
        let spoilt = "the capture was spoilt by a synchronize; capture again without it";
        self.spoilt_by = Some(Error::invalid(spoilt));
        Error::invalid(
            "cannot synchronize during a capture, whose calls do not run; end the capture, and \
             synchronize after a replay",
        )
    }

    pub fn index_of(&mut self, member: &Arc<Member>) -> Result<usize> {
        if let Some(known) = self.find(member) {
            return Ok(known);
        }
        if self.has_another_rank_of(member) {
            let message = "a graph holds the calls of one rank of a communicator; capture a graph \
                           for each";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.recording.members.push(MemberRef::of(member));
        Ok(self.recording.members.len() - 1)
    }

    pub fn find(&self, member: &Arc<Member>) -> Option<usize> {
        self.recording.members.iter().position(|it| it.is(member))
    }

    pub fn has_another_rank_of(&self, member: &Arc<Member>) -> bool {
        let identity = MemberRef::of(member).membership.communicator;
        let mut members = self.recording.members.iter();
        members.any(|it| it.membership.communicator == identity && !it.is(member))
    }

    pub fn add<'a>(
        &mut self,
        stream: &StreamState,
        work: Work,
        uses: impl Iterator<Item = Use<'a>> + Clone,
    ) -> Result<()> {
        let (node, (reads, writes)) = (self.recording.nodes.len(), self.footprint(&work));
        let is_script = work.script_member().is_some();
        let mut after = self.rivals(uses.clone(), work.script_member());
        // Steps that joined such a script later might wait for this node.
        for (_, frontier) in &mut self.branches {
            frontier.open_script.take_if(|script| after.contains(script));
        }
        let frontier = self.frontier(stream).ok_or_else(ended)?;
        after.extend(&frontier.fences);
        frontier.open_script = is_script.then_some(node);
        let is_fence = match &work {
            Work::Script(..) => true,
            Work::Call(_, call) => call.head.signature.op == Op::Barrier,
            Work::Write(_) => reads.iter().chain(&writes).any(is_exposed),
        };
        if is_fence {
            after.append(&mut frontier.loose);
            frontier.fences = vec![node];
        } else {
            frontier.loose.push(node);
        }
        for (ranges, access) in [(reads, Access::Read), (writes, Access::Write)] {
            ranges.into_iter().for_each(|it| self.hazards.note(node, (it, access), &mut after));
        }
        after.sort_unstable();
        after.dedup();
        self.recording.nodes.push(Node { work, after });
        self.note_uses(node, uses, is_script);
        Ok(())
    }

    pub fn add_script(
        &mut self,
        stream: &StreamState,
        member: usize,
        script: Script,
    ) -> Result<()> {
        let steps = script.steps.clone();
        let uses = steps.iter().flat_map(Step::uses);
        let rivals = self.rivals(uses.clone(), Some(member));
        let open = self.frontier(stream).and_then(|frontier| frontier.open_script);
        if let Some(node) = open
            && let Node { work: Work::Script(its_member, open), after } =
                &mut self.recording.nodes[node]
            && *its_member == member
            && rivals.iter().all(|rival| after.contains(rival))
        {
            open.steps.extend(script.steps);
            open.output_bytes = open.output_bytes.max(script.output_bytes);
            self.note_uses(node, uses, true);
            return Ok(());
        }
        self.add(stream, Work::Script(member, script), uses)
    }

    /// As on streams, a script and any other node use a buffer in turn, if either writes it. Only
    /// the scripts of one member are left to order themselves, by notifies.
    fn rivals<'a>(&self, uses: impl Iterator<Item = Use<'a>>, member: Option<usize>) -> Vec<usize> {
        let is_foreign =
            |(node, _): &&(usize, _)| self.recording.nodes[*node].work.script_member() != member;
        let others = if member.is_some() { &self.other_uses[..] } else { &[] };
        let earlier = self.script_uses.iter().filter(is_foreign).chain(others);
        let rivals = uses.flat_map(|(storage, access)| {
            earlier.clone().filter(move |(_, (buffer, theirs))| {
                *buffer == Arc::as_ptr(storage).addr() && [access, *theirs].contains(&Access::Write)
            })
        });
        rivals.map(|&(node, _)| node).collect()
    }

    fn note_uses<'a>(&mut self, node: usize, uses: impl Iterator<Item = Use<'a>>, is_script: bool) {
        let list = if is_script { &mut self.script_uses } else { &mut self.other_uses };
        for (storage, access) in uses {
            list.push((node, (Arc::as_ptr(storage).addr(), access)));
            self.recording.uses.push((storage.clone(), access));
        }
    }

    /// The addresses that `work` reads, and those that it writes.
    fn footprint(&self, work: &Work) -> (Vec<Range<usize>>, Vec<Range<usize>>) {
        match work {
            Work::Call(member, call) => {
                let position = self.recording.members[*member].position();
                (call.input.addresses(position), call.output.addresses(position))
            }
            Work::Write(write) => (vec![write.reads()], vec![write.writes()]),
            Work::Script(..) => Default::default(),
        }
    }
}

pub(super) fn ended() -> Error {
    Error::invalid("another thread has just ended the stream's capture; end it after all its calls")
}
