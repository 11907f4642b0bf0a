//! Runs seeded random jobs with faults, and checks that none hangs, gives a wrong result or blames
//! the wrong rank. Each rank is this program again, which makes the same scenario from the seed.

mod faults;
mod judge;
mod rank;
mod report;
mod scenario;
mod steps;
mod supervise;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use clap::Parser;

use scenario::Scenario;

#[derive(Parser)]
#[command(bin_name = "cargo xtask chaos", about)]
struct Arguments {
    /// How many jobs to run
    #[arg(long, default_value_t = 1000)]
    runs: u64,
    /// The first job's seed; the rest count up from it
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many jobs run at once
    #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u64).range(1..))]
    at_once: u64,
    #[arg(long, hide = true, requires = "folder")]
    rank: Option<usize>,
    #[arg(long, hide = true)]
    folder: Option<PathBuf>,
}

#[derive(Default)]
struct Tally {
    passed: u64,
    failed: u64,
    skipped: u64,
    slowest: Option<Duration>,
}

fn main() -> ExitCode {
    let Arguments { runs, seed, at_once, rank, folder } = Arguments::parse();
    if let Some((rank, folder)) = rank.zip(folder) {
        rank::play(&Scenario::new(seed), rank, &folder);
    }
    let (next, (verdicts, inbox)) = (&AtomicU64::new(0), channel());
    let mut tallies = BTreeMap::<_, Tally>::new();
    thread::scope(|scope| {
        for verdicts in vec![verdicts; at_once as usize] {
            scope.spawn(move || {
                let turns = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
                for scenario in
                    turns.take_while(|&run| run < runs).map(|run| Scenario::new(seed + run))
                {
                    let _ = verdicts.send((supervise::run(&scenario), scenario));
                }
            });
        }
        for (done, (verdict, scenario)) in (1..).zip(inbox) {
            let tally = tallies.entry(scenario.fault.name()).or_default();
            match verdict {
                None => tally.skipped += 1,
                Some(Ok(delay)) => {
                    (tally.passed, tally.slowest) = (tally.passed + 1, tally.slowest.max(delay))
                }
                Some(Err(error)) => {
                    tally.failed += 1;
                    eprintln!(
                        "--seed {} --runs 1 failed: {error:#}\n{scenario:?}\n",
                        scenario.seed
                    );
                }
            }
            if done % 100 == 0 {
                eprintln!("{done} of {runs}");
            }
        }
    });
    println!("{:<16}{:>8}{:>8}{:>9}  slowest error", "fault", "passed", "failed", "skipped");
    for (name, Tally { passed, failed, skipped, slowest }) in &tallies {
        let slowest = slowest.map_or("-".into(), |delay| format!("{:.2} s", delay.as_secs_f64()));
        println!("{name:<16}{passed:>8}{failed:>8}{skipped:>9}  {slowest}");
    }
    if tallies.values().any(|tally| tally.failed > 0) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    }
}
