//! The host's reasoning, free of sockets and clocks.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Application, Refusal, Roster, Secret, Terms};

/// Who has joined so far, and how it ended.
pub(super) struct Meeting {
    link_secret: Secret,
    joined: BTreeMap<usize, Application>,
    /// The most ranks that anybody expects.
    expected: usize,
    /// When the least patient rank gives up, counted from the meeting's start, and its timeout.
    deadline: (Duration, Duration),
    verdict: Option<Result<Roster, Refusal>>,
}

impl Meeting {
    pub fn new(link_secret: Secret, timeout: Duration) -> Self {
        let deadline = (timeout, timeout);
        Self { link_secret, joined: BTreeMap::new(), expected: 1, deadline, verdict: None }
    }

    pub fn admit(&mut self, application: Application, now: Duration) {
        let Terms { rank, ranks, timeout, .. } = application.terms;
        let deadline = (now.saturating_add(timeout), timeout);
        if self.joined.is_empty() || deadline < self.deadline {
            self.deadline = deadline;
        }
        self.expected = self.expected.max(ranks);
        let earlier = self.joined.values().next();
        if let Some(refusal) = earlier.and_then(|other| compare(&other.terms, &application.terms)) {
            self.refuse(refusal);
        }
        if self.joined.insert(rank, application).is_some() {
            self.refuse(Refusal::Duplicate { rank });
        }
        if self.verdict.is_none() && self.joined.len() == self.expected {
            let all = || self.joined.values();
            let cores: BTreeSet<_> = all().flat_map(|rank| rank.cores.iter().copied()).collect();
            self.verdict = Some(Ok(Roster {
                secret: self.link_secret,
                addresses: all().map(|rank| rank.address).collect(),
                servers: all()
                    .map(|it| if it.terms.only_tcp { it.terms.rank as u32 } else { 0 })
                    .collect(),
                network: all().filter_map(|rank| rank.network).collect(),
                cores: cores.into_iter().collect(),
            }));
        }
    }

    /// The first refusal stands.
    pub fn refuse(&mut self, refusal: Refusal) {
        self.verdict.get_or_insert(Err(refusal));
    }

    /// How much longer to take applications. After a refusal, the rest still come to hear it.
    pub fn time_left(&mut self, now: Duration) -> Option<Duration> {
        let (deadline, timeout) = self.deadline;
        if now >= deadline {
            let ranks = (0..self.expected).filter(|rank| !self.joined.contains_key(rank)).collect();
            self.refuse(Refusal::Missing { ranks, timeout });
        }
        (self.joined.len() < self.expected && now < deadline).then(|| deadline - now)
    }

    pub fn verdict(&self) -> Option<&Result<Roster, Refusal>> {
        self.verdict.as_ref()
    }
}

fn compare(one: &Terms, other: &Terms) -> Option<Refusal> {
    let ranks = (one.rank, other.rank);
    if one.ranks != other.ranks {
        let values = (one.ranks.to_string(), other.ranks.to_string());
        let name = "the number of ranks (nRanks)".into();
        return Some(Refusal::Disagreement { name, ranks, values });
    }
    one.settings.compare(&other.settings, ranks).err()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rendezvous::Agreed;
    use crate::socket::Address;

    const SECOND: Duration = Duration::from_secs(1);

    fn meeting_of(applicants: &[(usize, usize, &str)]) -> Meeting {
        let mut meeting = Meeting::new([0; 32], SECOND);
        for &(rank, ranks, mode) in applicants {
            let settings = Agreed([("the mode".to_owned(), mode.to_owned())].into());
            let terms = Terms {
                rank,
                ranks,
                settings,
                timeout: 10 * SECOND,
                grace: SECOND,
                only_tcp: false,
            };
            let (address, cores) = (Address([rank as u8; 16]), vec![rank as u16 / 2]);
            meeting.admit(
                Application { secret: [0; 32], terms, address, network: None, process: 1, cores },
                SECOND,
            );
        }
        meeting
    }

    fn refusal(meeting: &Meeting) -> String {
        meeting.verdict().unwrap().as_ref().unwrap_err().to_string()
    }

    #[test]
    fn the_roster_is_in_rank_order_whatever_the_order_of_arrival() {
        let mut meeting = meeting_of(&[(2, 3, "a"), (0, 3, "a"), (1, 3, "a")]);
        assert_eq!(meeting.time_left(SECOND), None);
        let roster = meeting.verdict().unwrap().as_ref().unwrap();
        assert_eq!(roster.addresses, [0, 1, 2].map(|rank| Address([rank; 16])));
        assert_eq!(roster.cores, [0, 1]);
    }

    #[test]
    fn the_missing_are_named_when_the_first_applicant_runs_out_of_time() {
        let mut meeting = meeting_of(&[(0, 4, "a"), (2, 4, "a")]);
        assert_eq!(meeting.time_left(10 * SECOND), Some(SECOND));
        assert!(meeting.verdict().is_none());
        assert_eq!(meeting.time_left(11 * SECOND), None);
        assert!(refusal(&meeting).starts_with("ranks 1, 3 did not join within 10s"));
    }

    #[test]
    fn a_disagreement_names_both_sides_and_waits_to_tell_the_rest() {
        let mut meeting = meeting_of(&[(0, 3, "a"), (1, 3, "b")]);
        assert!(refusal(&meeting).starts_with("the mode is a on rank 0 but b on rank 1"));
        assert!(meeting.time_left(SECOND).is_some());
        let meeting = meeting_of(&[(0, 2, "a"), (1, 3, "a")]);
        assert!(refusal(&meeting).starts_with("the number of ranks (nRanks) is 2 on rank 0 but 3"));
        assert!(refusal(&meeting_of(&[(1, 2, "a"), (1, 2, "a")])).contains("rank 1 joined twice"));
    }
}
