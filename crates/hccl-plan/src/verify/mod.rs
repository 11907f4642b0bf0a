//! Proves a collective's schedules right by running all ranks on symbols.
//!
//! The schedules are unrolled into events of one block each. An order in which every event follows
//! those it waits for shows that nothing deadlocks. Replaying that order, with expressions in place
//! of numbers, shows what each output holds.

mod contract;
mod counterexample;
mod expression;
mod order;
mod replay;
mod stream;
mod unroll;

use contract::{Contract, check_length, check_size};
pub use counterexample::{Block, Counterexample, Fault, Site};
#[cfg(test)]
pub(crate) use stream::verify_in_windows;
pub use stream::verify_streaming;

use crate::ensemble::Ensemble;
use crate::schedule::{Collective, Schedule};

/// Evidence that schedules achieve their collective, in place and out of place.
#[non_exhaustive]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Proof {
    /// Whether every reduction is a single fold of all inputs in rank order. True if there is none.
    pub strict: bool,
}

/// As [`prove`], for `ranks` ranks that each run `schedule_of(rank)`.
pub fn verify(
    collective: Collective,
    ranks: usize,
    schedule_of: impl Fn(usize) -> Schedule,
) -> Result<Proof, Counterexample> {
    Contract::check_call(collective, ranks)?;
    check_size(ranks, ranks)?;
    prove(&Ensemble::new(collective, (0..ranks).map(schedule_of).collect()))
}

/// Checks that all ranks' schedules together achieve their collective. The executor runs no schedule
/// of a user's without a proof, and its `unsafe` code rests on what that means.
///
/// A proof means that:
/// - every output block holds each input it should exactly once, in the same bits on all ranks;
/// - only blocks that exist are touched, none is read while undefined, and no input is written;
/// - no input is read after its output has changed, so each rank may be in place or not;
/// - data stays in blocks of its own length, and the folds of a round keep out of each other's way;
/// - exactly the folds that finish a reduction are marked `completes`;
/// - a fold names no peer twice, and the executor can number the messages of every pair;
/// - every block sent is taken, and nothing deadlocks even if links hold no data at all.
///
/// # Errors
/// The first fault found. All ranks' blocks are held at once, so more than about a million of them
/// (1,024 ranks) are refused as [`Fault::TooLarge`].
pub fn prove(ensemble: &Ensemble) -> Result<Proof, Counterexample> {
    let contract = Contract::new(ensemble)?;
    check_size(contract.ranks, contract.ranks.max(contract.blocks))?;
    let schedules = ensemble.schedules();
    check_length(&schedules)?;
    let events = unroll::unroll(contract, &schedules)?;
    let order = order::order(&events)?;
    let replay = |in_place| {
        replay::replay(contract, &events, &order, in_place)
            .map_err(|fault| Counterexample { fault, in_place })
    };
    if !matches!(ensemble.collective, Collective::Broadcast { .. }) {
        replay(false)?;
    }
    replay(true)
}
