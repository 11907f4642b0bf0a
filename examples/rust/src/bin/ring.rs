//! A ring all-reduce: simulated, drawn to the file given, and timed beside the built-in ring.

use std::error::Error;
use std::time::Instant;
use std::{env, fs};

use hccl::plan::{Cluster, Forecast};
use hccl::schedule::Buffer::{Input, Output};
use hccl::schedule::{Collective, Operator, Round, Schedule, Seat, shares};
use hccl::{Algorithm, Buffer, Communicator, Config, Reduction};

/// Each block makes one lap that collects every rank's share, and one that hands out the total.
fn ring(me: Seat) -> Schedule {
    let (next, previous) = (me.ahead(1), me.behind(1));
    if me.ranks == 1 {
        return Schedule::new(1, [Round::new().keep(Input.block(0))]);
    }
    let collect = (1..me.ranks).map(|hop| {
        let leaving = if hop == 1 { Input } else { Output }.block(me.behind(hop));
        let arriving = me.behind(hop + 1);
        let operands = shares(me, Input.block(arriving), [previous, me.rank]);
        Round::new().send(next, leaving).fold(Output.block(arriving), operands, arriving == me.rank)
    });
    let hand_out = (1..me.ranks).map(|hop| {
        let (leaving, arriving) = (Output.block(me.behind(hop - 1)), Output.block(me.behind(hop)));
        Round::new().send(next, leaving).recv(previous, arriving)
    });
    Schedule::new(me.ranks, collect.chain(hand_out))
}

fn main() -> Result<(), Box<dyn Error>> {
    let operator = Operator::new("my ring", Collective::AllReduce, ring);
    let built_in = Communicator::from_env_with_config(&Config::new().algorithm(Algorithm::Ring))?;
    let mine = built_in.with_operator(&operator)?;

    if mine.rank() == 0 {
        let forecast = Forecast::of_operator(&Cluster::new(4, 2), &operator, 64 << 20, |_| {})?;
        for candidate in &forecast.candidates(|_| {})[..2] {
            println!(
                "simulated on 4 x 2 ranks: {}, {:.0} ms",
                candidate.name,
                candidate.seconds * 1e3
            );
        }
        if let Some(path) = env::args_os().nth(1) {
            fs::write(path, forecast.svg()?)?;
        }
    }
    for kibibytes in [64, 4096] {
        let [mine, theirs] = median_microseconds([&mine, &built_in], kibibytes << 10)?;
        if built_in.rank() == 0 {
            println!("measured for {kibibytes} KiB: my ring {mine:.0} us, built-in {theirs:.0} us");
        }
    }
    Ok(())
}

/// The communicators take turns, so that both meet the same machine.
fn median_microseconds(worlds: [&Communicator; 2], bytes: usize) -> hccl::Result<[f64; 2]> {
    let buffer = Buffer::<f32>::zeroed(bytes / size_of::<f32>())?;
    let mut data = buffer.write()?;
    let mut times = [[0.0; 51]; 2];
    for call in 0..times[0].len() {
        for (world, times) in worlds.iter().zip(&mut times) {
            data.fill(1.0);
            world.barrier()?;
            let start = Instant::now();
            world.all_reduce(&mut data, Reduction::Sum)?;
            times[call] = start.elapsed().as_secs_f64() * 1e6;
            assert_eq!([data[0], data[data.len() - 1]], [world.size() as f32; 2]);
        }
    }
    Ok(times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    }))
}
