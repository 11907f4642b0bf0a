//! `hccl test`: timing an operation over a range of sizes, and checking its results.

mod call;
mod check;
mod memory;
mod operator;
mod options;
mod report;
mod shape;
mod sweep;
pub mod tester;
mod trial;
mod values;

use std::num::NonZero;
use std::process::ExitCode;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use hccl::Communicator;

use crate::run;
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
    #[arg(value_name = "OP", default_value = "all-reduce")]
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

pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    let &Arguments { operator, ranks, json, ref options } = arguments;
    let sweep = Sweep::of_hccl_test(&options.sizes)?;
    let world = Communicator::from_env_with_config(&options.config())?;
    if world.size() == 1 && !run::started_this_process() {
        drop(world);
        return start_ranks(arguments);
    }
    let size = world.size();
    ensure!(
        ranks.is_none_or(|ranks| ranks == size),
        "the launcher started {size} ranks, which is not what --ranks says; leave --ranks out"
    );
    options.validate(operator, size)?;
    run_sweep(&world, operator, options, sweep, if json { Format::Json } else { Format::Table })
}

/// Runs this same command line once for each rank.
fn start_ranks(arguments: &Arguments) -> Result<ExitCode> {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let ranks = arguments.ranks.unwrap_or(cores.clamp(2, 8));
    arguments.options.validate(arguments.operator, ranks)?;
    let this = env::current_exe().context("cannot find this program; start it with `hccl run`")?;
    let program = [this.into_os_string()].into_iter().chain(env::args_os().skip(1)).collect();
    run::main(&run::Arguments { ranks, bind: ranks <= cores, program })
}

fn run_sweep(
    world: &Communicator,
    operator: Operator,
    options: &Options,
    sweep: Sweep,
    format: Format,
) -> Result<ExitCode> {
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
