//! Graphs, timed beside the same calls queued one by one.

use std::time::Instant;

use hccl::Reduction::{Max, Sum};
use hccl::{Buffer, Communicator, Result, Stream};

const WARM_UP: usize = 5;

fn main() -> Result<()> {
    let (world, stream) = (Communicator::from_env()?, Stream::new());
    let rounds = std::env::args().nth(1).map_or(101, |it| it.parse().expect("a number of rounds"));
    let compare = |name: &str, calls: &dyn Fn() -> Result<()>| {
        let graph = stream.capture(calls)?;
        let ways: [&dyn Fn() -> Result<()>; 2] = [calls, &|| stream.replay(&graph)];
        let [direct, replay] = median_microseconds(&world, &stream, ways, rounds)?;
        if world.rank() == 0 {
            let gain = direct / replay;
            println!("{name}: one by one {direct:.2} us, replayed {replay:.2} us, {gain:.2}x");
        }
        hccl::Result::Ok(())
    };

    for (calls, bytes) in
        [(200, 256), (2, 256), (1, 256), (50, 4 << 10), (50, 32 << 10), (8, 1 << 20), (2, 8 << 20)]
    {
        let buffers = (0..calls).map(|_| Buffer::<f32>::zeroed(bytes / size_of::<f32>()));
        let buffers = buffers.collect::<Result<Vec<_>>>()?;
        compare(&format!("{calls} AllReduces of {bytes} bytes"), &|| {
            buffers.iter().try_for_each(|buffer| world.all_reduce(stream.with(buffer), Sum))
        })?;
    }

    let largest = Buffer::from_slice(&[world.rank() as f32; 64])?;
    compare("200 that each need the one before", &|| {
        (0..200).try_for_each(|_| world.all_reduce(stream.with(&largest), Max))
    })?;
    assert_eq!(largest.read()?[..], [(world.size() - 1) as f32; 64]);
    Ok(())
}

/// The two ways take turns, so that both meet the same machine.
fn median_microseconds(
    world: &Communicator,
    stream: &Stream,
    ways: [&dyn Fn() -> Result<()>; 2],
    rounds: usize,
) -> Result<[f64; 2]> {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..WARM_UP + rounds.max(1) {
        for (way, times) in ways.iter().zip(&mut times) {
            world.barrier()?;
            let start = Instant::now();
            way().and_then(|()| stream.synchronize())?;
            times.push(start.elapsed().as_secs_f64() * 1e6);
        }
    }
    Ok(times.map(|mut times| {
        let timed = &mut times[WARM_UP..];
        timed.sort_by(f64::total_cmp);
        timed[timed.len() / 2]
    }))
}
