//! The plans that the cost model chooses among, when there are several servers or domains.

use super::Policy;
use crate::algorithms::Cut;
use crate::plan::Algorithm::{self, Ahc, Mesh, Pairwise, Pipeline, Rhd, Ring, Star};
use crate::plan::{Plan, Route};
use crate::schedule::Collective::{
    self, AllGather, AllReduce, AllToAll, Gather, ReduceScatter, Scatter,
};
use crate::topology::Topology;

/// The cost model knows nothing of sockets, or of bursts that overflow a switch. So unless it is
/// asked for, no larger team talks to all of its members, or relays each one's blocks down a chain.
pub(super) const MAX_DIRECT_SEATS: usize = 64;

/// An all-to-all needs every link anyway. Up to here it may also use them all at once.
const MAX_MESH_RANKS: usize = 256;

/// At least one plan, in the order that breaks ties.
pub(super) fn candidates(
    collective: Collective,
    topology: &Topology,
    policy: &Policy,
) -> Vec<Plan> {
    let cuts: &[Cut] =
        if collective.has_block_per_rank() { &[Cut::Split] } else { &[Cut::Whole, Cut::Split] };
    if policy.strict && collective.reduces() {
        return cuts.iter().map(|&cut| Plan::flat(Mesh, cut)).collect();
    }
    let routes: &[Route] = match collective {
        AllToAll => return all_to_alls(topology, policy),
        AllReduce => &[Route::Leaders, Route::Lanes],
        AllGather | ReduceScatter => &[Route::Lanes],
        _ => &[Route::Leaders],
    };
    let mut plans = Vec::new();
    for (algorithm, top) in pairs(collective, topology, policy) {
        for &route in routes {
            plans.extend(cuts.iter().map(|&cut| Plan { top, route, ..Plan::flat(algorithm, cut) }));
        }
    }
    plans.retain(|plan| !plan.is_pipeline() || plan.cut == Cut::Split);
    if topology.has_domains() {
        // A pipeline has room for only one round inside a server beside each hop.
        let others = plans.iter().filter(|plan| !plan.is_pipeline());
        plans.extend(Vec::from_iter(others.map(|&plan| Plan { uses_domains: true, ..plan })));
    }
    plans
}

/// The plans whose top level is between the domains of the only server. There may be none.
pub(super) fn between_domains(
    collective: Collective,
    topology: &Topology,
    policy: &Policy,
) -> Vec<Plan> {
    let is_direct = collective == AllToAll || policy.strict && collective.reduces();
    let Some(inside) = topology.inside(0).filter(|_| !is_direct) else { return Vec::new() };
    // Preferences are for the levels above a server.
    let plans = candidates(collective, inside, &Policy::new(false, policy.algorithm));
    plans.into_iter().map(|plan| Plan { uses_domains: true, ..plan }).collect()
}

/// These send the same messages, so that ranks that choose differently still work together.
fn all_to_alls(topology: &Topology, policy: &Policy) -> Vec<Plan> {
    let plan = |algorithm| match algorithm {
        Mesh | Star | Rhd => Plan::flat(algorithm, Cut::Split),
        _ => Plan { route: Route::RoundRobin, ..Plan::flat(algorithm, Cut::Split) },
    };
    match policy.preference(AllToAll).between_servers {
        Some(asked) => vec![plan(asked)],
        None if topology.ranks() <= MAX_MESH_RANKS => vec![plan(Mesh), plan(Pairwise)],
        None => vec![plan(Pairwise)],
    }
}

/// The algorithms between servers, each with one for the top level.
fn pairs(
    collective: Collective,
    topology: &Topology,
    policy: &Policy,
) -> Vec<(Algorithm, Algorithm)> {
    let asked = policy.preference(collective);
    let mut pairs = Vec::new();
    for algorithm in choices(collective, asked.between_servers, *topology.pod_sizes().end()) {
        // These two span the levels, so each is its own top.
        let spans_levels = matches!(algorithm, Pipeline | Ahc);
        let may_span = asked.between_servers.is_some() || asked.between_pods.is_none();
        if topology.pods() == 1 || (spans_levels && may_span) {
            pairs.push((algorithm, algorithm));
        } else if !spans_levels {
            pairs.extend(
                choices(collective, asked.between_pods, topology.pods())
                    .map(|top| (algorithm, top)),
            );
        }
    }
    pairs
}

fn choices(
    collective: Collective,
    asked: Option<Algorithm>,
    seats: usize,
) -> impl Iterator<Item = Algorithm> {
    let scales = move |algorithm| match algorithm {
        Mesh | Pairwise | Star => false,
        Ring | Pipeline => !matches!(collective, Scatter { .. } | Gather { .. }),
        _ => true,
    };
    Algorithm::ALL.iter().copied().filter(move |&algorithm| match asked {
        Some(asked) => algorithm == asked,
        None => seats <= MAX_DIRECT_SEATS || scales(algorithm),
    })
}
