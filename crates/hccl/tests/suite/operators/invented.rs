//! Schedules that nobody would write, but which the verifier accepts. The executor must run all.

use hccl::schedule::Buffer::{self, Input, Output, Scratch};
use hccl::schedule::Collective::{self, *};
use hccl::schedule::Operand::{self, Local, Peer};
use hccl::schedule::{Operator, Round, Schedule, Span};

use crate::harness::Random;

#[derive(Clone)]
enum Step {
    Send(usize, Span),
    Fold(Span, Vec<Operand>, bool),
}

#[derive(Clone)]
struct Draft {
    collective: Collective,
    blocks: usize,
    /// By rank, and then by round.
    steps: Vec<Vec<Vec<Step>>>,
}

/// Starts with one transfer at a time, and keeps each random change that leaves the proof whole.
pub fn invent(random: &mut Random, collective: Collective, ranks: usize) -> Operator {
    let blocks = if collective.has_block_per_rank() { ranks } else { 1 + random.below(5) };
    let mut draft = Draft { collective, blocks, steps: vec![Vec::new(); ranks] };
    random.permutation(blocks).into_iter().for_each(|block| draft.carry(random, block));
    draft.operator().verify(ranks).unwrap();
    for _ in 0..40 * ranks {
        let mut changed = draft.clone();
        changed.change(random);
        if changed.operator().verify(ranks).is_ok() {
            draft = changed;
        }
    }
    draft.operator()
}

impl Draft {
    fn carry(&mut self, random: &mut Random, block: usize) {
        let all = random.permutation(self.steps.len());
        let (givers, takers) = match self.collective {
            AllToAll => return self.swap(block),
            Broadcast { root } => (vec![root], all.into_iter().filter(|&it| it != root).collect()),
            Reduce { root } => (all, vec![root]),
            AllGather => (vec![block], all),
            ReduceScatter => (all, vec![block]),
            Scatter { root } => (vec![root], vec![block]),
            Gather { root } => (vec![block], vec![root]),
            _ => (all.clone(), all),
        };
        let mut parts = Vec::from_iter(givers.into_iter().map(|rank| (rank, Input.block(block))));
        while parts.len() > 1 {
            let taken = parts.split_off(random.below(parts.len() - 1));
            let subtotal = (random.pick(&taken).0, Scratch.block(block));
            self.combine(subtotal, &taken, parts.is_empty());
            parts.insert(random.below(parts.len() + 1), subtotal);
        }
        for taker in takers {
            self.combine((taker, Output.block(block)), &[random.pick(&parts)], false);
            parts.push((taker, Output.block(block)));
        }
    }

    fn swap(&mut self, rank: usize) {
        self.combine((rank, Output.block(rank)), &[(rank, Input.block(rank))], false);
        for (here, there) in (0..rank).flat_map(|peer| [(rank, peer), (peer, rank)]) {
            let take = Step::Fold(Output.block(there), vec![Peer(there)], false);
            self.steps[here].push(vec![Step::Send(there, Input.block(there)), take]);
        }
    }

    fn combine(&mut self, (at, into): (usize, Span), parts: &[(usize, Span)], completes: bool) {
        for &(rank, span) in parts.iter().filter(|part| part.0 != at) {
            self.steps[rank].push(vec![Step::Send(at, span)]);
        }
        let operands =
            parts.iter().map(|&(rank, span)| if rank == at { Local(span) } else { Peer(rank) });
        self.steps[at].push(vec![Step::Fold(into, operands.collect(), completes)]);
    }

    fn change(&mut self, random: &mut Random) {
        const BUFFERS: [Buffer; 3] = [Input, Output, Scratch];
        let [rank, peer] = [(); 2].map(|()| random.below(self.steps.len()));
        let [here, there] = [rank, peer].map(|rank| random.below(self.steps[rank].len() + 1));
        let (first, count, stride) = (random.below(self.blocks), random.below(3), random.below(3));
        let [from, into] =
            [(); 2].map(|()| Span { buffer: random.pick(&BUFFERS), first, count, stride });
        let rounds = &mut self.steps[rank];
        match random.below(5) {
            0 if rank == peer => {
                rounds.insert(here, vec![Step::Fold(into, vec![Local(from)], false)])
            }
            0 | 1 => {
                rounds.insert(here, vec![Step::Send(peer, from)]);
                self.steps[peer].insert(there, vec![Step::Fold(into, vec![Peer(rank)], false)]);
            }
            _ if here + 1 >= rounds.len() => {}
            2 => rounds.swap(here, here + 1),
            _ => {
                let next = rounds.remove(here + 1);
                rounds[here].extend(next);
            }
        }
    }

    fn operator(&self) -> Operator {
        let Self { collective, blocks, steps } = self.clone();
        let add = |round: Round, step: &Step| match step.clone() {
            Step::Send(to, span) => round.send(to, span),
            Step::Fold(into, operands, completes) => round.fold(into, operands, completes),
        };
        Operator::new("invented", collective, move |me| {
            let rounds = steps[me.rank].iter().map(|round| round.iter().fold(Round::new(), add));
            Schedule::new(blocks, rounds)
        })
    }
}
