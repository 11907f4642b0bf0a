//! What one peer has yet to return.

use super::outbox::Slot;
use super::ring::CELLS;

/// A sender may run ahead of its receiver by this many staged messages, whose returns then always
/// fit the ring, ...
const STAGED_CREDIT: usize = CELLS as usize / 2;
/// ... of this many bytes together.
const STAGED_CREDIT_BYTES: usize = 512 << 10;

/// The slot and the length of a copy, or `None` for the user's memory.
pub(crate) type Staged = Option<(Slot, usize)>;

/// A loan's serial number has its place in the table in the low half, which is all that the peer
/// is told. The high half tells it from later loans in that place.
#[derive(Default)]
pub(super) struct Loans {
    table: Vec<Option<(u64, Staged)>>,
    vacant: Vec<u32>,
    made: u32,
    staged_bytes: usize,
}

impl Loans {
    /// Returns the new loan's serial number.
    #[inline]
    pub fn add(&mut self, staged: Staged) -> u64 {
        let place = self.vacant.pop().unwrap_or_else(|| {
            self.table.push(None);
            self.table.len() as u32 - 1
        });
        self.made = self.made.wrapping_add(1);
        let serial = u64::from(self.made) << 32 | u64::from(place);
        self.table[place as usize] = Some((serial, staged));
        self.staged_bytes += staged.map_or(0, |(_, len)| len);
        serial
    }

    /// Ends the loan in the `place` that the peer names, if there is one.
    #[inline]
    pub fn remove(&mut self, place: u32) -> Option<Staged> {
        let (_, staged) = self.table.get_mut(place as usize)?.take()?;
        self.vacant.push(place);
        self.staged_bytes -= staged.map_or(0, |(_, len)| len);
        Some(staged)
    }

    /// Whether a send must still wait: for its own loan, or, if that is staged, for enough others.
    #[inline]
    pub fn holds_up(&self, serial: u64) -> bool {
        self.table[serial as u32 as usize].is_some_and(|(current, staged)| {
            current == serial && (staged.is_none() || !self.has_staged_credit())
        })
    }

    #[inline]
    pub fn has_staged_credit(&self) -> bool {
        self.table.len() - self.vacant.len() <= STAGED_CREDIT
            && self.staged_bytes <= STAGED_CREDIT_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_returned_loan_is_not_taken_for_the_next_in_its_place() {
        let mut loans = Loans::default();
        let first = loans.add(None);
        assert!(loans.remove(first as u32).is_some() && loans.remove(first as u32).is_none());
        let second = loans.add(None);
        assert_eq!(first as u32, second as u32);
        assert!(!loans.holds_up(first) && loans.holds_up(second));
    }
}
