//! Checks jobs too large to prove, by playing their rounds with hashes in place of data.

mod deliveries;
mod rounds;
mod sums;

use deliveries::Deliveries;
use rounds::Rounds;
use sums::Sums;

use super::{Contract, Counterexample, Fault, Site};
use crate::ensemble::{Ensemble, Progress};
use crate::player::Source;
use crate::schedule::{Collective, Send, Span};

/// How many blocks, over all ranks, are followed at once.
const WINDOW_CELLS: usize = 96 << 20;

/// The most blocks of one rank. Each window of them plays every round again.
const MAX_BLOCKS: usize = 1 << 20;

/// Keeps track of what ranks hold.
trait Ledger {
    /// Begins a round, and forgets what the rank's last one sent.
    fn begin(&mut self, rank: usize);
    /// Returns a receipt, which comes back as the cargo of the letter.
    fn send(&mut self, at: Site, send: Send) -> Result<usize, Counterexample>;
    fn fold(
        &mut self,
        at: Site,
        into: Span,
        sources: &[Source<Receipt>],
        completes: bool,
    ) -> Result<(), Counterexample>;
}

#[derive(Clone, Copy)]
struct Receipt {
    round: usize,
    number: usize,
}

/// Checks what [`verify`](super::verify) proves, at any size, with two exceptions: it cannot see the
/// order of a reduction, nor whether the folds of one round are in each other's way. Wrong sums of
/// the right number of inputs pass with a chance of one in 2⁴⁰.
///
/// # Errors
/// The first fault found.
pub fn verify_streaming(ensemble: &Ensemble, progress: Progress<'_>) -> Result<(), Counterexample> {
    verify_in_windows(ensemble, WINDOW_CELLS, progress)
}

/// Data never changes blocks, so the blocks can be followed a window at a time.
pub(crate) fn verify_in_windows(
    ensemble: &Ensemble,
    cells: usize,
    progress: Progress<'_>,
) -> Result<(), Counterexample> {
    let contract = Contract::new(ensemble)?;
    if contract.blocks > MAX_BLOCKS {
        return Err(Fault::TooLarge { ranks: contract.ranks, blocks: contract.blocks }.into());
    }
    if ensemble.collective == Collective::AllToAll {
        let mut deliveries = Deliveries::new(contract);
        Rounds::new(ensemble, contract, true).play(&mut deliveries, progress)?;
        return Ok(deliveries.judge(contract)?);
    }
    let width = (cells / contract.ranks).clamp(1, contract.blocks);
    let mut sums = Sums::new(contract);
    for first in (0..contract.blocks).step_by(width) {
        sums.restart(first..contract.blocks.min(first + width));
        let (before, share) =
            (first as f64 / contract.blocks as f64, width as f64 / contract.blocks as f64);
        Rounds::new(ensemble, contract, first == 0)
            .play(&mut sums, &mut |done| progress((before + done * share).min(1.0)))?;
        sums.judge()?;
    }
    Ok(())
}
