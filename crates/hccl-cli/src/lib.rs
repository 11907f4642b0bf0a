//! The `hccl` program, as a library so that the Python package can carry it. This is internal.

mod lists;
mod plan;
mod run;
mod spelling;
mod status;
mod test;
mod topo;
mod trace;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(name = "hccl", version, about, args_override_self = true)]
enum Command {
    /// Time an operation over a range of sizes, and check its results
    Test(Box<test::Arguments>),
    /// Start a program's ranks on this machine
    Run(run::Arguments),
    /// Show a job's servers, and the link between each pair of ranks
    Topo(topo::Arguments),
    /// Show what all ranks of your jobs on this machine are doing, and who holds up whom
    Status(status::Arguments),
    /// Merge the traces that a run has left on several servers
    Trace(trace::Arguments),
    /// Predict and verify what a call would do on a cluster
    Plan(Box<plan::Arguments>),
}

/// Runs the program with `words` for its arguments. `copy` is the whole command line that starts
/// it again with the same ones, for the commands that start their own ranks.
pub fn main(words: &[OsString], copy: &[OsString]) -> ExitCode {
    let words = std::iter::once("hccl".into()).chain(words.iter().cloned());
    let outcome = match test::tester::operator_of_this_program() {
        Some(operator) => test::tester::main(operator),
        None => match Command::parse_from(words) {
            Command::Test(arguments) => test::main(&arguments, copy),
            Command::Run(arguments) => run::main(&arguments),
            Command::Topo(arguments) => topo::main(&arguments, copy),
            Command::Status(arguments) => status::main(&arguments),
            Command::Trace(arguments) => trace::main(&arguments),
            Command::Plan(arguments) => plan::main(&arguments),
        },
    };
    outcome.unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

/// Writes to standard error in one piece, since ranks share it.
fn say(message: impl Display) {
    // With the terminal gone there is nobody to tell, and there may be ranks left to end.
    let _ = io::stderr().write_all(format!("hccl: {message}\n").as_bytes());
}
