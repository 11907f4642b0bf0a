//! How survivors agree to go on.
//!
//! They form a tree, and each keeps telling its neighbours who is missing on its side. When the
//! root misses nobody, it names the new communicator. Ranks meet by lineage, the communicator that
//! was first shrunk, so one that saw the last attempt succeed still finds one that saw it fail.
//!
//! After a cut, each side would exclude the other. So a rank takes part only in an attempt whose
//! survivors are a [quorum](is_quorum), which two sides cannot both be.

use std::cmp::Reverse;
use std::time::Duration;

use hcomm::wire::hash_of;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::{Exits, Outbox, SILENCE, Stopwatch};
use crate::base::Result;

/// With the longest list of the missing, a call still fits a control message.
pub(crate) const MAX_EXCLUDED: usize = 4096;
const MOST_NAMED: usize = 1024;

const FANOUT: usize = 16;
/// How many endpoints are asked at a time whether they still run.
const PROBES: usize = 64;
const CALL_EVERY: Duration = Duration::from_millis(100);

/// The new communicator's context.
type Outcome = Result<u64, ShrinkError>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum ShrinkError {
    Gone(Vec<usize>),
    /// They had not joined in time.
    Missing(Vec<usize>),
    /// An endpoint excludes, or has excluded before, some that the list keeps.
    Excluded {
        by: usize,
        endpoints: Vec<usize>,
    },
    Aborted {
        by: usize,
    },
    /// These are excluded but may be running, and the survivors are too few beside them.
    NoQuorum(Vec<usize>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Message {
    lineage: u64,
    /// The number of the sender's attempt.
    ticket: u64,
    body: Body,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Body {
    /// `basis` is the context that the sender's last success gave it.
    Call { excluded: Vec<usize>, missing: Vec<usize>, basis: Option<u64> },
    /// For the receiver's attempt of this number.
    Outcome(u64, Outcome),
    /// Before the receiver's attempt of this number, others made a communicator that it never got.
    Missed(u64, u64),
    /// An endpoint has gone on without these. They pass it on among themselves, ahead of any news of
    /// its exit, after which they would count as a quorum.
    LeftBehind { by: usize, excluded: Vec<usize> },
}

pub(crate) struct Shrinks {
    endpoint: usize,
    tickets: u64,
    lineages: FxHashMap<u64, Lineage>,
}

#[derive(Default)]
struct Lineage {
    attempt: Option<Attempt>,
    /// The last attempt's, until it is collected.
    outcome: Option<Outcome>,
    /// Of the last success.
    excluded: Vec<usize>,
    basis: Option<u64>,
    /// The members since that success, and the survivors of each later attempt, which others may
    /// have seen succeed. The next needs a quorum of each.
    electorates: Vec<Vec<usize>>,
    /// Each endpoint's, if they differ. It outlasts the electorates, so that all break ties alike.
    seniority: Vec<u32>,
    /// An endpoint that has gone on without this one.
    left_behind_by: Option<usize>,
    /// Whether the last attempt was that success.
    is_settled: bool,
    /// The tickets of the attempts that failed. A rank that slept through one may still go on.
    failed: FxHashSet<u64>,
    /// How neighbours' attempts ended here, in case they have not heard: their ticket, and ours.
    ended: FxHashMap<usize, (u64, u64, Outcome)>,
}

struct Attempt {
    ticket: u64,
    /// Ascending.
    excluded: Vec<usize>,
    survivors: Vec<usize>,
    /// Until then it stays silent, so that it cannot make the other side exclude anybody.
    has_quorum: bool,
    neighbours: Vec<Neighbour>,
    stopwatch: Stopwatch,
    timeout: Duration,
    waited: Duration,
    next_call: Duration,
}

struct Neighbour {
    endpoint: usize,
    ticket: Option<u64>,
    /// When it last called, and who was then missing on its side.
    report: Option<(Duration, Vec<usize>)>,
    /// Whether our side was complete when we last called it. A change is told at once.
    told: Option<bool>,
}

impl Shrinks {
    pub fn new(endpoint: usize) -> Self {
        Self { endpoint, tickets: 0, lineages: FxHashMap::default() }
    }

    /// Starts an attempt, unless one is under way. This endpoint is one of the `members`, and is not
    /// `excluded`.
    pub fn begin(
        &mut self,
        lineage: u64,
        (members, mut excluded): (&[usize], Vec<usize>),
        timeout: Duration,
        now: Duration,
    ) -> bool {
        let state = self.lineages.entry(lineage).or_default();
        if state.attempt.is_some() || state.outcome.is_some() {
            return false;
        }
        excluded.sort_unstable();
        let endpoints = beyond(&state.excluded, &excluded);
        let refusal = match state.left_behind_by {
            Some(by) => Some(ShrinkError::Excluded { by, endpoints: vec![self.endpoint] }),
            None if endpoints.is_empty() => None,
            None => Some(ShrinkError::Excluded { by: self.endpoint, endpoints }),
        };
        if let Some(refusal) = refusal {
            state.outcome = Some(Err(refusal));
            return true;
        }
        if state.electorates.is_empty() {
            state.electorates.push(members.to_vec());
        }
        let survivors = beyond(members, &excluded);
        let place = survivors.iter().position(|&it| it == self.endpoint).unwrap_or_default();
        let parent = place.checked_sub(1).map(|place| place / FANOUT);
        let places = parent.into_iter().chain(FANOUT * place + 1..=FANOUT * (place + 1));
        let neighbour = |&endpoint| Neighbour { endpoint, ticket: None, report: None, told: None };
        let neighbours = places.filter_map(|place| survivors.get(place)).map(neighbour).collect();
        self.tickets += 1;
        state.is_settled = false;
        state.attempt = Some(Attempt {
            ticket: self.tickets,
            excluded,
            survivors,
            has_quorum: false,
            neighbours,
            stopwatch: Stopwatch::start(now),
            timeout,
            waited: Duration::ZERO,
            next_call: Duration::ZERO,
        });
        true
    }

    /// Has the first attempt need a quorum of these `elders` as well as of all `members`, since some
    /// of them may be going on in an earlier communicator.
    pub fn require(&mut self, lineage: u64, members: Vec<usize>, elders: Vec<usize>) {
        self.lineages.entry(lineage).or_default().electorates = vec![members, elders];
    }

    /// All endpoints must give the same, before any attempt.
    pub fn set_seniority(&mut self, lineage: u64, seniority: Vec<u32>) {
        self.lineages.entry(lineage).or_default().seniority = seniority;
    }

    /// Call it after every message, and else as soon as the `Err` says.
    pub fn poll(
        &mut self,
        lineage: u64,
        now: Duration,
        gone: &Exits,
        out: &mut Outbox,
    ) -> Result<Outcome, Duration> {
        let state = self.lineages.entry(lineage).or_default();
        if let Some(attempt) = &mut state.attempt {
            attempt.waited = attempt.stopwatch.read(now);
            let refusal =
                attempt.seek_quorum(&mut state.electorates, &state.seniority, gone, out).map(Err);
            match refusal.or_else(|| attempt.decide(self.endpoint, lineage, gone)) {
                Some(outcome) => state.end(lineage, outcome, out),
                None if attempt.has_quorum => attempt.call(lineage, state.basis, out),
                None => {}
            }
        }
        if let Some(Ok(_)) = state.outcome {
            // The overlay may not lead to a subset's ranks, so each survivor also tells its share.
            let survivors = &state.electorates[0];
            let place = survivors.iter().take_while(|&&it| it != self.endpoint).count();
            let share = state.excluded.iter().skip(place).step_by(survivors.len());
            let to = gone.neighbours().iter().chain(share.filter(|&&it| !gone.contains(it)));
            leave_behind(lineage, (self.endpoint, &state.excluded), to, out);
        }
        state.outcome.take().ok_or(CALL_EVERY)
    }

    pub fn abort(&mut self, lineage: u64, out: &mut Outbox) {
        if let Some(state) = self.lineages.get_mut(&lineage) {
            state.end(lineage, Err(ShrinkError::Aborted { by: self.endpoint }), out);
        }
    }

    /// Returns the context of a communicator that counts on this endpoint in vain, if it learns of
    /// one.
    pub fn hear(
        &mut self,
        from: usize,
        message: Message,
        gone: &Exits,
        out: &mut Outbox,
    ) -> Option<u64> {
        let Message { lineage, ticket: theirs, body } = message;
        let state = self.lineages.entry(lineage).or_default();
        let ours = state.attempt.as_ref().map(|attempt| attempt.ticket);
        match body {
            Body::Call { excluded, missing, basis } => {
                let reply = state.rebuff((self.endpoint, from), theirs, &excluded, basis);
                match reply {
                    Some((ticket, body)) => out.push(addressed(from, lineage, ticket, body)),
                    None => state.take_report(lineage, (from, theirs), (&excluded, missing), out),
                }
            }
            Body::Outcome(ticket, outcome) if Some(ticket) == ours => {
                if let Some(neighbour) = state.attempt.as_mut()?.neighbour(from) {
                    neighbour.ticket = Some(theirs);
                }
                state.end(lineage, outcome, out);
            }
            Body::Missed(ticket, context) if Some(ticket) == ours => return Some(context),
            Body::Outcome(ticket, Ok(context)) if state.failed.contains(&ticket) => {
                return Some(context);
            }
            Body::LeftBehind { by, excluded } if state.left_behind_by.is_none() => {
                state.left_behind_by = Some(by);
                leave_behind(lineage, (by, &excluded), gone.neighbours().iter(), out);
                let endpoints = vec![self.endpoint];
                state.end(lineage, Err(ShrinkError::Excluded { by, endpoints }), out);
            }
            Body::Outcome(..) | Body::Missed(..) | Body::LeftBehind { .. } => {}
        }
        None
    }
}

impl Lineage {
    /// The reply to a call that cannot join the attempt here, and the ticket to send it under.
    fn rebuff(
        &self,
        (us, from): (usize, usize),
        ticket: u64,
        excluded: &[usize],
        basis: Option<u64>,
    ) -> Option<(u64, Body)> {
        if let Some((_, ours, outcome)) = self.ended.get(&from).filter(|ended| ended.0 == ticket) {
            return Some((*ours, Body::Outcome(ticket, outcome.clone())));
        }
        let attempt = self.attempt.as_ref().filter(|attempt| attempt.has_quorum);
        let ours = attempt.map_or(&self.excluded, |attempt| &attempt.excluded);
        let endpoints = beyond(ours, excluded);
        if !endpoints.is_empty() {
            return Some((
                0,
                Body::Outcome(ticket, Err(ShrinkError::Excluded { by: us, endpoints })),
            ));
        }
        let missed = self.basis.filter(|&context| self.is_settled && basis != Some(context))?;
        Some((0, Body::Missed(ticket, missed)))
    }

    fn take_report(
        &mut self,
        lineage: u64,
        (from, ticket): (usize, u64),
        (excluded, missing): (&[usize], Vec<usize>),
        out: &mut Outbox,
    ) {
        let Some(attempt) = self.attempt.as_mut().filter(|it| it.has_quorum) else { return };
        let (endpoints, waited) = (beyond(excluded, &attempt.excluded), attempt.waited);
        if !endpoints.is_empty() {
            self.end(lineage, Err(ShrinkError::Excluded { by: from, endpoints }), out);
        } else if let Some(neighbour) = attempt.neighbour(from) {
            if neighbour.ticket.replace(ticket) != Some(ticket) {
                neighbour.told = None;
            }
            neighbour.report = Some((waited, missing));
        }
    }

    fn end(&mut self, lineage: u64, outcome: Outcome, out: &mut Outbox) {
        let Some(attempt) = self.attempt.take() else { return };
        for Neighbour { endpoint, ticket, .. } in attempt.neighbours {
            if let Some(theirs) = ticket {
                let body = Body::Outcome(theirs, outcome.clone());
                out.push(addressed(endpoint, lineage, attempt.ticket, body));
                self.ended.insert(endpoint, (theirs, attempt.ticket, outcome.clone()));
            }
        }
        if let Ok(context) = outcome {
            (self.excluded, self.basis, self.is_settled) = (attempt.excluded, Some(context), true);
            self.electorates = vec![attempt.survivors];
        } else {
            self.failed.insert(attempt.ticket);
        }
        self.outcome = Some(outcome);
    }
}

impl Attempt {
    /// News of an exit may not have come yet, so it first looks for those that it excludes.
    fn seek_quorum(
        &mut self,
        electorates: &mut Vec<Vec<usize>>,
        seniority: &[u32],
        gone: &Exits,
        out: &mut Outbox,
    ) -> Option<ShrinkError> {
        if self.has_quorum {
            return None;
        }
        let lacking = electorates.iter().find(|it| !is_quorum(it, seniority, &self.excluded, gone));
        let Some(electorate) = lacking else {
            (self.has_quorum, self.next_call) = (true, self.waited);
            if !electorates.contains(&self.survivors) {
                electorates.push(self.survivors.clone());
            }
            return None;
        };
        let is_rival = |it: &usize| self.excluded.binary_search(it).is_ok() && !gone.contains(*it);
        let rivals = electorate.iter().copied().filter(is_rival);
        if self.waited >= SILENCE {
            return Some(ShrinkError::NoQuorum(rivals.take(MOST_NAMED).collect()));
        }
        if self.waited >= self.next_call {
            self.next_call = self.waited + CALL_EVERY;
            out.extend(rivals.take(PROBES).map(Exits::probe));
        }
        None
    }

    fn decide(&self, us: usize, lineage: u64, gone: &Exits) -> Option<Outcome> {
        let exited = self.survivors.iter().copied().filter(|&it| gone.contains(it));
        let (exited, missing) = (Vec::from_iter(exited.take(MOST_NAMED)), self.missing(us));
        if !exited.is_empty() {
            Some(Err(ShrinkError::Gone(exited)))
        } else if !self.has_quorum {
            None
        } else if missing.is_empty() {
            // Any other rank now hears from the root, or comes to miss a rank on the way to it.
            let context = || Ok(hash_of(&("shrunk", lineage, us, self.ticket)));
            (self.survivors.first() == Some(&us)).then(context)
        } else {
            (self.waited >= self.timeout).then_some(Err(ShrinkError::Missing(missing)))
        }
    }

    fn call(&mut self, lineage: u64, basis: Option<u64>, out: &mut Outbox) {
        let is_due = self.waited >= self.next_call;
        if is_due {
            self.next_call = self.waited + CALL_EVERY;
        }
        for index in 0..self.neighbours.len() {
            let missing = self.missing(self.neighbours[index].endpoint);
            let neighbour = &mut self.neighbours[index];
            if neighbour.told.replace(missing.is_empty()) != Some(missing.is_empty()) || is_due {
                let body = Body::Call { excluded: self.excluded.clone(), missing, basis };
                out.push(addressed(neighbour.endpoint, lineage, self.ticket, body));
            }
        }
    }

    /// Who has not joined, leaving out the neighbour `except` and its side of the tree.
    fn missing(&self, except: usize) -> Vec<usize> {
        let mut missing = Vec::new();
        for neighbour in self.neighbours.iter().filter(|it| it.endpoint != except) {
            match &neighbour.report {
                Some((heard, beyond)) if self.waited - *heard < SILENCE => missing.extend(beyond),
                _ => missing.push(neighbour.endpoint),
            }
        }
        missing.sort_unstable();
        missing.truncate(MOST_NAMED);
        missing
    }

    fn neighbour(&mut self, endpoint: usize) -> Option<&mut Neighbour> {
        self.neighbours.iter_mut().find(|neighbour| neighbour.endpoint == endpoint)
    }
}

/// Whether an `electorate` may go on without the ascending `excluded`. Those that are known to have
/// exited do not count. Of the rest it takes more than half, or half with the first of the most
/// senior.
fn is_quorum(electorate: &[usize], seniority: &[u32], excluded: &[usize], gone: &Exits) -> bool {
    let voters = electorate.iter().filter(|&&it| !gone.contains(it));
    let stays = |it: &&usize| excluded.binary_search(it).is_err();
    let first = voters.clone().min_by_key(|&&it| Reverse(seniority.get(it)));
    let tie_break = usize::from(first.as_ref().is_some_and(stays));
    2 * voters.clone().filter(stays).count() + tie_break > voters.count()
}

/// Tells those of `endpoints` that are among the ascending `excluded`.
fn leave_behind<'a>(
    lineage: u64,
    (by, excluded): (usize, &[usize]),
    endpoints: impl Iterator<Item = &'a usize>,
    out: &mut Outbox,
) {
    for &to in endpoints.filter(|to| excluded.binary_search(to).is_ok()) {
        out.push(addressed(to, lineage, 0, Body::LeftBehind { by, excluded: excluded.to_vec() }));
    }
}

/// What `list` has and the ascending `other` lacks.
fn beyond(list: &[usize], other: &[usize]) -> Vec<usize> {
    list.iter().copied().filter(|item| other.binary_search(item).is_err()).collect()
}

fn addressed(to: usize, lineage: u64, ticket: u64, body: Body) -> (usize, super::Message) {
    (to, super::Message::Shrink(Message { lineage, ticket, body }))
}
