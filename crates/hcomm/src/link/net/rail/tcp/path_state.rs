//! One path's history: when to dial it again, what to tell the user, and when to give it up.
//!
//! It does no I/O and reads no clock.

use std::time::{Duration, Instant};

use crate::link::net::Retry;

/// The longest pause between dials. A death is seen only by one, so it is short, unless the path
/// may never have led to the peer.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE_UNPROVEN: Duration = Duration::from_secs(8);

/// A listener that is closing may still accept, so a few dials that are dropped count for nothing.
const UNCOUNTED: u32 = 3;

/// A connection that the peer's kernel has answered for this long has worked.
pub(super) const LASTING: Duration = Duration::from_secs(1);

/// Why a connection has ended, or never opened.
#[derive(Clone, Debug, PartialEq, derive_more::Display)]
pub(super) enum End {
    #[display("the connection was reset")]
    Reset,
    /// The server answers, and nobody listens.
    #[display("connections are refused")]
    Refused,
    #[display("a firewall has rejected the connection")]
    Rejected,
    #[display("another program answers ({_0})")]
    Stranger(String),
    #[display("it has given this link up, so see its output")]
    GivenUp,
    #[display("{_0}")]
    Silent(String),
    /// The handshake passed, and the first large packets did not.
    #[display("the path drops large packets, so check the MTU of its interfaces and switches")]
    Choked,
}

/// The time between the break of an open connection and the opening of the next.
struct Outage {
    since: Instant,
    cause: End,
    /// How many dials have counted toward [`Retry::Counted`].
    attempts: u32,
    /// Whether the connection before it had worked. If not, it is nothing new.
    is_news: bool,
}

pub(super) struct PathState {
    retry: Retry,
    /// Whether the peer is known to listen at its end.
    pub is_proven: bool,
    pub has_opened: bool,
    /// When the peer's server was last known to be reachable on it.
    pub heard_at: Instant,
    /// How the latest connection ended, unless one has opened since.
    pub latest: Option<End>,
    /// How many connections have ended since one last worked.
    failures: u32,
    outage: Option<Outage>,
    /// Whether the open connection has replaced a silent one at the first attempt.
    pub follows_silence: bool,
    is_reported_down: bool,
    pub warnings: Vec<String>,
}

impl PathState {
    pub fn new(retry: Retry, is_proven: bool, now: Instant) -> Self {
        Self {
            retry,
            is_proven,
            has_opened: false,
            heard_at: now,
            latest: None,
            failures: 0,
            outage: None,
            follows_silence: false,
            is_reported_down: false,
            warnings: Vec::new(),
        }
    }

    /// Notes that the present connection was working at this time.
    pub fn note_life(&mut self, at: Instant) {
        (self.heard_at, self.failures) = (self.heard_at.max(at), 0);
    }

    /// Notes the end of an open connection, and tells when to dial.
    pub fn note_break(&mut self, cause: End, now: Instant) -> Instant {
        let is_news = self.failures == 0 || cause == End::Choked;
        self.outage = Some(Outage { since: now, cause, attempts: 0, is_news });
        now + self.back_off()
    }

    /// Notes the end of a connection that never opened, and tells when to dial.
    pub fn note_failure(&mut self, end: End, now: Instant) -> Instant {
        let mut next = now + self.back_off();
        let is_counted = end != End::Reset || self.failures > UNCOUNTED;
        if let Some(held_until) = self.held_until().filter(|&it| is_counted && now < it) {
            next = held_until;
        } else if let Some(outage) = self.outage.as_mut().filter(|_| is_counted) {
            outage.attempts += 1;
            if let Retry::Counted { interval, .. } = self.retry {
                next = next.max(now + interval);
            }
        }
        // The others may be how an exit looks.
        if matches!(end, End::Silent(_) | End::Rejected)
            && self.is_proven
            && !std::mem::replace(&mut self.is_reported_down, true)
        {
            self.warnings.push(format!("is down: {end}"));
        }
        self.latest = Some(end);
        next
    }

    /// Notes that a connection has opened. Tells whether the user allows it to be used.
    pub fn note_opening(&mut self) -> bool {
        let is_allowed = !self.is_reset_for_good();
        let (outage, latest) = (self.outage.take(), self.latest.take());
        (self.is_proven, self.has_opened) = (true, true);
        self.follows_silence = latest.is_none()
            && outage.as_ref().is_some_and(|it| matches!(it.cause, End::Silent(_) | End::Choked));
        let warning = match outage.filter(|it| it.is_news && is_allowed).map(|it| it.cause) {
            _ if std::mem::take(&mut self.is_reported_down) => "is back",
            Some(End::Choked) => {
                "drops large packets, so it goes on with small ones, slowly; \
                 give its interfaces and switches the same MTU"
            }
            Some(End::Silent(_)) => "stopped answering, and has healed",
            Some(_) => "was reset, and has healed",
            None => return is_allowed,
        };
        self.warnings.push(warning.into());
        is_allowed
    }

    /// Until then a new connection only shows whether the peer lives.
    pub fn held_until(&self) -> Option<Instant> {
        let Retry::Counted { hold, .. } = self.retry else { return None };
        self.outage.as_ref().map(|outage| outage.since + hold)
    }

    pub fn needs_small_packets(&self) -> bool {
        self.latest.is_none() && self.outage.as_ref().is_some_and(|it| it.cause == End::Choked)
    }

    /// Whether the peer has stopped listening.
    pub fn shows_exit(&self) -> bool {
        match self.latest {
            Some(End::Refused) => self.is_proven,
            // Before it has opened, it may be the peer's own bootstrap that answers. And one
            // handshake fails if a byte of it is changed.
            Some(End::Stranger(_)) => self.has_opened && self.failures > UNCOUNTED,
            _ => false,
        }
    }

    /// Whether it has been reset, and the dial that tells why has yet to end.
    pub fn awaits_answer(&self) -> bool {
        self.latest.is_none() && self.cause() == Some(&End::Reset)
    }

    /// Not at once, since the peer's own error says more, and may come by another rank.
    pub fn is_given_up(&self) -> bool {
        self.latest == Some(End::GivenUp) && self.pause() >= LONGEST_PAUSE
    }

    pub fn is_silent(&self) -> bool {
        matches!(self.cause(), Some(End::Silent(_)))
    }

    /// Why it has no open connection, as far as that is known.
    pub fn cause(&self) -> Option<&End> {
        self.latest.as_ref().or(self.outage.as_ref().map(|it| &it.cause))
    }

    pub fn is_reset_for_good(&self) -> bool {
        self.retry == Retry::Never && self.outage.as_ref().is_some_and(|it| it.cause == End::Reset)
    }

    /// How many attempts have failed, if the user allows no more.
    pub fn spent_attempts(&self) -> Option<u32> {
        let allowed = match self.retry {
            Retry::Counted { attempts, .. } => attempts,
            _ => self.is_reset_for_good().then_some(1)?,
        };
        self.outage.as_ref().is_some_and(|it| it.attempts >= allowed).then_some(allowed)
    }

    /// None after a connection that worked, and then from 2 ms, doubling.
    fn pause(&self) -> Duration {
        let longest = if self.is_proven { LONGEST_PAUSE } else { LONGEST_PAUSE_UNPROVEN };
        Duration::from_millis((2 << self.failures.min(16)) - 2).min(longest)
    }

    fn back_off(&mut self) -> Duration {
        let pause = self.pause();
        self.failures = self.failures.saturating_add(1);
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: Duration = Duration::from_millis(1);

    fn open(retry: Retry) -> (PathState, Instant) {
        let now = Instant::now();
        let mut state = PathState::new(retry, true, now);
        assert!(state.note_opening() && state.warnings.is_empty());
        (state, now)
    }

    fn silent() -> End {
        End::Silent("no answer".into())
    }

    #[test]
    fn a_break_is_dialled_at_once_and_warned_of_once() {
        let (mut state, now) = open(Retry::UntilTimeout);
        assert_eq!(state.note_break(End::Reset, now), now);
        assert!(state.note_opening());
        // This connection has not worked.
        assert!(state.note_break(End::Reset, now) > now && state.note_opening());
        assert_eq!(std::mem::take(&mut state.warnings), ["was reset, and has healed"]);

        state.note_life(now);
        state.note_break(silent(), now);
        let pauses = Vec::from_iter((0..100).map(|_| state.note_failure(silent(), now) - now));
        assert!(pauses.is_sorted() && pauses[99] == LONGEST_PAUSE);
        assert!(state.spent_attempts().is_none() && state.note_opening());
        assert_eq!(state.warnings, ["is down: no answer", "is back"]);
    }

    #[test]
    fn counted_attempts_wait_for_the_hold_but_a_death_does_not() {
        let (hold, interval) = (5000 * MILLISECOND, 1000 * MILLISECOND);
        let (mut state, now) = open(Retry::Counted { attempts: 2, hold, interval });
        assert_eq!(state.note_break(End::Reset, now), now);
        assert!(state.note_failure(End::Reset, now) < now + 10 * MILLISECOND);
        assert_eq!(state.note_failure(End::Refused, now), now + hold);
        assert!(state.shows_exit());
        assert_eq!(state.note_failure(silent(), now + hold), now + hold + interval);
        assert_eq!(state.spent_attempts(), None);
        state.note_failure(silent(), now + hold + interval);
        assert_eq!(state.spent_attempts(), Some(2));
    }

    #[test]
    fn with_healing_off_only_a_reset_is_final() {
        let (mut state, now) = open(Retry::Never);
        state.note_break(silent(), now);
        assert!(state.note_opening());
        state.note_break(End::Reset, now);
        assert!(!state.note_opening());
    }

    #[test]
    fn one_failed_handshake_is_no_exit() {
        let (mut state, now) = open(Retry::UntilTimeout);
        state.note_break(End::Reset, now);
        assert!(state.awaits_answer());
        let exits = [(); 3].map(|()| {
            state.note_failure(End::Stranger(String::new()), now);
            state.shows_exit()
        });
        assert_eq!((exits, state.awaits_answer()), ([false, false, true], false));
    }

    #[test]
    fn an_address_that_may_be_anybodys_shows_nothing() {
        let now = Instant::now();
        let mut state = PathState::new(Retry::UntilTimeout, false, now);
        for end in [End::Refused, End::Stranger(String::new()), silent()] {
            state.note_failure(end, now);
            assert!(!state.shows_exit() && state.warnings.is_empty());
        }
    }
}
