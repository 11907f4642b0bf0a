//! Jobs that use shared memory and TCP at once.

use std::hash::{DefaultHasher, Hasher};

use hccl::{Blocks, Config};

use crate::collectives::{check_every_algorithm, check_every_operation};
use crate::harness::{Job, Random, assert_same, pattern, set_variable};
use crate::model::{Op, Style, outcome};
use crate::repeatability::rounding_case;

const LAYOUTS: [&[usize]; 5] = [
    &[0, 0, 0, 1, 1, 1],
    &[0, 1, 2, 0, 1, 2],
    &[0, 1, 1, 1, 1, 1],
    &[0, 1, 0, 2, 1, 0],
    &[0, 1, 2, 3, 4, 5],
];

#[test]
fn every_layout_matches_the_reference() {
    for layout in LAYOUTS {
        check_every_algorithm(Job::on_servers(layout), 1, 700 << 10);
    }
}

#[test]
fn servers_are_numbered_in_order_of_first_appearance() {
    Job::on_servers(&[2, 0, 2, 1, 0]).run(|rank| {
        let world = rank.join();
        assert_eq!(world.servers(), [0, 1, 0, 2, 1]);
        if rank.index != 0 {
            assert_eq!(
                world.subset(&[4, 3, 1, 2], &Config::new()).unwrap().servers(),
                [0, 1, 0, 2]
            );
        }
        rank.meet();
    });
}

#[test]
fn ranks_of_one_all_to_all_may_choose_different_plans() {
    Job::on_servers(&[0, 1, 2, 3, 0, 1, 2, 3]).run(|rank| {
        set_variable("HCCL_DEBUG_CONFIG", "alg");
        let (world, me, all) = (rank.join(), rank.index, || 0..rank.size);
        let count = |from: usize| if from.is_multiple_of(3) { 300_000 } else { 5 };
        let block = |from, to| pattern(from * rank.size + to, count(from));
        let input = Vec::from_iter(all().flat_map(|to| block(me, to)));
        let expected = Vec::from_iter(all().flat_map(|from| block(from, me)));
        let (sent, received) = (vec![count(me); rank.size], Vec::from_iter(all().map(count)));
        let (sent, received) = (Blocks::packed(&sent), Blocks::packed(&received));
        let mut output = vec![0; expected.len()];
        world.all_to_all_v((&input, &mut output), sent, received).unwrap();
        assert_same(&output, &expected, "the output");
        let plan = if count(me) > 5 { "uses pairwise by servers" } else { "uses mesh" };
        assert!(rank.log().contains(plan), "{}", rank.log());
    });
}

#[test]
fn strict_mode_gives_the_same_bits_on_every_layout() {
    let jobs = [Job::processes(6)].into_iter().chain(LAYOUTS.map(Job::on_servers));
    let hash = |job: Job| {
        job.run(|rank| {
            let world = rank.join_with(&Config::new().strict(true));
            let (mut random, mut hasher) = (Random::new(&[12]), DefaultHasher::new());
            for op in Op::REDUCING.into_iter().cycle().take(24) {
                let case = rounding_case(&mut random, op, rank.size);
                let style = Style::random(&mut Random::new(&[case.seed, rank.index]), &case);
                hasher.write(&outcome(&world, &case, style));
            }
            rank.report(hasher.finish());
        })
    };
    let runs: Vec<_> = jobs.map(hash).collect();
    if test_servers::available() {
        assert_eq!(runs[0].len(), 6);
        assert!(runs.iter().all(|run| *run == runs[0]), "{runs:?}");
    }
}

#[test]
fn every_value_of_hccl_algo_matches_the_reference() {
    const LAYOUT: &[usize] = &[0, 1, 2, 0, 3, 1, 0];
    for name in ["fullmesh", "ring", "H-D_R", "NHR", "NHR_V1", "NB", "AHC", "pipeline", "pairwise"]
    {
        Job::on_servers(LAYOUT).run(move |rank| {
            set_variable("HCCL_ALGO", format!("level0:NA;level1:{name};level2:{name}"));
            set_variable("HCCL_LOGIC_SUPERPOD_ID", LAYOUT[rank.index] / 3);
            check_every_operation(&rank.join(), &mut Random::new(&[13]), 700 << 10);
        });
    }
}
