//! The plan for sums that are rounded whenever they cross between servers.
//!
//! Each block has an owner, and a carrier on every other server. A carrier adds up its server's
//! shares and sends them straight to the owner, which sends the total straight back. So no value
//! crosses more than twice, however many servers and super pods there are.

use std::ops::Range;

use crate::algorithms::{Seat, cut_into, shares};
use crate::schedule::Buffer::{Input, Output, Scratch};
use crate::schedule::{Collective, Operand, Round, Schedule, Span};
use crate::topology::Topology;

/// Long data is cut into this many waves of blocks, so that one is on the network while a server
/// works on another.
const WAVES: usize = 4;

/// With shorter blocks, the overlap saves less than the extra messages cost.
const SMALLEST_BLOCK: usize = 32 << 10;

/// A chunk has a piece of every wave, so a call with waves stages up to this much.
const STAGED_BY_WAVES: usize = 128 << 20;

/// How to run a compressed `AllReduce`, `Reduce` or `ReduceScatter`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CompressedPlan {
    collective: Collective,
    waves: usize,
}

impl CompressedPlan {
    /// For a call whose blocks add up to `bytes`, and which may stage `buffer` bytes.
    pub fn new(collective: Collective, topology: &Topology, bytes: usize, buffer: usize) -> Self {
        let has_waves = !collective.has_block_per_rank()
            && bytes >= WAVES * topology.ranks() * SMALLEST_BLOCK
            && buffer >= STAGED_BY_WAVES;
        Self { collective, waves: if has_waves { WAVES } else { 1 } }
    }

    /// The part that `rank` plays. A fold has at most one operand of its own server if it has any
    /// of another, and that is its first and local.
    pub fn schedule(self, topology: &Topology, rank: usize) -> Schedule {
        let Self { collective, waves } = self;
        let me = Part { collective, topology, rank, server: topology.server_of(rank) };
        let width = match collective.has_block_per_rank() {
            true => topology.ranks(),
            false => topology.servers() * topology.server_sizes().start(),
        };
        let all = || (0..waves).map(|wave| wave * width..(wave + 1) * width);
        let mut rounds = Vec::from_iter(all().flat_map(|it| [me.add_up(it.clone()), me.total(it)]));
        match collective {
            Collective::AllReduce => {
                rounds.extend(all().map(|it| me.send_back(it)));
                rounds.extend(all().map(|it| me.spread(it)));
            }
            Collective::Reduce { root } => rounds.extend(all().map(|it| me.gather(it, root))),
            _ => {}
        }
        cut_into(waves * width, rounds)
    }
}

/// One rank's view of the plan.
#[derive(Clone, Copy)]
struct Part<'a> {
    collective: Collective,
    topology: &'a Topology,
    rank: usize,
    server: usize,
}

impl Part<'_> {
    /// Within the server, each block's shares go to its carrier.
    fn add_up(self, blocks: Range<usize>) -> Round {
        let (mut round, mates) = (Round::new(), self.topology.ranks_on(self.server));
        let me = Seat { rank: self.rank, ranks: self.topology.ranks() };
        for block in blocks.filter(|_| mates.len() > 1) {
            match self.carrier(block, self.server) {
                carrier if carrier != self.rank => round.push_send(carrier, Input.block(block)),
                _ => {
                    let shares = shares(me, Input.block(block), mates.iter().copied());
                    round.push_fold(self.partial(block), shares, false);
                }
            }
        }
        round
    }

    /// Between servers, the carriers' sums go to the owner.
    fn total(self, blocks: Range<usize>) -> Round {
        let mut round = Round::new();
        for block in self.carried(blocks) {
            if self.owner(block) != self.rank {
                round.push_send(self.owner(block), self.partial(block));
                continue;
            }
            let own = [Operand::Local(self.partial(block))];
            let operands = own.into_iter().chain(self.other_carriers(block).map(Operand::Peer));
            round.push_fold(self.home(block), operands, true);
        }
        round
    }

    /// Between servers, the totals go back to the carriers.
    fn send_back(self, blocks: Range<usize>) -> Round {
        self.carried(blocks).fold(Round::new(), |round, block| match self.owner(block) {
            owner if owner != self.rank => round.recv(owner, Output.block(block)),
            _ => round.send_each(self.other_carriers(block).map(|to| (to, Output.block(block)))),
        })
    }

    /// Within the server, the carriers hand the totals on.
    fn spread(self, blocks: Range<usize>) -> Round {
        let mates = self.topology.ranks_on(self.server).iter().filter(|&&it| it != self.rank);
        blocks.fold(Round::new(), |round, block| match self.carrier(block, self.server) {
            carrier if carrier != self.rank => round.recv(carrier, Output.block(block)),
            _ => round.send_each(mates.clone().map(|&to| (to, Output.block(block)))),
        })
    }

    /// The totals go to the root.
    fn gather(self, blocks: Range<usize>, root: usize) -> Round {
        blocks.fold(Round::new(), |round, block| match self.owner(block) {
            owner if owner == root => round,
            owner if owner == self.rank => round.send(root, self.home(block)),
            owner if root == self.rank => round.recv(owner, Output.block(block)),
            _ => round,
        })
    }

    /// The owner's server, and its number among the ranks there. Where the cut is free, all servers
    /// own equally many blocks, which loads their links alike.
    fn place(self, block: usize) -> (usize, usize) {
        let (topology, servers) = (self.topology, self.topology.servers());
        match self.collective.has_block_per_rank() {
            true => (topology.server_of(block), topology.lane_of(block)),
            false => (block % servers, block / servers % topology.server_sizes().start()),
        }
    }

    fn owner(self, block: usize) -> usize {
        self.carrier(block, self.place(block).0)
    }

    fn carrier(self, block: usize, server: usize) -> usize {
        let ranks = self.topology.ranks_on(server);
        ranks[self.place(block).1 % ranks.len()]
    }

    /// Those of the next server come first, so that no two servers begin with the same peer.
    fn other_carriers(self, block: usize) -> impl Iterator<Item = usize> {
        let servers = Seat { rank: self.server, ranks: self.topology.servers() };
        servers.others().map(move |server| self.carrier(block, server))
    }

    /// This rank's among `blocks`, in the order of [`other_carriers`](Self::other_carriers).
    fn carried(self, blocks: Range<usize>) -> impl Iterator<Item = usize> {
        let mut own =
            Vec::from_iter(blocks.filter(|&it| self.carrier(it, self.server) == self.rank));
        own.sort_by_key(|&block| self.place(block).0.wrapping_sub(self.server));
        own.into_iter()
    }

    /// Where this rank keeps its server's sum.
    fn partial(self, block: usize) -> Span {
        match self.topology.ranks_on(self.server).len() {
            1 => Input.block(block),
            _ => self.home(block),
        }
    }

    /// This rank's output block, or scratch if it has none.
    fn home(self, block: usize) -> Span {
        let has_output = match self.collective {
            Collective::Reduce { root } => root == self.rank,
            Collective::ReduceScatter => block == self.rank,
            _ => true,
        };
        if has_output { Output.block(block) } else { Scratch.block(block) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedule::Collective::{AllReduce, Reduce, ReduceScatter};
    use crate::verify;

    #[test]
    fn it_is_proven_for_every_layout_of_six_ranks_on_three_servers() {
        for code in 0..3_u32.pow(5) {
            let topology = Topology::new((0..6).map(|rank| (code / 3_u32.pow(rank) % 3, 0)));
            let root = code as usize % 6;
            for collective in [AllReduce, Reduce { root }, ReduceScatter] {
                for bytes in [0, usize::MAX].into_iter().filter(|_| topology.servers() > 1) {
                    let plan = CompressedPlan::new(collective, &topology, bytes, usize::MAX);
                    let proof = verify(collective, 6, |rank| plan.schedule(&topology, rank));
                    assert!(proof.is_ok(), "{plan:?} on {topology:?}: {proof:?}");
                }
            }
        }
    }
}
