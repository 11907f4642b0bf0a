//! A short call runs without a job until a peer keeps it waiting, and reuses the last call's plan.

use hccl::{Communicator, DataType, Reduction};

use crate::collectives::check_in_any_style;
use crate::harness::{Job, Random};
use crate::model::{Case, Op};

#[test]
fn a_call_that_differs_from_the_last_in_one_thing_gets_its_own_plan() {
    for ranks in [2, 3] {
        Job::threads(ranks).run(|rank| {
            let (world, mut random) = (rank.join(), Random::new(&[rank.size]));
            let ops = Vec::from_iter(Op::all());
            let any = Case::random(&mut random, Op::AllReduce, rank.size, 0);
            let mut case = Case { data_type: DataType::I32, reduction: Reduction::Sum, ..any };
            for seed in 0..3000 {
                // Each rank also picks anew whether its call is in place.
                case.seed = seed;
                match random.below(6) {
                    0 => case.op = random.pick(&ops),
                    1 => case.root = random.below(rank.size),
                    2 => case.count = random.pick(&[0, 1, 2, 6, 150, 600, 1024, 20_000]),
                    3 => {
                        case.data_type = random.pick(&[DataType::I32, DataType::F32, DataType::U8])
                    }
                    4 => case.reduction = random.pick(&[Reduction::Sum, Reduction::Max]),
                    _ => {}
                }
                check_in_any_style(&world, &case);
            }
        });
    }
}

/// The ranks start one after another, so each gets to another point before it has to wait.
#[test]
fn a_call_goes_on_from_wherever_a_late_peer_has_stopped_it() {
    Job::threads(3).run(|rank| {
        let (world, mut random) = (rank.join(), Random::new(&[1]));
        for (op, count) in Op::all().flat_map(|op| [1, 200, 2500].map(|count| (op, count))) {
            for _ in 0..3 {
                let case = Case { count, ..Case::random(&mut random, op, rank.size, 0) };
                let turn = random.permutation(rank.size)[rank.index];
                world.barrier().unwrap();
                std::thread::sleep(std::time::Duration::from_millis(2 * turn as u64));
                check_in_any_style(&world, &case);
            }
        }
    });
}

#[test]
fn a_subset_on_one_server_takes_turns_with_calls_across_servers() {
    Job::on_servers(&[0, 0, 1, 1]).run(|rank| {
        let (world, mut random) = (rank.join(), Random::new(&[2]));
        let pair = world.subset(&[rank.index & 2, rank.index | 1], &hccl::Config::new()).unwrap();
        for op in (0..20).flat_map(|_| Op::all()) {
            check_in_any_style(&pair, &Case::random(&mut random, op, 2, 4 << 10));
            check_in_any_style(&world, &Case::random(&mut random, op, 4, 4 << 10));
        }
    });
}

/// With blocks of these sizes, often enough for each way of sending them to be tried.
pub fn repeat_copies_of_plain_memory(world: &Communicator, sizes: &[usize]) {
    let (rank, ranks) = (world.rank(), world.size());
    for &len in sizes {
        let pattern = Vec::from_iter((0..len + 1000).map(|at| (at % 251) as u8));
        let mut output = vec![0; ranks * len];
        for call in 0..8 + (4 << 20) / len {
            let block = |from: usize, to: usize| &pattern[call % 500 + 16 * from + to..][..len];
            world.all_gather((block(rank, 0), &mut output)).unwrap();
            assert!(output.chunks(len).eq((0..ranks).map(|from| block(from, 0))), "{len}, {call}");
            let input = Vec::from_iter((0..ranks).map(|to| block(rank, to))).concat();
            world.all_to_all((&input, &mut output)).unwrap();
            assert!(
                output.chunks(len).eq((0..ranks).map(|from| block(from, rank))),
                "{len}, {call}"
            );
        }
    }
}

#[test]
fn plain_memory_arrives_whichever_way_is_tried() {
    for job in [Job::processes(2), Job::threads(2), Job::processes(3)] {
        job.run(|rank| {
            let (world, sizes) = (rank.join(), [20_001, 100_003, 600_000]);
            repeat_copies_of_plain_memory(&world, &sizes);
            // With a second communicator, the copies are made outside the lock.
            let subset = world.subset(&Vec::from_iter(0..rank.size), &hccl::Config::new());
            repeat_copies_of_plain_memory(&subset.unwrap(), &sizes[1..]);
        });
    }
}

/// Up to one more kind of call than a communicator remembers take turns.
#[test]
fn repeated_calls_use_the_memory_of_the_repeat() {
    for ranks in [2, 3] {
        Job::threads(ranks).run(|rank| {
            let (world, mut random) = (rank.join(), Random::new(&[3]));
            let ops = Vec::from_iter(Op::all());
            for kinds in [1, 2, 4, 5].repeat(10) {
                let new = |_| {
                    let (op, count) = (random.pick(&ops), random.pick(&[1, 2, 40, 500]));
                    Case { count, ..Case::random(&mut random, op, rank.size, 0) }
                };
                let cases = Vec::from_iter((0..kinds).map(new));
                for (seed, case) in (0..40).zip(cases.iter().cycle()) {
                    check_in_any_style(&world, &Case { seed, ..*case });
                }
            }
        });
    }
}
