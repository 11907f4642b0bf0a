//! Which of two ranks' ports are tried together, and when. It does no I/O and reads no clock.
//!
//! Only a try shows whether two ports have a path. The likeliest pairs go first, and others follow
//! for as long as one of their ports has no rail. Both ends keep this state, and one acts on it.

use std::net::Ipv6Addr;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::verbs::{LEAST_MTU, MOST_MTU};
use crate::link::net::Retry;

/// The first and the longest wait after a failed attempt, for a pair that has worked, ...
const HEALING: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(8)];
/// ... for one that never has, ...
const SEARCHING: [Duration; 2] = [Duration::from_secs(30), Duration::from_secs(1000)];
/// ... and after a second break, since each may have held up a call.
const FLAPPING: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(1000)];
/// A pair that stays open this long starts with a clean record.
const STEADY: Duration = Duration::from_secs(600);
/// The longest wait for a pair that has worked, while messages are waiting too.
const URGENT: Duration = Duration::from_secs(1);

/// What a rank tells its peer of a port.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub gid: Ipv6Addr,
    pub is_infiniband: bool,
    /// In Mbit/s.
    pub speed: Option<u32>,
}

impl Summary {
    fn is_ipv4(&self) -> bool {
        self.gid.to_canonical().is_ipv4()
    }

    fn is_alike(&self, other: &Self) -> bool {
        (self.is_infiniband, self.is_ipv4()) == (other.is_infiniband, other.is_ipv4())
    }

    /// A guess at whether they share a subnet: a GID has no mask.
    fn is_near(&self, other: &Self) -> bool {
        let prefix = if self.is_ipv4() { 15 } else { 8 };
        self.gid.octets()[..prefix] == other.gid.octets()[..prefix]
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Idle,
    Trying,
    Open,
}

pub(super) struct Pair {
    /// The leader's and the follower's.
    pub ports: [usize; 2],
    /// A ceiling on its packets, in bytes.
    pub mtu: u32,
    /// The number of its latest attempt, from 1.
    pub attempt: u32,
    pub has_worked: bool,
    is_near: bool,
    state: State,
    since: Instant,
    /// Failed attempts in a row, and breaks that came soon after one another.
    failures: u32,
    breaks: u32,
}

/// Why no rail is to be expected any more.
#[derive(Debug, PartialEq)]
pub(super) enum Outcome {
    NeverOpened,
    Spent { attempts: u32 },
    TimedOut,
}

pub(super) struct Pairing {
    pub pairs: Vec<Pair>,
    retry: Retry,
    /// Whether messages wait for a rail.
    is_required: bool,
    last_break: Option<Instant>,
}

impl Pairing {
    /// Takes the leader's ports and the follower's.
    pub fn new(ports: [&[Summary]; 2], (retry, is_required): (Retry, bool), now: Instant) -> Self {
        let mut pairs = Vec::new();
        for (first, one) in ports[0].iter().enumerate() {
            let others = ports[1].iter().enumerate().filter(|(_, other)| one.is_alike(other));
            pairs.extend(others.map(|(second, other)| Pair {
                ports: [first, second],
                mtu: MOST_MTU,
                attempt: 0,
                has_worked: false,
                is_near: one.is_near(other),
                state: State::Idle,
                since: now,
                failures: 0,
                breaks: 0,
            }));
        }
        Self { pairs, retry, is_required, last_break: None }
    }

    /// The pair to try now, if there is one.
    pub fn next(&self, now: Instant) -> Option<usize> {
        let due = self.schedule().filter(|&(_, due)| due <= now);
        let rank = |&index: &usize| {
            let pair @ Pair { ports, .. } = &self.pairs[index];
            let load: usize = self.loads(pair).iter().sum();
            // Like servers have like ports on the same switch.
            (!pair.has_worked, pair.failures, !pair.is_near, load, ports[0] != ports[1])
        };
        due.map(|(index, _)| index).min_by_key(rank)
    }

    /// When there will be one, unless something happens first.
    pub fn due(&self) -> Option<Instant> {
        self.schedule().map(|(_, due)| due).min()
    }

    pub fn begin(&mut self, index: usize, attempt: u32) {
        (self.pairs[index].state, self.pairs[index].attempt) = (State::Trying, attempt);
    }

    pub fn open(&mut self, index: usize, now: Instant) {
        let pair = &mut self.pairs[index];
        (pair.state, pair.since, pair.has_worked, pair.failures) = (State::Open, now, true, 0);
    }

    /// Ends an attempt, or a rail's life. The probe may have shown that a lower `mtu` passes.
    pub fn close(&mut self, index: usize, mtu: Option<u32>, now: Instant) {
        let pair = &mut self.pairs[index];
        match (pair.state, mtu.filter(|mtu| (LEAST_MTU..pair.mtu).contains(mtu))) {
            (State::Open, _) => {
                pair.breaks = if now < pair.since + STEADY { pair.breaks + 1 } else { 1 };
                self.last_break = Some(now);
            }
            (_, Some(mtu)) => (pair.mtu, pair.failures) = (mtu, 0),
            (_, None) => pair.failures += 1,
        }
        (pair.state, pair.since) = (State::Idle, now);
    }

    /// Ask when an attempt has failed: while one is under way, the peer may only be stopped.
    pub fn outcome(&self, timeout: Duration, now: Instant) -> Option<Outcome> {
        let is_done = |pair: &Pair| match self.retry {
            _ if !pair.has_worked => pair.failures > 0,
            Retry::Counted { attempts, .. } => pair.failures >= attempts,
            _ => false,
        };
        match (self.last_break, self.retry) {
            _ if self.has_open() => None,
            (None, _) => self.pairs.iter().all(is_done).then_some(Outcome::NeverOpened),
            (_, Retry::Counted { attempts, .. }) if self.pairs.iter().all(is_done) => {
                Some(Outcome::Spent { attempts })
            }
            (Some(since), _) => (now - since >= timeout).then_some(Outcome::TimedOut),
        }
    }

    pub fn has_open(&self) -> bool {
        self.pairs.iter().any(|pair| pair.state == State::Open)
    }

    /// The pairs that are worth trying, each with the time for that.
    fn schedule(&self) -> impl Iterator<Item = (usize, Instant)> {
        self.pairs.iter().enumerate().filter_map(|(index, pair)| {
            let is_wanted =
                pair.state == State::Idle && (pair.has_worked || self.loads(pair).contains(&0));
            Some((index, pair.since.checked_add(is_wanted.then(|| self.wait(pair))??)?))
        })
    }

    /// How many rails each of its ports has, or is getting.
    fn loads(&self, pair: &Pair) -> [usize; 2] {
        let busy = || self.pairs.iter().filter(|other| other.state != State::Idle);
        [0, 1].map(|end| busy().filter(|other| other.ports[end] == pair.ports[end]).count())
    }

    fn wait(&self, pair: &Pair) -> Option<Duration> {
        if !pair.has_worked {
            let may_try = pair.failures == 0 || self.retry != Retry::Never;
            return may_try.then(|| backoff(SEARCHING, pair.failures));
        }
        let longest = if self.is_required && !self.has_open() { URGENT } else { Duration::MAX };
        let rest = backoff(FLAPPING, pair.breaks.saturating_sub(1)).min(longest);
        match (self.retry, pair.failures) {
            (Retry::Never, _) => None,
            (Retry::UntilTimeout, 0) => Some(rest),
            (Retry::UntilTimeout, failures) => Some(backoff(HEALING, failures).min(longest)),
            (Retry::Counted { hold, .. }, 0) => Some(hold.max(rest)),
            (Retry::Counted { attempts, interval, .. }, failures) => {
                (failures < attempts).then_some(interval)
            }
        }
    }
}

/// Nothing for a `count` of 0, and then twice as much each time.
fn backoff([first, longest]: [Duration; 2], count: u32) -> Duration {
    count.checked_sub(1).map_or(Duration::ZERO, |it| longest.min(first * (1 << it.min(16))))
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const TIMEOUT: Duration = Duration::from_secs(60);

    /// Each port is in the subnet with this number.
    fn between(subnets: [&[u8]; 2], terms: (Retry, bool), now: Instant) -> Pairing {
        let port = |&subnet: &u8| {
            let gid = Ipv4Addr::new(10, 0, subnet, 1).to_ipv6_mapped();
            Summary { gid, is_infiniband: false, speed: None }
        };
        let [ours, theirs] = subnets.map(|it| Vec::from_iter(it.iter().map(port)));
        Pairing::new([&ours, &theirs], terms, now)
    }

    /// Tries all that is due, round after round. Tells what has opened, and in how many rounds.
    fn settle(
        pairing: &mut Pairing,
        now: Instant,
        has_path: impl Fn([usize; 2]) -> bool,
    ) -> (Vec<[usize; 2]>, usize) {
        let mut rounds = 0;
        while pairing.next(now).is_some() {
            let begin = || pairing.next(now).inspect(|&index| pairing.begin(index, 1));
            for index in Vec::from_iter(std::iter::from_fn(begin)) {
                match has_path(pairing.pairs[index].ports) {
                    true => pairing.open(index, now),
                    false => pairing.close(index, None, now),
                }
            }
            rounds += 1;
        }
        let open = pairing.pairs.iter().filter(|pair| pair.state == State::Open);
        (open.map(|pair| pair.ports).collect(), rounds)
    }

    #[test]
    fn the_first_round_pairs_by_subnet_and_then_by_position() {
        let now = Instant::now();
        for (subnets, expected) in [
            ([&[1, 2][..], &[2, 1]], &[[0, 1], [1, 0]][..]),
            ([&[1, 1], &[1, 1]], &[[0, 0], [1, 1]]),
            ([&[1, 2], &[3, 4]], &[[0, 0], [1, 1]]),
            ([&[1, 1], &[1, 1, 1, 1]], &[[0, 0], [0, 2], [1, 1], [1, 3]]),
        ] {
            let mut pairing = between(subnets, (Retry::UntilTimeout, false), now);
            assert_eq!(settle(&mut pairing, now, |_| true), (expected.to_vec(), 1));
            assert_eq!(pairing.due(), None);
        }
    }

    #[test]
    fn whatever_paths_there_are_every_port_that_has_one_is_used() {
        let now = Instant::now();
        for paths in 0..1 << 9 {
            let has_path = |[ours, theirs]: [usize; 2]| paths >> (3 * ours + theirs) & 1 == 1;
            let mut pairing = between([&[1, 2, 3], &[3, 4, 4]], (Retry::UntilTimeout, true), now);
            let (open, _) = settle(&mut pairing, now, has_path);
            for Pair { ports, .. } in pairing.pairs.iter().filter(|pair| has_path(pair.ports)) {
                assert!((0..2).all(|end| open.iter().any(|it| it[end] == ports[end])), "{paths}");
            }
            assert_eq!(pairing.outcome(TIMEOUT, now), (paths == 0).then_some(Outcome::NeverOpened));
        }
    }

    #[test]
    fn ports_of_different_kinds_are_not_tried() {
        let (gid, now) = (Ipv6Addr::LOCALHOST, Instant::now());
        let [one, other] =
            [false, true].map(|is_infiniband| Summary { gid, is_infiniband, speed: None });
        let ipv4 = Summary { gid: Ipv4Addr::LOCALHOST.to_ipv6_mapped(), ..one };
        let pairing = Pairing::new([&[one], &[other, ipv4]], (Retry::UntilTimeout, false), now);
        assert_eq!(pairing.outcome(TIMEOUT, now), Some(Outcome::NeverOpened));
    }

    /// Breaks the only rail, and fails up to eight attempts. Gives the seconds before each.
    fn waits(terms: (Retry, bool), timeout: Duration) -> (Vec<f64>, Option<Outcome>) {
        let (mut now, mut waits) = (Instant::now(), Vec::new());
        let mut pairing = between([&[1], &[1]], terms, now);
        settle(&mut pairing, now, |_| true);
        pairing.close(0, None, now);
        while let Some(due) = pairing.due().filter(|_| waits.len() < 8) {
            assert_eq!(pairing.next(due - Duration::from_nanos(1)), None);
            waits.push((due - std::mem::replace(&mut now, due)).as_secs_f64());
            pairing.begin(0, 1);
            pairing.close(0, None, now);
        }
        (waits, pairing.outcome(timeout, now))
    }

    #[test]
    fn a_broken_rail_is_tried_again_as_the_settings_say() {
        let patient = vec![0.0, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 8.0];
        assert_eq!(waits((Retry::UntilTimeout, false), TIMEOUT), (patient, None));
        let urgent = vec![0.0, 0.25, 0.5, 1.0, 1.0, 1.0, 1.0, 1.0];
        assert_eq!(
            waits((Retry::UntilTimeout, true), 5 * SECOND),
            (urgent, Some(Outcome::TimedOut))
        );
        let counted = Retry::Counted { attempts: 3, hold: 5 * SECOND, interval: 2 * SECOND };
        let spent = Some(Outcome::Spent { attempts: 3 });
        assert_eq!(waits((counted, true), TIMEOUT), (vec![5.0, 2.0, 2.0], spent));
        assert!(waits((Retry::Never, false), TIMEOUT).0.is_empty());
    }

    #[test]
    fn a_rail_that_cannot_be_kept_rests_ever_longer() {
        let mut now = Instant::now();
        let mut pairing = between([&[1], &[1]], (Retry::UntilTimeout, false), now);
        let mut rest_after = |life| {
            settle(&mut pairing, now, |_| true);
            now += life;
            pairing.close(0, None, now);
            let due = pairing.due().unwrap();
            (due - std::mem::replace(&mut now, due)).as_secs()
        };
        assert_eq!([SECOND, SECOND, SECOND, SECOND, STEADY].map(&mut rest_after), [0, 1, 2, 4, 0]);
    }

    #[test]
    fn a_lower_mtu_is_tried_at_once_and_anything_else_counts_as_a_failure() {
        let now = Instant::now();
        let mut pairing = between([&[1], &[1]], (Retry::Never, true), now);
        pairing.close(0, Some(1024), now);
        assert_eq!((pairing.next(now), pairing.pairs[0].mtu), (Some(0), 1024));
        assert_eq!(pairing.outcome(TIMEOUT, now), None);
        pairing.close(0, Some(1024), now);
        assert_eq!(pairing.outcome(TIMEOUT, now), Some(Outcome::NeverOpened));
    }
}
