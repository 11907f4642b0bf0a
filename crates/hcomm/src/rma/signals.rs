//! A signal is a series of empty messages, so its records add up, and each ends one wait.

use super::{Advance, Carrier, Channels, Cursor, Lane};
use crate::Outcome;
use crate::error::Result;

#[derive(Default)]
pub(super) struct Counts {
    recorded: u32,
    awaited: u32,
}

impl Channels {
    /// Raises one of `peer`'s signals. That is over once it would survive this process's exit.
    pub fn record(
        &mut self,
        on: &mut Carrier<'_>,
        (peer, signal): (usize, u32),
        cursor: &mut Cursor,
    ) -> Result<Advance> {
        if cursor.sent.is_none() {
            let number = self.counts(peer, signal).recorded;
            let envelope = self.envelope(Lane::Signal(signal), number);
            if let Outcome::Waiting(rank) = on.tell(&envelope, peer, &[], &mut cursor.loans)? {
                return Ok(Advance::Waiting(rank));
            }
            (self.counts(peer, signal).recorded, cursor.sent) =
                (number.wrapping_add(1), Some(number));
            // Here a loan would only keep a sender from running far ahead, which a record may.
            if !self.is_far(on, peer) {
                cursor.loans.clear();
            }
        }
        if let Some(waiting @ Advance::Waiting(_)) = on.reclaim(&mut cursor.loans)? {
            return Ok(waiting);
        }
        cursor.sent = None;
        Ok(Advance::Over(0))
    }

    /// Takes one of `peer`'s records of a signal.
    pub fn wait(&mut self, on: &mut Carrier<'_>, (peer, signal): (usize, u32)) -> Result<Outcome> {
        let number = self.counts(peer, signal).awaited;
        let outcome = on.hear(&self.envelope(Lane::Signal(signal), number), peer, &mut [])?;
        if outcome == Outcome::Done {
            self.counts(peer, signal).awaited = number.wrapping_add(1);
        }
        Ok(outcome)
    }

    fn counts(&mut self, peer: usize, signal: u32) -> &mut Counts {
        self.signals.entry((peer, signal)).or_default()
    }
}
