//! Standing in for the HCCL Performance Tester's programs, when started under their names.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use hccl::Communicator;

use super::operator::Operator;
use super::options::Options;
use super::report::{Format, print};
use super::run_sweep;
use super::sweep::Sweep;

/// Time and check one operation. Each process is one rank, so start it with mpirun.
#[derive(Parser)]
#[command(args_override_self = true)]
struct Arguments {
    #[command(flatten)]
    options: Options,
}

pub fn operator_of_this_program() -> Option<Operator> {
    let program = PathBuf::from(std::env::args_os().next()?);
    Operator::from_str(program.file_name()?.to_str()?.strip_suffix("_test")?, false).ok()
}

pub fn main(operator: Operator) -> Result<ExitCode> {
    let options = match Arguments::try_parse() {
        Ok(arguments) => arguments.options,
        Err(help) if !help.use_stderr() => help.exit(),
        Err(reason) => return refuse(&reason.to_string(), "parse_cmd_line"),
    };
    let world = Communicator::from_env_with_config(&options.config())?;
    match options.validate(operator, world.size()).and(Sweep::of_tester(&options.sizes)) {
        Ok(sweep) => run_sweep(&world, operator, &options, sweep, Format::Tester),
        Err(reason) => refuse(&reason.to_string(), "check_cmd_line"),
    }
}

fn refuse(reason: &str, stage: &str) -> Result<ExitCode> {
    print(format_args!("{}\nThis is an error in {stage}.", reason.trim_end()))?;
    Ok(ExitCode::FAILURE)
}
