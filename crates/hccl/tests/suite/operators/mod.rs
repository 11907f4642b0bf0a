//! Schedules that users write.

mod invented;

use std::sync::atomic::{AtomicUsize, Ordering};

use hccl::ErrorKind::{InvalidArgument, Mismatch, Unsupported};
use hccl::Reduction::Sum;
use hccl::plan::{Cluster, Evidence, Forecast};
use hccl::schedule::Buffer::{Input, Output};
use hccl::schedule::Collective::{self, *};
use hccl::schedule::{Operator, Round, Schedule, Seat, shares};
use hccl::{Algorithm, Blocks, Config};

use crate::collectives::check_in_any_style;
use crate::harness::{Job, Random, assert_error, set_variable};
use crate::model::{Case, Op};

/// Every rank folds all inputs in this order.
fn folding(order: impl Fn(Seat) -> Vec<usize> + Send + Sync + 'static) -> Operator {
    Operator::new("folding", AllReduce, move |me| {
        let round = Round::new().send_each(me.others().map(|peer| (peer, Input.block(0))));
        let operands = shares(me, Input.block(0), order(me));
        Schedule::new(1, [round.fold(Output.block(0), operands, me.ranks > 1)])
    })
}

fn forwards(me: Seat) -> Vec<usize> {
    (0..me.ranks).collect()
}

fn backwards(me: Seat) -> Vec<usize> {
    (0..me.ranks).rev().collect()
}

/// The sum is 1 if rank 0's share comes last, and is else lost in rounding.
fn order_telling_sum(world: &hccl::Communicator) -> hccl::Result<f32> {
    let mut data = [[1.0_f32, 1e20, -1e20][world.rank()]];
    world.all_reduce(&mut data, Sum).map(|()| data[0])
}

/// Each rank passes its block to the next, and claims to hear from the rank `claimed` hops behind.
fn shifting(claimed: usize) -> Operator {
    let schedule = |me: Seat| {
        let (to, from) = (me.ahead(1), me.behind(1));
        Schedule::new(
            me.ranks,
            [Round::new().send(to, Input.block(to)).recv(from, Output.block(from))],
        )
    };
    Operator::among_neighbours("shift", move |me| vec![me.behind(claimed)], schedule)
}

fn collective_of(case: &Case) -> Option<Collective> {
    let root = case.root;
    Some(match case.op {
        Op::AllReduce => AllReduce,
        Op::Reduce => Reduce { root },
        Op::ReduceScatter | Op::ReduceScatterV => ReduceScatter,
        Op::Broadcast => Broadcast { root },
        Op::AllGather | Op::AllGatherV => AllGather,
        Op::Scatter => Scatter { root },
        Op::Gather => Gather { root },
        Op::AlltoAll | Op::AlltoAllV | Op::AlltoAllVC => AllToAll,
        Op::SendRecv => return None,
    })
}

#[test]
fn whatever_is_proven_matches_the_reference() {
    for job in [Job::threads(1), Job::threads(2), Job::processes(3), Job::processes(4)] {
        job.run(|rank| {
            let (world, mut random) = (rank.join(), Random::new(&[rank.size]));
            for op in (0..3).flat_map(|_| Op::all()) {
                let case = Case::random(&mut random, op, rank.size, 3 << 20);
                if let Some(collective) = collective_of(&case) {
                    let operator = invented::invent(&mut random, collective, rank.size);
                    check_in_any_style(&world.with_operator(&operator).unwrap(), &case);
                }
            }
        });
    }
}

#[test]
fn an_operator_runs_on_its_own_communicator_until_it_is_replaced() {
    Job::threads(3).run(|rank| {
        let plain = rank.join_with(&Config::new().algorithm(Algorithm::Mesh));
        let reversed = plain.with_operator(&folding(backwards)).unwrap();
        crate::repeatability::check_8_bit_floats_are_rounded_once(&reversed);
        let extended = reversed.with_operator(&shifting(1)).unwrap();
        let replaced = extended.with_operator(&folding(forwards)).unwrap();
        let subset = reversed.subset(&[0, 1, 2], &Config::new()).unwrap();
        let worlds = [&plain, &reversed, &reversed.lane(5), &extended, &replaced, &subset];
        assert_eq!(worlds.map(|it| order_telling_sum(it).unwrap()), [0.0, 1.0, 1.0, 1.0, 0.0, 0.0]);
    });
}

#[test]
fn what_runs_is_what_was_proven() {
    Job::threads(3).run(|rank| {
        let calls = AtomicUsize::new(0);
        let fickle = folding(move |me| match calls.fetch_add(1, Ordering::Relaxed) {
            0..3 => backwards(me),
            _ => vec![me.rank; 2],
        });
        let world = rank.join().with_operator(&fickle).unwrap();
        assert_eq!(order_telling_sum(&world), Ok(1.0));
        assert_error(world.with_operator(&fickle), InvalidArgument, &["never takes it"]);
    });
}

#[test]
fn ranks_with_different_schedules_get_a_mismatch() {
    // Each is right by itself, and they send the same messages.
    Job::processes(3).run(|rank| {
        let (parent, order) = (rank.join(), if rank.index == 1 { backwards } else { forwards });
        let world = parent.with_operator(&folding(order)).unwrap();
        let error = assert_error(order_telling_sum(&world), Mismatch, &["operator", "\"folding\""]);
        assert!(error.ranks().contains(&1), "{error}");
        parent.barrier().unwrap();
    });
    // Each waits for the other to send first.
    Job::processes(2).run(|rank| {
        let (parent, hub) = (rank.join(), rank.index);
        let star = Operator::new("star", AllReduce, move |me| {
            let (peer, total) = (me.ahead(1), Output.block(0));
            let add = Round::new().fold(total, shares(me, Input.block(0), 0..2), true);
            Schedule::new(
                1,
                match me.rank == hub {
                    true => [add, Round::new().send(peer, total)],
                    false => {
                        [Round::new().send(peer, Input.block(0)), Round::new().recv(peer, total)]
                    }
                },
            )
        });
        let world = parent.with_operator(&star).unwrap();
        assert_error(world.all_reduce(&mut [1_u8], Sum), Mismatch, &["operator", "\"star\""]);
        parent.barrier().unwrap();
    });
}

#[test]
fn a_wrong_operator_is_refused_with_a_counterexample_and_harms_nothing() {
    let of_rounds = |collective, rounds: fn(Seat) -> Vec<Round>| {
        Operator::new("wrong", collective, move |me| Schedule::new(me.ranks, rounds(me)))
    };
    Job::threads(3).run(move |rank| {
        let world = rank.join();
        let refused = |operator: Operator, words| {
            assert_error(world.with_operator(&operator), InvalidArgument, &["of 3 ranks", words]);
            let forecast = Forecast::of_operator(&Cluster::new(3, 1), &operator, 1, |_| {});
            assert_error(forecast, InvalidArgument, &[words]);
        };
        let hoarding = |_| vec![Round::new().keep(Input.blocks(0..3))];
        refused(of_rounds(AllReduce, hoarding), "rank 0 ends without the input of rank 1");
        refused(of_rounds(AllGather, hoarding), "this rank has no input block 2");
        refused(of_rounds(Broadcast { root: 0 }, hoarding), "which is the caller's input");
        refused(of_rounds(Gather { root: 3 }, hoarding), "the root is 3");
        let straying = |_| vec![Round::new().keep(Input.block(usize::MAX))];
        refused(of_rounds(AllReduce, straying), "does not fit in 3 blocks");
        let sending_first = |me: Seat| {
            let take = Round::new().recv(me.behind(1), Output.block(0));
            vec![Round::new().send(me.ahead(1), Input.block(0)), take]
        };
        refused(
            of_rounds(AllReduce, sending_first),
            "deadlock: rank 0 in round 0 waits for rank 1",
        );
        refused(folding(|me| me.others().chain([me.rank]).collect()), "in different orders");
        refused(shifting(2), "rank 0 never writes output block 1");
        let stranger = Operator::among_neighbours("far", |_| vec![3], |_| Schedule::new(3, []));
        refused(stranger, "rank 0 has 3 as a neighbour");
        world.barrier().unwrap();
    });
}

#[test]
fn names_and_sizes_past_their_limits_are_refused_before_any_schedule_is_made() {
    let named = |name: &str| Operator::new(name, Barrier, |_| unreachable!());
    for name in ["", "two\nlines", &"x".repeat(65)] {
        assert_error(named(name).verify(2), InvalidArgument, &["one line of 1 to 64 bytes"]);
    }
    assert_error(named("x").verify(0), InvalidArgument, &["at least one rank"]);
    assert_error(named("x").verify(1025), Unsupported, &["1024 ranks"]);
}

#[test]
fn strict_mode_takes_only_a_fold_in_rank_order() {
    Job::threads(3).run(|rank| {
        let world = rank.join_with(&Config::new().strict(true));
        assert_error(world.with_operator(&folding(backwards)), InvalidArgument, &["strict mode"]);
        assert_eq!(order_telling_sum(&world.with_operator(&folding(forwards)).unwrap()), Ok(0.0));
    });
}

#[test]
fn data_for_a_rank_that_is_no_neighbour_is_refused() {
    Job::processes(3).run(|rank| {
        let world = rank.join().with_operator(&shifting(1)).unwrap();
        let me = Seat { rank: rank.index, ranks: 3 };
        let exchange = |to: usize, from: usize| {
            let [sent, received] =
                [to, from].map(|it| [0, 1, 2].map(|peer| usize::from(peer == it)));
            let (input, output, mut got) =
                (Blocks::packed(&sent), Blocks::packed(&received), [9_u8]);
            world.all_to_all_v((&[me.rank as u8], &mut got), input, output).map(|()| got[0])
        };
        let (next, previous) = (me.ahead(1), me.behind(1));
        assert_error(exchange(previous, previous), InvalidArgument, &["nothing to rank"]);
        assert_error(exchange(next, next), InvalidArgument, &["nothing from rank"]);
        assert_error(exchange(me.rank, me.rank), InvalidArgument, &["nothing to rank"]);
        assert_eq!(exchange(next, previous), Ok(previous as u8));

        let mut all = [me.rank as u8; 3];
        world.all_to_all(&mut all).unwrap();
        assert_eq!(all, [0, 1, 2]);
    });
}

#[test]
fn a_built_in_algorithm_that_a_user_writes_becomes_the_same_tasks() {
    Job::processes(3).run(|rank| {
        set_variable("HCCL_DEBUG_CONFIG", "alg,task");
        let built_in = rank.join_with(&Config::new().strict(true));
        for world in [built_in.clone(), built_in.with_operator(&folding(forwards)).unwrap()] {
            order_telling_sum(&world).unwrap();
        }
        let log = rank.log();
        let [_, theirs, choice, mine] = log.lines().collect::<Vec<_>>()[..] else {
            panic!("{log}")
        };
        assert!(choice.contains("uses folding: 1 blocks, 1 rounds") && mine == theirs, "{log}");
    });
}

#[test]
fn an_operator_is_simulated_and_drawn_as_a_built_in_is() {
    let (cluster, strict) = (Cluster::new(2, 2), Config::new().strict(true));
    let mine = Forecast::of_operator(&cluster, &folding(forwards), 64, |_| {}).unwrap();
    let theirs = Forecast::new(&cluster, AllReduce, 64, &strict, |_| {}).unwrap();
    let [first, built_in] = [&mine, &theirs].map(|it| it.candidates(|_| {}).remove(0));
    assert_eq!((&first.name[..], first.seconds), ("folding", built_in.seconds));
    assert_eq!(mine.svg().unwrap(), theirs.svg().unwrap().replace("mesh", "folding"));
    assert_eq!(mine.verify(|_| {}), Ok(Evidence::Proof));

    let lone =
        Operator::new("<b>&", Barrier, |_| Schedule::new(1, [Round::new().keep(Input.block(0))]));
    let svg = Forecast::of_operator(&Cluster::new(1, 1), &lone, 0, |_| {}).unwrap().svg().unwrap();
    assert!(svg.contains("Barrier: &lt;b>&amp;, 1 rank"), "{svg}");
}

#[test]
fn past_256_ranks_a_forecast_checks_an_operator_with_hashes() {
    let forecast =
        |claimed| Forecast::of_operator(&Cluster::new(250, 8), &shifting(claimed), 1, |_| {});
    assert_eq!(forecast(1).unwrap().verify(|_| {}), Ok(Evidence::Hashes));
    assert_error(forecast(2), InvalidArgument, &["rank 0 never writes output block 1998"]);
}
