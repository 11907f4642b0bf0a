//! Where messages may be written straight to their destination.
//!
//! A receiver grants a block's place ahead of time, on each rail. The sender writes there each piece
//! that it has not yet given to the channel, and says so by a note once that has been acknowledged.
//! Grants belong to the link, since that note may outlive the rail that wrote the piece.

use serde::{Deserialize, Serialize};

use super::Note;
use super::note::RailId;
use super::placer::{Placer, Step, Steps};
use super::verbs::KeyedAddress;
use crate::link::net::channel::Message;
use crate::wire::{Fingerprint, Key};

/// A block that comes in pieces, of which each is a message.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Destination {
    pub first: Key,
    /// How much each message's step exceeds the one before.
    pub stride: u32,
    pub fingerprint: Fingerprint,
    pub piece: usize,
    pub len: usize,
}

impl Destination {
    /// The offset and length of the message with this key, if it is one of them.
    fn part(&self, key: Key) -> Option<(usize, usize)> {
        let steps = key.step.checked_sub(self.first.step)?;
        let offset = (steps.checked_div(self.stride)? as usize).checked_mul(self.piece)?;
        let is_ours = Key { step: self.first.step, ..key } == self.first
            && steps.is_multiple_of(self.stride)
            && offset < self.len;
        is_ours.then(|| (offset, self.piece.min(self.len - offset)))
    }

    /// As much as one grant can cover. In a very long call steps wrap around, and those of a
    /// sender that is ahead must not pass for earlier ones.
    fn first_stretch(self) -> Self {
        let steps = (u32::MAX - self.first.step).min(u32::MAX / 4);
        let pieces = (steps / self.stride) as usize + 1;
        Self { len: self.len.min(pieces.saturating_mul(self.piece)), ..self }
    }

    fn ends_with(&self, key: Key) -> bool {
        self.part(key).is_some_and(|(offset, len)| offset + len == self.len)
    }
}

/// A block's start, for one generation of one rail's pair.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Place {
    rail: RailId,
    generation: u64,
    start: KeyedAddress,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Grant {
    destination: Destination,
    places: Vec<Place>,
}

impl Grant {
    /// `None` once the pair that it was given for has gone.
    fn start_for(&self, placer: &Placer) -> Option<KeyedAddress> {
        let is_its = |it: &&Place| (it.rail, Some(it.generation)) == (placer.rail, placer.ready());
        self.places.iter().find(is_its).map(|it| it.start)
    }

    fn stands(&self, placers: &[&mut Placer]) -> bool {
        placers.iter().any(|placer| self.start_for(placer).is_some())
    }
}

/// Its methods take the placers of the link's rails.
#[derive(Default)]
pub(super) struct Grants {
    /// Ours, each with the address that its call knows.
    given: Vec<(Grant, usize)>,
    taken: Vec<Grant>,
}

impl Grants {
    /// Lets the peer write at `start`, if that is registered and it may not already.
    ///
    /// # Safety
    /// The memory is the peer's to write until the last message is [finished](Self::finish) or
    /// the context [revoked](Self::revoke).
    pub unsafe fn give(
        &mut self,
        (destination, start): (Destination, *mut u8),
        placers: &mut [&mut Placer],
        steps: &mut Steps,
    ) {
        let destination = destination.first_stretch();
        let covers = |grant: &Grant| grant.destination.part(destination.first).is_some();
        if self.given.iter().any(|(grant, _)| covers(grant) && grant.stands(placers)) {
            return;
        }
        let place = |placer: &mut &mut Placer| {
            let start = placer.expose((start, destination.len), steps)?;
            Some(Place { rail: placer.rail, generation: placer.ready()?, start })
        };
        let grant = Grant { destination, places: placers.iter_mut().filter_map(place).collect() };
        if !grant.places.is_empty() {
            self.given.push((grant.clone(), start.expose_provenance()));
            steps.push_back(Step::Tell(Note::Grant(grant)));
        }
    }

    /// The fingerprint, address and length that we have granted for a message.
    pub fn granted(&self, key: Key) -> Option<(Fingerprint, usize, usize)> {
        self.given.iter().find_map(|(Grant { destination, .. }, start)| {
            let (offset, len) = destination.part(key)?;
            Some((destination.fingerprint, start + offset, len))
        })
    }

    /// Notes that a message has been used, whichever way it came.
    pub fn finish(&mut self, key: Key, steps: &mut Steps) {
        if self.given.extract_if(.., |(it, _)| it.destination.ends_with(key)).count() > 0 {
            steps.push_back(Step::Tell(Note::Release(key)));
        }
    }

    /// From now on no device touches the context's memory. Its messages are handed back.
    pub fn revoke(&mut self, context: u64, placers: &mut [&mut Placer], steps: &mut Steps) {
        let grants = self.given.extract_if(.., |(it, _)| it.destination.first.context == context);
        let grants = Vec::from_iter(grants.map(|(grant, _)| grant));
        for placer in placers {
            if grants.iter().any(|it| it.start_for(placer).is_some()) || placer.is_writing(context)
            {
                placer.renew(steps);
            }
        }
    }

    /// Takes one of the peer's. Those whose pairs have gone may never be released, so they go now.
    pub fn take(&mut self, grant: Grant, placers: &[&mut Placer]) {
        self.taken.push(grant);
        self.taken.retain(|grant| grant.stands(placers));
    }

    pub fn release(&mut self, last: Key) {
        self.taken.retain(|grant| !grant.destination.ends_with(last));
    }

    pub fn has_taken(&self) -> bool {
        !self.taken.is_empty()
    }

    /// Starts writing a message by the rail that would finish first, or returns it if the peer has
    /// granted no place for its like.
    pub fn send(
        &self,
        message: Message,
        placers: &mut [&mut Placer],
        steps: &mut Steps,
    ) -> Option<Message> {
        let (Message { key, fingerprint, .. }, len) = (&message, message.bytes.span().len());
        let place_for = |placer: &Placer| {
            self.taken.iter().find_map(|grant| {
                let (offset, room) = grant.destination.part(*key)?;
                let fits = (grant.destination.fingerprint, room) == (*fingerprint, len) && len > 0;
                Some(grant.start_for(placer).filter(|_| fits)?.plus(offset))
            })
        };
        let ways = placers.iter_mut().filter_map(|it| Some((it.cost(len)?, place_for(it)?, it)));
        let Some((_, to, placer)) = ways.min_by_key(|way| way.0) else { return Some(message) };
        placer.write(message, to, steps);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_has_a_part_for_its_own_messages_only() {
        let at = |step| Key { context: 1, lane: 2, sequence: 3, step };
        let block =
            Destination { first: at(21), stride: 16, fingerprint: [0; 2], piece: 100, len: 250 };
        assert_eq!(
            [21, 37, 53].map(|step| block.part(at(step))),
            [(0, 100), (100, 100), (200, 50)].map(Some)
        );
        assert_eq!([5, 22, 69].map(|step| block.part(at(step))), [None; 3]);
        assert_eq!(block.part(Key { lane: 9, ..at(21) }), None);
        assert!(block.ends_with(at(53)) && !block.ends_with(at(37)));
        assert_eq!(block.first_stretch().len, 250);
        assert_eq!(Destination { first: at(u32::MAX - 20), ..block }.first_stretch().len, 200);
        assert_eq!(Destination { len: 1 << 40, ..block }.first_stretch().len, 100 << 26);
        assert_eq!(Destination { stride: 0, ..block }.part(at(21)), None);
        assert_eq!(Destination { piece: usize::MAX, ..block }.part(at(53)), None);
    }
}
