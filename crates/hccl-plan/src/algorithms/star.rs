//! Star: every rank talks only to a hub, which is the root if there is one. Needs two ranks or more.
//!
//! All-to-all blocks cannot be relayed, so they are left to Mesh.

use super::{Cut, Seat, mesh, shares, whole};
use crate::schedule::Buffer::{Input, Output, Scratch};
use crate::schedule::{Collective, Round, Schedule};

const HUB: usize = 0;

pub(super) fn schedule(collective: Collective, _: Cut, me: Seat) -> Schedule {
    match collective {
        Collective::AllReduce | Collective::Barrier => {
            whole([mesh::reduce(me, HUB), mesh::broadcast(me, HUB)])
        }
        Collective::ReduceScatter => me.split(reduce_scatter(me)),
        Collective::AllGather => me.split(all_gather(me)),
        _ => mesh::schedule(collective, Cut::Whole, me),
    }
}

fn reduce_scatter(me: Seat) -> [Round; 2] {
    if me.rank != HUB {
        let give = Round::new().send(HUB, Input.blocks(0..me.ranks));
        return [give, Round::new().recv(HUB, Output.block(me.rank))];
    }
    let totals = [Output.block(HUB), Scratch.blocks(1..me.ranks)].into_iter();
    let reduce = totals.fold(Round::new(), |round, into| {
        round.fold(into, shares(me, into.within(Input), 0..me.ranks), true)
    });
    [reduce, Round::new().send_each(me.others().map(|peer| (peer, Scratch.block(peer))))]
}

fn all_gather(me: Seat) -> [Round; 2] {
    let own = Input.block(me.rank);
    if me.rank != HUB {
        let rest = me.outputs_but(me.rank).map(|blocks| (HUB, blocks));
        return [Round::new().keep(own).send(HUB, own), Round::new().recv_each(rest)];
    }
    let rest = me.others().flat_map(|peer| me.outputs_but(peer).map(|blocks| (peer, blocks)));
    [
        Round::new().keep(own).recv_each(me.others().map(|peer| (peer, Output.block(peer)))),
        Round::new().send_each(rest),
    ]
}
