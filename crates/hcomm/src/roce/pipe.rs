//! A stream of bytes each way, over one queue pair.
//!
//! The sender copies a chunk into its own ring, and writes it to the same offset of the receiver's,
//! with the length as the immediate. The receiver answers with credits for the chunks that it has
//! read. So a write always finds both room and a posted receive.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Read};
use std::sync::Arc;

use super::verbs::{Address, Completions, KeyedAddress, QueuePair, Registration, Result, Write};
use crate::memory::{Access, Mapping, Pin, Segment};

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

pub(crate) struct Pipe {
    pub(super) pair: QueuePair,
    registration: Registration,
    /// The incoming ring, and then the outgoing one.
    rings: Mapping,
    peers_ring: KeyedAddress,
    chunk: usize,

    /// Positions in the outgoing stream: what has been posted, acknowledged, and read.
    sent: u64,
    delivered: u64,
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
    pub(super) fn new(completions: &Arc<Completions>) -> Result<Self> {
        let rings = Segment::new("hccl-rdma", 2 * RING)
            .and_then(|segment| segment.map(0, 2 * RING, Access::Write))
            .map_err(|error| error.to_string())?;
        // SAFETY: the mapping is that long, and is dropped after the registration.
        let registration =
            unsafe { Registration::new(&completions.device, rings.start(), 2 * RING)? };
        let pair = QueuePair::new(completions, DEPTH, DEPTH)?;
        (0..DEPTH).try_for_each(|_| pair.expect(RECEIVE))?;
        Ok(Self {
            pair,
            registration,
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
    pub(super) fn ring(&self) -> KeyedAddress {
        KeyedAddress {
            address: self.rings.start().addr() as u64,
            key: self.registration.keys().remote,
        }
    }

    pub(super) fn connect(&mut self, peer: &Address, ring: KeyedAddress) -> Result<()> {
        self.peers_ring = ring;
        self.pair.connect(peer)
    }

    /// Writes nothing, to see whether that is acknowledged.
    pub(super) fn probe(&mut self) -> Result<()> {
        self.post(0, CREDIT)
    }

    /// How many bytes have been posted, and how many of them are in the peer's memory.
    pub fn progress(&self) -> (u64, u64) {
        (self.sent, self.delivered)
    }

    pub fn has_input(&self) -> bool {
        self.read < self.arrived
    }

    /// Posts as much as there is credit for, and tells how much that was.
    pub(super) fn write(&mut self, mut slices: &mut [IoSlice<'_>]) -> Result<usize> {
        let before = self.sent;
        while self.unfinished.len().max(self.uncredited.len()) < WINDOW {
            let offset = self.sent as usize % RING;
            let in_use = (self.sent - self.credited.min(self.delivered)) as usize;
            let room = self.chunk.min(RING - in_use).min(RING - offset);
            let mut len = 0;
            for slice in slices.iter() {
                let part = slice.len().min(room - len);
                // SAFETY: the room is in the outgoing ring, and the device has finished with it.
                unsafe {
                    self.rings.start().add(RING + offset + len).copy_from(slice.as_ptr(), part)
                };
                len += part;
            }
            if len == 0 {
                break;
            }
            IoSlice::advance_slices(&mut slices, len);
            self.post(len, len as u32)?;
            self.uncredited.push_back(self.sent);
        }
        Ok((self.sent - before) as usize)
    }

    /// Gives credit for what has been read, if that is enough.
    pub(super) fn repay(&mut self) -> Result<()> {
        let chunks = self.owed.partition_point(|&end| end <= self.read);
        let Some(&end) = chunks.checked_sub(1).map(|last| &self.owed[last]) else { return Ok(()) };
        let is_due = chunks >= WINDOW / 4 || (end - self.repaid) as usize >= RING / 4;
        if is_due && self.unfinished.len() < DEPTH {
            self.owed.drain(..chunks);
            self.repaid = end;
            self.post(0, CREDIT | chunks as u32)?;
        }
        Ok(())
    }

    /// Takes the completion of a write.
    pub(super) fn note_delivery(&mut self) {
        self.delivered = self.unfinished.pop_front().unwrap_or(self.delivered);
    }

    /// Takes the completion of a receive.
    pub(super) fn note_arrival(&mut self, immediate: u32) -> Result<()> {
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

    fn post(&mut self, len: usize, immediate: u32) -> Result<()> {
        let offset = self.sent as usize % RING;
        let from =
            KeyedAddress { key: self.registration.keys().local, ..self.ring().plus(RING + offset) };
        let to = self.peers_ring.plus(offset);
        // SAFETY: the rings outlive the pair.
        unsafe { self.pair.write(Write { id: WRITE, from, to, len, immediate: Some(immediate) })? };
        self.sent += len as u64;
        self.unfinished.push_back(self.sent);
        Ok(())
    }
}

impl Read for Pipe {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if !self.has_input() {
            return Err(ErrorKind::WouldBlock.into());
        }
        let offset = self.read as usize % RING;
        let len = into.len().min((self.arrived - self.read) as usize).min(RING - offset);
        // SAFETY: the bytes are in the incoming ring. Their completion has been polled, and the
        // peer has no credit to write them again.
        unsafe { self.rings.start().add(offset).copy_to(into.as_mut_ptr(), len) };
        self.read += len as u64;
        Ok(len)
    }
}
