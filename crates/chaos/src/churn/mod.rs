//! Jobs that shrink and grow while ranks are killed, frozen and cut off, during one another too.
//! The supervisor starts each rank again when it exits.

mod judge;
mod rank;
mod supervise;

use std::time::Duration;

use fastrand::Rng;

pub use rank::{cut, play};
pub use supervise::run;

use crate::steps::{Op, Step};

#[derive(Clone, Debug)]
pub struct Churn {
    pub seed: u64,
    /// Each rank's server. With one, the job stays on this machine's.
    layout: Vec<usize>,
    steps: Vec<Step>,
    /// Each comes this long after the one before.
    events: Vec<(Duration, Event)>,
    /// How often a rank that is about to shrink or to grow is killed or frozen within that.
    strikes: usize,
    /// A rank that is spared, if all faults are kills. It must never have to exit.
    anchor: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
enum Event {
    Kill(usize),
    Freeze(usize),
    /// Of all that are frozen.
    Thaw,
    Cut {
        server: usize,
        length: Duration,
    },
}

impl Churn {
    /// `None` if the seed stands for a job with one fault.
    pub fn new(seed: u64) -> Option<Self> {
        let only_kills = match seed % 24 {
            2 => true,
            23 => false,
            _ => return None,
        };
        let random = &mut Rng::with_seed(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let (size, servers) = (random.usize(3..=8), random.usize(1..=3));
        let deal = |rank| if rank < servers { rank } else { random.usize(..servers) };
        let mut layout: Vec<_> = (0..size).map(deal).collect();
        random.shuffle(&mut layout[1..]);
        let mut steps: Vec<_> = (0..8).map(|_| Step::random(random, size)).collect();
        steps.retain(|step| step.op != Op::Send);
        steps.push(Step { op: Op::AllReduce, ..Step::random(random, size) });

        let anchor = only_kills.then(|| random.usize(..size));
        // Recovering from a kill takes milliseconds, and from silence seconds.
        let pause = |random: &mut Rng, longest: u64| {
            let longest = longest >> (3 * random.u32(..3));
            Duration::from_micros(random.u64(..longest))
        };
        let mut events = Vec::new();
        for _ in 0..random.usize(3..10) {
            let victim = (anchor.unwrap_or(0) + random.usize(usize::from(only_kills)..size)) % size;
            let event = match if only_kills { 0 } else { random.u8(..6) } {
                0 | 1 => Event::Kill(victim),
                2 => Event::Freeze(victim),
                3 => Event::Thaw,
                _ if servers == 1 => Event::Freeze(victim),
                _ => Event::Cut {
                    server: layout[victim],
                    length: Duration::from_millis(random.u64(..7000)),
                },
            };
            events.push((pause(random, if only_kills { 200_000 } else { 4_000_000 }), event));
        }
        events.push((pause(random, if only_kills { 200_000 } else { 5_000_000 }), Event::Thaw));
        Some(Self { seed, layout, steps, events, strikes: random.usize(..3), anchor })
    }

    pub fn name(&self) -> String {
        if self.anchor.is_some() { "Rejoins" } else { "RejoinsAndCuts" }.into()
    }
}
