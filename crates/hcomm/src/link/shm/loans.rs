//! What one peer has yet to return.

use super::outbox::Slot;
use super::ring::CELLS;
use crate::wire::Envelope;

/// A sender may run ahead of its receiver by this many staged messages, whose returns then always
/// fit the ring, ...
const STAGED_CREDIT: usize = CELLS as usize / 2;
/// ... of this many bytes together.
const STAGED_CREDIT_BYTES: usize = 512 << 10;

/// The memory that a loan ties up.
#[derive(Clone, Copy)]
pub(crate) enum Collateral {
    /// The user's, in the heap.
    Heap,
    /// A copy of this length.
    Staged(Slot, usize),
    /// The user's, elsewhere. It is sent again as a copy if the peer cannot pull it.
    Private { envelope: Envelope, address: usize, len: usize },
}

impl Collateral {
    #[inline]
    pub fn staged_len(self) -> Option<usize> {
        if let Self::Staged(_, len) = self { Some(len) } else { None }
    }
}

/// A loan's serial number has its place in the table in the low half, which is all that the peer
/// is told. The high half tells it from later loans in that place.
#[derive(Default)]
pub(super) struct Loans {
    table: Vec<Option<(u64, Collateral)>>,
    vacant: Vec<u32>,
    made: u32,
    staged_bytes: usize,
    /// The places of the private loans that the peer has refused.
    refused: Vec<u32>,
}

impl Loans {
    /// Returns the new loan's serial number.
    #[inline]
    pub fn add(&mut self, collateral: Collateral) -> u64 {
        let place = self.vacant.pop().unwrap_or_else(|| {
            self.table.push(None);
            self.table.len() as u32 - 1
        });
        self.made = self.made.wrapping_add(1);
        let serial = u64::from(self.made) << 32 | u64::from(place);
        self.table[place as usize] = Some((serial, collateral));
        self.staged_bytes += collateral.staged_len().unwrap_or(0);
        serial
    }

    /// Ends the loan in the `place` that the peer names, if there is one.
    #[inline]
    pub fn remove(&mut self, place: u32) -> Option<Collateral> {
        let (_, collateral) = self.table.get_mut(place as usize)?.take()?;
        self.vacant.push(place);
        self.staged_bytes -= collateral.staged_len().unwrap_or(0);
        Some(collateral)
    }

    /// Notes the peer's refusal, and tells whether it names a private loan.
    pub fn refuse(&mut self, place: u32) -> bool {
        let is_private = self.private(place).is_some();
        self.refused.extend((is_private && !self.refused.contains(&place)).then_some(place));
        is_private
    }

    /// Takes a refused loan: its place, and its message's envelope, address and length.
    #[inline]
    pub fn next_refused(&mut self) -> Option<(u32, (Envelope, usize, usize))> {
        let place = self.refused.pop()?;
        self.private(place).map(|message| (place, message)).or_else(|| self.next_refused())
    }

    /// Lets a refused loan go on with a copy, under the same serial number.
    pub fn restage(&mut self, place: u32, slot: Slot, len: usize) {
        if let Some((_, collateral)) = &mut self.table[place as usize] {
            *collateral = Collateral::Staged(slot, len);
            self.staged_bytes += len;
        }
    }

    fn private(&self, place: u32) -> Option<(Envelope, usize, usize)> {
        match self.table.get(place as usize)?.as_ref()?.1 {
            Collateral::Private { envelope, address, len } => Some((envelope, address, len)),
            _ => None,
        }
    }

    /// Whether a send must still wait: for its own loan, or, if that is staged, for enough others.
    #[inline]
    pub fn holds_up(&self, serial: u64) -> bool {
        self.table[serial as u32 as usize].as_ref().is_some_and(|(current, collateral)| {
            *current == serial && (collateral.staged_len().is_none() || !self.has_staged_credit())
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
        let first = loans.add(Collateral::Heap);
        assert!(loans.remove(first as u32).is_some() && loans.remove(first as u32).is_none());
        let second = loans.add(Collateral::Heap);
        assert_eq!(first as u32, second as u32);
        assert!(!loans.holds_up(first) && loans.holds_up(second));
    }
}
