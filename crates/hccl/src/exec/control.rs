//! What a waiting rank asks its peers, and what they answer.
//!
//! A question carries the waiting call, because ranks that disagree may have picked different
//! algorithms and never exchange a message.

use std::time::Duration;

use hcomm::bootstrap::Agreed;
use hcomm::{Endpoint, Envelope, Key, Notice, Ready};
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::execution::Execution;
use super::state::{GroupId, State};
use super::{clock, windows};
use crate::base::{Details, Error};
use crate::call::CallName;
use crate::call::lane::ON_GPU_STREAM;
use crate::health::{Blame, Cause, Message, survey};

/// How many of a lane's calls are searched for the one in which two ranks first differed.
const LOOK_BACK: usize = 64;

/// In place of a wait's number, in a question that needs no answer.
const PROMPT: u64 = 0;

#[derive(Serialize, Deserialize)]
pub(super) enum ControlMessage {
    /// `wait` is the number of the asker's.
    Question {
        wait: u64,
        call: Envelope,
    },
    Closed {
        context: u64,
    },
    Mismatch {
        rank: usize,
        settings: Agreed,
        recent: Vec<Envelope>,
        context: u64,
        otherwise: Box<Details>,
    },
    Health(Message),
    Survey(survey::Message),
    Clock(clock::Message),
    /// In place of `Closed`.
    Suspended {
        context: u64,
    },
    Window(windows::Message),
}

impl State {
    /// Handles the sockets that are `ready`: what peers ask, announce and request, and their exits.
    pub fn service(&mut self, ready: &Ready) {
        let mut notices = Vec::new();
        let result =
            self.endpoint.service(ready, &mut notices).and_then(|()| self.endpoint.drain());
        for notice in notices {
            match notice {
                Notice::Control { from, bytes } => self.read_control(from, &bytes),
                Notice::Announcement(context) => self.heed_announcement(context),
                Notice::Exit(endpoint) => self.witness_exit(endpoint),
                Notice::Broken(endpoint) => self.note_break(endpoint),
            }
        }
        self.serve_windows();
        self.send_outbox();
        result.unwrap_or_else(|error| self.fail_all(error));
    }

    /// Runs the timers, and returns when the next is due.
    pub fn keep_time(&mut self) -> Option<Duration> {
        let (survey, clock) = (self.survey(), self.align());
        // The links' come last, since the others may open a link.
        let links = self.endpoint.keep_time().map_err(|error| self.fail_all(error));
        [survey, clock, links.ok().flatten()].into_iter().flatten().min()
    }

    pub fn start_closing(&mut self) {
        self.endpoint.start_closing();
    }

    /// How long to sleep, up to `longest`, unless the links may close.
    pub fn poll_closing(&mut self, longest: Duration) -> Option<Duration> {
        self.endpoint.announce_nap();
        let nap = self.keep_time().unwrap_or(longest).min(longest);
        (!self.endpoint.may_close()).then_some(nap)
    }

    /// Whether closing now could lose a send of a job that has gone well.
    pub fn must_heal_first(&self) -> bool {
        self.endpoint.obstructed().any(|peer| !self.abandoned.contains(&peer))
    }

    fn fail_all(&mut self, error: Box<hcomm::Error>) {
        let error = Error::from_hcomm(error);
        self.groups.ids().into_iter().for_each(|id| self.fail_locally(id, &error));
    }

    /// Asks each peer that these calls wait for, once.
    pub(super) fn ask(&mut self, wait: u64, calls: &[Execution]) {
        let mut asked = FxHashSet::default();
        for call in calls {
            for &peer in call.awaited.iter().filter(|&&peer| asked.insert(peer)) {
                self.post(peer, &ControlMessage::Question { wait, call: call.envelope });
            }
        }
    }

    /// Prompts the peers that these calls wait for, unless another call of the group has done so
    /// within the last `gap`. Returns when that is next due.
    pub(super) fn prompt(
        &mut self,
        id: GroupId,
        calls: &[Execution],
        now: Duration,
        gap: Duration,
    ) -> Duration {
        let mut pause = gap;
        for call in calls {
            for &peer in &call.awaited {
                let last = self.group(id).prompted.entry(peer).or_default();
                if now < *last + gap {
                    pause = pause.min(*last + gap - now);
                    continue;
                }
                *last = now;
                self.post(peer, &ControlMessage::Question { wait: PROMPT, call: call.envelope });
            }
        }
        pause
    }

    /// Has `peer` fail a group: for the setting or the earlier call of `lane` in which it differs
    /// from us, or else `otherwise`.
    pub(super) fn ask_for_difference(
        &mut self,
        (id, lane): (GroupId, u64),
        peer: usize,
        otherwise: Error,
    ) {
        let group = self.group(id);
        let recent = group.recent_calls().rev().filter(|call| { call.key.lane } == lane);
        let message = ControlMessage::Mismatch {
            context: group.id,
            rank: group.position.rank,
            settings: group.settings.agreed.clone(),
            recent: recent.take(LOOK_BACK).copied().collect(),
            otherwise: otherwise.0,
        };
        self.post(peer, &message);
    }

    pub(super) fn read_control(&mut self, from: usize, bytes: &[u8]) {
        match postcard::from_bytes(bytes) {
            Ok(ControlMessage::Question { wait, call }) => self.answer(from, wait, &call),
            Ok(ControlMessage::Closed { context }) => {
                if let Some(group) = self.groups.find(context) {
                    self.group(group).closed_by.insert(from);
                }
            }
            Ok(ControlMessage::Suspended { context }) => {
                if let Some(group) = self.groups.find(context) {
                    self.group(group).closed_by.insert(from);
                    self.group(group).suspended_by.insert(from);
                }
            }
            Ok(ControlMessage::Mismatch { context, rank, settings, recent, otherwise }) => {
                if let Some(id) = self.groups.find(context) {
                    let group = self.group(id);
                    let setting =
                        settings.compare(&group.settings.agreed, (rank, group.position.rank));
                    let earlier = recent.iter().rev().find_map(|theirs| {
                        let ours = group.conflicting_call(theirs)?;
                        group.mismatch(ours, from, theirs.fingerprint).ok()
                    });
                    let setting = setting.err().map(|refusal| Error::from_hcomm(refusal.into()));
                    self.fail(id, setting.or(earlier).unwrap_or(Error(otherwise)));
                }
            }
            Ok(ControlMessage::Health(message)) => self.hear(from, message),
            Ok(ControlMessage::Survey(message)) => self.hear_survey(from, message),
            Ok(ControlMessage::Clock(message)) => self.hear_clock(from, message),
            Ok(ControlMessage::Window(message)) => self.hear_window(from, message),
            Err(_) => {}
        }
        self.send_outbox();
    }

    fn answer(&mut self, asker: usize, wait: u64, theirs: &Envelope) {
        let Key { context, lane, step, .. } = theirs.key;
        let (mut cause, mut has_queued) = (Cause::Absent, false);
        if let Some(id) = self.groups.find(context) {
            let group = self.group(id);
            let last_call =
                group.recent_calls().next_back().map(|call| CallName(call, None).to_string());
            (cause, has_queued) = (Cause::Late { last_call }, group.has_queued_calls());
            let conflict = group
                .conflicting_call(theirs)
                .filter(|_| group.settings.diagnostics.compares_stuck_calls);
            match conflict.map(|ours| group.mismatch(ours, asker, theirs.fingerprint)) {
                Some(Ok(error)) => self.fail(id, error),
                Some(Err(vague)) => self.ask_for_difference((id, lane), asker, vague),
                None if step == ON_GPU_STREAM => {}
                None => self.fail_if_doomed(id, theirs),
            }
        }
        self.endpoint.repeat_announcement(asker, context);
        if self.suspended.contains(&context) {
            return self.post(asker, &ControlMessage::Suspended { context });
        }
        if self.endpoint.has_closed(context) {
            return self.post(asker, &ControlMessage::Closed { context });
        }
        if wait == PROMPT {
            return;
        }
        if let Some(ours) = self.waits.holding_up(theirs.key, has_queued) {
            return ours.explain(asker, wait, &mut self.outbox);
        }
        let idle = || Blame::new(&self.whereabouts(self.node.endpoint), cause);
        let elsewhere = self.waits.elsewhere(self.node.job, has_queued);
        let blame = elsewhere.filter(|_| step != ON_GPU_STREAM).unwrap_or_else(idle);
        self.outbox.push((asker, Message::Answer(wait, blame)));
    }

    fn hear(&mut self, from: usize, message: Message) {
        match message {
            Message::Answer(wait, blame) => {
                if let Some(wait) = self.waits.get(wait) {
                    wait.hear(from, blame, &mut self.outbox);
                }
            }
            Message::Exit(endpoint) => self.note_exit(endpoint),
            Message::Warning(message) => self.warnings.hear(from, message, &mut self.outbox),
            Message::Shrink(message) => {
                if let Some(context) =
                    self.shrinks.hear(from, message, &self.exits, &mut self.outbox)
                {
                    self.disown(context);
                }
            }
        }
    }

    /// Sends all that is waiting to go to peers, and wakes those that sleep.
    pub(super) fn send_outbox(&mut self) {
        while !self.outbox.is_empty() {
            for (to, message) in std::mem::take(&mut self.outbox) {
                if to == self.node.endpoint {
                    self.hear(to, message);
                    self.news.raise();
                } else {
                    self.post(to, &ControlMessage::Health(message));
                }
            }
        }
        self.endpoint.flush();
    }

    fn post(&mut self, to: usize, message: &ControlMessage) {
        post(&mut self.endpoint, to, message);
    }

    /// Where a user finds an endpoint that is blamed, to follow the word "host".
    pub(super) fn whereabouts(&self, endpoint: usize) -> String {
        format!("{}, process {}", self.endpoint.host(endpoint), self.endpoint.processes()[endpoint])
    }
}

/// Returns false if the message is known to be lost.
pub(super) fn post(endpoint: &mut Endpoint, to: usize, message: &ControlMessage) -> bool {
    endpoint.post(to, postcard::to_stdvec(message).unwrap_or_default())
}

#[test]
fn control_messages_are_as_recorded() {
    test_golden::postcard::<ControlMessage>("control");
}
