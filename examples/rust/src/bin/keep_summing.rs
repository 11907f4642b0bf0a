//! Keeps summing while ranks are killed, until one is left. Start it with
//! `hccl run -n 4 --keep-going keep_summing`, and kill the processes that it lists.

use std::time::Duration;
use std::{process, thread};

use hccl::ErrorKind::{Mismatch, PeerLost, Timeout};
use hccl::Reduction::{Max, Sum};
use hccl::{Communicator, Result};

fn main() -> Result<()> {
    let (mut world, mut step) = (Communicator::from_env()?, 0);
    println!("rank {} is process {}", world.rank(), process::id());
    while let Err(error) = work(&world, &mut step) {
        eprintln!("{error}");
        world = regroup(&world)?;
    }
    println!("the last rank stops");
    Ok(())
}

fn work(world: &Communicator, step: &mut u64) -> Result<()> {
    // Some ranks may have finished the call in which the others failed.
    world.all_reduce(std::slice::from_mut(step), Max)?;
    if world.rank() == 0 {
        println!("{} ranks go on from step {step}", world.size());
    }
    while world.size() > 1 {
        let mut data = vec![*step; 100_000];
        world.all_reduce(&mut data, Sum)?;
        assert!(data.iter().all(|&sum| sum == *step * world.size() as u64));
        *step += 1;
        thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// More ranks may die meanwhile. A failed attempt adds them to the lost.
fn regroup(failed: &Communicator) -> Result<Communicator> {
    loop {
        match failed.shrink(&failed.lost_ranks()) {
            Err(error) if matches!(error.kind(), PeerLost | Timeout | Mismatch) => {
                eprintln!("{error}")
            }
            outcome => return outcome,
        }
    }
}
