//! The streaming verifier against the prover, on schedules damaged in every small way.

use hccl_plan::Buffer::{Input, Output, Scratch};
use hccl_plan::Collective::{self, *};
use hccl_plan::{
    Algorithm, Counterexample, Ensemble, Fault, Operand, Policy, Round, Schedule, Topology,
    Transfers, select, verify, verify_streaming,
};

fn schedules(algorithm: Algorithm, collective: Collective, topology: &Topology) -> Vec<Schedule> {
    let plan = select(collective, topology, 1 << 30, &Policy::new(false, Some(algorithm)));
    (0..topology.ranks()).map(|rank| plan.schedule(collective, topology, rank)).collect()
}

fn stream(collective: Collective, schedules: Vec<Schedule>) -> Result<(), Counterexample> {
    verify_streaming(&Ensemble::new(collective, schedules), &mut |_| {})
}

/// Each changes a round's first send or fold, if it has one.
const DAMAGE: &[fn(&mut Transfers)] = &[
    |round| round.sends.clear(),
    |round| round.folds.clear(),
    |round| round.sends.extend(round.sends.first().copied()),
    |round| round.sends.iter_mut().take(1).for_each(|send| send.to += 1),
    |round| round.sends.iter_mut().take(1).for_each(|send| send.blocks.first += 1),
    |round| round.sends.iter_mut().take(1).for_each(|send| send.blocks.stride += 1),
    |round| round.sends.iter_mut().take(1).for_each(|send| send.blocks.count -= 1),
    |round| round.sends.iter_mut().take(1).for_each(|send| send.blocks.buffer = Input),
    |round| round.sends.iter_mut().take(1).for_each(|send| send.blocks.buffer = Scratch),
    |round| round.folds.iter_mut().take(1).for_each(|fold| fold.completes ^= true),
    |round| round.folds.iter_mut().take(1).for_each(|fold| fold.into.buffer = Output),
    |round| round.folds.iter_mut().take(1).for_each(|fold| fold.into.buffer = Scratch),
    |round| round.folds.iter_mut().take(1).for_each(|fold| fold.operands.push(fold.operands[0])),
    |round| {
        round
            .folds
            .iter_mut()
            .take(1)
            .for_each(|fold| fold.operands.retain(|operand| matches!(operand, Operand::Peer(_))))
    },
];

#[test]
fn it_refuses_what_the_prover_refuses() {
    let (topology, root) = (Topology::uniform(3, 2), 3);
    let rooted = [Broadcast { root }, Reduce { root }, Scatter { root }, Gather { root }];
    let mut refused = 0;
    for collective in [AllReduce, AllGather, ReduceScatter, AllToAll].into_iter().chain(rooted) {
        for &algorithm in Algorithm::ALL {
            let sound = schedules(algorithm, collective, &topology);
            let sites = (0..6)
                .flat_map(|rank| (0..sound[rank].rounds.len()).map(move |round| (rank, round)));
            for (rank, round) in sites {
                for (index, damage) in DAMAGE.iter().enumerate() {
                    let mut damaged = sound.clone();
                    Transfers::edit(&mut damaged[rank].rounds[round], damage);
                    let proof = verify(collective, 6, |rank| damaged[rank].clone());
                    let streamed = stream(collective, damaged);
                    assert_eq!(
                        proof.is_ok(),
                        streamed.is_ok(),
                        "{algorithm}, {collective:?}, rank {rank}, round {round}, damage {index}: {proof:?}, {streamed:?}"
                    );
                    refused += usize::from(streamed.is_err());
                }
            }
        }
    }
    assert!(refused > 5000, "{refused}");
}

#[test]
fn it_finds_a_deadlock_that_buffers_would_hide() {
    let part = |rank: usize| {
        let give = Round::new()
            .send(1 - rank, Input.block(rank))
            .copy(Input.block(rank), Output.block(rank));
        Schedule::new(2, [give, Round::new().recv(1 - rank, Output.block(1 - rank))])
    };
    assert_eq!(
        stream(AllGather, vec![part(0), part(1)]).unwrap_err().to_string(),
        "deadlock: rank 0 in round 0 waits for rank 1; rank 1 in round 0 waits for rank 0"
    );
}

#[test]
fn it_tells_a_repeated_input_from_the_missing_one() {
    let twice = [Operand::Local(Input.block(0)); 2];
    let part = Schedule::new(1, [Round::new().fold(Output.block(0), twice, true)]);
    let fault = stream(AllReduce, vec![part; 2]).unwrap_err().fault;
    assert!(matches!(fault, Fault::WrongSum { rank: 0, .. }), "{fault}");
}

#[test]
fn it_finds_one_stale_send_among_two_thousand_ranks() {
    let mut parts = schedules(Algorithm::Nhr, AllReduce, &Topology::uniform(250, 8));
    assert_eq!(stream(AllReduce, parts.clone()), Ok(()));
    Transfers::edit(parts[1234].rounds.last_mut().unwrap(), |it| it.sends[3].blocks.buffer = Input);
    let counterexample = stream(AllReduce, parts).unwrap_err();
    assert!(counterexample.to_string().contains("rank 1234"), "{counterexample}");
}
