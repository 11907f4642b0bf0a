//! Gathering every rank's state for an observer.
//!
//! A question goes down the overlay's tree, and reports come back up, merged on the way. Each rank
//! that is asked answers for a range of [places](Preorder), which starts with its own. If it stays
//! silent, its asker cuts the rest of that range into parts and asks the first rank of each. Such a
//! cut divides a range by [`PARTS`], so no rank is behind more than four silent ones.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use hcomm::overlay::Preorder;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::report::{Report, Suspect, Unsent};

/// How long an observer waits for all ranks.
pub(crate) const DEADLINE: Duration = Duration::from_millis(1500);

/// A rank that has not replied in this time is bypassed. A later reply still counts.
const PATIENCE: Duration = Duration::from_millis(220);
const PARTS: usize = 16;

/// The least time between a rank's reports, in which more of them merge.
const REPORT_GAP: Duration = Duration::from_millis(10);

/// To ask a rank may open a link. So one that has asked this many passes further cuts on to those
/// that have replied, and none asks more than the most.
const PASS_ON_FROM: usize = 32;
pub(super) const MOST_ASKED: usize = 192;

const MOST_SUSPECTS: usize = 16;

/// A rank that has been stopped finds all the questions that it has missed.
const MOST_SURVEYS: usize = 32;

/// The endpoint that the observer asked, and the observer's number there.
type Id = (usize, u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    /// Answer for these places. If the first is not the receiver's, it is to cut them.
    Question(Id, Range<usize>),
    /// Even an empty one tells that the question has arrived.
    Report(Id, Report),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Recipient {
    Observer(u64),
    Endpoint(usize),
}

/// The surveys in which one endpoint takes part, the oldest first.
#[derive(Default)]
pub(crate) struct Surveys(Vec<Survey>);

struct Survey {
    id: Id,
    endpoint: usize,
    tree: Preorder,
    until: Duration,
    /// Whoever asked first, and so gets the reports.
    asker: Recipient,
    unsent: Unsent,
    next_report: Duration,
    /// Those whose chains have been passed on.
    suspects: Vec<Suspect>,
    outbox: Vec<(usize, Message)>,
    /// For the first place of each range that has been asked for, its end.
    asked: FxHashMap<usize, usize>,
    /// Who has yet to reply, for which places, and by when.
    awaited: Vec<(usize, Range<usize>, Duration)>,
    /// Those that have replied, in the order in which they are to be passed cuts.
    helpers: VecDeque<usize>,
}

/// One endpoint, and how many its job has.
pub(crate) type Place = (usize, usize);

impl Surveys {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Starts one for an observer. Until [`advance`](Self::advance), nothing is sent.
    pub fn begin(&mut self, observer: u64, place: Place, own: Report, now: Duration) {
        let asker = Recipient::Observer(observer);
        self.enter((place.0, observer), asker, place, own, now).ask(0..place.1, now);
    }

    /// `own` gives this rank's report, if it is needed.
    pub fn hear(
        &mut self,
        (from, message): (usize, Message),
        place: Place,
        own: impl FnOnce() -> Report,
        now: Duration,
    ) {
        let (Message::Question(id, _) | Message::Report(id, _)) = message;
        match (self.0.iter_mut().find(|survey| survey.id == id), message) {
            (Some(survey), Message::Question(_, places)) => {
                survey.outbox.push((from, Message::Report(id, Report::default())));
                survey.take_on(places, now);
            }
            (None, Message::Question(_, places)) => {
                self.enter(id, Recipient::Endpoint(from), place, own(), now).take_on(places, now);
            }
            (Some(survey), Message::Report(_, report)) => {
                let before = survey.awaited.len();
                survey.awaited.retain(|(endpoint, ..)| *endpoint != from);
                survey.helpers.extend((survey.awaited.len() < before).then_some(from));
                survey.add(report);
            }
            (None, Message::Report(..)) => {}
        }
    }

    /// Does what has fallen due, and tells how soon to call this again. `send` tells whether the
    /// message has gone.
    pub fn advance(
        &mut self,
        now: Duration,
        is_gone: impl Fn(usize) -> bool,
        mut send: impl FnMut(Recipient, &Message) -> bool,
    ) -> Option<Duration> {
        self.0.retain(|survey| now < survey.until);
        let due = self.0.iter_mut().map(|survey| survey.advance(now, &is_gone, &mut send));
        due.min().map(|due| due.saturating_sub(now))
    }

    fn enter(
        &mut self,
        id: Id,
        asker: Recipient,
        (endpoint, endpoints): Place,
        own: Report,
        now: Duration,
    ) -> &mut Survey {
        if self.0.len() == MOST_SURVEYS {
            self.0.remove(0);
        }
        let index = self.0.len();
        self.0.push(Survey {
            id,
            endpoint,
            tree: Preorder(endpoints),
            until: now + DEADLINE,
            asker,
            unsent: Unsent::default(),
            next_report: now,
            suspects: Vec::new(),
            outbox: Vec::new(),
            asked: FxHashMap::default(),
            awaited: Vec::new(),
            helpers: VecDeque::new(),
        });
        self.0[index].add(own);
        &mut self.0[index]
    }
}

impl Survey {
    fn add(&mut self, mut report: Report) {
        report.blames.retain(|(suspect, ..)| {
            let is_news = self.suspects.len() < MOST_SUSPECTS && !self.suspects.contains(suspect);
            self.suspects.extend(is_news.then_some(*suspect));
            is_news
        });
        self.unsent.add(report);
    }

    fn take_on(&mut self, places: Range<usize>, now: Duration) {
        if places.is_empty() || places.end > self.tree.0 {
            return;
        }
        if self.tree.rank_at(places.start) != self.endpoint {
            return self.cut(places, now);
        }
        // Subtree by subtree, since those have their links already.
        let mut start = places.start + 1;
        while start < places.end {
            let end = places.end.min(start + self.tree.size(self.tree.rank_at(start)));
            self.ask(start..end, now);
            start = end;
        }
    }

    fn cut(&mut self, places: Range<usize>, now: Duration) {
        let length = places.len().div_ceil(PARTS).max(1);
        for start in places.clone().step_by(length) {
            self.ask(start..places.end.min(start + length), now);
        }
    }

    fn ask(&mut self, places: Range<usize>, now: Duration) {
        let first = self.tree.rank_at(places.start);
        if first == self.endpoint {
            self.take_on(places, now);
        } else if self.asked.len() < MOST_ASKED
            && self.asked.get(&places.start).is_none_or(|&end| end < places.end)
        {
            self.asked.insert(places.start, places.end);
            self.outbox.push((first, Message::Question(self.id, places.clone())));
            self.awaited.push((first, places, now + PATIENCE));
        }
    }

    /// Returns when it is next due.
    fn advance(
        &mut self,
        now: Duration,
        is_gone: &impl Fn(usize) -> bool,
        send: &mut impl FnMut(Recipient, &Message) -> bool,
    ) -> Duration {
        while let Some(index) = self.awaited.iter().position(|it| now >= it.2 || is_gone(it.0)) {
            let (endpoint, places, _) = self.awaited.remove(index);
            if is_gone(endpoint) {
                self.unsent.add(Report { gone: vec![endpoint], ..Report::default() });
            }
            let rest = places.start + 1..places.end;
            match self.helpers.front() {
                Some(&helper) if self.asked.len() >= PASS_ON_FROM && !rest.is_empty() => {
                    self.outbox.push((helper, Message::Question(self.id, rest)));
                    self.helpers.rotate_left(1);
                }
                _ => self.cut(rest, now),
            }
        }
        for (to, message) in self.outbox.drain(..) {
            if !is_gone(to) {
                send(Recipient::Endpoint(to), &message);
            }
        }
        if now >= self.next_report && !self.unsent.is_empty() {
            self.next_report = now + REPORT_GAP;
            while !self.unsent.is_empty() {
                let message = Message::Report(self.id, self.unsent.take_piece());
                if let (false, Message::Report(_, piece)) = (send(self.asker, &message), message) {
                    self.unsent.add(piece);
                    break;
                }
            }
        }
        let report = (!self.unsent.is_empty()).then_some(self.next_report);
        self.awaited.iter().map(|it| it.2).chain(report).fold(self.until, Duration::min)
    }
}
