//! The ranks of `cargo xtask instructions`: ranks 0 and 1 repeat an 8-byte AllReduce.

use std::thread::sleep;
use std::time::Duration;

use hccl::{Communicator, Config, Reduction, Result};

const CALLS: usize = 200;

/// Rank 0 comes this late to each call, so that it never waits, and too soon for rank 1 to sleep.
const DELAY: Duration = Duration::from_micros(100);

fn main() -> Result<()> {
    let world = Communicator::from_env()?;
    if world.rank() < 2 {
        let pair = match world.size() {
            2 => world.clone(),
            _ => world.subset(&[0, 1], &Config::new())?,
        };
        for _ in 0..CALLS {
            if world.rank() == 0 {
                sleep(DELAY);
            }
            let mut sums = [0.0; 2];
            counted_call(&pair, &[1.0; 2], &mut sums)?;
            assert_eq!(sums, [2.0; 2]);
        }
    }
    world.barrier()
}

#[inline(never)]
fn counted_call(pair: &Communicator, terms: &[f32], sums: &mut [f32]) -> Result<()> {
    pair.all_reduce((std::hint::black_box(terms), std::hint::black_box(sums)), Reduction::Sum)
}
