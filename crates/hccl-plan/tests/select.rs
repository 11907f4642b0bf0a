//! What selection promises, wherever its thresholds lie.

use hccl_plan::Collective::{self, *};
use hccl_plan::{Algorithm, Policy, select, verify};

const SIZES: [usize; 5] = [0, 64, 1 << 16, 1 << 30, usize::MAX];
const REDUCING: [Collective; 3] = [AllReduce, Reduce { root: 0 }, ReduceScatter];
const MOVING: [Collective; 6] =
    [Broadcast { root: 0 }, AllGather, Scatter { root: 0 }, Gather { root: 0 }, AllToAll, Barrier];

fn by_default(collective: Collective, ranks: usize, bytes: usize) -> Algorithm {
    select(collective, ranks, bytes, Policy::default()).algorithm()
}

#[test]
fn strict_plans_are_proven_strict_whatever_is_forced() {
    for algorithm in Algorithm::ALL.iter().copied().map(Some).chain([None]) {
        for collective in REDUCING {
            for (ranks, bytes) in
                [1, 2, 3, 8, 17, 33].into_iter().flat_map(|n| SIZES.map(|b| (n, b)))
            {
                let plan = select(collective, ranks, bytes, Policy { strict: true, algorithm });
                let proof =
                    verify(collective, ranks, |rank| plan.schedule(collective, ranks, rank));
                assert!(proof.unwrap().strict, "{plan:?}, {collective:?}, {ranks} ranks");
            }
        }
    }
}

#[test]
fn a_forced_algorithm_yields_only_to_strict_reductions() {
    for &forced in Algorithm::ALL {
        let chosen = |collective, strict| {
            select(collective, 5, 0, Policy { strict, algorithm: Some(forced) }).algorithm()
        };
        assert!(REDUCING.into_iter().all(|collective| chosen(collective, false) == forced));
        assert!(MOVING.into_iter().all(|collective| chosen(collective, true) == forced));
    }
}

#[test]
fn only_large_data_among_several_ranks_is_split() {
    for &forced in Algorithm::ALL {
        let policy = Policy { strict: false, algorithm: Some(forced) };
        let blocks = |ranks, bytes| {
            select(AllReduce, ranks, bytes, policy).schedule(AllReduce, ranks, 0).blocks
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
    assert!(Algorithm::ALL.iter().map(Algorithm::to_string).eq(["mesh", "ring", "rhd"]));
}
