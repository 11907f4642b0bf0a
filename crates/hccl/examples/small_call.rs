//! The ranks of `cargo xtask instructions`: ranks 0 and 1 repeat an 8-byte AllReduce.

use std::thread::sleep;
use std::time::Duration;

use hccl::{Communicator, Config, Reduction, Result};

const BATCHES: usize = 30;
const CALLS: usize = 32;

/// Rank 0 comes this late to each call, so that it never waits, and too soon for rank 1 to sleep.
const DELAY: Duration = Duration::from_micros(100);

fn main() -> Result<()> {
    let world = Communicator::from_env()?;
    if world.rank() < 2 {
        let pair = match world.size() {
            2 => world.clone(),
            _ => world.subset(&[0, 1], &Config::new())?,
        };
        (0..BATCHES).try_for_each(|_| batch(&pair))?;
    }
    world.barrier()
}

#[inline(never)]
fn batch(pair: &Communicator) -> Result<()> {
    // Rank 1 has gone to sleep while the last batch's count was written.
    (0..2).try_for_each(|_| pair.all_reduce((&[1.0_f32; 2], &mut [0.0; 2]), Reduction::Sum))?;
    for _ in 0..CALLS {
        if pair.rank() == 0 {
            sleep(DELAY);
        }
        let mut sums = [0.0; 2];
        counted_call(pair, &[1.0; 2], &mut sums)?;
        assert_eq!(sums, [2.0; 2]);
    }
    Ok(())
}

#[inline(never)]
fn counted_call(pair: &Communicator, terms: &[f32], sums: &mut [f32]) -> Result<()> {
    pair.all_reduce((std::hint::black_box(terms), std::hint::black_box(sums)), Reduction::Sum)
}
