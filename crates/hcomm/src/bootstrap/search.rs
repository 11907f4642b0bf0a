//! Looking for the host behind several doors at once.

use std::time::Duration;

use super::Refusal;
use super::message::Door;
use super::party::{Line, Miss, Wires};

/// A better door's head start. It wins if it works, and costs this much if it is a dead end.
const HEAD_START: Duration = Duration::from_millis(20);
const MAX_DOORS: usize = 65;

pub(super) struct Search {
    /// Best first.
    leads: Vec<Lead>,
    /// A launcher starts ranks in any order, but a root info is made by a running host.
    pub host_may_be_late: bool,
    /// Where the doors on other servers come from, and what to check.
    origin: Option<String>,
    next_dial: Duration,
}

struct Lead {
    door: Door,
    line: Option<Line>,
    not_before: Duration,
    miss: Option<Miss>,
}

impl Search {
    pub fn new(doors: Vec<Door>, host_may_be_late: bool, origin: Option<String>) -> Self {
        let mut search =
            Self { leads: Vec::new(), host_may_be_late, origin, next_dial: Duration::ZERO };
        search.add(doors);
        search
    }

    pub fn add(&mut self, doors: Vec<Door>) {
        for door in doors {
            if self.leads.len() < MAX_DOORS && self.leads.iter().all(|lead| lead.door != door) {
                self.leads.push(Lead { door, line: None, not_before: Duration::ZERO, miss: None });
            }
        }
    }

    /// Dials a door that is due, and returns when the next one is.
    pub fn dial(&mut self, now: Duration, wires: &mut impl Wires) -> Duration {
        let idle = self.leads.iter_mut().filter(|lead| lead.line.is_none());
        if let Some(lead) = idle.min_by_key(|lead| lead.not_before)
            && now >= lead.not_before.max(self.next_dial)
        {
            lead.line = Some(wires.dial(lead.door));
            self.next_dial = now + HEAD_START;
        }
        let idle = self.leads.iter().filter(|lead| lead.line.is_none());
        idle.map(|lead| lead.not_before.max(self.next_dial)).min().unwrap_or(Duration::MAX)
    }

    /// Hangs up on all but the `winner`, and returns its door.
    pub fn end(&mut self, winner: Line, wires: &mut impl Wires) -> Option<Door> {
        let door = self.leads.iter().find(|lead| lead.line == Some(winner))?.door;
        for lead in self.leads.iter_mut().filter(|lead| lead.line != Some(winner)) {
            lead.line.take().into_iter().for_each(|line| wires.close(line));
        }
        Some(door)
    }

    /// Notes that `line` led nowhere. An error means that there is no point in going on.
    pub fn fail(&mut self, line: Line, miss: Miss, now: Duration) -> Result<(), Refusal> {
        let Some(lead) = self.leads.iter_mut().find(|lead| lead.line == Some(line)) else {
            return Ok(());
        };
        if let Miss::Protocol(theirs) = miss {
            return Err(Refusal::Protocol { theirs });
        }
        // Pauses grow with the wait, so that many early ranks do not flood the root's server.
        let pause = match lead.door {
            Door::Near(_) => (now / 50).clamp(Duration::from_millis(2), Duration::from_secs(1)),
            Door::Far(_) => (now / 8).clamp(Duration::from_millis(100), Duration::from_secs(2)),
        };
        (lead.line, lead.not_before) = (None, now + pause);
        // It says more than the absence of that host, once it has given up.
        if lead.miss != Some(Miss::WrongSecret) {
            lead.miss = Some(miss);
        }
        self.next_dial = now;
        let misses =
            || self.leads.iter().map(|lead| lead.miss.as_ref().filter(|_| lead.line.is_none()));
        let has_gone = misses().any(|miss| miss == Some(&Miss::Absent))
            && misses().all(|miss| matches!(miss, Some(Miss::Absent | Miss::Unreachable(_))));
        if has_gone && !self.host_may_be_late { Err(Refusal::Stale) } else { Ok(()) }
    }

    /// What to say when the time is up.
    pub fn give_up(&self, timeout: Duration) -> Refusal {
        let mut findings: Vec<(Door, &Miss)> = Vec::new();
        for lead in &self.leads {
            // Of an address's many ports, one with each outcome is enough.
            let miss = lead.miss.as_ref().unwrap_or(&Miss::Silent);
            let repeats = |&(door, other): &(Door, &Miss)| {
                other == miss
                    && matches!((door, lead.door), (Door::Far(a), Door::Far(b)) if a.ip() == b.ip())
            };
            if !findings.iter().any(repeats) {
                findings.push((lead.door, miss));
            }
        }
        match (&self.origin, &findings[..]) {
            (None, [(_, Miss::Absent)]) => {
                Refusal::Missing { ranks: vec![0], timeout, turned_away: None }
            }
            (None, [(_, Miss::Silent | Miss::Dropped)]) => Refusal::Silent { timeout },
            (origin, _) => {
                let findings = findings.iter().map(|(door, miss)| format!("{door}, {miss}"));
                let details = findings.chain(origin.clone()).collect::<Vec<_>>().join("; ");
                Refusal::NoRoot { timeout, details }
            }
        }
    }
}
