//! Running one scenario's processes, and leaving nothing of them.

use std::fs::File;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use test_servers::Servers;

use crate::report::{self, CHILD};
use crate::scenario::{Fault, Links, Scenario};
use crate::{faults, judge};

/// Only a hang takes this long.
pub const DEADLINE: Duration = Duration::from_secs(60);

/// The time from the fault to the last error, if the scenario has one. `None` if it needs servers
/// and this machine cannot make them.
pub fn run(scenario: &Scenario) -> Option<Result<Option<Duration>>> {
    let servers = match &scenario.links {
        Links::Servers(layout) => Some(Servers::for_test(layout.iter().max()? + 1)?),
        _ => None,
    };
    if let Some(servers) = &servers {
        (1..scenario.networks).for_each(|network| servers.add_network(network));
    }
    Some(tempfile::tempdir().map_err(Into::into).and_then(|folder| {
        let (folder, ranks) = (folder.path(), 0..scenario.size);
        let logs = || ranks.clone().map(|rank| report::log_of(folder, rank)).collect::<String>();
        let job = Job::start(scenario, servers.as_ref(), folder)?;
        let verdict = job.finish(scenario).and_then(|()| judge::judge(scenario, folder));
        verdict.map_err(|error| anyhow::anyhow!("{error:#}\n{}", logs()))
    }))
}

struct Job<'a> {
    ranks: Vec<Child>,
    folder: &'a Path,
}

impl<'a> Job<'a> {
    fn start(scenario: &Scenario, servers: Option<&Servers>, folder: &'a Path) -> Result<Self> {
        let mut job = Self { ranks: Vec::new(), folder };
        for rank in 0..scenario.size {
            let mut command = Command::new("/proc/self/exe");
            command.arg(format!("--seed={}", scenario.seed)).arg(format!("--rank={rank}"));
            command.arg("--folder").arg(folder).stdin(Stdio::null()).stdout(Stdio::null());
            command.stderr(File::create(folder.join(format!("log-{rank}")))?);
            if let (Some(servers), Links::Servers(layout)) = (servers, &scenario.links) {
                servers.place(layout[rank], &mut command);
            }
            job.ranks.push(command.spawn().context("cannot start a rank")?);
        }
        Ok(job)
    }

    fn finish(&self, scenario: &Scenario) -> Result<()> {
        let Scenario { victim, fault, size, .. } = scenario;
        self.wait_for((0..*size).filter(|rank| rank != victim).collect())?;
        if *fault == Fault::Freeze {
            faults::signal(self.ranks[*victim].id(), libc::SIGCONT);
        }
        match fault {
            Fault::Kill { .. } | Fault::Exit | Fault::Absent => Ok(()),
            _ => self.wait_for(vec![*victim]),
        }
    }

    fn wait_for(&self, mut ranks: Vec<usize>) -> Result<()> {
        let start = Instant::now();
        while !ranks.is_empty() {
            ensure!(start.elapsed() < DEADLINE, "ranks {ranks:?} hang");
            thread::sleep(Duration::from_millis(10));
            ranks.retain(|&rank| !self.folder.join(report::ending_of(rank)).exists());
        }
        Ok(())
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        self.ranks.iter_mut().for_each(|rank| drop(rank.kill()));
        self.ranks.iter_mut().for_each(|rank| drop(rank.wait()));
        // It sleeps for longer than any job lasts, so the id is still its own.
        if let Some(child) = report::read(self.folder, CHILD) {
            faults::signal(child, libc::SIGKILL);
        }
    }
}
