//! Aligning a process's clock with its run's timeline, for traces.
//!
//! A rank asks the first rank of its server, and that one the first of an earlier server. The
//! quickest of several round trips gives the difference between their clocks. A rank that is asked
//! aligns its own, so not all need be tracing. The lowest rank starts a new run, unless a neighbour
//! is in one already, as when the lowest is a replacement.

use std::time::Duration;

use hcomm::log::{self, Level};
use hcomm::overlay;
use hcomm::sys::machine;
use serde::{Deserialize, Serialize};

use super::control::{ControlMessage, post};
use super::state::State;
use crate::base::trace::{self, Run};

const ROUND_TRIPS: u32 = 16;

/// How many servers ask the same one.
const FANOUT: u32 = 64;

/// When to ask again: a rank that is not aligned yet, and one that has not answered.
const SOON: Duration = Duration::from_millis(2);
const PATIENCE: Duration = Duration::from_millis(500);
const LIMIT: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    /// With the asker's time.
    Question(Duration),
    /// With the question's time, and the sender's own.
    Answer { asked: Duration, time: Duration, run: Option<Run> },
}

pub(super) struct Alignment {
    /// Whom to ask, from the last to the first.
    sources: Vec<usize>,
    is_lowest: bool,
    /// When the question went out that has had no answer.
    asked: Option<Duration>,
    next_question: Duration,
    until: Duration,
    round_trips: u32,
    /// The quickest, and what it has shown.
    best: Option<(Duration, Run)>,
}

/// How many nanoseconds a clock is ahead of ours, if it showed `theirs` between these times of ours.
/// One that may be the same is taken to be, so that a machine's ranks keep their exact order.
fn lead(asked: Duration, theirs: Duration, answered: Duration) -> i64 {
    let nanos = |time: Duration| time.as_nanos() as i64;
    match (asked..=answered).contains(&theirs) {
        true => 0,
        false => nanos(theirs).saturating_sub(nanos(asked).midpoint(nanos(answered))),
    }
}

impl State {
    /// Does nothing if this process is aligned, or about to be.
    pub fn begin_alignment(&mut self) {
        if trace::run().is_some() || self.alignment.is_some() {
            return;
        }
        let (source, now) = (self.source(), machine::now());
        let neighbours = overlay::neighbours(self.node.endpoint, self.endpoint.servers().len());
        self.alignment = Some(Box::new(Alignment {
            sources: source.map_or_else(|| neighbours.collect(), |source| vec![source]),
            is_lowest: source.is_none(),
            asked: None,
            next_question: now,
            until: now + LIMIT,
            round_trips: 0,
            best: None,
        }));
    }

    /// The endpoint whose clock this one follows. The lowest has none.
    fn source(&self) -> Option<usize> {
        let (servers, own) = (self.endpoint.servers(), self.node.endpoint);
        // Only a lower one, so that no two wait for each other.
        let lower = || (0..own).filter(|&it| !self.exits.contains(it));
        let line =
            std::iter::successors(Some(servers[own]), |it| Some(it.checked_sub(1)? / FANOUT));
        let mut firsts = line.filter_map(|server| lower().find(|&it| servers[it] == server));
        firsts.next().or_else(|| lower().next())
    }

    /// Moves the alignment on, and returns when that is next due, unless it is over.
    pub fn align(&mut self) -> Option<Duration> {
        let mut it = self.alignment.take().filter(|_| trace::run().is_none())?;
        let now = machine::now();
        if it.is_lowest && now >= it.next_question && it.asked.take().is_some() {
            it.sources.pop();
        }
        it.sources.retain(|&source| !self.exits.contains(source));
        let is_open = it.round_trips < ROUND_TRIPS && now < it.until;
        let Some(&source) = it.sources.last().filter(|_| is_open) else {
            self.end_alignment(&it);
            return None;
        };
        if now >= it.next_question {
            (it.asked, it.next_question) = (Some(now), now + PATIENCE);
            post(&mut self.endpoint, source, &ControlMessage::Clock(Message::Question(now)));
            self.endpoint.flush();
        }
        Some(self.alignment.insert(it).next_question - now)
    }

    fn end_alignment(&mut self, alignment: &Alignment) {
        let (rank, servers) = (self.node.endpoint, self.endpoint.servers());
        if alignment.best.is_none() && !alignment.is_lowest && servers[rank] != servers[0] {
            log::write(
                Level::Warning,
                format_args!(
                    "rank {rank}: no rank has told it the time, so its trace is on its server's \
                     own clock; check for ranks that have stopped or exited"
                ),
            );
        }
        let own = Run { id: self.node.job, offset: 0 };
        trace::enter(alignment.best.map_or(own, |(_, run)| run), rank);
        self.news.raise();
    }

    pub(super) fn hear_clock(&mut self, from: usize, message: Message) {
        let now = machine::now();
        match message {
            Message::Question(asked) => {
                let answer = Message::Answer { asked, time: now, run: trace::run() };
                post(&mut self.endpoint, from, &ControlMessage::Clock(answer));
                self.begin_alignment();
            }
            Message::Answer { asked, time, run } => {
                let Some(it) = self.alignment.as_mut().filter(|_| asked <= now) else { return };
                let is_latest = it.asked.take_if(|latest| *latest == asked).is_some();
                if let Some(Run { id, offset }) = run {
                    let offset = offset.saturating_add(lead(asked, time, now));
                    if it.best.is_none_or(|(quickest, _)| now - asked < quickest) {
                        it.best = Some((now - asked, Run { id, offset }));
                    }
                    it.round_trips += 1;
                }
                match run {
                    _ if !is_latest => {}
                    Some(_) => it.next_question = now,
                    None if it.is_lowest => (_, it.next_question) = (it.sources.pop(), now),
                    None => it.next_question = now + SOON,
                }
            }
        }
    }
}

#[test]
fn a_clock_is_compared_at_the_middle_of_the_round_trip() {
    let at = Duration::from_nanos;
    assert_eq!([5, 100, 190, 1000].map(|it| lead(at(100), at(it), at(200))), [-145, 0, 0, 850]);
}
