//! Each stream's share of a long message, by measured rate.
//!
//! A part is timed from when its stream could start on it until it is acknowledged. Only a part
//! that came clearly last says how fast its rail is: the others may have passed in a burst that the
//! rail cannot keep up, and parts that come together show only when their receiver looked. So the
//! last one's estimate follows what was measured, and the others' creep up until they come last.

use std::collections::VecDeque;
use std::time::Duration;

/// A shorter message gains less from a second rail than the system calls cost.
pub(super) const STRIPE_FROM: usize = 64 << 10;

/// In Mbit/s, for a rail that claims no speed.
const USUAL_SPEED: u32 = 10_000;

/// A share grows faster than its rate, since a slow rail that is given too much holds up them all.
const EXPONENT: f64 = 1.2;
/// A rail that would get less gets nothing.
const LEAST_SHARE: f64 = 1.0 / 32.0;

/// An estimate is the mean of about this many measurements.
const MEMORY: f64 = 16.0;
/// What each message adds to the estimate of a rail that is not last, and of one that is not used.
const CREEP: f64 = 1.005;
const CREEP_WHEN_UNUSED: f64 = 1.0001;

struct Rate {
    bytes_per_second: f64,
    measurements: f64,
    /// When its latest timed part was acknowledged.
    free_at: Duration,
}

struct Part {
    stream: usize,
    len: usize,
    number: u64,
    acked_at: Option<Duration>,
}

#[derive(Default)]
pub(super) struct Rates {
    /// By stream.
    rates: Vec<Rate>,
    /// The messages that are being timed, each with the time at which it was queued.
    timed: VecDeque<(Duration, Vec<Part>)>,
}

impl Rates {
    pub fn add(&mut self, speed: Option<u32>) {
        let bytes_per_second = f64::from(speed.unwrap_or(USUAL_SPEED).max(1)) * 1e6 / 8.0;
        self.rates.push(Rate { bytes_per_second, measurements: 0.0, free_at: Duration::ZERO });
    }

    pub fn of(&self, stream: usize) -> f64 {
        self.rates[stream].bytes_per_second
    }

    /// Cuts `len` bytes into a part for each of the `streams` that is worth using. The parts are to
    /// be the frames from `number` on.
    pub fn cut(
        &mut self,
        (len, number): (usize, u64),
        streams: &[usize],
        now: Duration,
    ) -> Vec<(usize, usize)> {
        let best = streams.iter().map(|&it| self.of(it)).fold(0.0, f64::max);
        let mut weights = Vec::new();
        for &stream in streams {
            match (self.of(stream) / best).powf(EXPONENT) {
                ..LEAST_SHARE => self.rates[stream].bytes_per_second *= CREEP_WHEN_UNUSED,
                weight => weights.push((stream, weight)),
            }
        }
        let total: f64 = weights.iter().map(|it| it.1).sum();
        let share = |&(stream, weight): &(_, f64)| (stream, (len as f64 * weight / total) as usize);
        let mut parts = Vec::from_iter(weights.iter().map(share));
        parts[0].1 += len - parts.iter().map(|it| it.1).sum::<usize>();
        if parts.len() > 1 {
            let part = |(&(stream, len), number)| Part { stream, len, number, acked_at: None };
            self.timed.push_back((now, parts.iter().zip(number..).map(part).collect()));
        }
        parts
    }

    /// Takes an acknowledgement, which tells by their numbers which frames have come.
    #[inline]
    pub fn note_ack(&mut self, has_come: impl Fn(u64) -> bool, now: Duration) {
        for part in self.timed.iter_mut().flat_map(|(_, parts)| parts) {
            part.acked_at = part.acked_at.or(has_come(part.number).then_some(now));
        }
        while self.timed.front().is_some_and(|it| it.1.iter().all(|part| part.acked_at.is_some()))
            && let Some((queued_at, parts)) = self.timed.pop_front()
        {
            self.measure(queued_at, parts);
        }
    }

    /// Stops timing the messages that are under way, since a rail has broken.
    pub fn interrupt(&mut self) {
        self.timed.clear();
    }

    fn measure(&mut self, queued_at: Duration, mut parts: Vec<Part>) {
        parts.sort_by_key(|part| part.acked_at);
        let [others @ .., last] = &parts[..] else { return };
        let end = |part: &Part| part.acked_at.unwrap_or_default();
        let took = end(last).saturating_sub(queued_at.max(self.rates[last.stream].free_at));
        let lateness = end(last) - others.last().map_or(end(last), end);
        parts.iter().for_each(|part| self.rates[part.stream].free_at = end(part));
        if lateness <= took / 8 {
            return;
        }
        let rate = &mut self.rates[last.stream];
        // Bounded, since a receiver that was descheduled looks like a rail that has stopped.
        let error = (last.len as f64 / took.as_secs_f64() / rate.bytes_per_second).clamp(0.5, 2.0);
        rate.measurements = MEMORY.min(rate.measurements + 1.0);
        rate.bytes_per_second *= error.powf(1.0 / rate.measurements);
        others.iter().for_each(|part| self.rates[part.stream].bytes_per_second *= CREEP);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::MAX_MESSAGE;

    /// How many times as fast as the best rail alone they all carry one message after another, once
    /// they have carried 32 MiB. Each has this speed in Mbit/s, and passes a `burst` at once.
    fn gain(speeds: &[f64], burst: f64) -> f64 {
        let (mut rates, streams) = (Rates::default(), Vec::from_iter(0..speeds.len()));
        streams.iter().for_each(|_| rates.add(None));
        let seconds = |bytes: f64, stream: usize| bytes * 8e-6 / speeds[stream];
        // When each rail's bucket of tokens was, or will be, empty.
        let (mut empty_at, mut now, mut start) = (vec![f64::MIN; speeds.len()], 0.0, 0.0);
        let (warm_up, messages) = (128, 1024);
        for message in 0..warm_up + messages {
            start = if message == warm_up { now } else { start };
            let parts = rates.cut((MAX_MESSAGE, 0), &streams, Duration::from_secs_f64(now));
            assert_eq!(parts.iter().map(|it| it.1).sum::<usize>(), MAX_MESSAGE);
            let end = |(number, &(stream, len)): (u64, &(usize, usize))| {
                let begun = empty_at[stream].max(now - seconds(burst, stream));
                empty_at[stream] = begun + seconds(len as f64, stream);
                (empty_at[stream].max(now) + 20e-6, number)
            };
            let mut ends = Vec::from_iter((0..).zip(&parts).map(end));
            ends.sort_by(|a, b| a.0.total_cmp(&b.0));
            for (end, number) in ends {
                now = end;
                rates.note_ack(|it| it == number, Duration::from_secs_f64(now));
            }
        }
        let alone = streams.iter().map(|&it| seconds(MAX_MESSAGE as f64, it));
        (alone.fold(f64::MAX, f64::min) + 20e-6) * f64::from(messages) / (now - start)
    }

    #[test]
    fn equal_rails_add_up_and_a_slow_one_holds_up_nothing() {
        for burst in [0.0, 256e3] {
            for (speeds, least) in [
                (&[1e3, 1e3][..], 1.85),
                (&[1e3; 4], 3.4),
                (&[1e3, 500.0], 1.35),
                (&[1e3, 100.0], 1.0),
                (&[100.0, 1e3], 1.0),
                (&[100.0, 25e3], 0.95),
            ] {
                let gain = gain(speeds, burst);
                assert!(gain >= least, "{speeds:?} with a burst of {burst} give {gain}");
            }
        }
    }
}
