//! What selection promises, wherever its thresholds lie.

use hccl_plan::Collective::{self, *};
use hccl_plan::{Algorithm, Policy, Selector, Topology, select, verify};

const SIZES: [usize; 5] = [0, 64, 1 << 16, 1 << 30, usize::MAX];
const REDUCING: [Collective; 3] = [AllReduce, Reduce { root: 0 }, ReduceScatter];
const MOVING: [Collective; 6] =
    [Broadcast { root: 0 }, AllGather, Scatter { root: 0 }, Gather { root: 0 }, AllToAll, Barrier];

fn by_default(collective: Collective, ranks: usize, bytes: usize) -> Algorithm {
    select(collective, &Topology::one_server(ranks), bytes, &Policy::default()).algorithm()
}

#[test]
fn strict_plans_are_proven_strict_whatever_is_forced() {
    let mut layouts = Vec::from([1, 2, 3, 8, 17, 33].map(Topology::one_server));
    layouts.extend([Topology::uniform(4, 2), Topology::new((0..11).map(|r| (r % 4, r % 2)))]);
    for algorithm in Algorithm::ALL.iter().copied().map(Some).chain([None]) {
        for collective in REDUCING {
            for (topology, bytes) in layouts.iter().flat_map(|layout| SIZES.map(|b| (layout, b))) {
                let plan = select(collective, topology, bytes, &Policy::new(true, algorithm));
                let ranks = topology.ranks();
                let proof =
                    verify(collective, ranks, |rank| plan.schedule(collective, topology, rank));
                assert!(proof.unwrap().strict, "{plan:?}, {collective:?}, {ranks} ranks");
            }
        }
    }
}

#[test]
fn a_forced_algorithm_yields_only_to_strict_reductions() {
    for &forced in Algorithm::ALL {
        let chosen = |collective, strict| {
            select(collective, &Topology::one_server(5), 0, &Policy::new(strict, Some(forced)))
                .algorithm()
        };
        assert!(REDUCING.into_iter().all(|collective| chosen(collective, false) == forced));
        assert!(MOVING.into_iter().all(|collective| chosen(collective, true) == forced));
    }
}

#[test]
fn only_large_data_among_several_ranks_is_split() {
    for forced in [Algorithm::Mesh, Algorithm::Ring, Algorithm::Rhd, Algorithm::Nhr] {
        let policy = Policy::new(false, Some(forced));
        let blocks = |ranks, bytes| {
            let topology = Topology::one_server(ranks);
            select(AllReduce, &topology, bytes, &policy).schedule(AllReduce, &topology, 0).blocks
        };
        assert_eq!([blocks(8, 64), blocks(8, 1 << 30), blocks(8, usize::MAX)], [1, 8, 8]);
        assert_eq!([blocks(1, 1 << 30), blocks(2, 1 << 30)], [1, 1]);
    }
}

#[test]
fn few_ranks_and_all_to_all_use_mesh() {
    for collective in REDUCING.into_iter().chain(MOVING) {
        assert!(SIZES.into_iter().all(|bytes| by_default(collective, 8, bytes) == Algorithm::Mesh));
    }
    assert_eq!(by_default(AllToAll, 1000, 0), Algorithm::Mesh);
}

#[test]
fn many_ranks_use_rhd_unless_its_extra_passes_are_dear() {
    assert_eq!(by_default(Barrier, 100, 0), Algorithm::Rhd);
    assert_eq!(by_default(AllReduce, 100, 64), Algorithm::Rhd);
    assert_eq!(by_default(AllReduce, 128, 1 << 30), Algorithm::Rhd);
    assert_eq!(by_default(Gather { root: 0 }, 100, 1 << 30), Algorithm::Rhd);
    assert_eq!(by_default(AllReduce, 100, 1 << 30), Algorithm::Ring);
}

#[test]
fn algorithms_have_lower_case_names() {
    assert!(
        Algorithm::ALL
            .iter()
            .map(Algorithm::to_string)
            .eq(["mesh", "ring", "rhd", "nhr", "nb", "pairwise", "star", "pipeline", "ahc"])
    );
}

#[test]
fn blocks_of_many_servers_are_not_relayed_down_a_chain() {
    for collective in [Scatter { root: 0 }, Gather { root: 0 }] {
        let plan = select(collective, &Topology::uniform(4000, 8), 64 << 20, &Policy::default());
        assert_eq!(plan.algorithm(), Algorithm::Rhd);
    }
}

#[test]
fn floats_of_8_bits_take_one_fold_unless_their_f32s_cost_less_or_a_plan_is_forced() {
    let folds_once = |servers, each, policy| {
        let topology = Topology::uniform(servers, each);
        Selector::new(topology, policy).select_float8(AllReduce, 64 << 20).is_one_fold()
    };
    let layouts = [(1, 64), (4, 1), (4, 2), (4, 16), (1, 65), (100, 1)];
    let chosen = layouts.map(|(servers, each)| folds_once(servers, each, Policy::default()));
    assert_eq!(chosen, [true, true, true, false, false, false]);
    assert!(!folds_once(1, 4, Policy::new(false, Some(Algorithm::Ring))));
    assert!(folds_once(100, 1, Policy::new(true, Some(Algorithm::Ring))));
}
