//! One process of a job with churn.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;
use std::{process, thread};

use hccl::ErrorKind::{Aborted, Mismatch, PeerLost, Timeout};
use hccl::{Communicator, Config, Error, Reduction, Result};
use test_servers::faults::Nic;

use super::Churn;
use super::judge::{Record, WRONG, now, records_of};
use crate::faults;
use crate::report::{self, OVER};
use crate::steps::Step;

/// Cuts this process's server off for a while.
pub fn cut(length: Duration) -> ! {
    faults::die_with_parent();
    Nic(0).set_cut(true);
    thread::sleep(length);
    Nic(0).set_cut(false);
    process::exit(0)
}

pub fn play(churn: &Churn, number: usize, folder: &Path) -> ! {
    faults::die_with_parent();
    let file = File::options().create(true).append(true).open(folder.join(records_of(number)));
    let mut player = Player { churn, number, folder, records: file.unwrap(), step: 0 };
    let Err(error) = player.live();
    player.say(&error);
    process::exit(1)
}

struct Player<'a> {
    churn: &'a Churn,
    number: usize,
    folder: &'a Path,
    records: File,
    step: u64,
}

impl Player<'_> {
    fn live(&mut self) -> Result<std::convert::Infallible> {
        // Kills need no timeout, which could then hide a hang.
        let seconds = |short| Duration::from_secs(self.churn.anchor.map_or(short, |_| 3600));
        let config = Config::new().timeout(seconds(1)).connect_timeout(seconds(3));
        let mut world = Communicator::join(&config.stall_warning(Duration::MAX))?;
        loop {
            self.say(format_args!("{world:?} with newcomers {:?}", world.newcomers()));
            world = match self.work(&world) {
                Ok(grown) => grown,
                Err(error) => self.regroup(&world, error)?,
            };
        }
    }

    /// Returns when there are newcomers.
    fn work(&mut self, world: &Communicator) -> Result<Communicator> {
        let mut shared = [self.step, fastrand::u64(..)];
        world.all_reduce(&mut shared, Reduction::Max)?;
        let communicator;
        [self.step, communicator] = shared;
        loop {
            let start = now();
            if world.waiting() > 0 {
                self.risk_a_strike(Duration::from_millis(25));
            }
            if let Some(grown) = world.grow()? {
                return Ok(grown);
            }
            let step = self.churn.steps[self.step as usize % self.churn.steps.len()];
            let step = Step { root: step.root % world.size(), ..step };
            if let Some(index) = step.perform(world, self.step as usize)? {
                self.complain(format!("element {index} of {step:?} is wrong in {world:?}"));
            }
            world.barrier()?;
            self.step += 1;
            let record = Record { communicator, size: world.size(), start, end: now() };
            let line = serde_json::to_string(&record).unwrap() + "\n";
            self.records.write_all(line.as_bytes()).unwrap();
            if world.size() == self.churn.layout.len() && world.rank() != self.number {
                self.complain(format!("rank {} has become {world:?}", self.number));
            }
            // Other jobs need the cores.
            thread::sleep(Duration::from_millis(10));
        }
    }

    fn regroup(&self, failed: &Communicator, mut error: Error) -> Result<Communicator> {
        if !matches!(error.kind(), PeerLost | Timeout | Aborted) {
            self.complain(format!("an error that no fault explains: {error}"));
        }
        self.risk_a_strike(Duration::from_millis(2));
        loop {
            self.say(&error);
            error = match failed.shrink(&failed.lost_ranks()) {
                Err(error) if matches!(error.kind(), PeerLost | Timeout | Mismatch) => error,
                outcome => return outcome,
            };
        }
    }

    /// Perhaps has this process killed or frozen `within` some time.
    fn risk_a_strike(&self, within: Duration) {
        let Churn { anchor, strikes, layout, .. } = self.churn;
        let claim = |strike| File::create_new(self.folder.join(format!("strike-{strike}"))).is_ok();
        if *anchor != Some(self.number)
            && fastrand::usize(..2 * layout.len()) == 0
            && !self.folder.join(OVER).exists()
            && (0..*strikes).any(claim)
        {
            let freezes = anchor.is_none() && fastrand::bool();
            self.say(if freezes { "freezes" } else { "is killed" });
            thread::spawn(move || {
                thread::sleep(within.mul_f64(fastrand::f64()));
                faults::signal(process::id(), if freezes { libc::SIGSTOP } else { libc::SIGKILL });
            });
        }
    }

    fn complain(&self, words: String) {
        report::post(self.folder, WRONG, &words);
    }

    fn say(&self, words: impl std::fmt::Display) {
        eprintln!(
            "{:.4} rank {}, process {}: {words}",
            now() as f64 / 1e6 % 1e3,
            self.number,
            process::id()
        );
    }
}
