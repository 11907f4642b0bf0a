//! Looking for the root at several contacts at once.

use std::time::Duration;

use super::Refusal;
use super::io::{ConnId, Io};
use super::message::Contact;
use crate::secure::CloseReason;

/// A better contact's head start. It wins if it works, and costs this much if it is a dead end.
const HEAD_START: Duration = Duration::from_millis(20);
const MAX_CONTACTS: usize = 65;

pub(super) struct Search {
    /// Best first.
    candidates: Vec<Candidate>,
    /// A launcher starts ranks in any order, but a root info is made by a running root.
    pub root_may_be_late: bool,
    /// Where the contacts on other servers come from, and what to check.
    origin: Option<String>,
    next_dial: Duration,
}

struct Candidate {
    contact: Contact,
    conn: Option<ConnId>,
    not_before: Duration,
    reason: Option<CloseReason>,
}

impl Search {
    pub fn new(contacts: Vec<Contact>, root_may_be_late: bool, origin: Option<String>) -> Self {
        let mut search =
            Self { candidates: Vec::new(), root_may_be_late, origin, next_dial: Duration::ZERO };
        search.add(contacts);
        search
    }

    pub fn add(&mut self, contacts: Vec<Contact>) {
        for contact in contacts {
            let is_new = self.candidates.iter().all(|it| it.contact != contact);
            if is_new && self.candidates.len() < MAX_CONTACTS {
                let not_before = Duration::ZERO;
                self.candidates.push(Candidate { contact, conn: None, not_before, reason: None });
            }
        }
    }

    /// Dials a contact that is due, and returns when the next one is.
    pub fn dial(&mut self, now: Duration, io: &mut impl Io) -> Duration {
        let idle = self.candidates.iter_mut().filter(|it| it.conn.is_none());
        if let Some(candidate) = idle.min_by_key(|it| it.not_before)
            && now >= candidate.not_before.max(self.next_dial)
        {
            candidate.conn = Some(io.dial(candidate.contact));
            self.next_dial = now + HEAD_START;
        }
        let idle = self.candidates.iter().filter(|it| it.conn.is_none());
        idle.map(|it| it.not_before.max(self.next_dial)).min().unwrap_or(Duration::MAX)
    }

    pub fn contact(&self, conn: ConnId) -> Option<Contact> {
        Some(self.candidates.iter().find(|it| it.conn == Some(conn))?.contact)
    }

    pub fn close(&mut self, io: &mut impl Io) {
        self.candidates.iter_mut().filter_map(|it| it.conn.take()).for_each(|conn| io.close(conn));
    }

    /// Closes all but the `winner`, and returns its contact.
    pub fn end(&mut self, winner: ConnId, io: &mut impl Io) -> Option<Contact> {
        let contact = self.contact(winner)?;
        for candidate in self.candidates.iter_mut().filter(|it| it.conn != Some(winner)) {
            candidate.conn.take().into_iter().for_each(|conn| io.close(conn));
        }
        Some(contact)
    }

    /// Notes that `conn` led nowhere. An error means that there is no point in going on.
    pub fn fail(
        &mut self,
        conn: ConnId,
        reason: CloseReason,
        now: Duration,
    ) -> Result<(), Refusal> {
        let Some(candidate) = self.candidates.iter_mut().find(|it| it.conn == Some(conn)) else {
            return Ok(());
        };
        if let CloseReason::Protocol(theirs) = reason {
            return Err(Refusal::Protocol { theirs });
        }
        // Pauses grow with the wait, so that many early ranks do not flood the root's server.
        let pause = match candidate.contact {
            Contact::Unix(_) => (now / 50).clamp(Duration::from_millis(2), Duration::from_secs(1)),
            Contact::Tcp(_) => (now / 8).clamp(Duration::from_millis(100), Duration::from_secs(2)),
        };
        (candidate.conn, candidate.not_before) = (None, now + pause);
        // It says more than the absence of that root, once it has given up.
        if candidate.reason != Some(CloseReason::WrongSecret) {
            candidate.reason = Some(reason);
        }
        self.next_dial = now;
        let reasons =
            || self.candidates.iter().map(|it| it.reason.as_ref().filter(|_| it.conn.is_none()));
        let has_gone = reasons().any(|reason| reason == Some(&CloseReason::Absent))
            && reasons().all(|reason| {
                matches!(reason, Some(CloseReason::Absent | CloseReason::Unreachable(_)))
            });
        if has_gone && !self.root_may_be_late { Err(Refusal::Stale) } else { Ok(()) }
    }

    /// What to say when the time is up.
    pub fn give_up(&self, timeout: Duration) -> Refusal {
        let mut findings: Vec<(Contact, &CloseReason)> = Vec::new();
        for candidate in &self.candidates {
            // Of an address's many ports, one with each outcome is enough.
            let reason = candidate.reason.as_ref().unwrap_or(&CloseReason::Silent);
            let repeats = |&(contact, other): &(Contact, &CloseReason)| {
                other == reason
                    && match (contact, candidate.contact) {
                        (Contact::Tcp(one), Contact::Tcp(other)) => one.ip() == other.ip(),
                        pair => matches!(pair, (Contact::Unix(_), Contact::Unix(_))),
                    }
            };
            if !findings.iter().any(repeats) {
                findings.push((candidate.contact, reason));
            }
        }
        match (&self.origin, &findings[..]) {
            (None, [(_, CloseReason::Absent)]) => {
                Refusal::Missing { ranks: vec![0], timeout, turned_away: None }
            }
            (None, [(_, CloseReason::Silent | CloseReason::Dropped)]) => {
                Refusal::Silent { timeout }
            }
            (origin, _) => {
                let findings =
                    findings.iter().map(|(contact, reason)| format!("{contact}, {reason}"));
                let details = findings.chain(origin.clone()).collect::<Vec<_>>().join("; ");
                Refusal::NoRoot { timeout, details }
            }
        }
    }
}
