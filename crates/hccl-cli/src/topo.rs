//! `hccl topo`: showing a job's servers, and the link between each pair of ranks.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use hccl::{Communicator, Reduction};

use crate::run;

/// With more ranks, the table of pairs would not fit a terminal.
const MOST_IN_TABLE: usize = 16;

#[derive(clap::Args)]
pub struct Arguments {
    /// How many ranks to start [default: the cores, from 2 to 8]
    #[arg(long, value_name = "N", value_parser = run::rank_count())]
    ranks: Option<usize>,
}

pub fn main(&Arguments { ranks }: &Arguments, copy: &[OsString]) -> Result<ExitCode> {
    let world = Communicator::from_env()?;
    if run::own_ranks::are_needed(&world, ranks)? {
        drop(world);
        return run::own_ranks::start(run::own_ranks::count(ranks), copy);
    }
    let mut has_rdma = vec![0_u8; world.size()];
    has_rdma[world.rank()] = hccl::internal::rdma_port(&world).is_some().into();
    world.all_reduce(&mut has_rdma, Reduction::Max)?;
    let has_rdma = Vec::from_iter(has_rdma.into_iter().map(|flag| flag == 1));
    if world.rank() == 0 {
        io::stdout().write_all(describe(&world.servers(), &has_rdma).as_bytes())?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Takes each rank's server, and whether it has an RDMA port.
fn describe(servers: &[usize], has_rdma: &[bool]) -> String {
    let mut members = vec![Vec::new(); servers.iter().max().map_or(0, |last| last + 1)];
    servers.iter().enumerate().for_each(|(rank, &server)| members[server].push(rank));
    let pairs = |ranks: usize| ranks * ranks.saturating_sub(1) / 2;
    let within: usize = members.iter().map(|ranks| pairs(ranks.len())).sum();
    let pairs_with_rdma =
        |ranks: &Vec<usize>| pairs(ranks.iter().filter(|&&it| has_rdma[it]).count());
    let roce =
        pairs_with_rdma(&members.concat()) - members.iter().map(pairs_with_rdma).sum::<usize>();

    let mut text =
        format!("{} on {}\n", counted(servers.len(), "rank"), counted(members.len(), "server"));
    for (server, ranks) in members.iter().enumerate() {
        text += &format!("server {server}: {}\n", abridged(ranks));
    }
    text += &format!("shm within a server: {}\n", counted(within, "pair"));
    if roce > 0 {
        text += &format!("roce between servers: {}\n", counted(roce, "pair"));
    }
    text += &format!(
        "tcp between servers: {}\n",
        counted(pairs(servers.len()) - within - roce, "pair")
    );
    if (2..=MOST_IN_TABLE).contains(&servers.len()) {
        text += &table_of_pairs(servers, has_rdma);
    }
    text
}

fn table_of_pairs(servers: &[usize], has_rdma: &[bool]) -> String {
    let (ranks, width) = (0..servers.len(), if has_rdma.contains(&true) { 5 } else { 4 });
    let link = |from: usize, to: usize| match servers[from] == servers[to] {
        true if from == to => "-",
        true => "shm",
        false if has_rdma[from] && has_rdma[to] => "roce",
        false => "tcp",
    };
    let row = |from| {
        let links: String = ranks.clone().map(|to| format!("{:>width$}", link(from, to))).collect();
        format!("{from:>4}{links}\n")
    };
    let heading: String = ranks.clone().map(|rank| format!("{rank:>width$}")).collect();
    format!("\nrank{heading}\n{}", ranks.clone().map(row).collect::<String>())
}

/// Ascending numbers, with each evenly spaced run of three or more as a range.
fn abridged(mut numbers: &[usize]) -> String {
    let mut parts = Vec::new();
    while let Some(&first) = numbers.first() {
        let step = numbers.get(1).map_or(1, |second| second - first);
        let steps = numbers.windows(2).take_while(|pair| pair[1] - pair[0] == step).count();
        let (part, used) = match (steps, step) {
            (..2, _) => (first.to_string(), 1),
            (_, 1) => (format!("{first}-{}", numbers[steps]), steps + 1),
            _ => (format!("{first}-{} by {step}", numbers[steps]), steps + 1),
        };
        parts.push(part);
        numbers = &numbers[used..];
    }
    parts.join(", ")
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[test]
fn a_pair_on_two_servers_uses_roce_if_both_have_a_port() {
    let text = describe(&[0, 0, 1, 2], &[true, true, true, false]);
    assert!(text.contains("roce between servers: 2 pairs\ntcp between servers: 3 pairs"), "{text}");
    assert!(text.contains("   0    -  shm roce  tcp\n"), "{text}");
}
