//! Launching a job with churn, causing its faults, and leaving nothing of it.

use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use test_servers::Servers;

use super::judge::{self, WRONG};
use super::{Churn, Event};
use crate::faults;
use crate::report::{self, OVER};
use crate::supervise::DEADLINE;

/// `None` if it needs servers and this machine cannot make them.
pub fn run(churn: &Churn) -> Option<Result<()>> {
    let servers = match *churn.layout.iter().max()? {
        0 => None,
        last => Some(Servers::for_test(last + 1)?),
    };
    Some(tempfile::tempdir().map_err(Into::into).and_then(|folder| {
        let (folder, servers) = (folder.path(), servers.as_ref());
        let verdict = Job { churn, servers, folder, ranks: Vec::new(), cuts: Vec::new() }.run();
        let logs = String::from_iter((0..churn.layout.len()).map(|it| report::log_of(folder, it)));
        let mut lines = Vec::from_iter(logs.lines());
        lines.sort_unstable();
        let verdict = verdict.and_then(|()| {
            ensure!(!logs.contains("panicked"), "a rank has panicked");
            judge::check_one_at_a_time(folder, churn.layout.len())
        });
        verdict.map_err(|error| anyhow!("{error:#}\n{}", lines.join("\n")))
    }))
}

struct Job<'a> {
    churn: &'a Churn,
    servers: Option<&'a Servers>,
    folder: &'a Path,
    ranks: Vec<Child>,
    cuts: Vec<Child>,
}

impl Job<'_> {
    fn run(&mut self) -> Result<()> {
        for rank in 0..self.churn.layout.len() {
            self.ranks.push(self.start(rank)?);
        }
        self.wait_until_whole("at its start")?;
        for &(pause, event) in &self.churn.events {
            let due = Instant::now() + pause;
            while let Some(left) = due.checked_duration_since(Instant::now()) {
                thread::sleep(left.min(Duration::from_millis(2)));
                self.tend()?;
            }
            match event {
                Event::Kill(rank) => faults::signal(self.ranks[rank].id(), libc::SIGKILL),
                Event::Freeze(rank) => faults::signal(self.ranks[rank].id(), libc::SIGSTOP),
                Event::Thaw => self.thaw(),
                Event::Cut { server, length } => {
                    let mut command = self.command(server);
                    self.cuts.push(command.arg(format!("--cut={}", length.as_millis())).spawn()?);
                }
            }
        }
        report::post(self.folder, OVER, &());
        while self.cuts.iter_mut().any(|cut| matches!(cut.try_wait(), Ok(None))) {
            thread::sleep(Duration::from_millis(10));
            self.tend()?;
        }
        self.wait_until_whole("after its faults")
    }

    fn command(&self, server: usize) -> Command {
        let mut command = Command::new("/proc/self/exe");
        command.stdin(Stdio::null()).stdout(Stdio::null());
        self.servers.inspect(|servers| _ = servers.place(server, &mut command));
        command
    }

    fn start(&self, rank: usize) -> Result<Child> {
        let (Churn { seed, layout, .. }, folder) = (self.churn, self.folder);
        let log =
            File::options().create(true).append(true).open(folder.join(format!("log-{rank}")));
        let mut command = self.command(layout[rank]);
        command
            .args([format!("--seed={seed}"), format!("--rank={rank}")])
            .arg("--folder")
            .arg(folder);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", layout.len().to_string());
        command.env("MASTER_ADDR", self.servers.map_or("localhost", |_| "server0"));
        Ok(command.env("TORCHELASTIC_RUN_ID", folder).stderr(log?).spawn()?)
    }

    /// Starts the ranks again that have exited.
    fn tend(&mut self) -> Result<()> {
        if let Some(complaint) = report::read::<String>(self.folder, WRONG) {
            bail!(complaint);
        }
        for rank in 0..self.ranks.len() {
            if let Some(status) = self.ranks[rank].try_wait()? {
                let is_expected = match status.code() {
                    Some(code) => code == 1 && self.churn.anchor != Some(rank),
                    None => status.signal() == Some(libc::SIGKILL),
                };
                ensure!(is_expected, "rank {rank} has ended with {status}");
                self.ranks[rank] = self.start(rank)?;
            }
        }
        Ok(())
    }

    fn thaw(&self) {
        self.ranks.iter().for_each(|rank| faults::signal(rank.id(), libc::SIGCONT));
    }

    fn wait_until_whole(&mut self, when: &str) -> Result<()> {
        let (start, since) = (Instant::now(), judge::now());
        while !judge::is_whole(self.folder, self.ranks.len(), since) {
            ensure!(start.elapsed() < DEADLINE, "the job hangs {when}");
            thread::sleep(Duration::from_millis(50));
            self.tend()?;
            self.thaw();
        }
        self.tend()
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        self.ranks.iter_mut().chain(&mut self.cuts).for_each(|child| drop(child.kill()));
        self.ranks.iter_mut().chain(&mut self.cuts).for_each(|child| drop(child.wait()));
    }
}
