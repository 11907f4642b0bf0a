//! What a graph is made of: checked calls that own their arguments, and copies.

use std::ops::Range;

use crate::call::{Blocks, Cut, Layout, Position, Request, Share, Step};
use crate::sched::Write;

pub(super) struct Node {
    pub work: Work,
    /// The earlier nodes that it must follow.
    pub after: Vec<usize>,
}

pub(super) enum Work {
    /// With the index of its communicator among the graph's.
    Call(usize, Box<Call>),
    Write(Write),
    /// With its communicator among the graph's.
    Script(usize, Script),
}

impl Work {
    pub fn script_member(&self) -> Option<usize> {
        if let Self::Script(member, _) = self { Some(*member) } else { None }
    }
}

/// Steps of a custom operator that follow one another on a stream. They may wait for anything, and
/// order memory by notifies, so they keep their place in that stream.
#[derive(Clone)]
pub(super) struct Script {
    pub steps: Vec<Step>,
    /// What their operator writes outside the windows.
    pub output_bytes: usize,
}

// SAFETY: a step is addresses and counted handles, which only the holder of its graph's runner uses.
unsafe impl Sync for Script {}

/// A [`Request`] that can be kept. Its buffers are its sides, and it claims no storage.
#[derive(Clone)]
pub(super) struct Call {
    pub head: Request<'static>,
    pub input: Side,
    pub output: Side,
}

// SAFETY: its pointers are only addresses. The graph keeps its buffers alive, and the caller of
// `replay` keeps raw memory valid, for whichever thread runs the call.
unsafe impl Send for Call {}
// SAFETY: only the holder of its graph's runner follows them.
unsafe impl Sync for Call {}

/// A [`Layout`] that can be kept, and how much of it this rank has.
#[derive(Clone)]
pub(super) struct Side {
    pub base: *mut u8,
    /// With the lengths and the starts of uneven blocks.
    pub cut: Cut<(Vec<usize>, Vec<usize>)>,
    pub share: Share,
}

impl Call {
    pub fn of(request: &Request<'_>, rank: usize) -> Self {
        let (read, written) = request.pattern.shares(rank);
        let Request { shared_counts, shared_bytes, in_place, has_exact_part, .. } = *request;
        let empty = Request::empty(request.signature, request.pattern, request.lane);
        let head = Request { shared_counts, shared_bytes, in_place, has_exact_part, ..empty };
        Self {
            head,
            input: Side::of(request.input, read),
            output: Side::of(request.output, written),
        }
    }

    pub fn request(&self) -> Request<'_> {
        Request { input: self.input.layout(), output: self.output.layout(), ..self.head }
    }

    /// The size of its longer side, counting the blocks that other ranks have.
    pub fn bytes(&self, position: Position) -> usize {
        self.input.total(position.ranks).max(self.output.total(position.ranks))
    }
}

impl Side {
    fn of(Layout { base, cut }: Layout<'_>, share: Share) -> Self {
        let cut = cut.map(|blocks| blocks.ranges().map(|it| (it.len(), it.start)).unzip());
        Self { base, cut, share }
    }

    fn layout(&self) -> Layout<'_> {
        let cut = self.cut.map(|(lengths, starts)| Blocks::displaced(lengths, starts));
        Layout { base: self.base, cut }
    }

    pub fn blocks(&self, ranks: usize) -> Range<usize> {
        if let Cut::Free { .. } = self.cut { 0..1 } else { 0..ranks }
    }

    /// The blocks that are in this rank's memory.
    pub fn held(&self, Position { rank, ranks }: Position) -> Range<usize> {
        match self.share {
            Share::All => self.blocks(ranks),
            Share::OwnBlock => rank..rank + 1,
            Share::Nothing => 0..0,
        }
    }

    /// A block's start and length.
    pub fn block(&self, index: usize) -> (*mut u8, usize) {
        let (offset, len) = match &self.cut {
            &Cut::Free { bytes } => (0, bytes),
            &Cut::Equal { block } => (index * block, block),
            Cut::Uneven { blocks: (lengths, starts), size } => {
                (starts[index] * size, lengths[index] * size)
            }
        };
        (self.base.wrapping_add(offset), len)
    }

    fn total(&self, ranks: usize) -> usize {
        self.blocks(ranks).map(|index| self.block(index).1).fold(0, usize::saturating_add)
    }

    /// The addresses that this rank's part covers.
    pub fn addresses(&self, position: Position) -> Vec<Range<usize>> {
        let mut covered = Vec::<Range<usize>>::new();
        for (start, len) in self.held(position).map(|index| self.block(index)) {
            match covered.last_mut() {
                Some(last) if last.end == start.addr() => last.end += len,
                _ => covered.push(start.addr()..start.addr() + len),
            }
        }
        covered
    }
}
