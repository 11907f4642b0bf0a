//! Recursive halving and doubling: one exchange along each dimension of a hypercube. Needs two
//! ranks or more.
//!
//! When the number of ranks is not a power of two, each extra of the [`Cube`] first folds its data
//! into its primary, and gets its result back at the end.

use super::cube::{Cube, Edge, Role};
use super::{Cut, Seat, cut_into, shares, tree, whole};
use crate::schedule::Buffer::{self, Input, Output, Scratch};
use crate::schedule::{Collective, Operand, Round, Schedule, Span};

pub(super) fn schedule(collective: Collective, cut: Cut, me: Seat) -> Schedule {
    match (collective, cut) {
        (Collective::AllReduce, Cut::Whole) | (Collective::Barrier, _) => {
            let edges = Cube::new(me).edges_by_corner();
            all_reduce(me, 1, |from| swap_and_reduce(me, &edges, from))
        }
        (Collective::AllReduce, Cut::Split) => {
            // A block for each corner, not each rank, keeps the halves equal.
            let cube = Cube::new(me);
            let edges = cube.edges_by_corner();
            all_reduce(me, cube.corners, |from| {
                halve(me, &edges, from, Output, Output).chain(double(&edges, Output))
            })
        }
        (Collective::Reduce { root }, Cut::Whole) => whole(tree::reduce(me, root)),
        (Collective::Reduce { root }, Cut::Split) => {
            let totals = me.collects_in(root);
            let reduced = reduce_scatter(me, totals, totals);
            me.split(reduced.into_iter().chain(tree::gather(me, root, totals)))
        }
        (Collective::Broadcast { root }, Cut::Whole) => whole(tree::broadcast(me, root)),
        (Collective::Broadcast { root }, Cut::Split) => {
            me.split(tree::split_broadcast(me, root, all_gather(me, Output)))
        }
        (Collective::ReduceScatter, _) => me.split(reduce_scatter(me, Scratch, Output)),
        (Collective::AllGather, _) => me.split(all_gather(me, Input)),
        (Collective::Scatter { root }, _) => me.split(tree::scatter(me, root, Input, Scratch)),
        (Collective::Gather { root }, _) => me.split(tree::gather(me, root, Input)),
        (Collective::AllToAll, _) => me.split(all_to_all(me)),
    }
}

/// The lower rank's share comes first, so that both ends of an edge compute the same bits.
fn pair(me: Seat, own: Span, peer: usize) -> impl Iterator<Item = Operand> {
    shares(me, own, [me.rank.min(peer), me.rank.max(peer)])
}

/// Recursive doubling of one block: neighbours swap their subtotals and both add them.
fn swap_and_reduce(me: Seat, edges: &[Edge], from: Buffer) -> impl Iterator<Item = Round> {
    edges.iter().enumerate().map(move |(step, &Edge { peer, .. })| {
        let own = if step == 0 { from } else { Output }.block(0);
        let last = step + 1 == edges.len();
        Round::new().send(peer, own).fold(Output.block(0), pair(me, own, peer), last)
    })
}

/// Farthest edge first, a rank gives away half of what it has left and reduces the other half in
/// `partials`. Its own block ends in `into`.
fn halve(
    me: Seat,
    edges: &[Edge],
    from: Buffer,
    partials: Buffer,
    into: Buffer,
) -> impl Iterator<Item = Round> {
    edges.iter().rev().enumerate().map(move |(step, Edge { peer, ours, theirs })| {
        let from = if step == 0 { from } else { partials };
        let add = |blocks| pair(me, from.blocks(blocks), *peer);
        let round = Round::new().send(*peer, from.blocks(theirs.clone()));
        if step + 1 < edges.len() {
            return round.reduce(partials.blocks(ours.clone()), add(ours.clone()));
        }
        let (own, extras) = (ours.start..ours.start + 1, ours.start + 1..ours.end);
        let round = round.fold(into.blocks(own.clone()), add(own), true);
        round.fold(partials.blocks(extras.clone()), add(extras), true)
    })
}

/// Nearest edge first, neighbours swap all that they have, which starts in `from`.
fn double(edges: &[Edge], from: Buffer) -> impl Iterator<Item = Round> {
    edges.iter().enumerate().map(move |(step, Edge { peer, ours, theirs })| {
        let ours = if step == 0 { from } else { Output }.blocks(ours.clone());
        Round::new().keep(ours).send(*peer, ours).recv(*peer, Output.blocks(theirs.clone()))
    })
}

/// Extends to the extras an all-reduce `among_corners`, which is told where its data starts.
fn all_reduce<Rounds: Iterator<Item = Round>>(
    me: Seat,
    blocks: usize,
    among_corners: impl FnOnce(Buffer) -> Rounds,
) -> Schedule {
    let (input, output) = (Input.blocks(0..blocks), Output.blocks(0..blocks));
    let rounds = match Cube::new(me).role() {
        Role::Alone => among_corners(Input).collect(),
        Role::Extra { primary } => {
            vec![Round::new().send(primary, input), Round::new().recv(primary, output)]
        }
        Role::Primary { extra } => between(
            Round::new().reduce(output, pair(me, input, extra)),
            among_corners(Output),
            Round::new().send(extra, output),
        ),
    };
    cut_into(blocks, rounds)
}

fn reduce_scatter(me: Seat, partials: Buffer, into: Buffer) -> Vec<Round> {
    let cube = Cube::new(me);
    let (edges, input) = (cube.edges_by_rank(), Input.blocks(0..me.ranks));
    match cube.role() {
        Role::Alone => halve(me, &edges, Input, partials, into).collect(),
        Role::Extra { primary } => {
            vec![Round::new().send(primary, input), Round::new().recv(primary, into.block(me.rank))]
        }
        Role::Primary { extra } => between(
            Round::new().reduce(partials.blocks(0..me.ranks), pair(me, input, extra)),
            halve(me, &edges, partials, partials, into),
            Round::new().send(extra, partials.block(extra)),
        ),
    }
}

fn all_gather(me: Seat, from: Buffer) -> Vec<Round> {
    let cube = Cube::new(me);
    let (edges, own) = (cube.edges_by_rank(), from.block(me.rank));
    match cube.role() {
        Role::Alone => double(&edges, from).collect(),
        Role::Extra { primary } => vec![
            Round::new().keep(own).send(primary, own),
            Round::new().recv_each(me.outputs_but(me.rank).map(|blocks| (primary, blocks))),
        ],
        Role::Primary { extra } => between(
            Round::new().keep(own).recv(extra, Output.block(extra)),
            double(&edges, Output),
            Round::new().send_each(me.outputs_but(extra).map(|blocks| (extra, blocks))),
        ),
    }
}

/// In each round, the ranks whose numbers differ in the same bits meet.
fn all_to_all(me: Seat) -> impl Iterator<Item = Round> {
    let peers = (0..me.ranks.next_power_of_two()).map(move |bits| me.rank ^ bits);
    peers.filter(move |&peer| peer < me.ranks).map(move |peer| Round::swap(me.rank, peer))
}

fn between(first: Round, middle: impl Iterator<Item = Round>, last: Round) -> Vec<Round> {
    [first].into_iter().chain(middle).chain([last]).collect()
}
