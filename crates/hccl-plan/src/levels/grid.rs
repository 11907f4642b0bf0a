//! Gives each block a place, which decides who carries it at each level.

use std::ops::RangeInclusive;

use super::lift::Lot;
use super::tiers::{Coordinates, Tiers};
use crate::algorithms;
use crate::plan::{Algorithm, Plan};
use crate::schedule::{Buffer, Collective, Span};

/// Past this multiple of the largest group, equal shares are not worth their many small blocks.
const MAX_PIECES_PER_MEMBER: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct Grid<'a> {
    pub rows: usize,
    pub columns: usize,
    pub lanes: usize,
    /// Set if each block is at the place of the rank that owns it, and those places leave gaps or
    /// are out of order. Otherwise blocks are numbered through the whole grid.
    owners: Option<Tiers<'a>>,
}

impl<'a> Grid<'a> {
    pub fn new(plan: Plan, collective: Collective, tiers: Tiers<'a>) -> Self {
        let topology = tiers.topology;
        let (row_sizes, server_sizes) = (tiers.row_sizes(), topology.server_sizes());
        let rows = algorithms::blocks(plan.top, collective, plan.cut, tiers.rows());
        if collective.has_block_per_rank() {
            let owners = (!topology.is_regular()).then_some(tiers);
            return Self { rows, columns: *row_sizes.end(), lanes: *server_sizes.end(), owners };
        }
        // Only AHC gives work to the members that the smallest group has no match for.
        let (mut columns, mut lanes) = (*row_sizes.start(), *server_sizes.start());
        if plan.top == Algorithm::Ahc {
            columns = pieces(row_sizes, (0..tiers.rows()).map(|row| tiers.columns(row)));
        }
        if plan.algorithm == Algorithm::Ahc {
            let servers = (0..topology.servers()).map(|server| topology.ranks_on(server).len());
            lanes = pieces(server_sizes, servers);
        }
        Self { rows, columns, lanes, owners: None }
    }

    pub fn blocks(self) -> usize {
        self.owners.map_or(self.rows * self.columns * self.lanes, |tiers| tiers.topology.ranks())
    }

    /// How far each row's blocks lie from those of the row before, if that is always the same.
    pub(super) fn row_pitch(self) -> Option<usize> {
        self.owners.is_none().then_some(self.columns * self.lanes)
    }

    /// Adds the block at a place, if there is one.
    pub(super) fn add_cell(self, Coordinates { row, column, lane }: Coordinates, lot: &mut Lot) {
        match self.owners {
            None => lot.add((row * self.columns + column) * self.lanes + lane),
            Some(tiers) if column < tiers.columns(row) => {
                tiers.server(row, column).get(lane).into_iter().for_each(|&rank| lot.add(rank));
            }
            Some(_) => {}
        }
    }

    /// Adds the blocks of one column and lane, in some rows.
    pub(super) fn add_rows(self, rows: Span, column: usize, lane: usize, lot: &mut Lot) {
        if self.owners.is_some() {
            return rows
                .numbers()
                .for_each(|row| self.add_cell(Coordinates { row, column, lane }, lot));
        }
        let per_row = self.columns * self.lanes;
        let first = rows.first * per_row + column * self.lanes + lane;
        lot.add_every(first, rows.stride * per_row, rows.count);
    }

    /// Adds the blocks of one column and lane, in all rows.
    pub(super) fn add_column(self, column: usize, lane: usize, lot: &mut Lot) {
        self.add_rows(Buffer::Input.blocks(0..self.rows), column, lane, lot);
    }

    /// Adds all blocks of one lane.
    pub(super) fn add_lane(self, lane: usize, lot: &mut Lot) {
        match self.owners {
            None => lot.add_every(lane, self.lanes, self.rows * self.columns),
            Some(_) => (0..self.columns).for_each(|column| self.add_column(column, lane, lot)),
        }
    }
}

/// How many pieces every group can share equally: the least common multiple of their sizes.
fn pieces(extremes: RangeInclusive<usize>, mut sizes: impl Iterator<Item = usize>) -> usize {
    let largest = *extremes.end();
    let common = sizes.try_fold(largest, |pieces, size| {
        (pieces..=MAX_PIECES_PER_MEMBER * largest).step_by(pieces).find(|more| more % size == 0)
    });
    common.unwrap_or(largest)
}
