//! What a waiting rank asks its peers, and what they answer.
//!
//! A question carries the waiting call, because ranks that disagree may have picked different
//! algorithms and never exchange a message. An answer carries the peer's own chain of waits, so
//! every round of questions follows the chain one rank further.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use hcomm::rendezvous::Agreed;
use hcomm::{Envelope, Fingerprint, Key};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::blame::{Blame, Cause};
use super::execution::Execution;
use super::report::CallName;
use super::state::{GroupId, State};
use crate::error::Error;

/// A peer is unresponsive once a question has gone unanswered for this long, or for half the wait.
const SILENCE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
enum Letter {
    Question { context: u64, lane: u64, sequence: u32, fingerprint: Fingerprint },
    Answer(Blame),
    Closed { context: u64 },
    Mismatch { context: u64, rank: usize, settings: Agreed, otherwise: Error },
}

struct Wait {
    key: Key,
    call: String,
    peer: usize,
    since: Instant,
}

pub(super) struct Inquiries {
    endpoint: usize,
    /// This rank's lasting waits, the oldest first.
    waits: BTreeMap<u64, Wait>,
    waits_seen: u64,
    answers: FxHashMap<usize, (Instant, Blame)>,
}

impl Inquiries {
    pub fn new(endpoint: usize) -> Self {
        Self { endpoint, waits: BTreeMap::new(), waits_seen: 0, answers: FxHashMap::default() }
    }

    /// Notes or updates a wait, to tell those who ask.
    pub fn note_wait(
        &mut self,
        number: &mut Option<u64>,
        envelope: &Envelope,
        (call, peer): (String, usize),
        since: Instant,
    ) {
        self.waits_seen += 1;
        let wait = Wait { key: envelope.key, call, peer, since };
        self.waits.insert(*number.get_or_insert(self.waits_seen), wait);
    }

    pub fn end_wait(&mut self, number: u64) {
        self.waits.remove(&number);
    }

    /// Who is behind this rank's wait in `call` for `peer`, as far as is known.
    pub fn blame(&self, call: String, peer: usize, since: Instant) -> Blame {
        let theirs = match self.answers.get(&peer) {
            Some((heard, blame)) if heard.elapsed() < SILENCE.min(since.elapsed() / 2) => {
                blame.clone()
            }
            _ => Blame::on(peer, Cause::Silent),
        };
        theirs.passed_on_by(self.endpoint, call)
    }
}

impl State {
    /// Asks each peer that these calls wait for, once.
    pub(super) fn ask(&mut self, calls: &[Execution]) {
        let mut asked = FxHashSet::default();
        for call in calls {
            let Envelope { key: Key { context, lane, sequence, .. }, fingerprint } = call.envelope;
            for &peer in call.awaited.iter().filter(|&&peer| asked.insert(peer)) {
                self.post(peer, &Letter::Question { context, lane, sequence, fingerprint });
            }
        }
    }

    /// Has `peer` fail a group: for the setting in which it differs from us, or else `otherwise`.
    pub(super) fn ask_for_difference(&mut self, id: GroupId, peer: usize, otherwise: Error) {
        let group = self.group(id);
        let (context, rank, settings) =
            (group.id, group.position.rank, group.settings.agreed.clone());
        self.post(peer, &Letter::Mismatch { context, rank, settings, otherwise });
    }

    pub(super) fn read_letter(&mut self, from: usize, bytes: &[u8]) {
        match postcard::from_bytes(bytes) {
            Ok(Letter::Question { context, lane, sequence, fingerprint }) => {
                let key = Key { context, lane, sequence, step: 0 };
                self.answer(from, &Envelope { key, fingerprint });
            }
            Ok(Letter::Answer(blame)) => {
                self.inquiries.answers.insert(from, (Instant::now(), blame));
            }
            Ok(Letter::Closed { context }) => {
                if let Some(group) = self.groups.find(context) {
                    self.group(group).closed_by.insert(from);
                }
            }
            Ok(Letter::Mismatch { context, rank, settings, otherwise }) => {
                if let Some(id) = self.groups.find(context) {
                    let group = self.group(id);
                    let difference =
                        settings.compare(&group.settings.agreed, (rank, group.position.rank));
                    self.fail(
                        id,
                        difference.err().map_or(otherwise, |it| Error::from_hcomm(it.into())),
                    );
                }
            }
            Err(_) => {}
        }
    }

    fn answer(&mut self, asker: usize, theirs: &Envelope) {
        let Key { context, lane, .. } = theirs.key;
        let mut cause = Cause::Absent;
        if let Some(id) = self.groups.find(context) {
            let group = self.group(id);
            let last_call =
                group.recent_calls().next_back().map(|call| CallName(call, None).to_string());
            cause = Cause::Late { last_call };
            let conflict = group
                .conflicting_call(theirs)
                .filter(|_| group.settings.diagnostics.compares_stuck_calls);
            match conflict.map(|ours| group.mismatch(ours, asker, theirs.fingerprint)) {
                Some(Ok(error)) => self.fail(id, error),
                Some(Err(vague)) => self.ask_for_difference(id, asker, vague),
                None => {}
            }
        }
        self.endpoint.repeat_announcement(asker, context);
        if self.endpoint.has_closed(context) {
            return self.post(asker, &Letter::Closed { context });
        }
        let Inquiries { endpoint, waits, .. } = &self.inquiries;
        let same_lane = |wait: &&Wait| (wait.key.context, wait.key.lane) == (context, lane);
        let blame = match waits.values().find(same_lane).or(waits.values().next()) {
            Some(wait) => self.inquiries.blame(wait.call.clone(), wait.peer, wait.since),
            None => Blame::on(*endpoint, cause),
        };
        self.post(asker, &Letter::Answer(blame));
    }

    fn post(&mut self, to: usize, letter: &Letter) {
        self.endpoint.post(to, postcard::to_stdvec(letter).unwrap_or_default());
    }
}
