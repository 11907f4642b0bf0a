//! `cargo xtask`: the jobs that take more than one Cargo command.

mod aarch64;
mod cuda;
mod dist;
mod filters;
mod fuzz;
mod gpu_kit;
mod instructions;
mod licences;
mod packages;
mod programs;
mod python;
mod ranks;
mod roce;
mod shaped;
mod stages;
mod test;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use xtask::sdk;

use crate::python::Environment;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Install what the tests need, then run all of them
    Test(test::Arguments),
    /// As `test`, and run clippy, ruff and mypy meanwhile
    Ci(test::Arguments),
    /// Run the tests of the RoCE link in a QEMU guest with Soft-RoCE
    TestRoce(roce::Arguments),
    /// Build for aarch64, and run the tests of the kernels and of shared memory under qemu-user
    TestAarch64 {
        /// Run the suite's tests whose names contain one of these instead
        filters: Vec<String>,
    },
    /// Run the tests of the `cuda` feature on this machine's GPU
    TestGpu {
        /// Run only the tests whose names contain one of these
        filters: Vec<String>,
    },
    /// Build into target/gpu-kit a folder that tests and times the `cuda` feature on another machine
    GpuKit {
        /// The Cargo profile to build with
        #[arg(long, value_name = "NAME", default_value = "release")]
        profile: String,
    },
    /// Compile the GPU's kernels into the PTX that is committed
    Ptx {
        /// Only check that it is current, and that ptxas takes it
        #[arg(long)]
        check: bool,
    },
    /// Time this library beside its peers, into target/bench; `bench --help` lists its options
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        options: Vec<String>,
    },
    /// Train with real packages on Gloo and in its place; `packages --help` lists its options
    #[command(disable_help_flag = true)]
    Packages {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        options: Vec<String>,
    },
    /// Count the instructions of a repeated 8-byte AllReduce, with callgrind
    Instructions,
    /// Build a manylinux wheel and an SDK archive into target/dist
    Dist,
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
        /// The Cargo profile to build with. Another one's files go into target/sdk-NAME
        #[arg(long, value_name = "NAME", default_value = "release")]
        profile: String,
        /// Switch on the `cuda` feature, and put the files into target/sdk-cuda
        #[arg(long)]
        cuda: bool,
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
    // SAFETY: no other thread has been started.
    xtask::package_variables().for_each(|name| unsafe { std::env::remove_var(name) });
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
    let shell = xtask::shell()?;
    match task {
        Task::Test(arguments) => test::run(&arguments, false),
        Task::Ci(arguments) => test::run(&arguments, true),
        Task::TestRoce(arguments) => {
            packages::install(&shell, &packages::FOR_ROCE)?;
            roce::run(&shell, &arguments)
        }
        Task::TestAarch64 { filters } => aarch64::test(&shell, &filters),
        Task::TestGpu { filters } => cuda::test_on_gpu(&shell, &filters),
        Task::GpuKit { profile } => {
            gpu_kit::build(&shell, &profile).map(|kit| println!("{}", kit.display()))
        }
        Task::Ptx { check: true } => cuda::check(&shell),
        Task::Ptx { check: false } => cuda::write_ptx(&shell),
        Task::Bench { options } => Environment::prepare(&shell)?.bench(&options),
        Task::Packages { options } => {
            packages::install(&shell, &["g++", "iproute2"])?;
            Environment::prepare_packages(&shell)?.compare_packages(&options)
        }
        Task::Instructions => instructions::run(&shell),
        Task::Dist => dist::build(&shell),
        Task::Python { arguments } => Environment::prepare(&shell)?.test(&arguments),
        Task::LintPython => Environment::prepare(&shell)?.lint(),
        Task::Fuzz { seconds, filter } => fuzz::run(&shell, seconds, &filter),
        Task::Chaos { options } => test::chaos(&shell, &options),
        Task::Shaped(arguments) => shaped::run(&shell, &arguments),
        Task::Sdk { profile, cuda: true } => {
            cuda::build_sdk(&shell, &profile).map(|sdk| println!("{}", sdk.display()))
        }
        Task::Sdk { profile, cuda: false } => {
            let folder = if profile == "release" { "sdk".into() } else { format!("sdk-{profile}") };
            sdk::build(&profile, folder).map(|sdk| println!("{}", sdk.display()))
        }
    }
}
