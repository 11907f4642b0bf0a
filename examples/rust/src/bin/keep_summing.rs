//! Keeps summing while ranks are killed and replaced, and ends with the total of an undisturbed run.
//! Start it with `hccl run -n 4 --restart 3 keep_summing 20000`, and kill the processes that it
//! lists. Without a number of steps, it goes on until one rank is left.

use std::time::Duration;
use std::{env, process, thread};

use hccl::ErrorKind::{Mismatch, PeerLost, Timeout};
use hccl::Reduction::{Max, Sum};
use hccl::{Communicator, Config, Result};

/// A step has this many parts, however many ranks there are to share them.
const PARTS: u64 = 64;

fn main() -> Result<()> {
    let steps = env::args().nth(1).map(|steps| steps.parse().expect("a number of steps"));
    let (mut world, mut state) = (Communicator::join(&Config::new())?, [0, 0]);
    println!("rank {} is process {}", world.rank(), process::id());
    loop {
        world = match work(&world, &mut state, steps) {
            Ok(Some(grown)) => grown,
            Ok(None) => break,
            Err(error) => regroup(&world, error)?,
        };
    }
    match steps {
        Some(_) if world.rank() > 0 => {}
        Some(steps) => println!("the total of {steps} steps is {}", state[1]),
        None => println!("the last rank stops"),
    }
    Ok(())
}

/// Returns at the end, or with a communicator that has newcomers.
fn work(
    world: &Communicator,
    state: &mut [u64; 2],
    steps: Option<u64>,
) -> Result<Option<Communicator>> {
    // Newcomers know nothing, and some ranks may have finished the call in which the others failed.
    // The step and the total only grow. A call that fails may leave its output half written.
    let mut latest = *state;
    world.all_reduce(&mut latest, Max)?;
    *state = latest;
    let [step, total] = state;
    if world.rank() == 0 {
        println!("{} ranks go on from step {step}", world.size());
    }
    while steps.map_or(world.size() > 1, |steps| *step < steps) {
        if let Some(grown) = world.grow()? {
            return Ok(Some(grown));
        }
        let parts = (world.rank() as u64..PARTS).step_by(world.size());
        let mut data = vec![parts.map(|part| *step + part).sum::<u64>(); 100_000];
        world.all_reduce(&mut data, Sum)?;
        assert!(data.iter().all(|&sum| sum == *step * PARTS + PARTS * (PARTS - 1) / 2));
        (*step, *total) = (*step + 1, *total + data[0]);
        thread::sleep(Duration::from_millis(1));
    }
    Ok(None)
}

/// More ranks may die meanwhile. A failed attempt adds them to the lost.
fn regroup(failed: &Communicator, mut error: hccl::Error) -> Result<Communicator> {
    loop {
        eprintln!("{error}");
        error = match failed.shrink(&failed.lost_ranks()) {
            Err(error) if matches!(error.kind(), PeerLost | Timeout | Mismatch) => error,
            outcome => return outcome,
        };
    }
}
