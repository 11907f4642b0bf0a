//! Running the stages of a test run side by side, and reporting their wall times.

use std::panic::resume_unwind;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use xshell::Shell;

struct Outcome {
    name: &'static str,
    start: Duration,
    took: Duration,
    has_passed: bool,
}

pub struct Report {
    start: Instant,
    outcomes: Mutex<Vec<Outcome>>,
}

impl Report {
    pub fn new() -> Self {
        Self { start: Instant::now(), outcomes: Mutex::default() }
    }

    /// Runs a stage in a shell of its own, and records how it went.
    pub fn stage<T>(
        &self,
        name: &'static str,
        work: impl FnOnce(&Shell) -> Result<T>,
    ) -> Option<T> {
        let start = self.start.elapsed();
        let result = xtask::shell().and_then(|shell| work(&shell));
        let took = self.start.elapsed() - start;
        match &result {
            Ok(_) => eprintln!("xtask: {name} passed in {} s", took.as_secs()),
            Err(error) => eprintln!("xtask: {name} FAILED in {} s: {error:#}", took.as_secs()),
        }
        let outcome = Outcome { name, start, took, has_passed: result.is_ok() };
        self.outcomes.lock().unwrap().push(outcome);
        result.ok()
    }

    /// Prints the table of stages, and fails if one has.
    pub fn finish(self) -> Result<()> {
        let mut outcomes = self.outcomes.into_inner().unwrap();
        outcomes.sort_by_key(|outcome| outcome.start);
        eprintln!("\n{:<18}{:>9}{:>9}", "stage", "start/s", "took/s");
        for Outcome { name, start, took, has_passed } in &outcomes {
            let verdict = if *has_passed { "" } else { "  FAILED" };
            eprintln!("{name:<18}{:>9}{:>9}{verdict}", start.as_secs(), took.as_secs());
        }
        eprintln!("{:<18}{:>18}", "all", self.start.elapsed().as_secs());
        let failed = Vec::from_iter(outcomes.iter().filter(|it| !it.has_passed).map(|it| it.name));
        ensure!(failed.is_empty(), "these stages failed: {}", failed.join(" "));
        Ok(())
    }
}

pub fn side_by_side<A, B: Send>(
    here: impl FnOnce() -> A,
    beside: impl FnOnce() -> B + Send,
) -> (A, B) {
    thread::scope(|scope| {
        let thread = scope.spawn(beside);
        (here(), thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
}

/// Leaves this thread, and the programs that it starts, the time that others do not want.
pub fn lower_priority() -> Result<()> {
    // On Linux the nice value is a thread's own.
    Ok(rustix::process::setpriority_process(None, 19)?)
}
