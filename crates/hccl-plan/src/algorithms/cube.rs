//! Seats any number of ranks on a hypercube.
//!
//! The cube is the largest that the ranks can fill. To make room for those left over, each of the
//! first corners holds two adjacent ranks: a primary, which acts for both, and its extra.

use std::ops::Range;

use super::Seat;

/// What a rank does at its corner.
pub(super) enum Role {
    Alone,
    Primary { extra: usize },
    Extra { primary: usize },
}

/// An exchange along one dimension, between two halves of a sub-cube.
pub(super) struct Edge {
    pub peer: usize,
    /// The blocks that belong to this rank's half.
    pub ours: Range<usize>,
    /// The blocks that belong to the peer's half.
    pub theirs: Range<usize>,
}

/// The cube as one rank sees it.
#[derive(Clone, Copy)]
pub(super) struct Cube {
    pub corners: usize,
    extras: usize,
    rank: usize,
}

impl Cube {
    pub fn new(me: Seat) -> Self {
        let corners = 1 << me.ranks.ilog2();
        Self { corners, extras: me.ranks - corners, rank: me.rank }
    }

    pub fn role(self) -> Role {
        match self.rank {
            rank if rank >= 2 * self.extras => Role::Alone,
            rank if rank % 2 == 0 => Role::Primary { extra: rank + 1 },
            rank => Role::Extra { primary: rank - 1 },
        }
    }

    /// This rank's edges, nearest first, when each corner owns one block.
    pub fn edges_by_corner(self) -> Vec<Edge> {
        self.edges(|corner| corner)
    }

    /// This rank's edges, nearest first, when each rank owns one block.
    pub fn edges_by_rank(self) -> Vec<Edge> {
        self.edges(|corner| self.rank_at(corner))
    }

    fn edges(self, first_block: impl Fn(usize) -> usize) -> Vec<Edge> {
        let here = self.rank - self.extras.min(self.rank.div_ceil(2));
        let edge = |dimension: u32| {
            let distance = 1_usize << dimension;
            let half = |corner: usize| {
                let first = corner - corner % distance;
                first_block(first)..first_block(first + distance)
            };
            let there = here ^ distance;
            Edge { peer: self.rank_at(there), ours: half(here), theirs: half(there) }
        };
        (0..self.corners.ilog2()).map(edge).collect()
    }

    fn rank_at(self, corner: usize) -> usize {
        corner + corner.min(self.extras)
    }
}
