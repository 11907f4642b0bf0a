//! How long each algorithm takes to make its slowest schedule among 32,000 ranks.
//!
//! A communicator makes a schedule once, in memory that it has never touched. So each is timed in a
//! process of its own, which is this program with the case's number as its argument.

use std::env;
use std::hint::black_box;
use std::process::Command;
use std::time::Instant;

use hccl_plan::Collective::{self, *};
use hccl_plan::{Algorithm, Policy, Topology, select};

const RANKS: usize = 32_000;
const SERVERS: [usize; 2] = [4000, 1];
const TRIES: usize = 5;
const COLLECTIVES: [Collective; 8] = {
    let root = 0;
    let (scatter, gather) = (Scatter { root }, Gather { root });
    [
        AllReduce,
        AllGather,
        ReduceScatter,
        AllToAll,
        Broadcast { root },
        Reduce { root },
        scatter,
        gather,
    ]
};

#[derive(Clone, Copy)]
struct Case {
    servers: usize,
    algorithm: Algorithm,
    collective: Collective,
    rank: usize,
}

fn main() {
    let mut cases = Vec::new();
    for (servers, &algorithm) in
        SERVERS.into_iter().flat_map(|s| Algorithm::ALL.iter().map(move |a| (s, a)))
    {
        // The root or hub, and the leader that relays most.
        for (collective, rank) in COLLECTIVES.into_iter().flat_map(|it| [(it, 0), (it, 8)]) {
            cases.push(Case { servers, algorithm, collective, rank });
        }
    }
    if let Some(number) = env::args().find_map(|argument| argument.parse::<usize>().ok()) {
        return print!("{}", milliseconds(cases[number]));
    }
    let timed = Vec::from_iter(cases.into_iter().zip((0..).map(median_of_processes)));
    for alike in timed.chunk_by(|a, b| a.0.algorithm == b.0.algorithm) {
        let (case, time) = alike.iter().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
        let Case { servers, algorithm, collective, rank } = case;
        println!(
            "{servers:4} servers, {algorithm:8} {time:5.2} ms for rank {rank} of {collective:?}"
        );
    }
}

fn median_of_processes(number: usize) -> f64 {
    let mut times = [(); TRIES].map(|()| {
        let output = Command::new(env::current_exe().unwrap()).arg(number.to_string()).output();
        String::from_utf8(output.unwrap().stdout).unwrap().parse::<f64>().unwrap()
    });
    times.sort_by(f64::total_cmp);
    times[TRIES / 2]
}

fn milliseconds(Case { servers, algorithm, collective, rank }: Case) -> f64 {
    let topology = Topology::uniform(servers, RANKS / servers);
    let start = Instant::now();
    let plan = select(collective, &topology, 64 << 20, &Policy::new(false, Some(algorithm)));
    let _schedule = black_box(plan.schedule(collective, &topology, rank));
    start.elapsed().as_secs_f64() * 1e3
}
