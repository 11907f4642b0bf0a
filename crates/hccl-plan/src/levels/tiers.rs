//! The three levels, and who sits where in their teams.

use std::ops::RangeInclusive;

use crate::algorithms::Seat;
use crate::plan::{Algorithm, Plan};
use crate::select::MESH_MAX_RANKS;
use crate::topology::Topology;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    /// Between the ranks of a server.
    Server,
    /// Between the servers of a row.
    Row,
    /// Between the rows, of which there are at least two.
    Top,
}

impl Level {
    pub fn algorithm(self, plan: Plan, seats: usize) -> Algorithm {
        match self {
            Self::Server if seats <= MESH_MAX_RANKS => Algorithm::Mesh,
            Self::Server => Algorithm::Nhr,
            Self::Row => plan.algorithm,
            Self::Top => plan.top,
        }
    }
}

/// A rank's row, its server's number in that row, and its own number on that server.
#[derive(Clone, Copy, Debug)]
pub(super) struct Coordinates {
    pub row: usize,
    pub column: usize,
    pub lane: usize,
}

impl Coordinates {
    pub fn at(self, level: Level) -> usize {
        match level {
            Level::Server => self.lane,
            Level::Row => self.column,
            Level::Top => self.row,
        }
    }
}

/// A topology's servers, set out in rows.
#[derive(Clone, Copy)]
pub(crate) struct Tiers<'a> {
    pub topology: &'a Topology,
    pub rows_are_pods: bool,
}

impl<'a> Tiers<'a> {
    /// A row for each pod, or for each server if there is only one pod.
    pub fn new(topology: &'a Topology) -> Self {
        Self { topology, rows_are_pods: topology.pods() > 1 }
    }

    pub fn row_per_server(topology: &'a Topology) -> Self {
        Self { topology, rows_are_pods: false }
    }

    pub fn rows(self) -> usize {
        if self.rows_are_pods { self.topology.pods() } else { self.topology.servers() }
    }

    pub fn columns(self, row: usize) -> usize {
        if self.rows_are_pods { self.topology.servers_in(row).len() } else { 1 }
    }

    /// The fewest and the most servers in a row.
    pub fn row_sizes(self) -> RangeInclusive<usize> {
        if self.rows_are_pods { self.topology.pod_sizes() } else { 1..=1 }
    }

    pub(super) fn server_number(self, row: usize, column: usize) -> usize {
        column + if self.rows_are_pods { self.topology.servers_in(row).start } else { row }
    }

    pub(super) fn server(self, row: usize, column: usize) -> &'a [usize] {
        self.topology.ranks_on(self.server_number(row, column))
    }

    pub(super) fn place_of(self, rank: usize) -> Coordinates {
        let server = self.topology.server_of(rank);
        let lane = self.topology.lane_of(rank);
        let row = if self.rows_are_pods { self.topology.pod_of(server) } else { server };
        let column =
            if self.rows_are_pods { server - self.topology.servers_in(row).start } else { 0 };
        Coordinates { row, column, lane }
    }

    pub(super) fn seat(self, level: Level, me: Coordinates) -> Seat {
        let ranks = match level {
            Level::Server => self.server(me.row, me.column).len(),
            Level::Row => self.columns(me.row),
            Level::Top => self.rows(),
        };
        Seat { rank: me.at(level), ranks }
    }

    /// The rank in `seat` of the team that carries the data of `track`, among those near `me`.
    /// A group too small for the track's column or lane wraps around, so its members double up.
    pub(super) fn member(
        self,
        level: Level,
        me: Coordinates,
        track: Coordinates,
        seat: usize,
    ) -> usize {
        let (server, lane) = match level {
            Level::Server => (self.server(me.row, me.column), seat),
            Level::Row => (self.server(me.row, seat), track.lane),
            Level::Top => (self.server(seat, track.column % self.columns(seat)), track.lane),
        };
        server[lane % server.len()]
    }
}
