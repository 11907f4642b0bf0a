//! `cargo xtask`: the jobs that take more than one Cargo command.

mod packages;
mod shaped;
mod test;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;
use xtask::sdk;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Install what the tests need, then run all of them
    Test,
    /// Build the C headers, the libraries and the programs into target/sdk
    Sdk {
        /// The Cargo profile to build with
        #[arg(long, value_name = "NAME", default_value = "release")]
        profile: String,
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
            test::workspace(&shell)?;
            test::other_links(&shell)?;
            test::loom_models(&shell)
        }
        Task::Shaped(arguments) => shaped::run(&shell, &arguments),
        Task::Sdk { profile } => {
            sdk::build(&profile, "sdk").map(|sdk| println!("{}", sdk.display()))
        }
    }
}
