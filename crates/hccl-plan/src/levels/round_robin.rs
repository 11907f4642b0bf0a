//! An all-to-all in which each server has one other server to talk to at a time.
//!
//! Servers meet in a round robin. While two meet, each rank of one swaps blocks with every rank of
//! the other in turn. So no link waits for its data while another has two senders.

use crate::algorithms::{Seat, cut_into, pairwise};
use crate::schedule::{Round, Schedule};
use crate::topology::Topology;

pub(crate) fn schedule(topology: &Topology, rank: usize) -> Schedule {
    let me = Visitor::new(topology, rank);
    let visits = (0..topology.servers()).flat_map(|visit| {
        // In the order of `round`, but without the turns that a smaller server has no rank for.
        let hosts = me.hosts(visit);
        let (late, early) = hosts.split_at(hosts.len().min(me.lane.behind(2 * me.lane.rank)));
        early.iter().chain(late).map(move |&peer| Round::swap(rank, peer))
    });
    cut_into(topology.ranks(), visits)
}

/// How many rounds there are, with those in which a rank may be idle.
pub(crate) fn rounds(topology: &Topology) -> usize {
    topology.servers() * topology.server_sizes().end()
}

/// One of those rounds. In each turn of a visit, the lanes that add up to the turn's number meet.
pub(crate) fn round(topology: &Topology, rank: usize, index: usize) -> Round {
    let me = Visitor::new(topology, rank);
    let (visit, turn) = (index / me.lane.ranks, index % me.lane.ranks);
    let peer = me.hosts(visit).get(Seat { rank: turn, ..me.lane }.behind(me.lane.rank));
    peer.map_or_else(Round::new, |&peer| Round::swap(rank, peer))
}

#[derive(Clone, Copy)]
struct Visitor<'a> {
    topology: &'a Topology,
    server: Seat,
    /// Its place on its server, among as many as the largest server has.
    lane: Seat,
}

impl<'a> Visitor<'a> {
    fn new(topology: &'a Topology, rank: usize) -> Self {
        let server = Seat { rank: topology.server_of(rank), ranks: topology.servers() };
        let lane = topology.lane_of(rank);
        Self { topology, server, lane: Seat { rank: lane, ranks: *topology.server_sizes().end() } }
    }

    fn hosts(self, visit: usize) -> &'a [usize] {
        self.topology.ranks_on(pairwise::partner(self.server, visit))
    }
}
