//! Pipeline: a ring between servers, overlapped with a mesh inside each.
//!
//! The mesh reduces each server's blocks just before the ring needs them, and shares them out just
//! after the ring brings them. Servers are numbered pod by pod, so the ring leaves each pod once.

use super::grid::Grid;
use super::lanes::Lanes;
use super::lift::{Lot, Roles};
use super::tiers::{Coordinates, Level, Tiers};
use crate::algorithms::{Cut, cut_into, flat};
use crate::plan::{Algorithm, Plan};
use crate::round::Transfers;
use crate::schedule::Buffer::{Input, Output, Scratch};
use crate::schedule::Collective::{self, AllGather, AllReduce, ReduceScatter};
use crate::schedule::{Operand, Round, Schedule, Span};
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
        let input = if topology.ranks_on(server.rank).len() > 1 { partials } else { Input };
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
                0 => Mesh::new(lanes, AllGather, own).beside(hop, server.rank),
                _ => mesh.beside(hop, server.behind(hops)),
            });
        }
        rounds.push(mesh.beside(Round::new(), server.ahead(1)));
    }
    cut_into(grid.blocks(), rounds)
}

/// The one round of a mesh inside this server, which is idle if the server has a single rank.
struct Mesh<'a> {
    lanes: Lanes<'a>,
    round: Round,
    roles: Roles,
    /// The real round for the first server's blocks. It need only be shifted for the others'.
    first: Round,
}

impl<'a> Mesh<'a> {
    fn new(lanes: Lanes<'a>, collective: Collective, roles: Roles) -> Self {
        let seat = lanes.tiers.seat(Level::Server, lanes.me);
        let rounds = flat(Algorithm::Mesh, collective, Cut::Split, seat).rounds;
        let mut round = rounds.into_iter().next().unwrap_or_default();
        // The ring puts a rank's own blocks in place.
        Transfers::edit(&mut round, |all| {
            all.folds.retain(|fold| !matches!(fold.operands[..], [Operand::Local(_)]));
        });
        let mesh = Self { lanes, round, roles, first: Round::new() };
        Self { first: mesh.lifted(Round::new(), 0), ..mesh }
    }

    /// Adds to `hop` the mesh's round for the blocks of server `row`.
    fn beside(&self, mut hop: Round, row: usize) -> Round {
        let Some(pitch) = self.lanes.grid.row_pitch() else { return self.lifted(hop, row) };
        hop.push_shifted(&self.first, row * pitch);
        hop
    }

    fn lifted(&self, mut hop: Round, row: usize) -> Round {
        let Lanes { tiers, grid, me } = self.lanes;
        let neighbours = tiers.server(me.row, 0);
        let lot = |seats: Span, lot: &mut Lot| {
            let lanes = seats.numbers().flat_map(|seat| self.lanes.lanes_of(seat));
            lanes.for_each(|lane| grid.add_cell(Coordinates { row, column: 0, lane }, lot));
        };
        hop.lift(&self.round, self.roles, |seat| neighbours[seat], lot);
        hop
    }
}
