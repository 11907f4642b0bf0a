//! Checks jobs too large to prove, by playing their rounds with hashes in place of data.

mod cells;
mod deliveries;
mod recording;
mod rounds;
mod sums;
#[cfg(test)]
mod tests;
mod window;

use std::thread;

use deliveries::Deliveries;
use rounds::Rounds;
use sums::Sums;
use window::Window;

use super::{Contract, Counterexample, Fault, Site};
use crate::ensemble::{Ensemble, Progress};
use crate::player::Source;
use crate::schedule::{Collective, Span};

/// How many blocks, over all ranks, are followed at once.
const WINDOW_CELLS: usize = 96 << 20;

/// With fewer blocks than this over all ranks, a thread costs more than it saves.
const MIN_SHARED_CELLS: usize = 1 << 20;

/// A recording pays for its time and memory if a transfer stands for this many cells.
const MIN_CELLS_PER_TRANSFER: usize = 8;

/// The most blocks of one rank. Each window of them plays every round again.
const MAX_BLOCKS: usize = 1 << 20;

/// Keeps track of what ranks hold.
trait Ledger {
    /// `number` counts the sends of the round, and comes back in the letter's receipt.
    fn send(&mut self, at: Site, number: usize, blocks: Span) -> Result<(), Counterexample>;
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
/// A large job uses all cores.
///
/// # Errors
/// The first fault found, which is the same with any number of cores.
pub fn verify_streaming(ensemble: &Ensemble, progress: Progress<'_>) -> Result<(), Counterexample> {
    let contract = Contract::new(ensemble)?;
    if is_worth_recording(ensemble, contract) {
        let threads = thread::available_parallelism().map_or(1, usize::from);
        // The recording takes the other half of the memory.
        if recording::passes(ensemble, contract, WINDOW_CELLS / 2, threads, progress) {
            return Ok(());
        }
    }
    verify_in_windows(ensemble, WINDOW_CELLS, progress)
}

fn is_worth_recording(ensemble: &Ensemble, contract: Contract<'_>) -> bool {
    let cells = contract.ranks.saturating_mul(contract.blocks);
    ensemble.collective != Collective::AllToAll
        && contract.blocks <= MAX_BLOCKS
        && cells >= MIN_SHARED_CELLS
        && cells / MIN_CELLS_PER_TRANSFER >= ensemble.size()
}

/// Follows one window of adjacent blocks after another, on this thread.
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
        sums.restart(Window::Adjacent(first..contract.blocks.min(first + width)));
        let (before, share) =
            (first as f64 / contract.blocks as f64, width as f64 / contract.blocks as f64);
        Rounds::new(ensemble, contract, first == 0)
            .play(&mut sums, &mut |done| progress((before + done * share).min(1.0)))?;
        sums.judge()?;
    }
    Ok(())
}
