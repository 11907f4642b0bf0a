//! Pairwise: Mesh's transfers, one peer at a time. Needs two ranks or more.
//!
//! Collectives that have a root or a single block are left to Mesh.

use super::{Cut, Seat, mesh, shares};
use crate::schedule::Buffer::{self, Input, Output};
use crate::schedule::{Collective, Round, Schedule};

pub(super) fn schedule(collective: Collective, cut: Cut, me: Seat) -> Schedule {
    match (collective, cut) {
        (Collective::AllReduce, Cut::Split) => {
            me.split(reduce_scatter(me).chain(all_gather(me, Output)))
        }
        (Collective::ReduceScatter, _) => me.split(reduce_scatter(me)),
        (Collective::AllGather, _) => me.split(all_gather(me, Input)),
        (Collective::AllToAll, _) => me.split(all_to_all(me)),
        _ => mesh::schedule(collective, cut, me),
    }
}

/// A round robin. Sending ahead while receiving from behind would, in place, overwrite blocks that
/// have yet to leave.
pub(crate) fn all_to_all(me: Seat) -> impl Iterator<Item = Round> {
    (0..me.ranks).map(move |sum| meeting(me, sum))
}

/// The round in which the ranks that add up to `sum` meet.
pub(crate) fn meeting(me: Seat, sum: usize) -> Round {
    Round::swap(me, Seat { rank: sum, ..me }.behind(me.rank))
}

fn reduce_scatter(me: Seat) -> impl Iterator<Item = Round> {
    (1..me.ranks).map(move |hops| {
        let so_far = if hops == 1 { Input } else { Output }.block(me.rank);
        let operands = shares(me, so_far, [me.rank, me.behind(hops)]);
        let round = Round::new().send(me.ahead(hops), Input.block(me.ahead(hops)));
        round.fold(Output.block(me.rank), operands, hops + 1 == me.ranks)
    })
}

fn all_gather(me: Seat, from: Buffer) -> impl Iterator<Item = Round> {
    (1..me.ranks).map(move |hops| {
        let own = if hops == 1 { from } else { Output }.block(me.rank);
        let sender = me.behind(hops);
        Round::new().keep(own).send(me.ahead(hops), own).recv(sender, Output.block(sender))
    })
}
