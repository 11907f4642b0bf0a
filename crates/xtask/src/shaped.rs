//! Running `hccl test` on made-up servers whose links have a given speed.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::builder::RangedU64ValueParser;
use test_servers::{MAX_SERVERS, Servers};
use xshell::{Shell, cmd};

use crate::ranks;

const NO_LIMIT: &str = "none";

#[derive(clap::Args)]
pub struct Arguments {
    /// How many servers to make
    #[arg(long, value_name = "S", value_parser = count_up_to(MAX_SERVERS))]
    servers: usize,
    /// How many ranks to start on each
    #[arg(long, value_name = "M", value_parser = count_up_to(256))]
    ranks_per_server: usize,
    /// Each server's speed in each direction, as `tc` spells it, or `none` for no limit. Several,
    /// as in 1gbit,100mbit, make a network each
    #[arg(long, value_delimiter = ',', default_value = NO_LIMIT)]
    rate: Vec<String>,
    /// The Cargo profile to build with
    #[arg(long, value_name = "NAME", default_value = "release")]
    profile: String,
    /// When to give up
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    timeout: u64,
    /// Instead of `hccl test`, time several calls and print the simulator's error for each
    #[arg(long)]
    simulator_error: bool,
    /// Arguments for `hccl test --json`, or with `--simulator-error` the algorithms to force
    #[arg(last = true)]
    test: Vec<String>,
}

fn count_up_to(most: usize) -> RangedU64ValueParser<usize> {
    (1..=most as u64).into()
}

pub fn run(shell: &Shell, arguments: &Arguments) -> Result<()> {
    let Arguments { servers: count, ranks_per_server, rate, profile, timeout, test, .. } =
        arguments;
    let (build, file, first) = match &rate[..] {
        _ if !arguments.simulator_error => ("--bin=hccl", "hccl", vec!["test", "--json"]),
        [rate] if rate != NO_LIMIT => {
            ("--example=simulator_error", "examples/simulator_error", vec![rate.as_str()])
        }
        _ => bail!("--simulator-error needs one --rate, such as 1gbit"),
    };
    cmd!(shell, "cargo build --locked --profile {profile} {build}").run()?;
    let program = xtask::built_with(shell, profile).join(file);

    let servers = Servers::make(*count).context("this needs user namespaces and iproute2")?;
    for (network, rate) in (0..=u8::MAX).zip(rate) {
        if network > 0 {
            servers.add_network(network);
        }
        if rate != NO_LIMIT {
            let shaped = servers.shape(network, rate);
            shaped.with_context(|| format!("cannot shape the links to {rate:?}"))?;
        }
    }
    let layout = Vec::from_iter((0..count * ranks_per_server).map(|it| it / ranks_per_server));
    let command = |_| {
        let mut command = Command::new(&program);
        command.args(&first).args(test);
        command
    };
    ranks::run(&servers, &layout, command, Duration::from_secs(*timeout))
}
