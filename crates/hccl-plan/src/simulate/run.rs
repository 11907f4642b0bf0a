//! Plays rounds in the order in which they begin.
//!
//! As in the executor, a rank makes a round's sends and then its folds. The round ends when the
//! folds are done and the sends have left the server.
//!
//! A round's sends to different servers leave in random order. Each has its own socket, and the
//! kernel serves those as their windows allow. So however a schedule staggers them, some receivers
//! get two senders at once while others get none, and the round waits for the longest queue.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Prediction;
use super::fabric::{Fabric, Flight, Reach};
use crate::dice;
use crate::ensemble::Ensemble;
use crate::links::{LinkModel, Links};
use crate::player::{Next, Player, Source};
use crate::schedule::Send;
use crate::topology::Topology;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Departure { server: u32 },
    Round { rank: u32 },
}

#[derive(Clone, Copy)]
struct Arrival {
    time: f64,
    overhead: f64,
}

struct Rank {
    player: Player<Arrival>,
    chunk: usize,
    next_round: usize,
    /// When it has done the work that it has had so far.
    clock: f64,
    sends_gone: f64,
}

pub(super) struct Run<'a> {
    ensemble: &'a Ensemble,
    fabric: Fabric<'a>,
    ranks: Vec<Rank>,
    /// Events by their times. Those are never negative, so their bits sort as they do.
    agenda: BinaryHeap<Reverse<(u64, Event)>>,
    sources: Vec<Source<Arrival>>,
}

impl<'a> Run<'a> {
    pub fn new(
        ensemble: &'a Ensemble,
        topology: &'a Topology,
        links: &'a Links,
        piece: f64,
    ) -> Self {
        let idle = |_| Rank {
            player: Player::new(),
            chunk: 0,
            next_round: 0,
            clock: 0.0,
            sends_gone: 0.0,
        };
        Self {
            ensemble,
            fabric: Fabric::new(topology, links, piece),
            ranks: (0..ensemble.ranks).map(idle).collect(),
            agenda: (0..ensemble.ranks as u32)
                .map(|rank| Reverse((0, Event::Round { rank })))
                .collect(),
            sources: Vec::new(),
        }
    }

    pub fn play(
        mut self,
        chunks: usize,
        mut on_round: impl FnMut(),
        mut on_send: impl FnMut(Flight),
    ) -> Prediction {
        while let Some(Reverse((time, event))) = self.agenda.pop() {
            match event {
                Event::Departure { server } => {
                    let departure = self.fabric.depart(server as usize, f64::from_bits(time));
                    departure.into_iter().for_each(|(flight, through)| self.land(flight, through));
                }
                Event::Round { rank } if self.begin_round(rank as usize, chunks) => {
                    on_round();
                    self.send_all(rank as usize, &mut on_send);
                    self.fold_what_has_come(rank as usize);
                }
                Event::Round { .. } => {}
            }
        }
        let seconds = self.ranks.iter().map(|rank| rank.clock).fold(0.0, f64::max);
        Prediction { seconds, network_bytes: self.fabric.most_bytes_sent() }
    }

    /// False if the rank has finished.
    fn begin_round(&mut self, rank: usize, chunks: usize) -> bool {
        let state = &mut self.ranks[rank];
        while state.chunk < chunks {
            if let Some(round) = self.ensemble.round(rank, state.next_round) {
                state.player.begin(&round);
                state.next_round += 1;
                return true;
            }
            (state.chunk, state.next_round) = (state.chunk + 1, 0);
        }
        false
    }

    fn send_all(&mut self, from: usize, on_send: &mut impl FnMut(Flight)) {
        let Rank { player, chunk, next_round, clock: sent, .. } = &mut self.ranks[from];
        let (mut sends, sent) = (std::mem::take(&mut player.round.sends), *sent);
        let seed = dice::roll((from << 40 ^ *chunk << 20 ^ *next_round) as u64);
        // A stable sort, which keeps each peer's blocks in order.
        sends.sort_by_key(|send| match self.fabric.reach(from, send.to) {
            Reach::Server | Reach::Domains => 0,
            _ => dice::roll(seed ^ send.to as u64),
        });
        for &Send { to, blocks } in &sends {
            let (state, reach) = (&mut self.ranks[from], self.fabric.reach(from, to));
            state.clock += blocks.count as f64 * self.fabric.link(reach).overhead;
            let flight = Flight { from, to, blocks, reach, sent, handed_over: state.clock };
            on_send(flight);
            if reach.is_local() {
                let through = self.fabric.hand_over(flight);
                self.land(flight, through);
                continue;
            }
            let (server, start, left) = self.fabric.queue(flight);
            state.sends_gone = state.sends_gone.max(left);
            self.agenda
                .push(Reverse((start.to_bits(), Event::Departure { server: server as u32 })));
        }
        self.ranks[from].player.round.sends = sends;
    }

    fn land(&mut self, Flight { from, to, blocks, reach, handed_over, .. }: Flight, through: f64) {
        let LinkModel { latency, overhead, .. } = self.fabric.link(reach);
        let arrival = Arrival { time: through.max(handed_over) + latency, overhead };
        if self.ranks[to].player.deliver(from, blocks, arrival) {
            self.fold_what_has_come(to);
        }
    }

    fn fold_what_has_come(&mut self, rank: usize) {
        let state = &mut self.ranks[rank];
        let reading = self.fabric.piece / self.fabric.links.memory.bandwidth;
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
                    // Over a link, the earlier blocks are folded while the later ones travel.
                    let all_blocks = into.count as f64 * per_block;
                    let streams = |source: &Source<Arrival>| match source {
                        Source::Sent(sent) => self.fabric.reach(sent.from, rank) != Reach::Server,
                        Source::Local(_) => false,
                    };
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
        self.agenda.push(Reverse((state.clock.to_bits(), Event::Round { rank: rank as u32 })));
    }
}
