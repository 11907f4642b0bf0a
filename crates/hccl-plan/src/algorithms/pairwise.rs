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
pub(super) fn all_to_all(me: Seat) -> impl Iterator<Item = Round> {
    (0..me.ranks).map(move |round| Round::swap(me.rank, partner(me, round)))
}

/// Whom a seat meets in each of as many rounds as there are seats, itself included.
///
/// An odd number of seats meet if they add up to the round, which leaves one alone each time. With
/// an even number, the last seat joins that one, and all are alone together in the last round.
pub(crate) fn partner(me: Seat, round: usize) -> usize {
    let circle = (me.ranks - 1) | 1;
    let alone = (round + round % 2 * circle) / 2;
    match me.rank {
        rank if round == circle => rank,
        rank if rank == circle => alone,
        rank if rank == alone && circle < me.ranks => circle,
        rank => Seat { rank: round, ranks: circle }.behind(rank),
    }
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
