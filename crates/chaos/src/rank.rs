//! One rank's part in a scenario.

use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{process, thread};

use hccl::{Communicator, Config, Error, Reduction, Result, RootInfo};

use crate::faults;
use crate::report::{self, Ending, Failure, OVER, ROOT_INFO};
use crate::scenario::{Fault, LONGEST_HEALING, Links, STALL_WARNING, Scenario, TIMEOUT};
use crate::steps::Op;

const NEVER: Duration = Duration::from_secs(3600);

struct Player<'a> {
    scenario: &'a Scenario,
    rank: usize,
    folder: &'a Path,
}

pub fn play(scenario: &Scenario, rank: usize, folder: &Path) -> ! {
    faults::die_with_parent();
    let player = Player { scenario, rank, folder };
    let ending = match player.join(0) {
        Ok(world) => player.work(&world).unwrap_or_else(|error| player.recover(&world, error)),
        Err(error) => {
            let error = Failure::from(error);
            Ending::Failed { error, at: SystemTime::now(), lost: vec![], regrouped: None }
        }
    };
    report::post(folder, &report::ending_of(rank), &ending);
    // A rank that had given up on the victim must still be there when that wakes, and the maker
    // of the root info until all have been told why they cannot join.
    let is_host = matches!(scenario.fault, Fault::Absent | Fault::Twice(_) | Fault::BadSetting);
    if scenario.regroups || is_host && rank == 0 {
        idle();
    }
    process::exit(0)
}

fn idle() -> ! {
    loop {
        thread::park();
    }
}

impl Player<'_> {
    fn is_victim(&self) -> bool {
        self.rank == self.scenario.victim
    }

    /// Waits for all ranks, without the library.
    fn meet(&self, event: &str) {
        report::post(self.folder, &format!("{event}-{}", self.rank), &());
        for other in 0..self.scenario.size {
            report::wait_for(|| report::read::<()>(self.folder, &format!("{event}-{other}")));
        }
    }

    /// Joins for the `round`th time.
    fn join(&self, round: usize) -> Result<Communicator> {
        let Self { scenario, rank, folder } = *self;
        // All have started before any clock does.
        self.meet(&format!("ready-{round}"));
        let (fault, name) = (&scenario.fault, format!("{ROOT_INFO}-{round}"));
        if rank == 0 {
            report::post(folder, &name, &RootInfo::new()?.to_bytes().to_vec());
        }
        let root =
            RootInfo::from_bytes(&report::wait_for(|| report::read::<Vec<u8>>(folder, &name)))?;

        let warns = fault.needs_timeout() || *fault == Fault::Late;
        let mut config = Config::new()
            .timeout(if fault.needs_timeout() { TIMEOUT } else { NEVER })
            .stall_warning(if warns { STALL_WARNING } else { NEVER })
            .connect_timeout(if *fault == Fault::Absent { TIMEOUT } else { NEVER });
        if let Some(algorithm) = scenario.algorithm {
            config = config.algorithm(algorithm);
        }
        if scenario.links == Links::Loopback {
            config = config.variable("HCCL_LINK", "tcp").variable("HCCL_IF_IP", "127.0.0.1");
        }
        config = match fault {
            Fault::FinalReset => config.variable("HCCL_OP_RETRY_ENABLE", "L1:0"),
            // A short timeout also has a dead path noticed sooner.
            Fault::LastingCut | Fault::NicFailure(_, None) => {
                config.variable("HCCL_LINK_TIMEOUT", TIMEOUT.as_secs())
            }
            _ => config,
        };
        if fault.heals() {
            config = config.stall_warning(LONGEST_HEALING);
        }
        let mut number = rank;
        match fault {
            _ if !self.is_victim() => {}
            Fault::Absent => idle(),
            Fault::Twice(other) => number = *other,
            Fault::BadSetting => config = config.variable("HCCL_BUFFSIZE", "plenty"),
            _ => {}
        }
        Communicator::with_config(&root, number, scenario.size, &config)
    }

    fn work(&self, world: &Communicator) -> Result<Ending> {
        let Scenario { steps, fault, moment, .. } = self.scenario;
        let second = match fault {
            Fault::Crossed { shares_links: false } => self.join(1)?,
            _ => world.subset(&Vec::from_iter(0..world.size()), &Config::new())?,
        };
        // A fault in the background may strike late, so the job goes round until it has.
        let rounds = if matches!(fault, Fault::None | Fault::Late) { 1 } else { usize::MAX };
        let mut is_last_round = false;
        for (number, step) in std::iter::repeat_n(steps, rounds).flatten().enumerate() {
            let step = match fault {
                _ if number != moment.0 => step,
                Fault::Mismatch(odd) if self.is_victim() => {
                    faults::note_time(self.folder);
                    odd
                }
                _ => self.misbehave(world, &second).map(|()| step)?,
            };
            if let Some(index) = step.perform(world, number)? {
                return Ok(Ending::Wrong { step: number, index });
            }
            if fault.heals() && (number + 1) % steps.len() == 0 {
                if is_last_round {
                    break;
                }
                is_last_round = self.is_fault_over(world)?;
            }
        }
        Ok(Ending::Finished)
    }

    /// All ranks get the same answer.
    fn is_fault_over(&self, world: &Communicator) -> Result<bool> {
        let mut is_over = [u8::from(report::read::<()>(self.folder, OVER).is_some())];
        if is_over == [0] && !matches!(self.scenario.fault, Fault::Resets(_)) {
            // The job may be going on over its other NIC, and other jobs need the cores.
            thread::sleep(Duration::from_millis(20));
        }
        world.all_reduce(&mut is_over, Reduction::Max).map(|()| is_over == [1])
    }

    fn misbehave(&self, world: &Communicator, second: &Communicator) -> Result<()> {
        let Scenario { fault, moment: (_, delay), size, .. } = self.scenario;
        match fault {
            Fault::Cycle(members) => {
                if let Some(at) = members.iter().position(|&member| member == self.rank) {
                    world.lane(1).recv(&mut [0_u8], members[(at + 1) % members.len()])?;
                }
            }
            Fault::Crossed { .. } if self.is_victim() => {
                second.barrier().and_then(|()| world.barrier())?
            }
            Fault::Crossed { .. } => world.barrier().and_then(|()| second.barrier())?,
            Fault::None | Fault::Mismatch(_) => {}
            _ if !self.is_victim() => {}
            Fault::Late => {
                report::wait_for(|| report::warnings(self.folder, 0..*size).pop());
                // Time for a second warning, which would be wrong.
                thread::sleep(STALL_WARNING / 4);
            }
            _ => {
                let (scenario, world) = (self.scenario.clone(), world.clone());
                let (delay, folder) = (*delay, self.folder.to_owned());
                thread::spawn(move || {
                    thread::sleep(delay);
                    faults::strike(&scenario, &world, &folder);
                });
            }
        }
        Ok(())
    }

    fn recover(&self, world: &Communicator, error: Error) -> Ending {
        let (at, lost) = (SystemTime::now(), world.lost_ranks());
        let mut wrong = None;
        let regrouped = (self.scenario.regroups && !self.is_victim()).then(|| {
            let survivors = world.shrink(&lost)?;
            let steps = self.scenario.steps.iter().filter(|step| step.op != Op::Send);
            for (number, step) in steps.enumerate() {
                let step = crate::steps::Step { root: step.root % survivors.size(), ..*step };
                let index = step.perform(&survivors, number)?;
                wrong = wrong.take().or(index.map(|index| Ending::Wrong { step: number, index }));
            }
            Ok(survivors.size())
        });
        let regrouped = regrouped.map(|outcome: Result<usize>| outcome.map_err(Failure::from));
        wrong.unwrap_or(Ending::Failed { error: error.into(), at, lost, regrouped })
    }
}
