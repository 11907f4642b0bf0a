//! Mesh: every block goes straight to the rank that needs it.
//!
//! Each reduction is one fold of all ranks' inputs in rank order, which is what strict mode
//! promises.

use super::{Cut, Seat, shares, whole};
use crate::schedule::Buffer::{self, Input, Output};
use crate::schedule::{Collective, Round, Schedule, Span};

pub(super) fn schedule(collective: Collective, cut: Cut, me: Seat) -> Schedule {
    match (collective, cut) {
        (Collective::AllReduce, Cut::Whole) | (Collective::Barrier, _) => whole([all_reduce(me)]),
        (Collective::AllReduce, Cut::Split) => {
            me.split([reduce_scatter(me, Output), all_gather(me, Output)])
        }
        (Collective::Reduce { root }, Cut::Whole) => whole([reduce(me, root)]),
        (Collective::Reduce { root }, Cut::Split) => {
            let totals = me.collects_in(root);
            me.split([reduce_scatter(me, totals), gather(me, root, totals)])
        }
        (Collective::Broadcast { root }, _) => whole([broadcast(me, root)]),
        (Collective::ReduceScatter, _) => me.split([reduce_scatter(me, Output)]),
        (Collective::AllGather, _) => me.split([all_gather(me, Input)]),
        (Collective::Scatter { root }, _) => me.split([scatter(me, root)]),
        (Collective::Gather { root }, _) => me.split([gather(me, root, Input)]),
        (Collective::AllToAll, _) => me.split([all_to_all(me)]),
    }
}

/// Reduces every rank's input for the block `into`.
fn total(me: Seat, into: Span) -> Round {
    Round::new().fold(into, shares(me, Input.block(into.first), 0..me.ranks), me.ranks > 1)
}

/// Fills the output with each rank's block, this rank's being in `from`.
fn collect(me: Seat, from: Buffer) -> Round {
    Round::new()
        .keep(from.block(me.rank))
        .recv_each(me.others().map(|peer| (peer, Output.block(peer))))
}

fn all_reduce(me: Seat) -> Round {
    total(me, Output.block(0)).send_each(me.others().map(|peer| (peer, Input.block(0))))
}

fn reduce_scatter(me: Seat, into: Buffer) -> Round {
    total(me, into.block(me.rank)).send_each(me.others().map(|peer| (peer, Input.block(peer))))
}

fn all_gather(me: Seat, from: Buffer) -> Round {
    collect(me, from).send_each(me.others().map(|peer| (peer, from.block(me.rank))))
}

fn all_to_all(me: Seat) -> Round {
    collect(me, Input).send_each(me.others().map(|peer| (peer, Input.block(peer))))
}

pub(super) fn broadcast(me: Seat, root: usize) -> Round {
    if me.rank != root {
        return Round::new().recv(root, Output.block(0));
    }
    Round::new().send_each(me.others().map(|peer| (peer, Output.block(0))))
}

pub(super) fn reduce(me: Seat, root: usize) -> Round {
    if me.rank != root {
        return Round::new().send(root, Input.block(0));
    }
    total(me, Output.block(0))
}

fn scatter(me: Seat, root: usize) -> Round {
    if me.rank != root {
        return Round::new().recv(root, Output.block(me.rank));
    }
    Round::new()
        .keep(Input.block(root))
        .send_each(me.others().map(|peer| (peer, Input.block(peer))))
}

fn gather(me: Seat, root: usize, from: Buffer) -> Round {
    if me.rank != root {
        return Round::new().send(root, from.block(me.rank));
    }
    collect(me, from)
}
