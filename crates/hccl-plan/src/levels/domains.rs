//! The level of sockets or core complexes.
//!
//! A server's team need only achieve its collective, over a block for each seat or a single one.
//! Any plan for the server's inside does that, with domains in the part of servers.

use super::tiers::Level;
use crate::algorithms::Cut;
use crate::plan::{Plan, Route};
use crate::schedule::Collective::{self, AllGather, ReduceScatter};
use crate::topology::Topology;

/// How a server of several domains takes a `step` of a larger plan. It cuts no block.
pub(crate) fn plan_inside(plan: Plan, step: Collective, inside: &Topology) -> Plan {
    let algorithm = Level::Server.algorithm(plan, inside.servers());
    let route =
        if matches!(step, AllGather | ReduceScatter) { Route::Lanes } else { Route::Leaders };
    let cut = if step.has_block_per_rank() { Cut::Split } else { Cut::Whole };
    Plan { route, ..Plan::flat(algorithm, cut) }
}
