//! Proves every plan that selection could pick on several servers.

use std::borrow::Cow;

use super::{Policy, Preference, between_domains, candidates};
use crate::Collective::{self, *};
use crate::algorithms::{Cut, cut_into};
use crate::verify::verify_in_windows;
use crate::{Algorithm, Ensemble, Plan, Topology, verify};

/// Pods of servers of these sizes, with ranks dealt in order or scrambled.
fn layout(pods: &[&[usize]], scrambled: bool) -> Topology {
    let servers =
        pods.iter().zip(0..).flat_map(|(sizes, pod)| sizes.iter().map(move |&n| (n, pod)));
    let mut places: Vec<_> =
        servers.zip(0..).flat_map(|((size, pod), server)| vec![(server, pod); size]).collect();
    for index in (0..places.len()).filter(|_| scrambled) {
        places.swap(index, (index * 7919 + 13) % 101 % (index + 1));
    }
    Topology::new(places)
}

fn collectives(roots: impl IntoIterator<Item = usize>) -> impl Iterator<Item = Collective> {
    let rooted = |root| [Broadcast { root }, Reduce { root }, Scatter { root }, Gather { root }];
    [AllReduce, AllGather, ReduceScatter, AllToAll, Barrier]
        .into_iter()
        .chain(roots.into_iter().flat_map(rooted))
}

fn prove(plan: Plan, collective: Collective, topology: &Topology) {
    let schedule = |rank| plan.schedule(collective, topology, rank);
    let ranks = topology.ranks();
    let ensemble = Ensemble::of_plan(plan, collective, topology, &mut |_| {}).unwrap();
    let streamed = |_| verify_in_windows(&ensemble, ranks * (ranks / 2 + 1), &mut |_| {});
    if let Err(counterexample) = verify(collective, ranks, schedule).and_then(streamed) {
        panic!("{plan:?}, {collective:?}, {topology:?}: {counterexample}");
    }
}

fn prove_all_candidates(topology: &Topology) {
    let ranks = topology.ranks();
    for collective in collectives([0, ranks / 2, ranks - 1]) {
        for plan in candidates(collective, topology, &Policy::default()) {
            prove(plan, collective, topology);
        }
    }
}

#[test]
fn equal_servers() {
    for servers in 2..=9 {
        (1..=4).for_each(|size| prove_all_candidates(&Topology::uniform(servers, size)));
    }
}

#[test]
fn unequal_servers_dealt_in_any_order() {
    let sizes: [&[usize]; 7] =
        [&[1, 2], &[2, 3], &[5, 1, 3], &[4, 4, 4], &[2, 3, 4, 1, 2], &[17, 2], &[3, 7, 5, 2, 1, 1]];
    for (sizes, scrambled) in sizes.into_iter().flat_map(|sizes| [(sizes, false), (sizes, true)]) {
        prove_all_candidates(&layout(&[sizes], scrambled));
    }
}

#[test]
fn super_pods() {
    prove_all_candidates(&layout(&[&[2, 2], &[2, 2], &[2, 2]], false));
    prove_all_candidates(&layout(&[&[2], &[1]], false));
    prove_all_candidates(&layout(&[&[1, 1, 1], &[1, 1]], true));
    prove_all_candidates(&layout(&[&[2, 3, 1], &[3], &[1, 2]], true));
    prove_all_candidates(&layout(&[&[2, 2, 2, 2, 2], &[3, 2, 2]], false));
}

/// Domains that are equal, unequal, interleaved and single, on some servers or on all.
#[test]
fn domains_below_servers_and_pods() {
    for topology in [
        Topology::uniform(2, 4).with_domains(|rank| rank as u32 / 2),
        layout(&[&[5, 1, 3]], true).with_domains(|rank| rank as u32 % 3),
        layout(&[&[4, 2], &[3]], false).with_domains(|rank| rank as u32 / 3),
    ] {
        let policy = |algorithm| Policy::new(false, Some(algorithm));
        for collective in collectives([0, topology.ranks() - 2]) {
            let plans = Algorithm::ALL
                .iter()
                .flat_map(|&it| candidates(collective, &topology, &policy(it)));
            let plans = Vec::from_iter(plans.filter(|plan| plan.uses_domains));
            assert_eq!(plans.is_empty(), collective == AllToAll);
            plans.into_iter().for_each(|plan| prove(plan, collective, &topology));
        }
    }
}

#[test]
fn more_domains_or_ranks_than_a_mesh_takes() {
    for size in [1, 17] {
        let topology = layout(&[&[19, 2]], false).with_domains(|rank| rank as u32 / size);
        for collective in collectives([18]) {
            let plans =
                candidates(collective, &topology, &Policy::new(false, Some(Algorithm::Nhr)));
            plans.into_iter().for_each(|plan| prove(plan, collective, &topology));
        }
    }
}

#[test]
fn domains_of_one_server() {
    for labels in [&[0, 0, 0, 1, 1, 1][..], &[7, 2, 7, 5, 2, 7, 7]] {
        let topology = Topology::one_server(labels.len()).with_domains(|rank| labels[rank]);
        for collective in collectives([0, 3]) {
            let plans = between_domains(collective, &topology, &Policy::default());
            assert_eq!(plans.is_empty(), collective == AllToAll);
            plans.into_iter().for_each(|plan| prove(plan, collective, &topology));
        }
    }
}

fn prove_every_algorithm(topology: &Topology) {
    for &algorithm in Algorithm::ALL {
        for collective in collectives([topology.ranks() - 3]) {
            let plans = candidates(collective, topology, &Policy::new(false, Some(algorithm)));
            let finest = plans.into_iter().rfind(|plan| plan.cut == Cut::Split).unwrap();
            prove(finest, collective, topology);
        }
    }
}

#[test]
fn every_algorithm_on_256_ranks() {
    let topology = Topology::uniform(32, 8);
    prove_every_algorithm(&topology);
}

#[test]
fn every_algorithm_on_large_unequal_pods() {
    prove_every_algorithm(&layout(&[&[8; 11], &[6; 7], &[8, 4, 4]], true));
}

/// Each rank of an all-to-all chooses by its own bytes.
#[test]
fn the_candidates_of_an_all_to_all_work_together_in_any_mix() {
    for sizes in [&[1, 1, 1, 1][..], &[2, 2, 2], &[3, 1, 2, 2]] {
        let topology = layout(&[sizes], true);
        let plans = candidates(AllToAll, &topology, &Policy::default());
        assert_eq!(plans.len(), 2);
        for mix in 0..1_usize << topology.ranks() {
            let schedule = |rank: usize| plans[mix >> rank & 1].schedule(AllToAll, &topology, rank);
            verify(AllToAll, topology.ranks(), schedule).unwrap();
        }
    }
}

#[test]
fn a_round_robin_is_played_as_it_is_run() {
    let topology = layout(&[&[3, 1, 5, 2]], true);
    let plan = candidates(AllToAll, &topology, &Policy::new(false, Some(Algorithm::Pairwise)))[0];
    let ensemble = Ensemble::of_plan(plan, AllToAll, &topology, &mut |_| {}).unwrap();
    for rank in 0..topology.ranks() {
        let played = (0..).map_while(|index| ensemble.round(rank, index).map(Cow::into_owned));
        assert_eq!(cut_into(topology.ranks(), played), plan.schedule(AllToAll, &topology, rank));
    }
}

#[test]
fn every_preference_leaves_a_candidate_that_honours_it() {
    let topology = layout(&[&[2, 2], &[2, 2]], false);
    let wishes = || Algorithm::ALL.iter().copied().map(Some).chain([None]);
    for (between_servers, between_pods) in wishes().flat_map(|a| wishes().map(move |b| (a, b))) {
        let mut policy = Policy::default();
        policy.prefer(AllReduce, Preference { between_servers, between_pods });
        let plan = super::select(AllReduce, &topology, 1 << 20, &policy);
        let spans_levels = matches!(between_servers, Some(Algorithm::Pipeline | Algorithm::Ahc));
        assert!(between_servers.is_none_or(|asked| plan.algorithm == asked), "{plan:?}");
        assert!(spans_levels || between_pods.is_none_or(|asked| plan.top == asked), "{plan:?}");
    }
}

#[test]
fn ahc_gives_every_rank_of_unequal_servers_an_equal_part() {
    let topology = layout(&[&[2, 3]], false);
    let policy = Policy::new(false, Some(Algorithm::Ahc));
    let plan = *candidates(AllReduce, &topology, &policy).last().unwrap();
    let leaving = |rank| -> usize {
        let rounds = plan.schedule(AllReduce, &topology, rank).rounds;
        let sends = rounds.iter().flat_map(|round| round.sends());
        let far = sends.filter(|send| topology.server_of(send.to) != topology.server_of(rank));
        far.map(|send| send.blocks.count).sum()
    };
    assert_eq!(plan.schedule(AllReduce, &topology, 0).blocks, 12);
    assert_eq!([0, 1, 2, 3, 4].map(leaving), [6, 6, 4, 4, 4]);
}
