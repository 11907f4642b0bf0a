//! Proves every plan, also those that selection would not pick today.

use super::Cut;
use crate::Collective::{self, *};
use crate::{Algorithm, Buffer, Operand, Plan, Schedule, verify};

fn collectives(ranks: usize) -> Vec<Collective> {
    let roots = if ranks <= 17 { (0..ranks).collect() } else { vec![0, ranks / 3, ranks - 1] };
    let rooted = |root| [Broadcast { root }, Reduce { root }, Scatter { root }, Gather { root }];
    let unrooted = [AllReduce, AllGather, ReduceScatter, AllToAll, Barrier];
    unrooted.into_iter().chain(roots.into_iter().flat_map(rooted)).collect()
}

fn plans() -> impl Iterator<Item = Plan> {
    let cuts = |&algorithm| [Cut::Whole, Cut::Split].map(|cut| Plan { algorithm, cut });
    Algorithm::ALL.iter().flat_map(cuts)
}

fn prove(algorithm: Algorithm) {
    for plan in plans().filter(|plan| plan.algorithm == algorithm) {
        for ranks in 1..=64 {
            for collective in collectives(ranks) {
                let case = format!("{plan:?}, {collective:?}, {ranks} ranks");
                let proof =
                    verify(collective, ranks, |rank| plan.schedule(collective, ranks, rank))
                        .unwrap_or_else(|counterexample| panic!("{case}: {counterexample}"));
                assert!(proof.strict || algorithm != Algorithm::Mesh, "{case} is not strict");
            }
        }
    }
}

#[test]
fn mesh_is_right_and_strict() {
    prove(Algorithm::Mesh);
}

#[test]
fn ring_is_right() {
    prove(Algorithm::Ring);
}

#[test]
fn rhd_is_right() {
    prove(Algorithm::Rhd);
}

#[test]
fn a_rank_copies_at_most_its_own_block() {
    for (plan, ranks) in plans().flat_map(|plan| (2..=12).map(move |ranks| (plan, ranks))) {
        for (collective, rank) in (0..ranks).flat_map(|rank| {
            collectives(ranks).into_iter().map(move |collective| (collective, rank))
        }) {
            let schedule = plan.schedule(collective, ranks, rank);
            let folds = schedule.rounds.iter().flat_map(|round| &round.folds);
            let copies: Vec<_> =
                folds.filter(|fold| matches!(fold.operands[..], [Operand::Local(_)])).collect();
            match copies[..] {
                [] => {}
                [copy] if !collective.reduces() => {
                    assert_eq!(copy.into, Buffer::Output.block(rank))
                }
                _ => panic!("{plan:?}, {collective:?}, rank {rank} of {ranks}: {copies:?}"),
            }
        }
    }
}

#[test]
fn mesh_staggers_its_peers_and_copies_first() {
    let plan = Plan { algorithm: Algorithm::Mesh, cut: Cut::Split };
    let Schedule { rounds, .. } = plan.schedule(AllGather, 4, 2);
    let [round] = &rounds[..] else { panic!("{rounds:?}") };
    assert!(round.sends.iter().map(|send| send.to).eq([3, 0, 1]));
    assert!(round.folds.iter().map(|fold| fold.into.first).eq([2, 3, 0, 1]));
}

#[test]
fn one_rank_of_a_huge_job_gets_a_small_schedule() {
    let ranks = 32_000;
    for plan in plans() {
        for collective in collectives(ranks) {
            let logarithmic = plan.algorithm == Algorithm::Rhd && collective != AllToAll;
            let limit = if logarithmic { 100 } else { 4 * ranks };
            for rank in [0, 1, ranks - 1] {
                let rounds = plan.schedule(collective, ranks, rank).rounds;
                let size: usize =
                    rounds.iter().map(|round| round.sends.len() + round.folds.len()).sum();
                assert!(size <= limit, "{plan:?}, {collective:?}, rank {rank}: {size}");
            }
        }
    }
}
