//! Pipeline: a ring between servers, overlapped with a mesh inside each.
//!
//! The mesh reduces each server's blocks just before the ring needs them, and shares them out just
//! after the ring brings them. Servers are numbered pod by pod, so the ring leaves each pod once.

use super::grid::Grid;
use super::lanes::Lanes;
use super::lift::Roles;
use super::tiers::{Level, Place, Tiers};
use crate::algorithms::{Cut, cut_into, flat};
use crate::plan::{Algorithm, Plan};
use crate::schedule::Buffer::{Input, Output, Scratch};
use crate::schedule::Collective::{self, AllGather, AllReduce, ReduceScatter};
use crate::schedule::{Round, Schedule};
use crate::topology::Topology;

/// For `AllReduce`, `ReduceScatter` and `AllGather`.
pub(crate) fn schedule(collective: Collective, topology: &Topology, rank: usize) -> Schedule {
    let tiers = Tiers::row_per_server(topology);
    let grid = Grid::new(Plan::flat(Algorithm::Ring, Cut::Split), collective, tiers);
    let lanes = Lanes { tiers, grid, me: tiers.place_of(rank) };
    let server = tiers.seat(Level::Top, lanes.me);
    let ring = |collective| flat(Algorithm::Ring, collective, Cut::Split, server).rounds;
    let partials = if collective == AllReduce { Output } else { Scratch };

    let mut rounds = Vec::with_capacity(2 * server.ranks);
    if collective != AllGather {
        let mesh = Mesh::new(lanes, ReduceScatter, Roles::partial(Input, partials));
        let input = if mesh.round.is_some() { partials } else { Input };
        let roles = Roles { input, scratch: partials, output: Output, completes: true };
        // The first hop sends one server's blocks and adds to another's, so the mesh starts two ahead.
        rounds.push(mesh.beside(mesh.beside(Round::new(), server.behind(1)), server.behind(2)));
        for (hop, ahead) in ring(ReduceScatter).iter().zip(3..) {
            let hop = lanes.lifted(Level::Top, hop, roles);
            rounds.push(if ahead <= server.ranks {
                mesh.beside(hop, server.behind(ahead))
            } else {
                hop
            });
        }
    }
    if collective != ReduceScatter {
        let own = Roles::spreading(if collective == AllGather { Input } else { Output });
        let mesh = Mesh::new(lanes, AllGather, Roles::spreading(Output));
        for (hops, hop) in ring(AllGather).iter().enumerate() {
            let hop = lanes.lifted(Level::Top, hop, own);
            rounds.push(match hops {
                0 => mesh.first_beside(hop, server.rank, own),
                _ => mesh.beside(hop, server.behind(hops)),
            });
        }
        rounds.push(mesh.beside(Round::new(), server.ahead(1)));
    }
    cut_into(grid.blocks(), rounds)
}

/// The one round of a mesh inside this server, unless the server has a single rank.
struct Mesh<'a> {
    lanes: Lanes<'a>,
    round: Option<Round>,
    roles: Roles,
}

impl<'a> Mesh<'a> {
    fn new(lanes: Lanes<'a>, collective: Collective, roles: Roles) -> Self {
        let seat = lanes.tiers.seat(Level::Server, lanes.me);
        let round = flat(Algorithm::Mesh, collective, Cut::Split, seat).rounds.pop();
        Self { lanes, round: round.filter(|_| seat.ranks > 1), roles }
    }

    /// Adds to `hop` the mesh's round for the blocks of `row`.
    fn beside(&self, hop: Round, row: usize) -> Round {
        Self::add(self.lanes, self.round.as_ref(), self.roles, hop, row)
    }

    /// As `beside`, for blocks that `hop` itself is still copying to the output.
    fn first_beside(&self, hop: Round, row: usize, roles: Roles) -> Round {
        let without_copy = self.round.clone().map(|mut round| {
            round.folds.retain(|fold| fold.into.first != self.lanes.me.lane);
            round
        });
        Self::add(self.lanes, without_copy.as_ref(), roles, hop, row)
    }

    fn add(
        lanes: Lanes<'_>,
        mesh: Option<&Round>,
        roles: Roles,
        mut hop: Round,
        row: usize,
    ) -> Round {
        let neighbours = lanes.tiers.server(lanes.me.row, 0);
        if let Some(mesh) = mesh {
            hop.lift(
                mesh,
                roles,
                |seat| neighbours[seat],
                |seat, lot| {
                    lanes
                        .lanes_of(seat)
                        .for_each(|lane| lanes.grid.add_cell(Place { row, column: 0, lane }, lot));
                },
            );
        }
        hop
    }
}
