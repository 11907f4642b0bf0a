//! Several calls of one kind as one. Each of its blocks is theirs, one after another.

use std::sync::Arc;

use hcomm::wire::hash_words;

use super::capture::Capture;
use super::node::{Call, Side, Work};
use super::recorder::Recording;
use super::stream::StreamState;
use crate::base::{Access, Effort, Error, Progress, Result, Storage, Use};
use crate::call::{Cut, Op, Pattern, Position, Request, Share, Signature};
use crate::sched::{Local, Task, Write};

/// Keeps the staged output off the cache lines that peers are reading.
const LINE: usize = 64;

pub(super) struct Fused {
    pub call: Call,
    /// The copies into the staging memory before the call, and out of it afterwards.
    pub packs: Vec<Write>,
    pub unpacks: Vec<Write>,
    staging: Option<Arc<Storage>>,
}

impl Fused {
    /// A call that needs no copies.
    pub fn alone(call: &Call) -> Self {
        Self { call: call.clone(), packs: Vec::new(), unpacks: Vec::new(), staging: None }
    }

    /// The `calls` are of one kind, and none writes what another uses. There is at least one.
    pub fn new(calls: &[&Call], position: Position) -> Result<Self> {
        let mut call = calls[0].clone();
        let inputs: Vec<_> = calls.iter().map(|call| &call.input).collect();
        let outputs: Vec<_> = calls.iter().map(|call| &call.output).collect();
        let (mut input, mut output) = (join(&inputs, position), join(&outputs, position));
        let held = |side: &Side| side.held(position).map(|it| side.block(it).1).sum::<usize>();
        let input_room = held(&input).next_multiple_of(LINE);
        let staging = Arc::new(Storage::new(input_room + held(&output))?);
        place(&mut input, staging.as_ptr(), position);
        place(&mut output, staging.as_ptr().wrapping_add(input_room), position);
        if output.share == Share::Nothing {
            // A broadcast's schedule calls its one buffer the output, even on the root.
            output.base = input.base;
        }

        let (mut packs, mut unpacks) = (Vec::new(), Vec::new());
        for (own, staged, len) in pieces(&inputs, &input, position) {
            push_copy(&mut packs, Write::copy(own, staged, len));
        }
        for (own, staged, len) in pieces(&outputs, &output, position) {
            push_copy(&mut unpacks, Write::copy(staged, own, len));
        }
        let arguments =
            calls.iter().flat_map(|call| [call.head.signature.count, call.head.shared_counts]);
        call.head.shared_counts = hash_words(arguments);
        call.head.signature.count = calls.iter().map(|call| call.head.signature.count).sum();
        call.head.shared_bytes = calls.iter().map(|call| call.head.shared_bytes).sum();
        call.head.has_exact_part = calls.iter().any(|call| !call.head.is_compressible());
        let call = Call { head: Request { in_place: false, ..call.head }, input, output };
        Ok(Self { call, packs, unpacks, staging: Some(staging) })
    }
}

/// The side that holds all of `sides`, as if at address 0.
fn join(sides: &[&Side], Position { ranks, .. }: Position) -> Side {
    let length = |block| sides.iter().map(|side| side.block(block).1).sum();
    let cut = match sides[0].cut {
        Cut::Free { .. } => Cut::Free { bytes: length(0) },
        Cut::Equal { .. } => Cut::Equal { block: length(0) },
        Cut::Uneven { .. } => {
            let lengths: Vec<usize> = (0..ranks).map(length).collect();
            let starts =
                lengths.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len)));
            let starts = starts.collect();
            Cut::Uneven { blocks: (lengths, starts), size: 1 }
        }
    };
    Side { base: std::ptr::null_mut(), cut, share: sides[0].share }
}

/// Moves a joined side so that this rank's part of it begins at `start`.
fn place(side: &mut Side, start: *mut u8, position: Position) {
    side.base = start.wrapping_sub(side.block(side.held(position).start).0.addr());
}

/// Each block that this rank holds of `sides`: its start, its place in `joined`, and its length.
fn pieces(
    sides: &[&Side],
    joined: &Side,
    position: Position,
) -> impl Iterator<Item = (*mut u8, *mut u8, usize)> {
    joined.held(position).flat_map(move |block| {
        sides.iter().scan(joined.block(block).0, move |staged, side| {
            let (own, len) = side.block(block);
            Some((own, std::mem::replace(staged, staged.wrapping_add(len)), len))
        })
    })
}

fn push_copy(copies: &mut Vec<Write>, copy: Write) {
    copies.extend(Some(copy).filter(|copy| copy.left > 0));
}

impl Capture {
    /// Ends the capture, and queues its calls fused.
    pub(crate) fn fuse_on(self, stream: &StreamState) -> Result<()> {
        let recording = self.finish()?;
        let uses: Vec<Use<'_>> = recording.uses.iter().map(|(it, access)| (it, *access)).collect();
        let (mut fused, mut packs, mut unpacks) = (Vec::new(), Vec::new(), Vec::new());
        for (member, calls) in by_kind(&recording)? {
            let member = &recording.members[member];
            let mut one = Fused::new(&calls, member.position())?;
            packs.append(&mut one.packs);
            unpacks.append(&mut one.unpacks);
            fused.push((member.upgrade()?, one));
        }
        let staged = fused.iter().filter_map(|(_, one)| one.staging.as_ref());
        let uses = [uses, staged.map(|staging| (staging, Access::Write)).collect()].concat();

        stream.queue.push_local(Task::local(Copies(packs)), &uses)?;
        // Every communicator gets its calls whatever happens to the others, as peers count on them.
        let queued = fused.iter().map(|(member, Fused { call, staging, .. })| {
            let storage = [staging.as_ref().zip(Some(Access::Write)), None];
            stream.enqueue(member, &[Request { storage, ..call.request() }])
        });
        let queued = queued.reduce(Result::and).unwrap_or(Ok(()));
        queued.and(stream.queue.push_local(Task::local(Copies(unpacks)), &uses).map(drop))
    }
}

/// The member and the calls of each fused call, in the order of their first.
fn by_kind(recording: &Recording) -> Result<Vec<(usize, Vec<&Call>)>> {
    let kind = |call: &Call| (call.head.lane, Signature::kind(call.head.signature.fingerprint(0)));
    let mut kinds = Vec::<(usize, Vec<&Call>)>::new();
    for (index, node) in recording.nodes.iter().enumerate() {
        let (member, call) = match &node.work {
            Work::Call(member, call) if matches!(call.head.pattern, Pattern::Collective(_)) => {
                (member, call)
            }
            _ => {
                return Err(Error::invalid(
                    "only collectives can be fused; capture a graph instead",
                ));
            }
        };
        if let Some(earlier) = node.after.first() {
            return Err(Error::invalid(format!(
                "call {index} must follow call {earlier}, so they cannot be fused; capture a graph \
                 instead"
            )));
        }
        // Sums of their pairs' bytes could hide a mismatch.
        let joins = call.head.signature.op != Op::AlltoAllV;
        match kinds.iter_mut().find(|it| joins && it.0 == *member && kind(it.1[0]) == kind(call)) {
            Some((_, calls)) => calls.push(call),
            None => kinds.push((*member, vec![call])),
        }
    }
    Ok(kinds)
}

/// Copies that are still to do, in any order.
struct Copies(Vec<Write>);

impl Local for Copies {
    fn poll(&mut self, effort: Effort) -> Progress<Result<()>> {
        let mut budget = effort.budget();
        while let Some(copy) = self.0.last_mut().filter(|_| budget > 0) {
            budget -= copy.advance(budget);
            self.0.pop_if(|copy| copy.left == 0);
        }
        if self.0.is_empty() { Progress::Done(Ok(())) } else { Progress::Moved }
    }
}
