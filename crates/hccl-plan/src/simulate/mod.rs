//! Predicts a call's time by playing every rank's schedule on a model of the links.

mod drawing;
mod fabric;
mod run;

pub use drawing::draw;
use run::Run;

use crate::chunking::Chunking;
use crate::ensemble::{Ensemble, Progress};
use crate::links::Links;
use crate::topology::Topology;

/// How much to play before extrapolating, in the units of [`Ensemble::size`].
const BUDGET: usize = 6 << 20;

/// By then, chunks follow one another at a steady pace.
const WARM_PASSES: usize = 32;

/// The same for the rounds of an all-to-all.
const WARM_ROUNDS: usize = 1024;

/// What a simulation finds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prediction {
    /// From the common start to the last rank's end.
    pub seconds: f64,
    /// The most that any server sends to the network.
    pub network_bytes: f64,
}

/// Simulates a call whose blocks add up to `bytes`, cut into chunks as the executor does. Of a long
/// call only the first chunks or rounds are played, and the rest are taken to keep their pace.
///
/// # Panics
/// If the schedules name ranks that the topology lacks.
pub fn simulate(
    ensemble: &Ensemble,
    topology: &Topology,
    bytes: usize,
    links: &Links,
    progress: Progress<'_>,
) -> Prediction {
    if let Some(opening) = ensemble.opening(WARM_ROUNDS) {
        let Prediction { seconds, network_bytes } =
            simulate(&opening, topology, bytes, links, progress);
        let times = ensemble.rounds() as f64 / opening.rounds() as f64;
        return Prediction { seconds: seconds * times, network_bytes: network_bytes * times };
    }
    let Chunking { chunks, piece } =
        Chunking::new(ensemble.collective, ensemble.ranks, ensemble.blocks(0), bytes);
    let warm = (BUDGET / (3 * ensemble.size().max(1))).min(WARM_PASSES);
    let runs = match warm {
        0 => [0, 1],
        _ if chunks <= 3 * warm => [0, chunks],
        _ => [warm, 2 * warm],
    };
    let (mut played, rounds) = (0, (runs[0] + runs[1]) * ensemble.rounds());
    let [short, long] = runs.map(|chunks| {
        let on_round = || {
            played += 1;
            if played % 4096 == 0 {
                progress(played as f64 / rounds as f64);
            }
        };
        Run::new(ensemble, topology, links, piece).play(chunks, on_round, |_| {})
    });
    let further = (chunks - runs[1]) as f64 / (runs[1] - runs[0]) as f64;
    Prediction {
        seconds: long.seconds + further * (long.seconds - short.seconds),
        network_bytes: long.network_bytes + further * (long.network_bytes - short.network_bytes),
    }
}
