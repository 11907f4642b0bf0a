//! Runs seeded random jobs with faults, and checks that none hangs, gives a wrong result or blames
//! the wrong rank. Each rank is this program again, which makes the same scenario from the seed.

mod churn;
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

use churn::Churn;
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
    /// Run only those of the jobs whose fault's name starts with this
    #[arg(long, value_name = "NAME", default_value = "")]
    only: String,
    #[arg(long, hide = true)]
    cut: Option<u64>,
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

/// The name of the job's fault and its verdict, unless that name does not start with `only`.
fn run(seed: u64, only: &str) -> Option<(String, Option<anyhow::Result<Option<Duration>>>)> {
    let (churn, scenario) = (Churn::new(seed), Scenario::new(seed));
    let name = churn.as_ref().map_or_else(|| scenario.fault.name(), Churn::name);
    let (verdict, job) = match churn {
        _ if !name.starts_with(only) => return None,
        Some(churn) => (churn::run(&churn).map(|it| it.map(|()| None)), format!("{churn:?}")),
        None => (supervise::run(&scenario), format!("{scenario:?}")),
    };
    let explain = |error| anyhow::anyhow!("--seed {seed} --runs 1 failed: {error:#}\n{job}\n");
    Some((name, verdict.map(|verdict| verdict.map_err(explain))))
}

fn main() -> ExitCode {
    let Arguments { runs, seed, at_once, only, cut, rank, folder } = Arguments::parse();
    if let Some(milliseconds) = cut {
        churn::cut(Duration::from_millis(milliseconds));
    }
    if let Some((rank, folder)) = rank.zip(folder) {
        match Churn::new(seed) {
            Some(churn) => churn::play(&churn, rank, &folder),
            None => rank::play(&Scenario::new(seed), rank, &folder),
        }
    }
    let (next, only, (verdicts, inbox)) = (&AtomicU64::new(0), &only, channel());
    let mut tallies = BTreeMap::<_, Tally>::new();
    thread::scope(|scope| {
        for verdicts in vec![verdicts; at_once as usize] {
            scope.spawn(move || {
                let turns = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
                let turns = turns.take_while(|&turn| turn < runs);
                turns
                    .filter_map(|turn| run(seed + turn, only))
                    .for_each(|it| _ = verdicts.send(it));
            });
        }
        for (done, (name, verdict)) in (1..).zip(inbox) {
            let tally = tallies.entry(name).or_default();
            match verdict {
                None => tally.skipped += 1,
                Some(Ok(delay)) => {
                    (tally.passed, tally.slowest) = (tally.passed + 1, tally.slowest.max(delay))
                }
                Some(Err(error)) => {
                    tally.failed += 1;
                    eprintln!("{error}");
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
