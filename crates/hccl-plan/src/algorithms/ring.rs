//! Ring: each rank sends to the next and receives from the one before. Needs two ranks or more.
//!
//! Rooted collectives use the ring as a chain that starts or ends at the root. They gain nothing
//! from being split, since chunks already follow one another down the chain.

use super::{Cut, Seat, pairwise, shares, whole};
use crate::schedule::Buffer::{self, Input, Output, Scratch};
use crate::schedule::{Collective, Round, Schedule};

pub(super) fn schedule(collective: Collective, cut: Cut, me: Seat) -> Schedule {
    match (collective, cut) {
        (Collective::AllReduce, Cut::Whole) | (Collective::Barrier, _) => {
            let last = me.ranks - 1;
            whole(reduce(me, last, Output).into_iter().chain(broadcast(me, last)))
        }
        (Collective::AllReduce, Cut::Split) => {
            me.split(reduce_scatter(me, Output).chain(all_gather(me, Output)))
        }
        (Collective::Reduce { root }, _) => whole(reduce(me, root, me.collects_in(root))),
        (Collective::Broadcast { root }, _) => whole(broadcast(me, root)),
        (Collective::ReduceScatter, _) => me.split(reduce_scatter(me, Scratch)),
        (Collective::AllGather, _) => me.split(all_gather(me, Input)),
        (Collective::Scatter { root }, _) => me.split(scatter(me, root)),
        (Collective::Gather { root }, _) => me.split(gather(me, root)),
        (Collective::AllToAll, _) => me.split(pairwise::all_to_all(me)),
    }
}

/// Each block makes one lap that ends at its owner, collecting every rank's share.
fn reduce_scatter(me: Seat, partials: Buffer) -> impl Iterator<Item = Round> {
    (1..me.ranks).map(move |hop| {
        let (leaving, arriving) = (me.behind(hop), me.behind(hop + 1));
        let home = arriving == me.rank;
        let from = if hop == 1 { Input } else { partials };
        let into = if home { Output } else { partials };
        let operands = shares(me, Input.block(arriving), [me.behind(1), me.rank]);
        Round::new().send(me.ahead(1), from.block(leaving)).fold(
            into.block(arriving),
            operands,
            home,
        )
    })
}

/// Each block makes one lap that starts at its owner, who has it in `from`.
fn all_gather(me: Seat, from: Buffer) -> impl Iterator<Item = Round> {
    (0..me.ranks - 1).map(move |hop| {
        let leaving = if hop == 0 { from } else { Output }.block(me.behind(hop));
        let arriving = Output.block(me.behind(hop + 1));
        Round::new().keep(leaving).send(me.ahead(1), leaving).recv(me.behind(1), arriving)
    })
}

fn broadcast(me: Seat, root: usize) -> impl Iterator<Item = Round> {
    let take = (me.rank != root).then(|| Round::new().recv(me.behind(1), Output.block(0)));
    let pass = (me.ahead(1) != root).then(|| Round::new().send(me.ahead(1), Output.block(0)));
    take.into_iter().chain(pass)
}

/// The chain starts just after the root, and each rank adds its share in `into`.
fn reduce(me: Seat, root: usize, into: Buffer) -> Vec<Round> {
    if me.behind(1) == root {
        return vec![Round::new().send(me.ahead(1), Input.block(0))];
    }
    let operands = shares(me, Input.block(0), [me.behind(1), me.rank]);
    let add = Round::new().fold(into.block(0), operands, me.rank == root);
    let pass = (me.rank != root).then(|| Round::new().send(me.ahead(1), into.block(0)));
    [add].into_iter().chain(pass).collect()
}

/// The farthest block leaves first. A rank passes one block on while it takes the next, until its
/// own arrives.
fn scatter(me: Seat, root: usize) -> Vec<Round> {
    if me.rank == root {
        let blocks = (1..me.ranks).map(|hops| (me.ahead(1), Input.block(me.behind(hops))));
        return vec![Round::new().keep(Input.block(root)).send_each(blocks)];
    }
    let downstream = me.ranks - 1 - me.hops_from(root);
    let relay = |hops| {
        let arriving = if hops == 0 { Output } else { Scratch }.block(me.ahead(hops));
        let leaving = (hops < downstream).then(|| (me.ahead(1), Scratch.block(me.ahead(hops + 1))));
        Round::new().send_each(leaving).recv(me.behind(1), arriving)
    };
    (0..=downstream).rev().map(relay).collect()
}

/// A rank sends its own block, then passes on those of the ranks between the root and itself.
fn gather(me: Seat, root: usize) -> Vec<Round> {
    if me.rank == root {
        let blocks = (1..me.ranks).map(|hops| (me.behind(1), Output.block(me.behind(hops))));
        return vec![Round::new().keep(Input.block(root)).recv_each(blocks)];
    }
    let upstream = me.hops_from(root) - 1;
    let relay = |hops| {
        let leaving = if hops == 0 { Input } else { Scratch }.block(me.behind(hops));
        let arriving =
            (hops < upstream).then(|| (me.behind(1), Scratch.block(me.behind(hops + 1))));
        Round::new().send(me.ahead(1), leaving).recv_each(arriving)
    };
    (0..=upstream).map(relay).collect()
}
