//! Proves every plan, also those that selection would not pick today.

use super::Cut;
use crate::Collective::{self, *};
use crate::{Algorithm, Buffer, Operand, Plan, Schedule, Topology, verify};

fn collectives(ranks: usize) -> Vec<Collective> {
    let roots = if ranks <= 17 { (0..ranks).collect() } else { vec![0, ranks / 3, ranks - 1] };
    let rooted = |root| [Broadcast { root }, Reduce { root }, Scatter { root }, Gather { root }];
    let unrooted = [AllReduce, AllGather, ReduceScatter, AllToAll, Barrier];
    unrooted.into_iter().chain(roots.into_iter().flat_map(rooted)).collect()
}

fn plans() -> impl Iterator<Item = Plan> {
    let cuts = |&algorithm| [Cut::Whole, Cut::Split].map(|cut| Plan::flat(algorithm, cut));
    Algorithm::ALL.iter().flat_map(cuts)
}

fn prove(algorithm: Algorithm) {
    for plan in plans().filter(|plan| plan.algorithm == algorithm) {
        for ranks in (1..=20).chain([31, 32, 33, 47, 64]) {
            let topology = Topology::one_server(ranks);
            for collective in collectives(ranks) {
                let case = format!("{plan:?}, {collective:?}, {ranks} ranks");
                let proof =
                    verify(collective, ranks, |rank| plan.schedule(collective, &topology, rank))
                        .unwrap_or_else(|counterexample| panic!("{case}: {counterexample}"));
                assert!(proof.strict || algorithm != Algorithm::Mesh, "{case} is not strict");
                let blocks = super::blocks(algorithm, collective, plan.cut, ranks);
                assert_eq!(plan.schedule(collective, &topology, 0).blocks, blocks, "{case}");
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
fn nhr_is_right() {
    prove(Algorithm::Nhr);
}

#[test]
fn nhr_takes_logarithmic_steps_and_sends_most_to_the_nearest_rank() {
    for ranks in 2..=40_usize {
        let (topology, depth) = (Topology::one_server(ranks), ranks.next_power_of_two().ilog2());
        let of = |collective, cut, rank| {
            Plan::flat(Algorithm::Nhr, cut).schedule(collective, &topology, rank).rounds
        };
        let steps = Vec::from_iter(of(ReduceScatter, Cut::Split, 0).iter().map(|round| {
            assert!(
                round.sends().all(|send| Some(send.to) == round.sends().next().map(|it| it.to))
            );
            let blocks: usize = round.sends().map(|send| send.blocks.count).sum();
            (round.sends().next().unwrap().to, blocks)
        }));
        assert!(steps.iter().map(|step| step.0).eq((0..depth).map(|step| 1 << step)));
        assert!(steps[0].1 == ranks / 2 && steps.is_sorted_by(|near, far| near.1 >= far.1));
        assert_eq!(steps.iter().map(|step| step.1).sum::<usize>(), ranks - 1);

        // Small data goes up and down each edge of one tree.
        let all = (0..ranks).flat_map(|rank| of(AllReduce, Cut::Whole, rank));
        assert_eq!(all.map(|round| round.sends().count()).sum::<usize>(), 2 * (ranks - 1));
    }
}

#[test]
fn nb_is_right() {
    prove(Algorithm::Nb);
}

#[test]
fn pairwise_is_right() {
    prove(Algorithm::Pairwise);
}

#[test]
fn star_is_right() {
    prove(Algorithm::Star);
}

#[test]
fn a_rank_copies_at_most_its_own_block() {
    for (plan, ranks) in plans().flat_map(|plan| (2..=12).map(move |ranks| (plan, ranks))) {
        for (collective, rank) in (0..ranks).flat_map(|rank| {
            collectives(ranks).into_iter().map(move |collective| (collective, rank))
        }) {
            let schedule = plan.schedule(collective, &Topology::one_server(ranks), rank);
            let folds = schedule.rounds.iter().flat_map(|round| round.folds());
            let copies: Vec<_> =
                folds.filter(|fold| matches!(fold.operands[..], [Operand::Local(_)])).collect();
            match copies[..] {
                [] => {}
                [ref copy] if !collective.reduces() => {
                    assert_eq!(copy.into, Buffer::Output.block(rank))
                }
                _ => panic!("{plan:?}, {collective:?}, rank {rank} of {ranks}: {copies:?}"),
            }
        }
    }
}

#[test]
fn mesh_staggers_its_peers_and_copies_first() {
    let plan = Plan::flat(Algorithm::Mesh, Cut::Split);
    let Schedule { rounds, .. } = plan.schedule(AllGather, &Topology::one_server(4), 2);
    let [round] = &rounds[..] else { panic!("{rounds:?}") };
    assert!(round.sends().map(|send| send.to).eq([3, 0, 1]));
    assert!(round.folds().map(|fold| fold.into.first).eq([2, 3, 0, 1]));
}

#[test]
fn one_rank_of_a_huge_job_gets_a_small_schedule() {
    let (ranks, topology) = (32_000, Topology::one_server(32_000));
    for plan in plans() {
        for collective in collectives(ranks) {
            let logarithmic = [Algorithm::Rhd, Algorithm::Nhr, Algorithm::Nb]
                .contains(&plan.algorithm)
                && collective != AllToAll;
            let limit = if logarithmic { 150 } else { 4 * ranks };
            for rank in [0, 1, ranks - 1] {
                let rounds = plan.schedule(collective, &topology, rank).rounds;
                let size: usize =
                    rounds.iter().map(|round| round.sends().count() + round.folds().count()).sum();
                assert!(size <= limit, "{plan:?}, {collective:?}, rank {rank}: {size}");
            }
        }
    }
}
