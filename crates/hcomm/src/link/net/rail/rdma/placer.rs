//! One rail's queue pair for direct writes, in both directions.
//!
//! No other pair ever touches users' memory. So a call that fails takes its memory back by dropping
//! the pair, which costs other calls nothing: their unfinished writes go to the channel, and both
//! ends make the next generation.
//!
//! A write may still be in the network when its pair is dropped. The note that says so comes before
//! any message that is sent again, and makes the receiver drop its own end. So no late write can
//! touch memory that the receiver has since used.

use std::collections::VecDeque;
use std::sync::Arc;

use super::note::RailId;
use super::verbs::{Address, Buffer, Completions, KeyedAddress, QueuePair, Result, Write};
use super::{Adapter, Note, pipe};
use crate::link::net::channel::Message;
use crate::sys::span::Span;
use crate::wire::MAX_MESSAGE;

/// How many writes may be without a completion.
const DEPTH: usize = 8;
/// With room for those that a dropped pair leaves behind.
pub(super) const COMPLETIONS: usize = 8 * DEPTH;

/// After so many failed writes, grants go unused.
const MOST_FAULTS: u32 = 3;

/// What the caller is to do, in this order.
pub(super) type Steps = VecDeque<Step>;

pub(super) enum Step {
    Tell(Note),
    /// Tell the peer that this message is in place.
    Announce(Message),
    /// Give it to the channel after all.
    Resend(Message),
    /// Say why a write has failed.
    Warn(RailId, String),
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

pub(super) struct Placer {
    /// It goes before the memory that it uses.
    pair: Option<QueuePair>,
    pub rail: RailId,
    /// The path's, in bytes.
    pub mtu: u32,
    /// In Mbit/s.
    speed: u32,
    generation: u64,
    is_connected: bool,
    faults: u32,
    transfers: VecDeque<Transfer>,
    spare: Vec<Buffer>,
    /// How many bytes have been written in all.
    pub total: u64,
    completions: Arc<Completions>,
    adapter: Arc<Adapter>,
}

impl Placer {
    pub fn new(
        (rail, mtu, speed): (RailId, u32, Option<u32>),
        adapter: Arc<Adapter>,
        completions: Arc<Completions>,
    ) -> Self {
        Self {
            pair: None,
            rail,
            mtu,
            speed: speed.unwrap_or(0).max(1),
            generation: 0,
            is_connected: false,
            faults: 0,
            transfers: VecDeque::new(),
            spare: Vec::new(),
            total: 0,
            completions,
            adapter,
        }
    }

    /// The pair's generation, if it is connected.
    pub fn ready(&self) -> Option<u64> {
        self.is_connected.then_some(self.generation)
    }

    /// What the peer calls these bytes, if they are registered. The first use makes the pair.
    pub fn expose(&mut self, bytes: (*const u8, usize), steps: &mut Steps) -> Option<KeyedAddress> {
        let [_, place] = self.adapter.locate(&self.completions.device, bytes)?;
        if self.generation == 0 {
            self.renew(steps);
        }
        Some(place)
    }

    /// How long it would take to finish `len` more bytes, and to break a tie, how many it has had.
    pub fn cost(&self, len: usize) -> Option<(u64, u64)> {
        let queued: usize = self.transfers.iter().map(|it| it.message.bytes.span().len()).sum();
        let nanoseconds = (queued + len) as u64 * 8000 / u64::from(self.speed);
        (self.faults < MOST_FAULTS).then_some((nanoseconds, self.total))
    }

    pub fn write(&mut self, message: Message, to: KeyedAddress, steps: &mut Steps) {
        self.transfers.push_back(Transfer { message, to, from: None, posted: 0, unfinished: 0 });
        self.post().unwrap_or_else(|why| self.fail(why, steps));
    }

    pub fn is_busy(&self) -> bool {
        !self.transfers.is_empty()
    }

    pub fn is_writing(&self, context: u64) -> bool {
        self.transfers.iter().any(|it| it.message.key.context == context)
    }

    /// Drops the pair, makes the next one, and hands the unfinished messages back.
    pub fn renew(&mut self, steps: &mut Steps) {
        (self.pair, self.generation) = (None, self.generation + 1);
        self.pair = QueuePair::new(&self.completions, (DEPTH, 1), self.mtu).ok();
        let address = self.pair.as_ref().map(|pair| pair.address);
        self.hand_back(
            Note::Renewal { rail: self.rail, generation: self.generation, address },
            steps,
        );
    }

    /// Drops the pair for good. The `note` makes the peer drop its end.
    pub fn close(&mut self, note: Note, steps: &mut Steps) {
        (self.pair, self.generation) = (None, self.generation + 1);
        self.hand_back(note, steps);
    }

    pub fn heed_renewal(&mut self, generation: u64, address: Option<Address>, steps: &mut Steps) {
        if generation == self.generation + 1 {
            self.renew(steps);
        }
        if generation == self.generation && !self.is_connected {
            let ends = self.pair.as_ref().zip(address);
            self.is_connected = ends.is_some_and(|(pair, peer)| pair.connect(&peer).is_ok());
        }
    }

    /// Takes the completion of the write with this `id`.
    pub fn note_completion(&mut self, id: u64, outcome: Result<()>, steps: &mut Steps) {
        if id != self.write_id() {
            return;
        }
        if let Err(why) = outcome {
            return self.fail(why, steps);
        }
        let Some(first) = self.transfers.front_mut() else { return };
        first.unfinished -= 1;
        if first.unfinished == 0
            && first.posted == first.message.bytes.span().len()
            && let Some(Transfer { message, from, posted, .. }) = self.transfers.pop_front()
        {
            self.total += posted as u64;
            self.spare.extend(from.and_then(|(_, copy)| copy));
            steps.push_back(Step::Announce(message));
        }
        self.post().unwrap_or_else(|why| self.fail(why, steps));
    }

    fn write_id(&self) -> u64 {
        pipe::WRITE + self.generation
    }

    /// Posts what there is room for, in pieces that the device can take.
    fn post(&mut self) -> Result<()> {
        let (id, mut room, device) = (self.write_id(), DEPTH, &self.completions.device);
        let Some(pair) = &self.pair else { return Ok(()) };
        let mut source = |bytes: Span<'_>| -> Result<_> {
            if let Some([place, _]) = self.adapter.locate(device, (bytes.start(), bytes.len())) {
                return Ok((place, None));
            }
            let copy = self.spare.pop().map_or_else(|| Buffer::new(device, MAX_MESSAGE), Ok)?;
            assert_eq!(copy.span().copy_from(bytes), bytes.len());
            Ok((copy.places()[0], Some(copy)))
        };
        for transfer in &mut self.transfers {
            room -= transfer.unfinished;
            let bytes = transfer.message.bytes.span();
            while transfer.posted < bytes.len() {
                if room == 0 {
                    return Ok(());
                }
                let (from, _) = match &mut transfer.from {
                    Some(source) => source,
                    vacant => vacant.insert(source(bytes)?),
                };
                let (from, to) = (from.plus(transfer.posted), transfer.to.plus(transfer.posted));
                let len = (bytes.len() - transfer.posted).min(device.max_message);
                // SAFETY: the transfer owns its source, or it is lent until its context is revoked.
                // `renew` and `close` drop the pair before they hand it back, and `note_completion`
                // waits for its last write.
                unsafe { pair.write(Write { id, from, to, len, immediate: None })? };
                transfer.posted += len;
                transfer.unfinished += 1;
                room -= 1;
            }
        }
        Ok(())
    }

    fn fail(&mut self, why: String, steps: &mut Steps) {
        self.faults += 1;
        steps.push_back(Step::Warn(self.rail, why));
        self.renew(steps);
    }

    fn hand_back(&mut self, note: Note, steps: &mut Steps) {
        self.is_connected = false;
        steps.push_back(Step::Tell(note));
        for Transfer { message, from, .. } in self.transfers.drain(..) {
            self.spare.extend(from.and_then(|(_, copy)| copy));
            steps.push_back(Step::Resend(message));
        }
    }
}
