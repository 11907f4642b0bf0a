//! One rank of each server crosses the network for all of them, and one of each pod leaves the pod.
//!
//! Leaders have the root's place in their groups, so that the root is always one of them.

use super::lift::{Lot, Roles};
use super::team;
use super::tiers::{Coordinates, Level, Tiers};
use crate::algorithms::{self, Cut, cut_into};
use crate::plan::Plan;
use crate::schedule::Buffer::{Input, Output, Scratch};
use crate::schedule::Collective::{self, AllReduce, Barrier, Broadcast, Gather, Reduce, Scatter};
use crate::schedule::{Round, Schedule, Span};
use crate::topology::Topology;

/// For the collectives that have a root, `AllReduce` and `Barrier`.
pub(crate) fn schedule(
    plan: Plan,
    collective: Collective,
    topology: &Topology,
    rank: usize,
) -> Schedule {
    let tiers = Tiers::new(topology);
    let root = collective.root().unwrap_or(0);
    let blocks = blocks(plan, collective, tiers);
    let (me, track) = (tiers.place_of(rank), tiers.place_of(root));
    let mut chain = Chain { plan, tiers, me, track, blocks, rounds: Vec::new() };
    let levels = chain.levels();
    let has_output = rank == root || collective.root().is_none();
    let held_in = if has_output { Output } else { Scratch };

    let upward = levels.iter().zip([Input, held_in, held_in]);
    match collective {
        Scatter { .. } => {
            // Passing its own lot down, the root leaves it where it is.
            let relay = if rank == root { Input } else { Scratch };
            for (index, &level) in levels.iter().enumerate().rev() {
                let output = if index == 0 { Output } else { relay };
                let roles = Roles { output, ..Roles::spreading(relay) };
                chain.run(level, Scatter { root: chain.leader(level) }, roles);
            }
        }
        Gather { .. } => upward.for_each(|(&level, input)| {
            chain.run(level, Gather { root: chain.leader(level) }, Roles::partial(input, held_in));
        }),
        Broadcast { .. } => {}
        _ => upward.for_each(|(&level, input)| {
            let roles = Roles { completes: level == Level::Top, ..Roles::partial(input, held_in) };
            let among_all = roles.completes && collective.root().is_none();
            let step = if among_all { collective } else { Reduce { root: chain.leader(level) } };
            chain.run(level, step, roles);
        }),
    }
    if let AllReduce | Barrier | Broadcast { .. } = collective {
        for &level in levels.iter().rev() {
            if level != Level::Top || collective.root().is_some() {
                chain.run(level, Broadcast { root: chain.leader(level) }, Roles::spreading(Output));
            }
        }
    }
    cut_into(blocks, chain.rounds)
}

/// Where the cut is free, the top level makes it.
pub(crate) fn blocks(plan: Plan, collective: Collective, tiers: Tiers<'_>) -> usize {
    if collective.has_block_per_rank() {
        return tiers.topology.ranks();
    }
    algorithms::blocks(plan.top, collective, plan.cut, tiers.rows())
}

/// The teams that one rank is in, and its rounds so far.
struct Chain<'a> {
    plan: Plan,
    tiers: Tiers<'a>,
    me: Coordinates,
    track: Coordinates,
    blocks: usize,
    rounds: Vec<Round>,
}

impl Chain<'_> {
    /// From the bottom up: a rank is in the next level's team if it leads this one's.
    fn levels(&self) -> Vec<Level> {
        let mut levels = Vec::new();
        for level in [Level::Server, Level::Row, Level::Top] {
            let seat = self.tiers.seat(level, self.me);
            levels.extend((seat.ranks > 1).then_some(level));
            if seat.rank != self.leader(level) {
                break;
            }
        }
        levels
    }

    /// The seat of this team's leader.
    fn leader(&self, level: Level) -> usize {
        self.track.at(level) % self.tiers.seat(level, self.me).ranks
    }

    fn run(&mut self, level: Level, collective: Collective, roles: Roles) {
        let Self { plan, tiers, me, track, blocks, .. } = *self;
        let cut = if level == Level::Top { plan.cut } else { Cut::Whole };
        let add_all = |ranks: &[usize], lot: &mut Lot| ranks.iter().for_each(|&rank| lot.add(rank));
        let add = |index: usize, lot: &mut Lot| match (collective.has_block_per_rank(), level) {
            (false, Level::Top) => lot.add(index),
            (false, _) => lot.add_every(0, 1, blocks),
            (true, Level::Server) => lot.add(tiers.server(me.row, me.column)[index]),
            (true, Level::Row) => add_all(tiers.server(me.row, index), lot),
            (true, Level::Top) => {
                (0..tiers.columns(index))
                    .for_each(|column| add_all(tiers.server(index, column), lot));
            }
        };
        let lot = |span: Span, lot: &mut Lot| span.numbers().for_each(|index| add(index, lot));
        for step in team::rounds(plan, tiers, level, me, collective, cut) {
            let mut round = Round::new();
            round.lift(&step, roles, |seat| tiers.member(level, me, track, seat), lot);
            self.rounds.push(round);
        }
    }
}
