//! A recording, followed by several threads, against one window on one thread.

use super::*;
use crate::Buffer::{Input, Output, Scratch};
use crate::Collective::*;
use crate::{Algorithm, Policy, Topology, Transfers, select};

/// Each leaves the rounds well formed, or may, so that only the sums show it.
const DAMAGE: &[fn(&mut Transfers)] = &[
    |_| {},
    |round| round.sends.iter_mut().take(1).for_each(|send| send.blocks.buffer = Input),
    |round| round.sends.iter_mut().take(1).for_each(|send| send.blocks.buffer = Output),
    |round| round.sends.iter_mut().take(1).for_each(|send| send.blocks.stride = 0),
    |round| round.folds.iter_mut().take(1).for_each(|fold| fold.completes ^= true),
    |round| round.folds.iter_mut().take(1).for_each(|fold| fold.into.buffer = Scratch),
    |round| round.folds.iter_mut().for_each(|fold| fold.operands.retain(|it| it.peer().is_some())),
];

fn ensemble(collective: Collective, topology: &Topology, algorithm: Algorithm) -> Ensemble {
    let plan = select(collective, topology, 1 << 30, &Policy::new(false, Some(algorithm)));
    Ensemble::of_plan(plan, collective, topology, &mut |_| {}).unwrap()
}

#[test]
fn a_recording_passes_exactly_the_schedules_that_are_right() {
    let (root, mut verdicts) = (3, [0, 0]);
    let rooted = [Broadcast { root }, Reduce { root }, Scatter { root }, Gather { root }];
    for collective in [AllReduce, AllGather, ReduceScatter].into_iter().chain(rooted) {
        for topology in [Topology::uniform(13, 3), Topology::uniform(9, 4)] {
            let sound = ensemble(collective, &topology, Algorithm::Nb).schedules().into_owned();
            let sites = [3, 35].map(|rank| (0..sound[rank].rounds.len()).map(move |it| (rank, it)));
            for (rank, round) in sites.into_iter().flatten() {
                for (index, damage) in DAMAGE.iter().enumerate() {
                    let mut damaged = sound.clone();
                    Transfers::edit(&mut damaged[rank].rounds[round], damage);
                    let all = Ensemble::new(collective, damaged);
                    let (contract, threads) = (Contract::new(&all).unwrap(), 1 + index % 3);
                    let passes = recording::passes(&all, contract, 1 << 20, threads, &mut |_| {});
                    let verdict = verify_in_windows(&all, 1 << 20, &mut |_| {});
                    let case = format!("{collective}, {topology}, {rank}, {round}, {index}");
                    assert_eq!(passes, verdict.is_ok(), "{case}: {verdict:?}");
                    verdicts[usize::from(passes)] += 1;
                }
            }
        }
    }
    assert!(verdicts.iter().all(|&count| count > 200), "{verdicts:?}");
}

#[test]
fn a_span_that_repeats_one_block_is_refused() {
    let gather = ensemble(AllGather, &Topology::uniform(8, 1), Algorithm::Nhr);
    let mut schedules = gather.schedules().into_owned();
    for round in schedules.iter_mut().flat_map(|schedule| &mut schedule.rounds) {
        Transfers::edit(round, |round| round.sends.iter_mut().for_each(|it| it.blocks.stride = 0));
    }
    let verdict = verify_in_windows(&Ensemble::new(AllGather, schedules), 1 << 20, &mut |_| {});
    assert!(verdict.unwrap_err().to_string().contains("repeats one block"));
}

#[test]
fn only_large_jobs_with_long_spans_are_shared_among_threads() {
    let is_shared = |servers, algorithm| {
        let all = ensemble(AllGather, &Topology::uniform(servers, 8), algorithm);
        is_worth_recording(&all, Contract::new(&all).unwrap())
    };
    assert!(is_shared(128, Algorithm::Nhr));
    assert!(!is_shared(127, Algorithm::Nhr) && !is_shared(128, Algorithm::Ring));
}
