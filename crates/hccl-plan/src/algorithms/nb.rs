//! Nonuniform Bruck: each block climbs a binomial tree of its own. Needs two ranks or more.
//!
//! Blocks are named by how far their owners are ahead. The step at distance `d` hands on those at
//! the odd multiples of `d`, which clears the lowest bit of what they have left to travel.

use super::{Cut, Seat, pairwise, shares, tree, whole};
use crate::schedule::Buffer::{self, Input, Output, Scratch};
use crate::schedule::{Collective, Round, Schedule, Span};

pub(super) fn schedule(collective: Collective, cut: Cut, me: Seat) -> Schedule {
    match (collective, cut) {
        (Collective::Barrier, _) => whole(tree::all_reduce(me)),
        (Collective::AllReduce, _) => {
            me.split(reduce_scatter(me, Output, Output).chain(all_gather(me, Output)))
        }
        (Collective::Reduce { root }, Cut::Whole) => whole(tree::reduce(me, root)),
        (Collective::Reduce { root }, Cut::Split) => {
            let totals = me.collects_in(root);
            me.split(reduce_scatter(me, totals, totals).chain(tree::gather(me, root, totals)))
        }
        (Collective::Broadcast { root }, Cut::Whole) => whole(tree::broadcast(me, root)),
        (Collective::Broadcast { root }, Cut::Split) => {
            me.split(tree::split_broadcast(me, root, all_gather(me, Output)))
        }
        (Collective::ReduceScatter, _) => me.split(reduce_scatter(me, Scratch, Output)),
        (Collective::AllGather, _) => me.split(all_gather(me, Input)),
        (Collective::Scatter { root }, _) => me.split(tree::scatter(me, root, Input, Scratch)),
        (Collective::Gather { root }, _) => me.split(tree::gather(me, root, Input)),
        (Collective::AllToAll, _) => me.split(pairwise::all_to_all(me)),
    }
}

/// Nearest first, so that half of the data goes to the next rank.
fn reduce_scatter(me: Seat, partials: Buffer, into: Buffer) -> impl Iterator<Item = Round> {
    distances(me).map(move |d| {
        let (last_step, farthest) = (2 * d >= me.ranks, me.ranks - 1);
        let from = if d == 1 { Input } else { partials };
        let into = if last_step { into } else { partials };
        // The farthest block starts its climb here, so nothing is added to it before it leaves.
        let leaf = (farthest % (2 * d) == d).then(|| Input.block(me.ahead(farthest)));
        let leaving = blocks_ahead(me, from, d..farthest, 2 * d).into_iter().chain(leaf);
        let round = Round::new().send_each(leaving.map(|blocks| (me.ahead(d), blocks)));
        blocks_ahead(me, from, 0..me.ranks - d, 2 * d).into_iter().fold(round, |round, own| {
            round.fold(own.within(into), shares(me, own, [me.behind(d), me.rank]), last_step)
        })
    })
}

/// The same trees, from their roots down. Each rank's own block starts in `from`.
fn all_gather(me: Seat, from: Buffer) -> impl Iterator<Item = Round> {
    distances(me).rev().map(move |d| {
        let from = if 2 * d >= me.ranks { from } else { Output };
        let leaving = blocks_ahead(me, from, 0..me.ranks - d, 2 * d);
        let arriving = blocks_ahead(me, Output, d..me.ranks, 2 * d);
        Round::new()
            .keep(from.block(me.rank))
            .send_each(leaving.map(|blocks| (me.behind(d), blocks)))
            .recv_each(arriving.map(|blocks| (me.ahead(d), blocks)))
    })
}

fn distances(me: Seat) -> impl DoubleEndedIterator<Item = usize> {
    (0..me.ranks.next_power_of_two().ilog2()).map(|step| 1 << step)
}

/// The blocks at every `stride`th of these `offsets`: those before the circle wraps, and the rest.
fn blocks_ahead(
    me: Seat,
    buffer: Buffer,
    offsets: std::ops::Range<usize>,
    stride: usize,
) -> [Span; 2] {
    let (first, count) = (me.rank + offsets.start, offsets.len().div_ceil(stride));
    let before = me.ranks.saturating_sub(first).div_ceil(stride).min(count);
    let wrapped = (first + before * stride) % me.ranks;
    [(first, before), (wrapped, count - before)].map(|(first, count)| Span {
        buffer,
        first,
        count,
        stride,
    })
}
