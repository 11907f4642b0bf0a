//! `hccl test`: timing an operation over a range of sizes, and checking its results.

mod call;
mod check;
#[cfg(feature = "cuda")]
mod gpu;
mod memory;
mod operator;
mod options;
mod report;
mod shape;
mod sweep;
pub mod tester;
mod trial;
mod values;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use hccl::Communicator;

use crate::run;
use crate::spelling::any_variant;
pub use operator::Operator;
use options::Options;
pub use options::{ALGORITHMS, Named, one_of};
use report::{Format, Report};
use sweep::Sweep;
pub use sweep::parse_size;
use trial::{Trial, Verdict};

#[derive(clap::Args)]
pub struct Arguments {
    /// The operation to test
    #[arg(value_name = "OP", default_value = "all-reduce", value_parser = any_variant::<Operator>())]
    operator: Operator,
    /// How many ranks to start [default: the cores, from 2 to 8]
    #[arg(long, value_name = "N", value_parser = run::rank_count())]
    ranks: Option<usize>,
    /// Print a JSON object for each size, one to a line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: Options,
}

pub fn main(arguments: &Arguments, copy: &[OsString]) -> Result<ExitCode> {
    let &Arguments { operator, ranks, json, ref options } = arguments;
    let sweep = Sweep::of_hccl_test(&options.sizes)?;
    let world = Communicator::from_env_with_config(&options.config())?;
    if run::own_ranks::are_needed(&world, ranks)? {
        drop(world);
        let ranks = run::own_ranks::count(ranks);
        options.validate(operator, ranks)?;
        return run::own_ranks::start(ranks, copy);
    }
    options.validate(operator, world.size())?;
    run_sweep(&world, operator, options, sweep, if json { Format::Json } else { Format::Table })
}

fn run_sweep(
    world: &Communicator,
    operator: Operator,
    options: &Options,
    sweep: Sweep,
    format: Format,
) -> Result<ExitCode> {
    #[cfg(feature = "cuda")]
    if options.device == memory::DeviceKind::Cuda {
        world.attach(gpu::device_of(world)?)?;
    }
    let sweep =
        if operator.has_block_per_rank() { sweep.shared_among(world.size()) } else { sweep };
    let report = Report { format, operator, options, rank: world.rank(), ranks: world.size() };
    report.start(sweep)?;
    let mut exit_code = ExitCode::SUCCESS;
    for size in sweep.sizes() {
        let outcome = Trial::new(world, operator, options, size)?.run()?;
        report.row(&outcome)?;
        if outcome.verdict == Verdict::Failed {
            exit_code = ExitCode::FAILURE;
        }
    }
    // Launchers end a job when one rank fails, which must not cut off the last row.
    world.barrier()?;
    Ok(exit_code)
}
