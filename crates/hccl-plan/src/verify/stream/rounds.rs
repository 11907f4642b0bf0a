//! Plays all ranks' rounds on links that hold nothing: a round lasts until its sends are taken.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::{Ledger, Receipt};
use crate::ensemble::{Ensemble, Progress};
use crate::player::{Next, Player, Source};
use crate::round::Transfers;
use crate::verify::{Block, Contract, Counterexample, Fault, Site};

struct Rank {
    player: Player<Receipt>,
    rounds_begun: usize,
    blocks_untaken: usize,
    finished: bool,
}

pub(super) struct Rounds<'a> {
    ensemble: &'a Ensemble,
    contract: Contract<'a>,
    /// Off when the same rounds have been played before.
    checks_form: bool,
    ranks: Vec<Rank>,
    /// Ranks that may be able to go on.
    woken: VecDeque<usize>,
    sources: Vec<Source<Receipt>>,
}

impl<'a> Rounds<'a> {
    pub fn new(ensemble: &'a Ensemble, contract: Contract<'a>, checks_form: bool) -> Self {
        let idle =
            |_| Rank { player: Player::new(), rounds_begun: 0, blocks_untaken: 0, finished: false };
        let ranks = (0..contract.ranks).map(idle).collect();
        Self {
            ensemble,
            contract,
            checks_form,
            ranks,
            woken: (0..contract.ranks).collect(),
            sources: Vec::new(),
        }
    }

    pub fn play(
        mut self,
        ledger: &mut impl Ledger,
        progress: Progress<'_>,
    ) -> Result<(), Counterexample> {
        let (mut played, rounds) = (0_usize, self.ensemble.rounds());
        while let Some(rank) = self.woken.pop_front() {
            while self.finish_round(rank, ledger)? && self.begin_round(rank, ledger)? {
                played += 1;
                if played % 4096 == 0 {
                    progress(played as f64 / rounds as f64);
                }
            }
        }
        match self.ranks.iter().position(|rank| !rank.finished) {
            Some(stuck) => Err(self.blame(stuck).into()),
            None => Ok(()),
        }
    }

    fn site(&self, rank: usize) -> Site {
        Site { rank, round: self.ranks[rank].rounds_begun.saturating_sub(1) }
    }

    /// False if the rank has no more rounds.
    fn begin_round(
        &mut self,
        rank: usize,
        ledger: &mut impl Ledger,
    ) -> Result<bool, Counterexample> {
        let at = Site { rank, round: self.ranks[rank].rounds_begun };
        let Some(round) = self.ensemble.round(rank, at.round) else {
            self.ranks[rank].finished = true;
            return Ok(false);
        };
        self.ranks[rank].player.begin(&round);
        if self.checks_form {
            self.check(at, &self.ranks[rank].player.round)?;
        }
        for (number, send) in round.sends().enumerate() {
            ledger.send(at, number, send.blocks)?;
            let receipt = Receipt { round: at.round, number };
            self.ranks[rank].blocks_untaken += send.blocks.count;
            if self.ranks[send.to].player.deliver(rank, send.blocks, receipt) {
                self.woken.push_back(send.to);
            }
        }
        self.ranks[rank].rounds_begun += 1;
        Ok(true)
    }

    fn check(&self, at: Site, round: &Transfers) -> Result<(), Fault> {
        for send in &round.sends {
            self.contract.check_peer(at, send.to)?;
            self.contract.check_span(at, send.blocks)?;
        }
        for fold in &round.folds {
            self.contract.check_fold(at, fold)?;
            if fold.operands.len() > 1 {
                let mut peers: SmallVec<[_; 16]> =
                    fold.operands.iter().filter_map(|operand| operand.peer()).collect();
                peers.sort_unstable();
                if let Some(pair) = peers.windows(2).find(|pair| pair[0] == pair[1]) {
                    return Err(Fault::RepeatedPeer { at, peer: pair[0] });
                }
            }
        }
        Ok(())
    }

    /// Folds what has come, and tells whether the round is over.
    fn finish_round(
        &mut self,
        rank: usize,
        ledger: &mut impl Ledger,
    ) -> Result<bool, Counterexample> {
        loop {
            let (into, completes) = match self.ranks[rank].player.next(&mut self.sources) {
                Next::Waiting => return Ok(false),
                Next::FoldsDone => return Ok(self.ranks[rank].blocks_untaken == 0),
                Next::Piece { into, completes } => (into, completes),
            };
            let at = self.site(rank);
            for source in &self.sources {
                let (from, blocks) = match *source {
                    Source::Local(blocks) => (at, blocks),
                    Source::Sent(letter) => {
                        let sender = &mut self.ranks[letter.from];
                        sender.blocks_untaken -= into.count;
                        self.woken.extend((sender.blocks_untaken == 0).then_some(letter.from));
                        (Site { rank: letter.from, round: letter.cargo.round }, letter.blocks)
                    }
                };
                // Spans that agree in their first two blocks agree in all.
                for k in (0..into.count.min(2)).filter(|_| self.checks_form) {
                    self.contract.check_move(from, Block::of(blocks, k), at, Block::of(into, k))?;
                }
            }
            ledger.fold(at, into, &self.sources, completes)?;
        }
    }

    /// Follows the waits from a stuck rank, to one that has finished or round a cycle.
    fn blame(&self, mut rank: usize) -> Fault {
        let (mut chain, mut seen) = (Vec::new(), vec![false; self.ranks.len()]);
        while !std::mem::replace(&mut seen[rank], true) {
            let (at, player) = (self.site(rank), &self.ranks[rank].player);
            let untaken = player.round.sends.iter().find_map(|send| {
                let letter = self.ranks[send.to].player.letter_from(rank)?;
                Some((
                    send.to,
                    Fault::NeverTaken { at, block: Block::of(letter.blocks, 0), peer: send.to },
                ))
            });
            let unsent = player.awaited.map(|peer| {
                (peer, Fault::NeverSent { at, block: Block::of(player.unwritten(), 0), peer })
            });
            let Some((peer, fault)) = unsent.or(untaken) else { break };
            if self.ranks[peer].finished {
                return fault;
            }
            chain.push(at);
            rank = peer;
        }
        Fault::Deadlock { cycle: chain.into_iter().skip_while(|at| at.rank != rank).collect() }
    }
}
