//! Floats that round: the same bits every time, and in strict mode the promised ones.

use std::hash::{DefaultHasher, Hasher};
use std::ops::{Add, Mul};

use hccl::{Algorithm, Communicator, Config, DataType, F8E4M3, F8E5M2, Reduction, bf16, f16};

use crate::collectives::{check_in_any_style, with_every_algorithm};
use crate::harness::{Job, Random, Rank};
use crate::model::{Case, Op, Style, Values, outcome};

pub fn rounding_case(random: &mut Random, op: Op, ranks: usize) -> Case {
    let any = Case::random(random, op, ranks, 600 << 10);
    let data_type = random.pick(&[
        DataType::F8E4M3,
        DataType::F8E5M2,
        DataType::F16,
        DataType::Bf16,
        DataType::F32,
        DataType::F64,
    ]);
    Case {
        data_type,
        count: any.count * any.data_type.size() / data_type.size(),
        reduction: random.pick(&[Reduction::Sum, Reduction::Product, Reduction::Average]),
        values: Values::Rounding,
        ..any
    }
}

/// Reports a hash of many results. Only the memory and the form of the calls depend on `run`.
fn hash_results(rank: &Rank, ops: &[Op], run: usize) {
    let (mut cases, mut styles) = (Random::new(&[5]), Random::new(&[run, rank.index]));
    let mut hasher = DefaultHasher::new();
    for world in with_every_algorithm(&rank.join()) {
        for &op in ops.iter().cycle().take(16) {
            let case = rounding_case(&mut cases, op, rank.size);
            hasher.write(&outcome(&world, &case, Style::random(&mut styles, &case)));
        }
    }
    rank.report(hasher.finish());
}

#[test]
fn every_run_gives_the_same_bits_whatever_the_memory() {
    let jobs = [Job::threads(6), Job::processes(6), Job::threads(6)].into_iter().enumerate();
    let runs: Vec<_> = jobs
        .map(|(run, job)| job.run(move |rank| hash_results(rank, &Op::REDUCING, run)))
        .collect();
    assert_eq!(runs[0].len(), 6);
    assert!(runs.iter().all(|run| *run == runs[0]), "{runs:?}");
}

#[test]
fn all_reduce_gives_every_rank_the_same_bits() {
    for ranks in [2, 3, 4, 7, 18] {
        let hashes = Job::threads(ranks).run(|rank| hash_results(rank, &[Op::AllReduce], 0));
        assert_eq!(hashes, vec![hashes[0].clone(); ranks]);
    }
}

#[test]
fn strict_mode_is_the_left_fold_whatever_the_size_or_forced_algorithm() {
    for job in [Job::threads(2), Job::processes(3), Job::threads(8), Job::threads(19)] {
        job.run(|rank| {
            let mut random = Random::new(&[6, rank.size]);
            for world in with_every_algorithm(&rank.join_with(&Config::new().strict(true))) {
                for op in Op::REDUCING.into_iter().cycle().take(16) {
                    check_in_any_style(&world, &rounding_case(&mut random, op, rank.size));
                }
            }
        });
    }
}

#[test]
fn strict_mode_rounds_16_bit_floats_only_once() {
    Job::threads(5).run(|rank| {
        let world = rank.join_with(&Config::new().strict(true));
        // Added one at a time in 16 bits, each 1 would be lost.
        let share = |large| if rank.index == 0 { large } else { 1.0 };
        let mut halves = [f16::from_f32(share(2048.0))];
        let mut brains = [bf16::from_f32(share(256.0))];
        world.all_reduce(&mut halves, Reduction::Sum).unwrap();
        world.all_reduce(&mut brains, Reduction::Sum).unwrap();
        assert_eq!((halves[0].to_f32(), brains[0].to_f32()), (2052.0, 260.0));
    });
}

/// The first and the last of 3 to 10 ranks cancel. Rounded with either, the others would be lost.
pub fn check_8_bit_floats_are_rounded_once(world: &Communicator) {
    let small = world.size() - 2;
    let share = [-256.0, 256.0].get((world.rank() + 1) % world.size()).copied().unwrap_or(1.0);
    for count in [1, 70_001] {
        let mut precise = vec![F8E4M3::from_f32(share); count];
        let mut wide = vec![F8E5M2::from_f32(share); count];
        world.all_reduce(&mut precise[..], Reduction::Sum).unwrap();
        world.all_reduce(&mut wide[..], Reduction::Sum).unwrap();
        assert!(precise.iter().all(|it| it.to_f32() == small as f32), "{:?}", precise[0]);
        assert!(wide.iter().all(|it| it.to_f32() == small as f32), "{:?}", wide[0]);
    }
}

#[test]
fn floats_of_8_bits_are_rounded_once_by_every_algorithm_on_any_layout() {
    for job in [Job::threads(7), Job::on_servers(&[0, 1, 0, 2, 1, 0])] {
        job.run(|rank| {
            with_every_algorithm(&rank.join()).iter().for_each(check_8_bit_floats_are_rounded_once);
            rank.meet();
        });
    }
}

#[test]
fn every_pair_of_8_bit_floats_reduces_as_their_f32s_do() {
    Job::threads(2).run(|rank| {
        let pairs = Vec::from_iter((0..=u16::MAX).map(u16::to_le_bytes));
        let (mesh, ring) = (rank.join(), Config::new().algorithm(Algorithm::Ring));
        for world in [&mesh.subset(&[0, 1], &ring).unwrap(), &mesh] {
            macro_rules! check {
                ($float:ident, $reduction:ident, $combine:expr) => {
                    let mut data = Vec::from_iter(pairs.iter().map(|it| $float(it[rank.index])));
                    world.all_reduce(&mut data[..], Reduction::$reduction).unwrap();
                    for (pair, found) in pairs.iter().zip(data) {
                        let [a, b] = pair.map(|bits| $float(bits).to_f32());
                        assert_eq!(found, $float::from_f32($combine(a, b)), "{a} and {b}");
                    }
                };
            }
            check!(F8E4M3, Sum, f32::add);
            check!(F8E5M2, Sum, f32::add);
            check!(F8E4M3, Product, f32::mul);
            check!(F8E5M2, Product, f32::mul);
        }
    });
}

#[test]
fn any_nan_gives_the_same_nan_on_every_rank() {
    Job::threads(6).run(|rank| {
        for world in with_every_algorithm(&rank.join()) {
            for reduction in Case::reductions(DataType::F32) {
                let mut data = [1.0_f32; 6];
                data[rank.index] = f32::from_bits(0xffc0_0001 + rank.index as u32);
                world.all_reduce(&mut data, reduction).unwrap();
                assert_eq!(data.map(f32::to_bits), [0x7fc0_0000; 6], "{reduction}");
            }
        }
    });
}
