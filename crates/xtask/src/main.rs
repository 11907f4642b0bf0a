//! `cargo xtask`: the jobs that take more than one Cargo command.

mod fuzz;
mod packages;
mod python;
mod roce;
mod shaped;
mod test;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;
use xtask::sdk;

use crate::python::Environment;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Install what the tests need, then run all of them
    Test,
    /// Run the tests of the RoCE link in a QEMU guest with Soft-RoCE
    TestRoce(roce::Arguments),
    /// Set up target/python, then run the Python tests
    Python {
        /// Arguments for pytest
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Set up target/python, then run ruff and mypy
    LintPython,
    /// Build the C headers, the libraries and the programs into target/sdk
    Sdk {
        /// The Cargo profile to build with
        #[arg(long, value_name = "NAME", default_value = "release")]
        profile: String,
    },
    /// Run the fuzz tests under libFuzzer, which keeps its cases in target/fuzz
    Fuzz {
        /// How long to run each
        #[arg(long, default_value_t = 10)]
        seconds: u32,
        /// Part of a test's name
        #[arg(default_value = "")]
        filter: String,
    },
    /// Run seeded random jobs with faults; `chaos -- --help` lists its options
    Chaos {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        options: Vec<String>,
    },
    /// Run `hccl test --json` on network namespaces whose links have a given speed
    Shaped(shaped::Arguments),
}

fn main() -> ExitCode {
    // Returning the error would bury a test's failure under a backtrace of this program.
    run(Task::parse()).map_or_else(
        |error| {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(task: Task) -> Result<()> {
    let shell = Shell::new()?;
    shell.change_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."));
    match task {
        Task::Test => {
            packages::install_missing(&shell)?;
            packages::install(&shell, &packages::FOR_ROCE)?;
            let python = Environment::prepare(&shell)?;
            test::workspace(&shell)?;
            test::other_links(&shell)?;
            python.test(&[])?;
            test::loom_models(&shell)?;
            if let Some(why) = roce::obstacle() {
                eprintln!("Skipped the RoCE link: {why}");
                return Ok(());
            }
            roce::run(&shell, &roce::Arguments::default())
        }
        Task::TestRoce(arguments) => {
            packages::install(&shell, &packages::FOR_ROCE)?;
            roce::run(&shell, &arguments)
        }
        Task::Python { arguments } => Environment::prepare(&shell)?.test(&arguments),
        Task::LintPython => Environment::prepare(&shell)?.lint(),
        Task::Fuzz { seconds, filter } => fuzz::run(&shell, seconds, &filter),
        Task::Chaos { options } => test::chaos(&shell, &options),
        Task::Shaped(arguments) => shaped::run(&shell, &arguments),
        Task::Sdk { profile } => {
            sdk::build(&profile, "sdk").map(|sdk| println!("{}", sdk.display()))
        }
    }
}
