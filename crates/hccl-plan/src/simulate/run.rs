//! Plays rounds in the order in which they begin.
//!
//! As in the executor, a rank makes a round's sends and then its folds. The round ends when the
//! folds are done and the sends have left the server.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Prediction;
use super::fabric::{Fabric, Reach};
use crate::ensemble::Ensemble;
use crate::links::Links;
use crate::player::{Next, Player, Source};
use crate::schedule::Span;
use crate::topology::Topology;

/// One send on its way.
pub(super) struct Flight {
    pub from: usize,
    pub to: usize,
    pub blocks: Span,
    pub reach: Reach,
    pub sent: f64,
}

#[derive(Clone, Copy)]
struct Arrival {
    time: f64,
    overhead: f64,
}

struct Rank<'a> {
    player: Player<'a, Arrival>,
    pass: usize,
    next_round: usize,
    /// When it has done the work that it has had so far.
    clock: f64,
    sends_gone: f64,
}

pub(super) struct Run<'a> {
    ensemble: &'a Ensemble,
    fabric: Fabric<'a>,
    slice: f64,
    ranks: Vec<Rank<'a>>,
    /// Ranks by when their next rounds begin. Times are never negative, so their bits sort as they do.
    agenda: BinaryHeap<Reverse<(u64, usize)>>,
    sources: Vec<Source<Arrival>>,
}

impl<'a> Run<'a> {
    pub fn new(
        ensemble: &'a Ensemble,
        topology: &'a Topology,
        links: &'a Links,
        slice: f64,
    ) -> Self {
        let idle =
            |_| Rank { player: Player::new(), pass: 0, next_round: 0, clock: 0.0, sends_gone: 0.0 };
        Self {
            ensemble,
            fabric: Fabric::new(topology, links),
            slice,
            ranks: (0..ensemble.ranks).map(idle).collect(),
            agenda: (0..ensemble.ranks).map(|rank| Reverse((0, rank))).collect(),
            sources: Vec::new(),
        }
    }

    pub fn play(
        mut self,
        passes: usize,
        mut on_round: impl FnMut(),
        mut on_send: impl FnMut(Flight),
    ) -> Prediction {
        while let Some(Reverse((_, rank))) = self.agenda.pop() {
            if self.begin_round(rank, passes) {
                on_round();
                self.send_all(rank, &mut on_send);
                self.fold_what_has_come(rank);
            }
        }
        let seconds = self.ranks.iter().map(|rank| rank.clock).fold(0.0, f64::max);
        Prediction { seconds, network_bytes: self.fabric.most_bytes_sent() }
    }

    /// False if the rank has finished.
    fn begin_round(&mut self, rank: usize, passes: usize) -> bool {
        let state = &mut self.ranks[rank];
        while state.pass < passes {
            if let Some(round) = self.ensemble.round(rank, state.next_round) {
                state.player.begin(round);
                state.next_round += 1;
                return true;
            }
            (state.pass, state.next_round) = (state.pass + 1, 0);
        }
        false
    }

    fn send_all(&mut self, from: usize, on_send: &mut impl FnMut(Flight)) {
        let sent = self.ranks[from].clock;
        for index in 0..self.ranks[from].player.round.sends.len() {
            let state = &mut self.ranks[from];
            let send = state.player.round.sends[index];
            let (to, count) = (send.to, send.blocks.count as f64);
            let reach = self.fabric.reach(from, to);
            let link = self.fabric.link(reach);
            let (left, through) =
                self.fabric.carry(from, to, count * self.slice, sent + link.overhead);
            state.clock += count * link.overhead;
            state.sends_gone = state.sends_gone.max(left);
            let arrival =
                Arrival { time: through.max(state.clock) + link.latency, overhead: link.overhead };
            on_send(Flight { from, to, blocks: send.blocks, reach, sent });
            if self.ranks[to].player.deliver(from, send.blocks, arrival) {
                self.fold_what_has_come(to);
            }
        }
    }

    fn fold_what_has_come(&mut self, rank: usize) {
        let state = &mut self.ranks[rank];
        let reading = self.slice / self.fabric.links.memory.bandwidth;
        loop {
            match state.player.next(&mut self.sources) {
                Next::Waiting => return,
                Next::FoldsDone => break,
                Next::Piece { into, .. } => {
                    let (mut per_block, mut last_arrival) = (0.0, 0.0_f64);
                    for source in &self.sources {
                        per_block += reading;
                        if let Source::Sent(letter) = source {
                            per_block += letter.cargo.overhead;
                            last_arrival = last_arrival.max(letter.cargo.time);
                        }
                    }
                    // Over a network, the earlier blocks are folded while the later ones travel.
                    let all_blocks = into.count as f64 * per_block;
                    let streams = |source: &Source<_>| matches!(source, Source::Sent(letter) if self.fabric.reach(letter.from, rank) != Reach::Server);
                    let after_arrival = if into.count > 1 && self.sources.iter().any(streams) {
                        per_block
                    } else {
                        all_blocks
                    };
                    state.clock = (state.clock + all_blocks).max(last_arrival + after_arrival);
                }
            }
        }
        state.clock = state.clock.max(state.sends_gone);
        self.agenda.push(Reverse((state.clock.to_bits(), rank)));
    }
}
