//! One rank's part in a proven operator. A user's schedule has no other way to the executor.

use hccl_plan::{Collective, Ensemble, Operand, Proof, Schedule, Span};
use hcomm::wire::hash_of;

use crate::base::error::{Error, Result};

#[derive(Debug)]
pub(crate) struct Part {
    pub name: String,
    pub collective: Collective,
    pub schedule: Schedule,
    /// Of all ranks' schedules as this rank made them, so equal digests mean that the proof is
    /// about what the peers run. Memory is safe without that: each schedule keeps to its own rank's
    /// blocks, and a message of another length is refused.
    pub digest: u64,
    neighbours: Option<Neighbours>,
}

/// By rank, whether the operator carries this rank's block for it, and its block for this rank.
#[derive(Debug)]
struct Neighbours {
    destinations: Vec<bool>,
    sources: Vec<bool>,
}

impl Part {
    /// Why a call runs an operator, in the words of the log.
    pub const REASON: &str = "it is the communicator's own operator";

    pub fn new(
        (name, collective): (&str, Collective),
        (ensemble, proof): (Ensemble, Proof),
        rank: usize,
        strict: bool,
    ) -> Result<Self> {
        if strict && collective.reduces() && !proof.strict {
            return Err(Error::invalid(format!(
                "the operator {name:?} does not reduce in one fold of all ranks in order, \
                 as strict mode promises; use it on a communicator that is not strict"
            )));
        }
        let schedules = ensemble.schedules();
        let neighbours = ensemble.sources().map(|sources_of| Neighbours {
            destinations: sources_of.iter().map(|sources| sources.contains(&rank)).collect(),
            sources: (0..schedules.len()).map(|peer| sources_of[rank].contains(&peer)).collect(),
        });
        let claim = (collective.to_string(), collective.root(), ensemble.sources());
        Ok(Self {
            name: name.into(),
            collective,
            schedule: schedules[rank].clone(),
            digest: hash_of(&(claim, Vec::from_iter(schedules.iter().map(digest)))),
            neighbours,
        })
    }

    /// One among neighbours serves only the calls in which each pair has its own count.
    #[inline]
    pub fn serves(&self, collective: Collective, counts_by_pair: bool) -> bool {
        collective == self.collective && (self.neighbours.is_none() || counts_by_pair)
    }

    /// Refuses data that would be left behind. There is a count for each rank.
    pub fn check_neighbours(&self, sent: &[usize], received: &[usize]) -> Result<()> {
        let Some(Neighbours { destinations, sources }) = &self.neighbours else { return Ok(()) };
        for (way, counts, carried) in [("to", sent, destinations), ("from", received, sources)] {
            if let Some(peer) = (0..counts.len()).find(|&peer| counts[peer] > 0 && !carried[peer]) {
                return Err(Error::invalid(format!(
                    "the operator {:?} carries nothing {way} rank {peer}; make that count 0",
                    self.name
                )));
            }
        }
        Ok(())
    }
}

fn digest(schedule: &Schedule) -> u64 {
    let span = |Span { buffer, first, count, stride }| (buffer as u8, first, count, stride);
    let operand = |operand: &Operand| match *operand {
        Operand::Local(blocks) => (Some(span(blocks)), None),
        Operand::Peer(rank) => (None, Some(rank)),
    };
    let rounds = schedule.rounds.iter().map(|round| {
        let sends = round.sends().map(|send| (send.to, span(send.blocks)));
        let folds = round.folds().map(|fold| {
            (span(fold.into), Vec::from_iter(fold.operands.iter().map(operand)), fold.completes)
        });
        (Vec::from_iter(sends), Vec::from_iter(folds))
    });
    hash_of(&(schedule.blocks, Vec::from_iter(rounds)))
}
