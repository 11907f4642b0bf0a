//! Telling a peer that has gone from a connection that was reset.
//!
//! Both end our outgoing connection in the same way. But the connection from a peer that has gone
//! ends too, in good order, once all that it wrote has come. A reset one ends with an error, or
//! never: a router that has forgotten it tells only the side that sends.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

/// How long the incoming connection may outlast the outgoing one, ...
const GRACE: Duration = Duration::from_millis(400);
/// ... unless it brings this much in that time, as from a peer that has exited behind a slow link.
const STILL_FLOWING: u64 = 16 << 10;

/// How often a peer that accepts our connection and drops it is dialled again.
const REDIALS: u32 = 8;

#[derive(Default)]
pub(crate) struct LinkState {
    /// Why the outgoing connection ended, if the network does not carry it.
    pub obstacle: Option<io::Error>,
    pub is_reset: bool,
    is_refused: bool,
    redials: u32,
    /// Whether the listener has been searched for the peer's connection since ours ended.
    pub is_searched_for: bool,
    /// When to judge a link that only receives, and how much it had received when that was set.
    grace: Option<(Instant, u64)>,
}

impl LinkState {
    pub fn note_outgoing_end(&mut self, error: io::Error) {
        match error.kind() {
            ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {}
            ErrorKind::ConnectionRefused => self.is_refused = true,
            ErrorKind::ConnectionAborted => self.is_reset = true,
            _ => self.obstacle = Some(error),
        }
    }

    pub fn allows_redial(&mut self) -> bool {
        self.redials += 1;
        self.redials <= REDIALS && !self.is_refused && !self.is_reset && self.obstacle.is_none()
    }

    pub fn note_incoming_end(&mut self, error: &io::Error) {
        self.is_reset |= error.kind() != ErrorKind::UnexpectedEof;
    }

    /// When [`judge`](Self::judge) is next due.
    pub fn deadline(&self) -> Option<Instant> {
        self.grace.map(|(deadline, _)| deadline)
    }

    /// Takes how much has been received in all, if the incoming connection is still open.
    pub fn judge(&mut self, received: Option<u64>, now: Instant) {
        let is_undecided = self.is_searched_for && self.obstacle.is_none() && !self.is_reset;
        self.grace = received.filter(|_| is_undecided).and_then(|received| match self.grace {
            Some((deadline, _)) if now < deadline => self.grace,
            Some((_, before)) if received.saturating_sub(before) < STILL_FLOWING => {
                self.is_reset = true;
                None
            }
            _ => Some((now + GRACE, received)),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The outgoing connection has ended, and the link is looked at with these totals, 300 ms
    /// apart.
    fn is_reset_after(totals: &[Option<u64>]) -> bool {
        let (mut state, start) =
            (LinkState { is_searched_for: true, ..LinkState::default() }, Instant::now());
        for (look, &received) in (0..).zip(totals) {
            state.judge(received, start + look * Duration::from_millis(300));
        }
        state.is_reset
    }

    #[test]
    fn only_a_connection_that_stays_open_and_nearly_idle_shows_a_reset() {
        assert!(!is_reset_after(&[Some(0), Some(0)]));
        assert!(is_reset_after(&[Some(0), Some(0), Some(1000)]));
        assert!(!is_reset_after(&[Some(0), Some(0), None, None]));
        let slow_exit = Vec::from_iter((0..20).map(|look| Some(look << 16)).chain([None]));
        assert!(!is_reset_after(&slow_exit));
    }
}
