//! `hccl topo`: showing a job's servers, the rails between them, and each pair of ranks' link.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use hccl::{Communicator, Reduction};

use crate::lists::{abridged, counted};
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
    let ports = gather(&world, hccl::internal::rdma_port(&world).unwrap_or_default())?;
    if world.rank() == 0 {
        let paths = |rank| hccl::internal::paths(&world, rank);
        io::stdout().write_all(describe(&world.servers(), &ports, paths).as_bytes())?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Every rank's `text`.
fn gather(world: &Communicator, text: String) -> Result<Vec<String>> {
    let mut longest = [text.len().max(1) as u64];
    world.all_reduce(&mut longest, Reduction::Max)?;
    let (mut ours, width) = (text.into_bytes(), longest[0] as usize);
    ours.resize(width, b' ');
    let mut all = vec![0; width * world.size()];
    world.all_gather((&ours, &mut all))?;
    Ok(all.chunks(width).map(|it| String::from_utf8_lossy(it).trim_end().into()).collect())
}

/// Takes each rank's server, its RDMA ports if it has any, and rank 0's paths to it.
fn describe(servers: &[usize], ports: &[String], paths: impl Fn(usize) -> Vec<String>) -> String {
    let has_rdma = &Vec::from_iter(ports.iter().map(|it| !it.is_empty()));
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
        text += &format!("server {server}: {}\n", abridged(ranks, usize::MAX));
    }
    text += &format!("shm within a server: {}\n", counted(within, "pair"));
    if roce > 0 {
        text += &format!("roce between servers: {}\n", counted(roce, "pair"));
    }
    text += &format!(
        "tcp between servers: {}\n",
        counted(pairs(servers.len()) - within - roce, "pair")
    );
    if members.len() > 1 {
        text += &rails(&members, ports, paths);
    }
    if (2..=MOST_IN_TABLE).contains(&servers.len()) {
        text += &table_of_pairs(servers, has_rdma);
    }
    text
}

/// Takes each server's ranks.
fn rails(members: &[Vec<usize>], ports: &[String], paths: impl Fn(usize) -> Vec<String>) -> String {
    let mut text = String::from("\n");
    for (server, ranks) in members.iter().enumerate() {
        for path in paths(ranks[0]) {
            text += &format!("tcp from server 0 to {server}: {path}\n");
        }
    }
    for (server, ranks) in members.iter().enumerate() {
        let mut users = BTreeMap::<_, Vec<_>>::new();
        for &rank in ranks.iter().filter(|&&rank| !ports[rank].is_empty()) {
            users.entry(&ports[rank]).or_default().push(rank);
        }
        for (port, ranks) in users {
            let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
            text += &format!(
                "rdma of server {server}, {noun} {}: {port}\n",
                abridged(&ranks, usize::MAX)
            );
        }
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

#[test]
fn a_pair_on_two_servers_uses_roce_if_both_have_a_port() {
    let ports = ["mlx5_0", "mlx5_0", "mlx5_1", ""].map(String::from);
    let text = describe(&[0, 0, 1, 2], &ports, |_| Vec::new());
    let rails = "\nrdma of server 0, ranks 0, 1: mlx5_0\nrdma of server 1, rank 2: mlx5_1\n\n";
    assert!(text.contains(rails), "{text}");
    assert!(text.contains("roce between servers: 2 pairs\ntcp between servers: 3 pairs"), "{text}");
    assert!(text.contains("   0    -  shm roce  tcp\n"), "{text}");
}

#[test]
fn texts_of_any_lengths_are_gathered() {
    const TEXTS: [&str; 3] = ["rxe0 port 1", "", "mlx5_0 port 2, GID 3"];
    let ranks = Communicator::for_threads(3, &hccl::Config::new()).unwrap();
    std::thread::scope(|scope| {
        for (world, text) in ranks.iter().zip(TEXTS) {
            scope.spawn(move || assert_eq!(gather(world, text.into()).unwrap(), TEXTS));
        }
    });
}
