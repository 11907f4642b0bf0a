//! Counting the instructions of a small call. Unlike its time, that is the same in every run.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use test_servers::Servers;
use xshell::{Shell, cmd};

use crate::{packages, ranks};

/// Each with its ranks' servers.
const JOBS: [(&str, &[usize]); 2] =
    [("a job on one server", &[0, 0]), ("a subset on one server of two", &[0, 0, 1])];

/// The example's function that is counted, the one that calls it, and how often.
const COUNTED: &str = "small_call::counted_call";
const BATCH: &str = "small_call::batch";
const CALLS: u64 = 32;

pub fn run(shell: &Shell) -> Result<()> {
    packages::install(shell, &["valgrind"])?;
    cmd!(shell, "cargo build --locked --release -p hccl --example small_call").run()?;
    let program = xtask::built_with(shell, "release").join("examples/small_call");
    let servers = Servers::make(2).context("this needs user namespaces and iproute2")?;
    println!("Instructions in a repeated 8-byte AllReduce of two ranks:");
    for (name, layout) in JOBS {
        let folder = shell.create_temp_dir()?;
        let command = |rank| match rank {
            0 => under_callgrind(&program, folder.path()),
            _ => Command::new(&program),
        };
        ranks::run(&servers, layout, command, Duration::from_secs(120))?;
        println!("{:>6}  in {name}", least(folder.path())? / CALLS);
    }
    Ok(())
}

/// Writes a file into `folder` for each batch.
fn under_callgrind(program: &Path, folder: &Path) -> Command {
    let mut command = Command::new("valgrind");
    command.args(["--quiet", "--tool=callgrind"]);
    command.args([format!("--toggle-collect={COUNTED}"), format!("--dump-after={BATCH}")]);
    command.arg(format!("--callgrind-out-file={}/call", folder.display())).arg(program);
    command
}

/// In the other batches, some call has found its peer late or asleep.
fn least(folder: &Path) -> Result<u64> {
    let mut counts = Vec::new();
    for file in fs::read_dir(folder)? {
        let text = fs::read_to_string(file?.path())?;
        let total = text.lines().find_map(|line| line.strip_prefix("totals: ")?.parse().ok());
        counts.extend(total.filter(|&count: &u64| count > 0));
    }
    counts.into_iter().min().with_context(|| format!("callgrind saw no {COUNTED}"))
}
