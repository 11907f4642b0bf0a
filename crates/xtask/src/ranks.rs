//! Running a job on made-up servers.

use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use test_servers::Servers;

struct Rank(Child);

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Runs each rank's `command` on its server in `layout`, until all have ended or one fails.
pub fn run(
    servers: &Servers,
    layout: &[usize],
    command: impl Fn(usize) -> Command,
    timeout: Duration,
) -> Result<()> {
    let start = |rank: usize| {
        let mut command = command(rank);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", layout.len().to_string());
        command.env("MASTER_ADDR", "server0").stdin(Stdio::null());
        servers.place(layout[rank], &mut command).spawn().map(Rank)
    };
    supervise((0..layout.len()).map(start).collect::<Result<_, _>>()?, timeout)
}

fn supervise(mut ranks: Vec<Rank>, timeout: Duration) -> Result<()> {
    let start = Instant::now();
    while start.elapsed() < timeout {
        let mut are_done = true;
        for (index, Rank(child)) in ranks.iter_mut().enumerate() {
            match child.try_wait()? {
                Some(status) => ensure!(status.success(), "rank {index} ended with {status}"),
                None => are_done = false,
            }
        }
        if are_done {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(100));
    }
    anyhow::bail!("the ranks did not finish within {timeout:?}")
}
