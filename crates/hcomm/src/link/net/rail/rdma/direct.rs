//! Writing messages straight to their destination.
//!
//! A receiver grants a block's place ahead of time. The sender writes there each piece that it has
//! not yet sent through the pipe, and says so through the pipe once that has been acknowledged.
//!
//! Only this queue pair ever touches users' memory. So a call that fails takes its memory back by
//! dropping the pair, which costs other calls nothing: their unfinished writes go through the pipe,
//! and both ends make the next generation.

use std::collections::VecDeque;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::verbs::{Address, Buffer, Completions, KeyedAddress, QueuePair, Result, Write};
use super::{Adapter, Note, pipe};
use crate::link::net::channel::Message;
use crate::sys::span::Span;
use crate::wire::{Fingerprint, Key, MAX_MESSAGE};

/// How many writes may be without a completion.
const DEPTH: usize = 8;
/// With room for those that a dropped pair leaves behind.
pub(super) const COMPLETIONS: usize = 8 * DEPTH;

/// After so many failed writes, grants go unused.
const MOST_FAULTS: u32 = 3;

/// What the caller is to do.
pub(super) enum Step {
    Tell(Note),
    /// Tell the peer that this message is in place.
    Announce(Message),
    /// Send it through the pipe after all.
    Resend(Message),
    /// Say why a write has failed.
    Warn(String),
}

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

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Grant {
    destination: Destination,
    place: KeyedAddress,
    generation: u64,
}

struct Transfer {
    message: Message,
    to: KeyedAddress,
    /// Once it has begun: the source, and the copy that this is of memory that is not registered.
    from: Option<(KeyedAddress, Option<Buffer>)>,
    /// How many bytes have been posted, and how many of those writes have no completion.
    posted: usize,
    unfinished: usize,
}

pub(crate) struct Direct {
    /// It goes before the memory that it uses.
    pair: Option<QueuePair>,
    generation: u64,
    is_connected: bool,
    faults: u32,
    /// Our grants, each with the address that its call knows.
    given: Vec<(Grant, usize)>,
    taken: Vec<Grant>,
    transfers: VecDeque<Transfer>,
    spare: Vec<Buffer>,
    pub(super) steps: VecDeque<Step>,
    /// How many bytes have been written in all.
    pub total: u64,
    completions: Arc<Completions>,
    adapter: Arc<Adapter>,
}

impl Direct {
    pub(super) fn new(adapter: Arc<Adapter>, completions: Arc<Completions>) -> Self {
        Self {
            pair: None,
            generation: 0,
            is_connected: false,
            faults: 0,
            given: Vec::new(),
            taken: Vec::new(),
            transfers: VecDeque::new(),
            spare: Vec::new(),
            steps: VecDeque::new(),
            total: 0,
            completions,
            adapter,
        }
    }

    /// Lets the peer write at `start`, if that is registered and it may not already.
    ///
    /// # Safety
    /// The memory is the peer's to write until the last message is [finished](Self::finish) or
    /// the context [revoked](Self::revoke).
    pub unsafe fn grant(&mut self, destination: Destination, start: *mut u8) {
        let (destination, generation) = (destination.first_stretch(), self.generation);
        let stands = |(grant, _): &(Grant, _)| {
            grant.generation == generation && grant.destination.part(destination.first).is_some()
        };
        if self.given.iter().any(stands) {
            return;
        }
        let Some([_, place]) = self.adapter.locate(start, destination.len) else { return };
        if generation == 0 {
            self.renew(1);
        } else if self.is_connected {
            let grant = Grant { destination, place, generation };
            self.given.push((grant, start.expose_provenance()));
            self.steps.push_back(Step::Tell(Note::Grant(grant)));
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
    pub fn finish(&mut self, key: Key) {
        if self.given.extract_if(.., |(it, _)| it.destination.ends_with(key)).count() > 0 {
            self.steps.push_back(Step::Tell(Note::Release(key)));
        }
    }

    /// Starts writing a message, or returns it if the peer has granted no place for its like.
    pub fn send(&mut self, message: Message) -> Option<Message> {
        let Message { key, fingerprint, .. } = message;
        let to = self.taken.iter().find_map(|Grant { destination, place, .. }| {
            let (offset, len) = destination.part(key)?;
            let fits = (destination.fingerprint, len) == (fingerprint, message.bytes.span().len());
            (fits && len > 0).then(|| place.plus(offset))
        });
        let Some(to) = to else { return Some(message) };
        self.transfers.push_back(Transfer { message, to, from: None, posted: 0, unfinished: 0 });
        self.advance();
        None
    }

    /// From now on the device touches none of the context's memory. Its messages are handed back.
    pub fn revoke(&mut self, context: u64) {
        let grants = self.given.extract_if(.., |(it, _)| it.destination.first.context == context);
        if grants.count() > 0 || self.transfers.iter().any(|it| it.message.key.context == context) {
            self.renew(self.generation + 1);
        }
    }

    pub fn take_grant(&mut self, grant: Grant) {
        if grant.generation == self.generation && self.is_connected && self.faults < MOST_FAULTS {
            self.taken.push(grant);
        }
    }

    pub fn release(&mut self, last: Key) {
        self.taken.retain(|grant| !grant.destination.ends_with(last));
    }

    pub fn heed_renewal(&mut self, generation: u64, address: Option<Address>) {
        if generation == self.generation + 1 {
            self.renew(generation);
        }
        if generation == self.generation && !self.is_connected {
            let ends = self.pair.as_ref().zip(address);
            self.is_connected = ends.is_some_and(|(pair, peer)| pair.connect(&peer).is_ok());
        }
    }

    /// Takes the completion of the write with this `id`.
    pub(super) fn note_completion(&mut self, id: u64, outcome: Result<()>) {
        if id != self.write_id() {
            return;
        }
        if let Err(why) = outcome {
            return self.fail(why);
        }
        let Some(first) = self.transfers.front_mut() else { return };
        first.unfinished -= 1;
        if first.unfinished == 0
            && first.posted == first.message.bytes.span().len()
            && let Some(Transfer { message, from, posted, .. }) = self.transfers.pop_front()
        {
            self.total += posted as u64;
            self.spare.extend(from.and_then(|(_, copy)| copy));
            self.steps.push_back(Step::Announce(message));
        }
        self.advance();
    }

    fn write_id(&self) -> u64 {
        pipe::WRITE + self.generation
    }

    fn advance(&mut self) {
        self.post().unwrap_or_else(|why| self.fail(why));
    }

    /// Posts what there is room for, in pieces that the device can take.
    fn post(&mut self) -> Result<()> {
        let (id, mut room) = (self.write_id(), DEPTH);
        let Some(pair) = &self.pair else { return Ok(()) };
        for transfer in &mut self.transfers {
            room -= transfer.unfinished;
            let bytes = transfer.message.bytes.span();
            while transfer.posted < bytes.len() {
                if room == 0 {
                    return Ok(());
                }
                let (from, _) = match &mut transfer.from {
                    Some(source) => source,
                    vacant => vacant.insert(source(bytes, &self.adapter, &mut self.spare)?),
                };
                let (from, to) = (from.plus(transfer.posted), transfer.to.plus(transfer.posted));
                let len = (bytes.len() - transfer.posted).min(self.adapter.device.max_message);
                // SAFETY: the transfer owns its source, or it is lent until `revoke`. That and
                // `renew` drop the pair first, and `note_completion` waits for the transfer's last
                // write.
                unsafe { pair.write(Write { id, from, to, len, immediate: None })? };
                transfer.posted += len;
                transfer.unfinished += 1;
                room -= 1;
            }
        }
        Ok(())
    }

    fn fail(&mut self, why: String) {
        self.faults += 1;
        self.steps.push_back(Step::Warn(why));
        self.renew(self.generation + 1);
    }

    /// The peer hears of it before it gets any message again, so no late write can spoil one.
    fn renew(&mut self, generation: u64) {
        (self.pair, self.is_connected, self.generation) = (None, false, generation);
        self.pair = QueuePair::new(&self.completions, DEPTH, 1).ok();
        self.taken.clear();
        let address = self.pair.as_ref().map(|pair| pair.address);
        self.steps.push_back(Step::Tell(Note::Renewal { generation, address }));
        for Transfer { message, from, .. } in self.transfers.drain(..) {
            self.spare.extend(from.and_then(|(_, copy)| copy));
            self.steps.push_back(Step::Resend(message));
        }
    }
}

/// Where the device can read `bytes`: in place, or else in a copy.
fn source(
    bytes: Span<'_>,
    adapter: &Adapter,
    spare: &mut Vec<Buffer>,
) -> Result<(KeyedAddress, Option<Buffer>)> {
    if let Some([place, _]) = adapter.locate(bytes.start(), bytes.len()) {
        return Ok((place, None));
    }
    let copy = spare.pop().map_or_else(|| Buffer::new(&adapter.device, MAX_MESSAGE), Ok)?;
    assert_eq!(copy.span().copy_from(bytes), bytes.len());
    Ok((copy.places()[0], Some(copy)))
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
