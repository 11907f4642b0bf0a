//! The recovery logic on a simulated clock and network.

mod shrinking;
mod stalls;
mod surveys;

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use rustc_hash::FxHashMap;

const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

/// Delays each message by up to 2 ms, keeps a pair's in order, and loses some.
struct Network<M> {
    now: Duration,
    seed: u64,
    draws: u64,
    loss_percent: u64,
    /// By time of arrival, then of sending.
    in_flight: BTreeMap<(Duration, u64), (usize, usize, M)>,
    last_arrival: FxHashMap<(usize, usize), Duration>,
    sent: u64,
}

impl<M> Network<M> {
    fn new(seed: u64, loss_percent: u64) -> Self {
        let (in_flight, last_arrival) = Default::default();
        Self { now: Duration::ZERO, seed, draws: 0, loss_percent, in_flight, last_arrival, sent: 0 }
    }

    fn below(&mut self, bound: u64) -> u64 {
        self.draws += 1;
        BuildHasherDefault::<DefaultHasher>::new().hash_one((self.seed, self.draws)) % bound
    }

    fn within(&mut self, span: Duration) -> Duration {
        Duration::from_micros(self.below(span.as_micros() as u64))
    }

    fn send(&mut self, from: usize, to: usize, message: M) {
        self.sent += 1;
        if from == to || self.below(100) >= self.loss_percent {
            let arrival = self.now + self.within(2 * MILLISECOND);
            let last = self.last_arrival.entry((from, to)).or_default();
            *last = arrival.max(*last);
            self.in_flight.insert((*last, self.sent), (from, to, message));
        }
    }

    /// The next sender, receiver and message before `deadline`. Time passes until then.
    fn next(&mut self, deadline: Duration) -> Option<(usize, usize, M)> {
        let due = self.in_flight.first_entry().filter(|entry| entry.key().0 < deadline);
        self.now = due.as_ref().map_or(deadline, |entry| entry.key().0);
        due.map(|entry| entry.remove())
    }
}
