//! What one team does, over its own seats and blocks.

use super::domains::plan_inside;
use super::tiers::{Coordinates, Level, Tiers};
use crate::algorithms::{Cut, flat};
use crate::plan::Plan;
use crate::schedule::{Collective, Round};

/// The rounds of the rank at `me`, when its team at `level` takes a `step` of the plan.
pub(super) fn rounds(
    plan: Plan,
    tiers: Tiers<'_>,
    level: Level,
    me: Coordinates,
    step: Collective,
    cut: Cut,
) -> Vec<Round> {
    let seat = tiers.seat(level, me);
    if level == Level::Server
        && plan.uses_domains
        && let Some(inside) = tiers.topology.inside(tiers.server_number(me.row, me.column))
    {
        return plan_inside(plan, step, inside).schedule(step, inside, seat.rank).rounds;
    }
    flat(level.algorithm(plan, seat.ranks), step, cut, seat).rounds
}
