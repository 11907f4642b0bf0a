//! `hccl plan`: what a call would do on a cluster, without running it.

mod links;
mod progress;
mod table;

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use hccl::plan::{Cluster, Evidence, Forecast};
use hccl::schedule::Collective;
use hccl::{Algorithm, Config};

use crate::spelling::any_variant;
use crate::test::{ALGORITHMS, Named, Operator, one_of, parse_size};
use links::LinkOptions;
use progress::Progress;

#[derive(clap::Args)]
pub struct Arguments {
    /// The operation to plan
    #[arg(value_name = "OP", default_value = "all-reduce", value_parser = any_variant::<Operator>())]
    operator: Operator,
    /// How many servers there are
    #[arg(long, value_name = "S", default_value_t = 4)]
    servers: usize,
    /// How many ranks each has
    #[arg(long, value_name = "M", default_value_t = 8)]
    ranks_per_server: usize,
    /// Group the servers into super pods of this many [default: one pod]
    #[arg(long, value_name = "N")]
    servers_per_pod: Option<usize>,
    /// Group each server's ranks into sockets or core complexes of this many [default: one domain]
    #[arg(long, value_name = "N")]
    ranks_per_domain: Option<usize>,
    /// The longer of a rank's input and output, with an optional K, M or G
    #[arg(long, value_name = "B", default_value = "64M", value_parser = parse_size)]
    bytes: usize,
    /// Use this algorithm [default: chosen as the library does]
    #[arg(long, value_parser = one_of(ALGORITHMS))]
    algorithm: Option<Named<Algorithm>>,
    /// Check that the chosen plan gives the right result and cannot deadlock
    #[arg(long)]
    verify: bool,
    /// Draw the chosen plan, for up to 32 ranks
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    links: LinkOptions,
}

pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    let &Arguments { operator, servers, ranks_per_server, bytes, algorithm, .. } = arguments;
    let cluster = Cluster::new(servers, ranks_per_server)
        .servers_per_pod(arguments.servers_per_pod.unwrap_or(servers))
        .ranks_per_domain(arguments.ranks_per_domain.unwrap_or(ranks_per_server));
    let cluster = arguments.links.apply(cluster);
    let config = algorithm.map_or_else(Config::new, |forced| Config::new().algorithm(forced.value));
    let collective = collective(operator)?;

    let forecast = Progress::of("making schedules", |tell| {
        Forecast::new(&cluster, collective, bytes, &config, tell)
    })?;
    if let Some(path) = &arguments.svg {
        fs::write(path, forecast.svg()?)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let candidates = Progress::of("simulating", |tell| forecast.candidates(tell));
    let mut out = io::stdout();
    writeln!(out, "{collective} of {bytes} bytes on {servers} x {ranks_per_server} ranks")?;
    writeln!(out, "chosen: {}, since {}", candidates[0].name, forecast.reason())?;
    if let Some(plan) = forecast.without_domains() {
        writeln!(out, "A real job does not know its domains, and runs {plan}.")?;
    }
    writeln!(out, "The choice assumes the default links. The times below are for those given.\n")?;
    table::write(&mut out, &candidates, bytes)?;
    if arguments.verify {
        let method = match Progress::of("verifying", |tell| forecast.verify(tell))? {
            Evidence::Proof => "by proof",
            _ => "with hashed contributions",
        };
        writeln!(
            out,
            "\nverified {method}: every input arrives exactly once, and nothing deadlocks"
        )?;
    }
    Ok(ExitCode::SUCCESS)
}

fn collective(operator: Operator) -> Result<Collective> {
    let root = 0;
    Ok(match operator {
        Operator::AllReduce => Collective::AllReduce,
        Operator::AllGather | Operator::AllGatherV => Collective::AllGather,
        Operator::ReduceScatter | Operator::ReduceScatterV => Collective::ReduceScatter,
        Operator::Broadcast => Collective::Broadcast { root },
        Operator::Reduce => Collective::Reduce { root },
        Operator::Scatter => Collective::Scatter { root },
        Operator::Gather => Collective::Gather { root },
        Operator::AllToAll | Operator::AllToAllV | Operator::AllToAllVc => Collective::AllToAll,
        Operator::SendRecv => {
            bail!("send-recv goes straight to its peer and has no plan; name a collective")
        }
    })
}
