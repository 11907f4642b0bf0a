//! What one rank's buffers hold, and where. All lengths are in elements.

use hccl::Blocks;

use super::values::Content;
use super::{Case, Op};
use crate::harness::Random;

/// The input or the output.
#[derive(Clone, Default)]
pub(super) struct Side {
    pub len: usize,
    /// Where it starts in the one buffer of a call in place.
    pub offset: usize,
    pub counts: Vec<usize>,
    pub displacements: Vec<usize>,
    is_packed: bool,
    /// One for each block, or none if this rank does not need this side.
    pub contents: Vec<Content>,
}

impl Side {
    fn new(counts: Vec<usize>, mut scatter: Option<Random>) -> Self {
        let order = match &mut scatter {
            Some(random) => random.permutation(counts.len()),
            None => (0..counts.len()).collect(),
        };
        let mut gap = || scatter.as_mut().map_or(0, |random| random.pick(&[0, 0, 1, 37]));
        let (mut displacements, mut len) = (vec![0; counts.len()], gap());
        for block in order {
            displacements[block] = len;
            len += counts[block] + gap();
        }
        Self { len, counts, displacements, is_packed: scatter.is_none(), ..Self::default() }
    }

    fn only(&self, block: usize) -> Self {
        Self { offset: self.displacements[block], ..Self::new(vec![self.counts[block]], None) }
    }

    fn holding(self, is_needed: bool, content: impl Fn(usize) -> Content) -> Self {
        let blocks = if is_needed { self.counts.len() } else { 0 };
        Self { contents: (0..blocks).map(content).collect(), ..self }
    }

    pub fn blocks(&self) -> Blocks<'_> {
        match self.is_packed {
            true => Blocks::packed(&self.counts),
            false => Blocks::displaced(&self.counts, &self.displacements),
        }
    }
}

impl Case {
    /// Rank `me`'s input and output.
    pub(super) fn sides(&self, me: usize, in_place: bool) -> (Side, Side) {
        let Self { op, ranks, root, seed, .. } = *self;
        let cut = |side: usize, count: &dyn Fn(usize) -> usize| {
            let mut random = Random::new(&[seed, me, if in_place { 0 } else { side }]);
            let is_free = matches!(op, Op::AllGatherV | Op::ReduceScatterV | Op::AlltoAllV);
            let scatter = (is_free && !random.one_in(4)).then_some(random);
            Side::new((0..if op.has_blocks() { ranks } else { 1 }).map(count).collect(), scatter)
        };
        let sent = cut(0, &|to| self.count_between(me, to));
        let received = cut(1, &|from| self.count_between(from, me));
        let mine = |block| Content::Input { rank: me, block };
        let roots = |block| move |_| Content::Input { rank: root, block };
        let reduced = |block| move |_| Content::Reduced { block };
        let theirs = |block| move |rank| Content::Input { rank, block };
        let is_root = me == root;
        match op {
            Op::AllReduce | Op::Reduce => (
                sent.holding(true, mine),
                received.holding(is_root || op == Op::AllReduce, reduced(0)),
            ),
            Op::Broadcast => (sent.holding(is_root, mine), received.holding(!is_root, roots(0))),
            Op::SendRecv => {
                let receives = !is_root && me == (root + 1) % ranks;
                (sent.holding(is_root, mine), received.holding(receives, roots(0)))
            }
            Op::ReduceScatter | Op::ReduceScatterV => {
                (sent.clone().holding(true, mine), sent.only(me).holding(true, reduced(me)))
            }
            Op::Scatter => {
                (sent.clone().holding(is_root, mine), sent.only(me).holding(true, roots(me)))
            }
            Op::AllGather | Op::AllGatherV | Op::Gather => (
                received.only(me).holding(true, mine),
                received.holding(is_root || op != Op::Gather, theirs(0)),
            ),
            Op::AlltoAll | Op::AlltoAllV | Op::AlltoAllVC => {
                (sent.holding(true, mine), received.holding(true, theirs(me)))
            }
        }
    }

    /// Writes a side's blocks into `bytes`, in which it starts at element `start`.
    pub(super) fn paint(&self, side: &Side, bytes: &mut [u8], start: usize) {
        let size = self.data_type.size();
        for (block, &content) in side.contents.iter().enumerate() {
            let first = (start + side.displacements[block]) * size;
            self.fill(&mut bytes[first..][..side.counts[block] * size], content);
        }
    }
}
