//! For commands that start their own ranks when no launcher has.

use std::env;
use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use hccl::Communicator;

use super::{Arguments, cores, variables};

/// Fails if a launcher started another number of ranks than `--ranks` has `asked` for.
pub fn are_needed(world: &Communicator, asked: Option<usize>) -> Result<bool> {
    let size = world.size();
    if size == 1 && env::var_os(variables::RANK).is_none() {
        return Ok(true);
    }
    ensure!(
        asked.is_none_or(|ranks| ranks == size),
        "the launcher started {size} ranks, which is not what --ranks says; leave --ranks out"
    );
    Ok(false)
}

pub fn count(asked: Option<usize>) -> usize {
    asked.unwrap_or(cores::count().clamp(2, 8))
}

/// Runs `copy`, which is this same command line, once for each rank.
pub fn start(ranks: usize, copy: &[OsString]) -> Result<ExitCode> {
    super::main(&Arguments {
        ranks,
        bind: ranks <= cores::count(),
        program: copy.to_vec(),
        ..Arguments::default()
    })
}
