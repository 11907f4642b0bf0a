//! Averages `f32` gradients with half the traffic, by sending them as `bf16`.
//!
//! A ring would round each sum to 8 bits at every hop. Here a block's owner adds all shares in one
//! fold, which accumulates in `f32`, and only the finished blocks go round the ring.

use hccl::schedule::Buffer::{Input, Output};
use hccl::schedule::{Collective, Operator, Round, Schedule, Seat, shares};
use hccl::{Communicator, Config, Reduction, bf16};

fn rounding_once(me: Seat) -> Schedule {
    let reduce = Round::new().send_each(me.others().map(|peer| (peer, Input.block(peer)))).fold(
        Output.block(me.rank),
        shares(me, Input.block(me.rank), 0..me.ranks),
        me.ranks > 1,
    );
    let share = (1..me.ranks).map(|hop| {
        let (leaving, arriving) = (Output.block(me.behind(hop - 1)), Output.block(me.behind(hop)));
        Round::new().send(me.ahead(1), leaving).recv(me.behind(1), arriving)
    });
    Schedule::new(me.ranks, [reduce].into_iter().chain(share))
}

fn average_as_bf16(world: &Communicator, gradients: &mut [f32]) -> hccl::Result<()> {
    let mut compressed: Vec<_> = gradients.iter().copied().map(bf16::from_f32).collect();
    world.all_reduce(&mut compressed, Reduction::Average)?;
    gradients.iter_mut().zip(compressed).for_each(|(gradient, mean)| *gradient = mean.to_f32());
    Ok(())
}

fn main() -> hccl::Result<()> {
    // A strict communicator refuses any operator that rounds more than once.
    let exact = Communicator::from_env_with_config(&Config::new().strict(true))?;
    let operator = Operator::new("rounding once", Collective::AllReduce, rounding_once);
    let compressing = exact.with_operator(&operator)?;

    let gradient = |index: usize| 1.5 + ((index + 7 * exact.rank()) as f32).sin();
    let mut gradients: Vec<_> = (0..1_000_003).map(gradient).collect();
    let mut expected = gradients.clone();
    exact.all_reduce(&mut expected, Reduction::Average)?;
    average_as_bf16(&compressing, &mut gradients)?;

    // The shares are rounded, and then their mean, however many ranks there are.
    let bound = bf16::EPSILON.to_f32();
    assert!(gradients.iter().zip(expected).all(|(got, mean)| (got / mean - 1.0).abs() <= bound));
    println!("rank {} has every mean to within {:.1}%", exact.rank(), bound * 100.0);
    Ok(())
}
