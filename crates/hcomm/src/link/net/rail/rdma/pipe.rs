//! A stream of bytes each way, over one queue pair.
//!
//! The sender copies a chunk into its own ring, and writes it to the same offset of the receiver's,
//! with the length as the immediate. The receiver answers with credits for the chunks that it has
//! read. So a write always finds both room and a posted receive.

use std::collections::VecDeque;
use std::sync::Arc;

use super::verbs::{Buffer, Completions, KeyedAddress, QueuePair, Result, Write};
use crate::sys::span::{Span, SpanMut};

const RING: usize = 1 << 20;
/// The device sends one chunk while the next is being copied.
const CHUNK: usize = 64 << 10;
/// How many chunks may be without credit.
const WINDOW: usize = 128;
/// A credit is for a quarter of the ring or of the window, so at most eight are on their way.
const DEPTH: usize = WINDOW + 16;
pub(super) const COMPLETIONS: usize = 2 * DEPTH;

/// Marks an immediate that counts chunks read rather than bytes written.
const CREDIT: u32 = 1 << 31;

/// The ids of work requests. Those above are free for others.
pub(super) const RECEIVE: u64 = 0;
pub(super) const WRITE: u64 = 1;

pub(super) struct Pipe {
    /// Nothing else holds it once it is connected.
    pub pair: Arc<QueuePair>,
    /// The incoming ring, and then the outgoing one.
    rings: Buffer,
    pub peers_ring: KeyedAddress,
    chunk: usize,

    /// Positions in the outgoing stream: what has been posted, acknowledged, and read.
    pub sent: u64,
    pub delivered: u64,
    credited: u64,
    /// Where the stream stood after each write that has no completion, and each chunk no credit.
    unfinished: VecDeque<u64>,
    uncredited: VecDeque<u64>,

    /// Positions in the incoming stream: what has come, been read, and been given credit for.
    arrived: u64,
    read: u64,
    repaid: u64,
    /// The ends of the chunks that have come and have had no credit.
    owed: VecDeque<u64>,
}

impl Pipe {
    pub fn new(completions: &Arc<Completions>, mtu: u32) -> Result<Self> {
        let rings = Buffer::new(&completions.device, 2 * RING)?;
        let pair = Arc::new(QueuePair::new(completions, (DEPTH, DEPTH), mtu)?);
        (0..DEPTH).try_for_each(|_| pair.expect(RECEIVE))?;
        Ok(Self {
            pair,
            rings,
            peers_ring: KeyedAddress::default(),
            chunk: CHUNK.min(completions.device.max_message),
            sent: 0,
            delivered: 0,
            credited: 0,
            unfinished: VecDeque::with_capacity(DEPTH),
            uncredited: VecDeque::with_capacity(WINDOW),
            arrived: 0,
            read: 0,
            repaid: 0,
            owed: VecDeque::with_capacity(WINDOW),
        })
    }

    /// Where the peer is to write.
    pub fn ring(&self) -> KeyedAddress {
        self.rings.places()[1]
    }

    /// Writes up to `len` bytes that the peer takes no notice of, to see whether they are
    /// acknowledged. Once the stream has begun, it writes none.
    pub fn probe(&mut self, len: usize) -> Result<()> {
        self.post(if self.sent == 0 { len.min(self.chunk) } else { 0 }, None)
    }

    /// How many writes have no completion.
    pub fn unfinished(&self) -> usize {
        self.unfinished.len()
    }

    /// Posts as much as there is credit for, and tells how much that was.
    pub fn write(&mut self, spans: &[Span<'_>]) -> Result<usize> {
        let (before, mut spans, mut rest) = (self.sent, spans.iter(), Span::EMPTY);
        while self.unfinished.len().max(self.uncredited.len()) < WINDOW {
            // The device may still be reading what is in use.
            let in_use = (self.sent - self.credited.min(self.delivered)) as usize;
            let room = self.rings.span().skip(RING + self.sent as usize % RING);
            let (room, mut len) = (room.take(self.chunk.min(RING - in_use)), 0);
            while len < room.len() {
                let part = room.skip(len).copy_from(rest);
                (len, rest) = (len + part, rest.skip(part));
                if rest.len() == 0 {
                    let Some(&next) = spans.next() else { break };
                    rest = next;
                }
            }
            if len == 0 {
                break;
            }
            self.post(len, Some(len as u32))?;
            self.uncredited.push_back(self.sent);
        }
        Ok((self.sent - before) as usize)
    }

    /// Copies out bytes whose completion has been polled. The peer has no credit to write them
    /// again.
    pub fn read(&mut self, spans: &[SpanMut<'_>]) -> usize {
        let before = self.read;
        for mut room in spans.iter().copied() {
            while room.len() > 0 && self.read < self.arrived {
                let input = self.rings.span().take(RING).skip(self.read as usize % RING);
                let len = room.copy_from(input.take((self.arrived - self.read) as usize));
                (room, self.read) = (room.skip(len), self.read + len as u64);
            }
        }
        (self.read - before) as usize
    }

    /// Gives credit for what has been read, if that is enough.
    pub fn repay(&mut self) -> Result<()> {
        let chunks = self.owed.partition_point(|&end| end <= self.read);
        let Some(&end) = chunks.checked_sub(1).map(|last| &self.owed[last]) else { return Ok(()) };
        let is_due = chunks >= WINDOW / 4 || (end - self.repaid) as usize >= RING / 4;
        if is_due && self.unfinished.len() < DEPTH {
            self.owed.drain(..chunks);
            self.repaid = end;
            self.post(0, Some(CREDIT | chunks as u32))?;
        }
        Ok(())
    }

    /// Takes the completion of a write.
    pub fn note_delivery(&mut self) {
        self.delivered = self.unfinished.pop_front().unwrap_or(self.delivered);
    }

    /// Takes the completion of a receive.
    pub fn note_arrival(&mut self, immediate: u32) -> Result<()> {
        let number = (immediate & !CREDIT) as usize;
        let is_credit = immediate & CREDIT != 0;
        let room = RING - (self.arrived - self.repaid) as usize;
        if is_credit && number <= self.uncredited.len() {
            self.credited = self.uncredited.drain(..number).next_back().unwrap_or(self.credited);
        } else if !is_credit && number <= room && self.owed.len() < WINDOW {
            self.arrived += number as u64;
            self.owed.push_back(self.arrived);
        } else {
            return Err("the peer has overstepped its credit".into());
        }
        self.pair.expect(RECEIVE)
    }

    fn post(&mut self, len: usize, immediate: Option<u32>) -> Result<()> {
        let offset = self.sent as usize % RING;
        let (from, to) = (self.rings.places()[0].plus(RING + offset), self.peers_ring.plus(offset));
        // SAFETY: `write` and `probe` keep within the outgoing ring, which is dropped after the pair.
        unsafe { self.pair.write(Write { id: WRITE, from, to, len, immediate })? };
        self.sent += immediate.map_or(0, |_| len as u64);
        self.unfinished.push_back(self.sent);
        Ok(())
    }
}
