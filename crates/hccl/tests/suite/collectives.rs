//! Every operation against the serial reference. Each rank picks its own way to make each call.

use std::sync::atomic::{AtomicUsize, Ordering};

use hccl::{Algorithm, Communicator, Config, DataType, Reduction, Stream};

use crate::harness::{Job, Random};
use crate::model::{Case, Op, Style, check};

/// `world`, which chooses by size, and a copy for each algorithm.
pub fn with_every_algorithm(world: &Communicator) -> Vec<Communicator> {
    let all = Vec::from_iter(0..world.size());
    let forced = |&algorithm| world.subset(&all, &Config::new().algorithm(algorithm)).unwrap();
    std::iter::once(world.clone()).chain(Algorithm::ALL.iter().map(forced)).collect()
}

pub fn check_in_any_style(world: &Communicator, case: &Case) {
    check(world, case, Style::random(&mut Random::new(&[case.seed, world.rank()]), case));
}

pub fn check_every_operation(world: &Communicator, random: &mut Random, most_bytes: usize) {
    for op in Op::all() {
        check_in_any_style(world, &Case::random(random, op, world.size(), most_bytes));
    }
}

pub fn check_every_algorithm(job: Job, rounds: usize, most_bytes: usize) {
    job.run(move |rank| {
        let mut random = Random::new(&[rank.size, rounds]);
        for world in with_every_algorithm(&rank.join()) {
            (0..rounds).for_each(|_| check_every_operation(&world, &mut random, most_bytes));
        }
    });
}

#[test]
fn threads_match_the_reference_at_1_to_5_ranks() {
    (1..=5).for_each(|ranks| check_every_algorithm(Job::threads(ranks), 8, 2 << 20));
}

#[test]
fn threads_match_the_reference_at_6_to_20_ranks() {
    (6..=20).for_each(|ranks| check_every_algorithm(Job::threads(ranks), 1, 700 << 10));
}

#[test]
fn processes_match_the_reference() {
    for (ranks, rounds) in [(2, 12), (3, 6), (8, 2)] {
        check_every_algorithm(Job::processes(ranks), rounds, 3 << 20);
    }
}

#[test]
fn sixty_four_processes_match_the_reference() {
    check_every_algorithm(Job::processes(64), 1, 64 << 10);
}

#[test]
fn every_type_works_with_every_reduction_and_algorithm() {
    Job::threads(5).run(|rank| {
        let (worlds, mut random) = (with_every_algorithm(&rank.join()), Random::new(&[1]));
        for &data_type in Case::REDUCIBLE {
            for (world, &reduction) in pairs(&worlds, &Case::reductions(data_type)) {
                for (&op, &count) in pairs(&Op::REDUCING, &[67, 4201]) {
                    let any = Case::random(&mut random, op, rank.size, 0);
                    check_in_any_style(world, &Case { data_type, reduction, count, ..any });
                }
            }
        }
    });
}

#[test]
fn an_integer_average_is_the_true_mean_at_any_length() {
    Job::processes(2).run(|rank| {
        let mut data = [[120_i8, -128, -3], [100, -127, 0]][rank.index];
        rank.join().all_reduce(&mut data, Reduction::Average).unwrap();
        assert_eq!(data, [110, -127, -1]);
    });
    Job::processes(3).run(|rank| {
        let (worlds, mut random) = (with_every_algorithm(&rank.join()), Random::new(&[5]));
        for (world, &op) in pairs(&worlds[..4], &Op::REDUCING) {
            let any = Case::random(&mut random, op, rank.size, 0);
            let data_type = random.pick(&[DataType::I8, DataType::U16, DataType::U64]);
            let (reduction, count) = (Reduction::Average, (600 << 10) / data_type.size() + 1);
            check_in_any_style(world, &Case { data_type, reduction, count, ..any });
        }
    });
}

#[test]
fn every_small_count_works_with_every_operation_and_algorithm() {
    Job::threads(3).run(|rank| {
        let (worlds, mut random) = (with_every_algorithm(&rank.join()), Random::new(&[2]));
        for (world, count) in worlds.iter().flat_map(|world| (0..20).map(move |n| (world, n))) {
            for op in Op::all() {
                let any = Case::random(&mut random, op, rank.size, 0);
                check_in_any_style(world, &Case { count, ..any });
            }
        }
    });
}

/// Large enough for streaming stores, and for more slices than a sender may run ahead.
#[test]
fn buffers_that_outgrow_the_cache_match_the_reference() {
    Job::processes(5).run(|rank| {
        let (worlds, mut random) = (with_every_algorithm(&rank.join()), Random::new(&[3]));
        for (index, op) in Op::REDUCING.into_iter().chain(Op::REDUCING).chain(Op::all()).enumerate()
        {
            let any = Case::random(&mut random, op, rank.size, 0);
            let blocks = if op.has_blocks() { rank.size } else { 1 };
            let count = (8 << 20) / blocks / any.data_type.size() + 3;
            check_in_any_style(&worlds[1 + index % 3], &Case { count, ..any });
        }
    });
}

/// Above 16 ranks the default turns from RHD to Ring, and slices shrink.
#[test]
fn long_blocks_on_many_ranks_match_the_reference() {
    Job::threads(17).run(|rank| {
        let (world, mut random) = (rank.join(), Random::new(&[4]));
        for op in Op::all() {
            let any = Case::random(&mut random, op, rank.size, 0);
            let blocks = if op.has_blocks() { 1 } else { rank.size };
            let count = (130 << 10) * blocks / any.data_type.size() + 1;
            check_in_any_style(&world, &Case { count, ..any });
        }
    });
}

#[test]
fn subsets_in_any_order_and_their_subsets_match_the_reference() {
    Job::processes(6).run(|rank| {
        let world = rank.join();
        for round in 0..12 {
            let (mut group, mut random) = (world.clone(), Random::new(&[round]));
            for _depth in 0..3 {
                let order = random.permutation(group.size());
                let (left, right) = order.split_at(random.below(group.size()));
                let members = if left.contains(&group.rank()) { left } else { right };
                let config = Config::new().algorithm(random.pick(Algorithm::ALL));
                let subset = group.subset(members, &config).unwrap();
                assert_eq!((members[subset.rank()], subset.size()), (group.rank(), members.len()));
                check_every_operation(&subset, &mut random, 256 << 10);
                group = subset;
            }
        }
    });
}

#[test]
fn nobody_leaves_a_barrier_before_all_have_entered() {
    for ranks in [1, 2, 7, 18] {
        let entered = AtomicUsize::new(0);
        Job::threads(ranks).run(move |rank| {
            let (worlds, stream) = (with_every_algorithm(&rank.join()), Stream::new());
            for round in 0..80 {
                entered.fetch_add(1, Ordering::Relaxed);
                let world = &worlds[round % worlds.len()];
                match (round + rank.index) % 3 {
                    0 => world.barrier_on(&stream).and_then(|()| stream.synchronize()).unwrap(),
                    _ => world.barrier().unwrap(),
                }
                assert!(entered.load(Ordering::Relaxed) >= (round + 1) * ranks);
            }
        });
    }
}

fn pairs<'a, A, B>(first: &'a [A], second: &'a [B]) -> impl Iterator<Item = (&'a A, &'a B)> {
    first.iter().flat_map(move |a| second.iter().map(move |b| (a, b)))
}
