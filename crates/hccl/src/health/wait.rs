//! One lasting wait, and what its peer has said about it.
//!
//! An answer carries the peer's own chain of waits, so each round of questions would follow a chain
//! one rank further. To cross long chains sooner, a waiter passes news on to those that asked it.

use std::mem::Discriminant;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{Blame, Cause, Message, Node, Outbox, WaitEdge, silence_within};

/// Shorter waits are routine, and not worth the messages.
const RELAY_AFTER: Duration = Duration::from_millis(50);
/// A silence or a cycle that is shorter than this may be only a slow or a stale answer.
const NEWSWORTHY: Duration = Duration::from_millis(250);
/// Every member of a cycle starts a chain round it, so chains that merely grow are rationed.
const RELAYS_PER_QUESTION: u32 = 32;

pub(crate) struct Wait {
    pub link: WaitEdge,
    /// The peer's.
    host: String,
    waited: Duration,
    /// When, within the wait, the first question went out that has had no answer.
    unanswered_since: Option<Duration>,
    answer: Option<Blame>,
    /// The latest cycle, when it was first seen, and whether it has lasted.
    cycle: Option<(Blame, Duration, bool)>,
    /// The ranks that this wait holds up, and the numbers of their own.
    askers: FxHashMap<usize, u64>,
    relayed_end: Option<(Discriminant<Cause>, Option<Node>)>,
    relayed_length: usize,
    relays_left: u32,
}

impl Wait {
    pub fn new(link: WaitEdge, host: &str) -> Self {
        Self {
            link,
            host: host.to_owned(),
            waited: Duration::ZERO,
            unanswered_since: None,
            answer: None,
            cycle: None,
            askers: FxHashMap::default(),
            relayed_end: None,
            relayed_length: 0,
            relays_left: 0,
        }
    }

    /// Notes that the peer is being asked, after this much waiting.
    pub fn note_question(&mut self, waited: Duration, out: &mut Outbox) {
        (self.waited, self.relays_left) = (waited, RELAYS_PER_QUESTION);
        self.unanswered_since.get_or_insert(waited);
        self.note_cycle();
        self.relay(out);
    }

    pub fn hear(&mut self, from: usize, answer: Blame, out: &mut Outbox) {
        if from == self.link.peer {
            (self.answer, self.unanswered_since) = (Some(answer), None);
            self.relay(out);
        }
    }

    /// Tells `asker` that its wait of this `number` is held up by this one.
    pub fn explain(&mut self, asker: usize, number: u64, out: &mut Outbox) {
        self.askers.insert(asker, number);
        out.push((asker, Message::Answer(number, self.blame())));
    }

    /// Who is behind this wait, as far as is known.
    pub fn blame(&self) -> Blame {
        let lasting = self.waited - self.unanswered_since.unwrap_or(self.waited);
        let theirs = match &self.answer {
            Some(answer) if lasting.is_zero() || lasting < silence_within(self.waited) => {
                answer.clone()
            }
            stale => {
                let last_call = stale.as_ref().and_then(Blame::first_call);
                Blame::new(&self.host, Cause::Silent { lasting, last_call })
            }
        };
        theirs.passed_on_by(self.link.clone())
    }

    /// The blame, if the wait has outlasted `limit`. A rank that has only just been asked gets a
    /// little longer to answer.
    pub fn verdict(&self, limit: Duration) -> Option<Blame> {
        let (overdue, silence) = (self.waited.checked_sub(limit)?, silence_within(limit));
        let blame = self.blame();
        let cycle = self.lasting_cycle().filter(|_| matches!(blame.cause, Cause::Late { .. }));
        cycle.or(Some(blame)).filter(|blame| blame.is_certain(silence) || overdue >= silence)
    }

    /// A cycle ends only when a member gives up, and stays the cause of the waits that it leaves.
    pub fn lasting_cycle(&self) -> Option<Blame> {
        self.cycle.as_ref().filter(|(.., has_lasted)| *has_lasted).map(|(blame, ..)| blame.clone())
    }

    fn note_cycle(&mut self) {
        let blame = self.blame();
        if !matches!(blame.cause, Cause::Cycle(..)) {
            self.cycle.take_if(|(.., has_lasted)| !*has_lasted);
            return;
        }
        let since = self.cycle.as_ref().map_or(self.waited, |(_, since, _)| *since);
        self.cycle = Some((blame, since, self.waited - since >= NEWSWORTHY));
    }

    fn relay(&mut self, out: &mut Outbox) {
        if self.waited < RELAY_AFTER || self.askers.is_empty() {
            return;
        }
        let blame = self.blame();
        let is_new = self.relayed_end != Some(blame.end());
        if !(is_new && blame.is_certain(NEWSWORTHY)) {
            if self.relays_left == 0 || !is_new && blame.length() == self.relayed_length {
                return;
            }
            self.relays_left -= 1;
        }
        (self.relayed_end, self.relayed_length) = (Some(blame.end()), blame.length());
        let askers = self.askers.iter();
        out.extend(askers.map(|(&asker, &number)| (asker, Message::Answer(number, blame.clone()))));
    }
}
