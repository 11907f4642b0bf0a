//! One broken schedule for each fault, with the words that its author gets.

use hccl_plan::Buffer::{Input, Output, Scratch};
use hccl_plan::Collective::{self, *};
use hccl_plan::Operand::{Local, Peer};
use hccl_plan::{Algorithm, Policy, Round, Schedule, Span, Topology, Transfers, select, verify};

fn built_in(algorithm: Algorithm, collective: Collective, ranks: usize) -> Vec<Schedule> {
    let policy = Policy::new(false, Some(algorithm));
    let topology = Topology::one_server(ranks);
    let plan = select(collective, &topology, usize::MAX, &policy);
    (0..ranks).map(|rank| plan.schedule(collective, &topology, rank)).collect()
}

fn refusal(collective: Collective, ranks: usize, schedule: impl Fn(usize) -> Schedule) -> String {
    verify(collective, ranks, schedule).unwrap_err().to_string()
}

/// The refusal of a Mesh of two ranks once `spoil` has changed the only round of rank 1.
fn spoiled(collective: Collective, spoil: impl FnOnce(&mut Transfers)) -> String {
    let mut schedules = built_in(Algorithm::Mesh, collective, 2);
    Transfers::edit(&mut schedules[1].rounds[0], spoil);
    refusal(collective, 2, |rank| schedules[rank].clone())
}

fn whole(rounds: impl Into<Vec<Round>>) -> Schedule {
    Schedule::new(1, rounds.into())
}

fn idle(blocks: usize) -> Schedule {
    Schedule::new(blocks, [])
}

#[test]
fn impossible_calls() {
    assert_eq!(refusal(Barrier, 0, idle), "a collective needs at least one rank");
    assert_eq!(refusal(Reduce { root: 2 }, 2, idle), "the root is 2, but there are only 2 ranks");
    assert!(refusal(Barrier, usize::MAX, idle).ends_with("too many to verify"));
    assert!(refusal(AllReduce, 2, |_| idle(usize::MAX)).ends_with("too many to verify"));
}

#[test]
fn wrong_numbers_of_blocks() {
    assert_eq!(
        refusal(AllReduce, 2, |rank| idle(3 + rank)),
        "rank 1 cuts the data into 4 blocks, but must cut it into 3"
    );
    assert!(refusal(AllReduce, 2, |_| idle(0)).ends_with("must cut it into 1"));
    assert!(refusal(Barrier, 2, |_| idle(2)).ends_with("must cut it into 1"));
    assert!(refusal(AllGather, 2, |_| idle(1)).ends_with("must cut it into 2"));
}

#[test]
fn peers_out_of_range() {
    assert_eq!(
        spoiled(AllReduce, |round| round.sends[0].to = 1),
        "rank 1 in round 0: 1 is not the number of another rank"
    );
    assert_eq!(
        spoiled(AllReduce, |round| round.folds[0].operands[0] = Peer(2)),
        "rank 1 in round 0: 2 is not the number of another rank"
    );
}

#[test]
fn spans_out_of_range() {
    let huge = usize::MAX;
    for (first, count, stride) in [(2, 1, 1), (1, 2, 1), (1, 2, huge), (0, huge, 0), (huge, 2, 1)] {
        let span = Span { buffer: Input, first, count, stride };
        let message = spoiled(ReduceScatter, |round| round.sends[0].blocks = span);
        assert!(message.ends_with("does not fit in 2 blocks"), "{message}");
    }
}

#[test]
fn absent_blocks() {
    assert_eq!(
        spoiled(AllGather, |round| round.sends[0].blocks = Input.block(0)),
        "rank 1 in round 0: this rank has no input block 0 in this collective"
    );
    let write = |collective, into| {
        spoiled(collective, |r| r.folds.extend(Round::new().recv(0, into).folds()))
    };
    assert!(write(Reduce { root: 0 }, Output.block(0)).contains("has no output block 0"));
    assert!(write(ReduceScatter, Output.block(0)).contains("has no output block 0"));
    assert!(write(AllToAll, Scratch.block(0)).contains("has no scratch block 0"));
}

#[test]
fn written_input() {
    assert_eq!(
        spoiled(AllReduce, |round| round.folds[0].into = Input.block(0)),
        "rank 1 in round 0: writes input block 0, which is the caller's input"
    );
    assert_eq!(
        spoiled(Broadcast { root: 1 }, |r| r
            .folds
            .extend(Round::new().recv(0, Output.block(0)).folds())),
        "rank 1 in round 0: writes output block 0, which is the caller's input"
    );
}

#[test]
fn malformed_folds() {
    assert_eq!(
        spoiled(AllReduce, |round| round.folds[0].operands.clear()),
        "rank 1 in round 0: a fold has no operands"
    );
    assert_eq!(
        spoiled(ReduceScatter, |round| round.folds[0].operands[1] = Local(Input.blocks(0..2))),
        "rank 1 in round 0: an operand has 2 blocks, but its fold writes 1"
    );
    assert_eq!(
        spoiled(AllReduce, |round| round.folds[0].operands.push(Peer(0))),
        "rank 1 in round 0: a fold needs two blocks from rank 0 at once, but they come one by one"
    );
}

#[test]
fn unmatched_messages() {
    assert_eq!(
        spoiled(AllReduce, |round| round.sends.clear()),
        "rank 0 in round 0: waits for output block 0 from rank 1, which sends nothing more"
    );
    assert_eq!(
        spoiled(AllReduce, |round| round.folds.clear()),
        "rank 0 in round 0: sends input block 0 to rank 1, which never takes it"
    );
}

#[test]
fn data_that_changes_blocks() {
    let expected = "rank 0 in round 0: output block 0 gets input block 1 of rank 1 in round 0, \
                    whose length may differ";
    assert_eq!(spoiled(ReduceScatter, |round| round.sends[0].blocks = Input.block(1)), expected);
    let local = spoiled(ReduceScatter, |round| round.folds[0].operands[1] = Local(Input.block(0)));
    assert!(local.contains("output block 1 gets input block 0"));
    let stray = spoiled(AllToAll, |round| round.sends[0].blocks = Input.block(1));
    assert!(stray.contains("output block 1 gets input block 1 of rank 1"));
}

#[test]
fn a_ring_that_sends_before_it_receives_deadlocks() {
    let schedule = |rank| {
        let send = Round::new().send((rank + 1) % 3, Input.block(0));
        whole([send, Round::new().recv((rank + 2) % 3, Output.block(0))])
    };
    assert_eq!(
        refusal(AllReduce, 3, schedule),
        "deadlock: rank 0 in round 0 waits for rank 1; rank 1 in round 0 waits for rank 2; \
         rank 2 in round 0 waits for rank 0"
    );
}

#[test]
fn a_fold_takes_nothing_until_it_has_every_operand() {
    let (input, spare) = (Input.block(0), Scratch.block(0));
    let schedule = |rank| match rank {
        0 => whole([Round::new().fold(Output.block(0), [Local(input), Peer(1), Peer(2)], true)]),
        1 => whole([Round::new().send(0, input), Round::new().send(2, input)]),
        _ => whole([Round::new().recv(1, spare), Round::new().send(0, input)]),
    };
    assert_eq!(
        refusal(Reduce { root: 0 }, 3, schedule),
        "deadlock: rank 0 in round 0 waits for rank 2; rank 2 in round 0 waits for rank 1; \
         rank 1 in round 0 waits for rank 0"
    );
}

#[test]
fn a_message_cannot_overtake_another() {
    // All would finish if rank 1's second block could pass its first, whose fold waits for rank 3.
    let (input, spare) = (Input.block(0), Scratch.block(0));
    let schedule = |rank| match rank {
        0 => {
            let first = Round::new().reduce(Output.block(0), [Peer(1), Peer(3)]);
            whole([first.reduce(spare, [Peer(1), Peer(2)])])
        }
        1 => whole([Round::new().send(0, input).send(0, input)]),
        2 => whole([Round::new().send(0, input), Round::new().send(3, input)]),
        _ => whole([Round::new().recv(2, spare), Round::new().send(0, input)]),
    };
    assert!(refusal(Reduce { root: 0 }, 4, schedule).starts_with("deadlock"));
}

#[test]
fn undefined_reads() {
    assert_eq!(
        spoiled(AllReduce, |round| round.sends[0].blocks = Scratch.block(0)),
        "rank 1 in round 0: reads scratch block 0 before it is written"
    );
    assert_eq!(
        spoiled(AllReduce, |round| round.sends[0].blocks = Output.block(0)),
        "rank 1 in round 0: reads output block 0 before it is written"
    );
}

#[test]
fn folds_that_share_a_block() {
    let also_copy = |into| {
        spoiled(AllReduce, |r| r.folds.extend(Round::new().copy(Input.block(0), into).folds()))
    };
    assert_eq!(
        also_copy(Output.block(0)),
        "rank 1 in round 0: one fold writes output block 0 while another uses it"
    );
    assert_eq!(
        also_copy(Scratch.block(0)),
        "in place, rank 1 in round 0: one fold writes input block 0 while another uses it"
    );
}

#[test]
fn shares_counted_twice_or_lost() {
    assert_eq!(
        spoiled(AllReduce, |round| round.folds[0].operands.push(Local(Input.block(0)))),
        "rank 1 in round 0: output block 0 gets the input of rank 1 twice"
    );
    assert_eq!(
        spoiled(AllReduce, |r| r.folds = Round::new().recv(0, Output.block(0)).folds().collect()),
        "rank 1 ends without the input of rank 1 in output block 0"
    );
    assert_eq!(
        spoiled(AllReduce, |round| round.folds[0].into = Scratch.block(0)),
        "rank 1 never writes output block 0"
    );
}

#[test]
fn misplaced_completion() {
    assert_eq!(
        spoiled(AllReduce, |round| round.folds[0].completes = false),
        "rank 1 in round 0: the fold into output block 0 must have `completes` set to true"
    );
    assert!(spoiled(AllGather, |round| round.folds[1].completes = true).ends_with("to false"));
}

#[test]
fn ranks_that_round_differently() {
    assert_eq!(
        spoiled(AllReduce, |round| round.folds[0].operands.reverse()),
        "ranks 0 and 1 reduce output block 0 in different orders, so their bits may differ"
    );
}

#[test]
fn a_shifting_all_to_all_overwrites_what_it_has_yet_to_send() {
    let schedule = |rank: usize| {
        let shift = |hops| {
            let (to, from) = ((rank + hops) % 3, (rank + 3 - hops) % 3);
            Round::new().send(to, Input.block(to)).recv(from, Output.block(from))
        };
        let own = Round::new().copy(Input.block(rank), Output.block(rank));
        Schedule::new(3, [own, shift(1), shift(2)])
    };
    assert_eq!(
        refusal(AllToAll, 3, schedule),
        "in place, rank 0 in round 2: reads input block 2 after its output is written"
    );
}

/// The sum is right if both ranks are in place, and if neither is.
#[test]
fn reads_of_overwritten_inputs_that_cancel_out() {
    let (input, output) = (Input.block(0), Output.block(0));
    let schedule = |rank: usize| {
        let swap = Round::new().send(1 - rank, input).recv(1 - rank, output);
        let add = match rank {
            0 => Round::new().fold(output, [Local(input), Peer(1)], true),
            _ => Round::new().send(0, input),
        };
        whole([swap, add])
    };
    let refusal = refusal(AllReduce, 2, |rank| {
        let share = [Round::new().send(1, output), Round::new().recv(0, output)];
        whole([schedule(rank).rounds, vec![share[rank].clone()]].concat())
    });
    assert!(refusal.ends_with("reads input block 0 after its output is written"), "{refusal}");
}

#[test]
fn more_transfers_than_can_be_numbered_or_unrolled() {
    let repeated = |times| {
        let round = Round::new().send_each(vec![(1, Input.blocks(0..1 << 10)); times]);
        refusal(AllReduce, 2, |_| Schedule::new(1 << 10, [round.clone()]))
    };
    assert_eq!(
        repeated(257),
        "rank 0 in round 0: sends rank 1 more than the 262144 blocks that one call can number"
    );
    assert!(repeated(1 << 14).ends_with("rounds and transfers, too many to verify"));
}

#[test]
fn nested_folds_are_right_but_not_strict() {
    for algorithm in [Algorithm::Ring, Algorithm::Rhd] {
        let schedules = built_in(algorithm, AllReduce, 4);
        assert!(!verify(AllReduce, 4, |rank| schedules[rank].clone()).unwrap().strict);
    }
}

#[test]
fn no_round_of_a_built_in_can_be_dropped() {
    let rooted =
        [Broadcast { root: 1 }, Reduce { root: 1 }, Scatter { root: 1 }, Gather { root: 1 }];
    for collective in
        [AllReduce, AllGather, ReduceScatter, AllToAll, Barrier].into_iter().chain(rooted)
    {
        for &algorithm in Algorithm::ALL {
            let schedules = built_in(algorithm, collective, 6);
            for (rank, schedule) in schedules.iter().enumerate() {
                for round in 0..schedule.rounds.len() {
                    let mut broken = schedules.clone();
                    drop(broken[rank].rounds.remove(round));
                    let verdict = verify(collective, 6, |rank| broken[rank].clone());
                    assert!(
                        verdict.is_err(),
                        "{algorithm} {collective:?}, rank {rank}, round {round}"
                    );
                }
            }
        }
    }
}
