//! The transfers in the order in which they were played. That order is the same for every window,
//! so the rounds are played once, and then all cores follow windows side by side.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;

use super::rounds::Rounds;
use super::sums::{Sums, Term};
use super::window::Window;
use super::{Ledger, Receipt};
use crate::ensemble::{Ensemble, Progress};
use crate::player::Source;
use crate::schedule::{Buffer, Span};
use crate::verify::{Contract, Counterexample, Fault, Site};

/// Enough windows for each to lie within one lane, on servers of up to this many ranks.
const FEWEST_WINDOWS: usize = 16;

/// About how much of the time goes into playing the rounds.
const PLAYING: f64 = 0.3;

/// A send or a piece of a fold, in few bytes, since every window reads them all.
struct Step {
    rank: u32,
    round: u32,
    buffer: Buffer,
    first: u32,
    count: u32,
    stride: u32,
    /// A send's number in its round, or a fold's number of terms.
    number: u32,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Send,
    Fold,
    LastFold,
}

struct Recording {
    steps: Vec<Step>,
    terms: Vec<Term>,
    /// The most terms to hold. A fold of many operands can come in many pieces.
    room: usize,
}

/// Whether the schedules are right, found by `threads` threads that share about `cells` cells.
/// False also for the rare ones that cannot be recorded.
pub(super) fn passes(
    ensemble: &Ensemble,
    contract: Contract<'_>,
    cells: usize,
    threads: usize,
    progress: Progress<'_>,
) -> bool {
    let mut recording =
        Recording { steps: Vec::new(), terms: Vec::new(), room: 2 * ensemble.size() };
    let rounds = Rounds::new(ensemble, contract, true);
    if rounds.play(&mut recording, &mut |done| progress(done * PLAYING)).is_err() {
        return false;
    }
    let Contract { ranks, blocks, .. } = contract;
    let wanted = (ranks * blocks).div_ceil(cells) * threads;
    let bits = wanted.max(FEWEST_WINDOWS).min(blocks).next_power_of_two().ilog2();
    let windows = blocks.min(1 << bits);
    let (next, has_failed) = (AtomicUsize::new(0), AtomicBool::new(false));
    let work = |progress: Progress<'_>| {
        let mut sums = Sums::new(contract);
        while !has_failed.load(Relaxed)
            && let first = next.fetch_add(1, Relaxed)
            && first < windows
        {
            progress(PLAYING + (1.0 - PLAYING) * first as f64 / windows as f64);
            sums.restart(Window::Spaced { first, bits, blocks });
            has_failed.fetch_or(recording.follow(&mut sums).is_err(), Relaxed);
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads.min(windows) {
            // The others do the work of a thread that cannot start.
            let _ = thread::Builder::new().spawn_scoped(scope, || work(&mut |_| {}));
        }
        work(progress);
    });
    !has_failed.into_inner()
}

impl Recording {
    fn follow(&self, sums: &mut Sums<'_>) -> Result<(), Counterexample> {
        let mut terms_passed = 0;
        for &Step { rank, round, buffer, first, count, stride, number, kind } in &self.steps {
            let [rank, round, first, count, stride, number] =
                [rank, round, first, count, stride, number].map(|it| it as usize);
            terms_passed += if kind == Kind::Send { 0 } else { number };
            let Some(part) = sums.window.clip(Span { buffer, first, count, stride }) else {
                continue;
            };
            let at = Site { rank, round };
            if kind == Kind::Send {
                sums.send_part(at, number, part)?;
            } else {
                let terms = self.terms[terms_passed - number..terms_passed].iter().copied();
                sums.fold_part(at, part, terms, kind == Kind::LastFold)?;
            }
        }
        Ok(sums.judge()?)
    }

    fn push(&mut self, at: Site, span: Span, number: usize, kind: Kind) -> Result<(), Fault> {
        if self.terms.len() > self.room {
            return Err(Fault::TooLong { limit: self.room });
        }
        let [rank, round, first, count, stride, number] =
            [at.rank, at.round, span.first, span.count, span.stride, number].map(|it| it as u32);
        let buffer = span.buffer;
        self.steps.push(Step { rank, round, buffer, first, count, stride, number, kind });
        Ok(())
    }
}

impl Ledger for Recording {
    fn send(&mut self, at: Site, number: usize, blocks: Span) -> Result<(), Counterexample> {
        Ok(self.push(at, blocks, number, Kind::Send)?)
    }

    fn fold(
        &mut self,
        at: Site,
        into: Span,
        sources: &[Source<Receipt>],
        completes: bool,
    ) -> Result<(), Counterexample> {
        self.terms.extend(sources.iter().map(Term::from));
        let kind = if completes { Kind::LastFold } else { Kind::Fold };
        Ok(self.push(at, into, sources.len(), kind)?)
    }
}
