//! Times calls on the servers of `cargo xtask shaped`, and prints how far off the simulator is.
//!
//! Arguments: each server's rate, such as `1gbit`, and then any algorithms to force in turn.

use std::error::Error;
use std::thread;
use std::time::{Duration, Instant};

use hccl::plan::{Cluster, Forecast, Tier};
use hccl::schedule::Collective::{self, AllGather, AllReduce, AllToAll, Broadcast};
use hccl::{Algorithm, Buffer, Communicator, Config, Reduction};

const COLLECTIVES: [Collective; 4] = [AllReduce, AllGather, Broadcast { root: 0 }, AllToAll];
const MEBIBYTES: [usize; 2] = [1, 8];
const CALLS: usize = 7;
/// Long enough to fill the links' token buckets, at 500 Mbit/s or more.
const PAUSE: Duration = Duration::from_millis(5);

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let rate = arguments.next().and_then(|rate| bytes_per_second(&rate));
    let mut configs = arguments.map(|name| forcing(&name)).collect::<Result<Vec<_>, _>>()?;
    configs.resize_with(configs.len().max(1), Config::new);

    let world = Communicator::from_env()?;
    let servers = world.servers().into_iter().max().unwrap_or(0) + 1;
    let cluster = Cluster::new(servers, world.size() / servers)
        .bandwidth(Tier::Network, rate.ok_or("give a rate such as 1gbit or 500mbit")?)
        .network_burst(test_servers::BURST);
    for config in &configs {
        let world = world.subset(&Vec::from_iter(0..world.size()), config)?;
        for (collective, size) in COLLECTIVES.into_iter().flat_map(|op| MEBIBYTES.map(|m| (op, m)))
        {
            let measured = seconds(&world, collective, size << 20)?;
            if world.rank() == 0 {
                let forecast = Forecast::new(&cluster, collective, size << 20, config, |_| {})?;
                let chosen = forecast.candidates(|_| {}).remove(0);
                println!(
                    "{collective:9} {size} MiB  {:20} {:6.1} ms, simulated {:6.1} ms: {:+4.0}%",
                    chosen.name,
                    measured * 1e3,
                    chosen.seconds * 1e3,
                    (chosen.seconds / measured - 1.0) * 100.0
                );
            }
        }
    }
    Ok(world.barrier()?)
}

fn bytes_per_second(rate: &str) -> Option<f64> {
    let read =
        |(unit, bits): (&str, f64)| Some(rate.strip_suffix(unit)?.parse::<f64>().ok()? * bits);
    [("gbit", 1e9), ("mbit", 1e6)].into_iter().find_map(read).map(|bits| bits / 8.0)
}

fn forcing(name: &str) -> Result<Config, String> {
    let algorithm = Algorithm::ALL.iter().find(|algorithm| algorithm.to_string() == name);
    Ok(Config::new().algorithm(*algorithm.ok_or(format!("there is no algorithm {name:?}"))?))
}

/// What the simulator predicts: the time from a common start to the last rank's end. Calls back to
/// back would overlap, and a root is done as soon as its sockets have taken its data.
fn seconds(world: &Communicator, collective: Collective, bytes: usize) -> hccl::Result<f64> {
    let buffer = Buffer::<f32>::zeroed(bytes / size_of::<f32>() / world.size() * world.size())?;
    let mut data = buffer.write()?;
    let mut times = [0.0; CALLS];
    for time in &mut times {
        world.barrier()?;
        thread::sleep(PAUSE);
        world.barrier()?;
        let start = Instant::now();
        match collective {
            AllReduce => world.all_reduce(&mut data, Reduction::Sum)?,
            AllGather => world.all_gather(&mut data)?,
            Broadcast { root } => world.broadcast(&mut data, root)?,
            _ => world.all_to_all(&mut data)?,
        }
        *time = start.elapsed().as_secs_f64();
    }
    world.all_reduce(&mut times, Reduction::Max)?;
    times.sort_by(f64::total_cmp);
    Ok(times[CALLS / 2])
}
