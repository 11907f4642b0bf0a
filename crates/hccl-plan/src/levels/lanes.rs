//! Every rank crosses the network for its share of the blocks: reduce-scatter on the way up, and
//! all-gather on the way down.
//!
//! With unequal groups this is AHC's scheme. Each piece has one carrier in every group, and a rank
//! of a small group carries several pieces at once.

use super::grid::Grid;
use super::lift::{Lot, Roles};
use super::team;
use super::tiers::{Coordinates, Level, Tiers};
use crate::algorithms::cut_into;
use crate::plan::Plan;
use crate::schedule::Buffer::{Input, Output, Scratch};
use crate::schedule::Collective::{self, AllGather, AllReduce, ReduceScatter};
use crate::schedule::{Round, Schedule, Span};
use crate::topology::Topology;

/// For `AllReduce`, `ReduceScatter` and `AllGather`.
pub(crate) fn schedule(
    plan: Plan,
    collective: Collective,
    topology: &Topology,
    rank: usize,
) -> Schedule {
    let tiers = Tiers::new(topology);
    let lanes = Lanes { tiers, grid: Grid::new(plan, collective, tiers), me: tiers.place_of(rank) };
    let lower = [Level::Server, Level::Row].into_iter();
    let lower = lower.filter(|&level| tiers.seat(level, lanes.me).ranks > 1);
    let partials = if collective == AllReduce { Output } else { Scratch };

    let mut rounds = Vec::new();
    let mut run = |level, collective, roles| {
        let steps = team::rounds(plan, tiers, level, lanes.me, collective, plan.cut);
        rounds.extend(steps.iter().map(|round| lanes.lifted(level, round, roles)));
    };
    let mut input = Input;
    if collective != AllGather {
        for level in lower.clone() {
            run(level, ReduceScatter, Roles::partial(input, partials));
            input = partials;
        }
    }
    run(
        Level::Top,
        collective,
        Roles { input, scratch: partials, output: Output, completes: true },
    );
    if collective != ReduceScatter {
        lower.rev().for_each(|level| run(level, AllGather, Roles::spreading(Output)));
    }
    cut_into(lanes.grid.blocks(), rounds)
}

/// One rank's view of the grid.
#[derive(Clone, Copy)]
pub(super) struct Lanes<'a> {
    pub tiers: Tiers<'a>,
    pub grid: Grid<'a>,
    pub me: Coordinates,
}

impl Lanes<'_> {
    /// A flat round, as played in all of this rank's teams at `level` together.
    pub fn lifted(self, level: Level, flat: &Round, roles: Roles) -> Round {
        let Self { tiers, grid, me } = self;
        let mut round = Round::new();
        let mut play = |track, lot: &dyn Fn(Span, &mut Lot)| {
            round.lift(flat, roles, |seat| tiers.member(level, me, track, seat), lot);
        };
        match level {
            Level::Server => play(me, &|seats, lot| {
                seats
                    .numbers()
                    .flat_map(|seat| self.lanes_of(seat))
                    .for_each(|lane| grid.add_lane(lane, lot));
            }),
            Level::Row => self.lanes_of(me.lane).for_each(|lane| {
                play(Coordinates { lane, ..me }, &|seats, lot| {
                    let columns = seats.numbers().flat_map(|seat| self.columns_of(seat));
                    columns.for_each(|column| grid.add_column(column, lane, lot));
                });
            }),
            Level::Top => self.lanes_of(me.lane).for_each(|lane| {
                for column in self.columns_of(me.column) {
                    let track = Coordinates { column, lane, ..me };
                    play(track, &|rows, lot| grid.add_rows(rows, column, lane, lot));
                }
            }),
        }
        round
    }

    /// The lanes that a rank of this server carries.
    pub fn lanes_of(self, seat: usize) -> impl Iterator<Item = usize> {
        (seat..self.grid.lanes).step_by(self.tiers.seat(Level::Server, self.me).ranks)
    }

    /// The columns that a server of this row carries.
    fn columns_of(self, seat: usize) -> impl Iterator<Item = usize> {
        (seat..self.grid.columns).step_by(self.tiers.columns(self.me.row))
    }
}
