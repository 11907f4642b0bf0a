//! `hccl run`: starting ranks on this machine, and ending them together.

mod cores;
mod descendants;
mod job;
pub mod own_ranks;
mod spawn;
mod variables;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::builder::RangedU64ValueParser;

use job::Job;
use spawn::Spawner;

/// It keeps a typo from filling the machine.
const MAX_RANKS: u64 = 4096;

#[derive(Default, clap::Args)]
pub struct Arguments {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = rank_count())]
    pub ranks: usize,
    /// Pin each rank to one of the allowed cores
    #[arg(long)]
    pub bind: bool,
    /// Let the other ranks go on when one fails
    #[arg(long)]
    pub keep_going: bool,
    /// Start each rank again when it fails, at most N times, while the others go on
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub restart: usize,
    /// Serve every Gloo group of a PyTorch program
    #[arg(long)]
    pub replace_gloo: bool,
    /// Run the CPU collectives of a JAX program
    #[arg(long)]
    pub jax: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub program: Vec<OsString>,
}

pub fn rank_count() -> RangedU64ValueParser<usize> {
    (1..=MAX_RANKS).into()
}

pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    let spawner = Spawner::new(arguments)?;
    let mut job = Job::new()?;
    let outcome = job.start(&spawner).and_then(|()| job.supervise(&spawner, arguments));
    if outcome.is_err() {
        job.end()?;
    }
    outcome
}
