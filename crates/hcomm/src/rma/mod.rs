//! One-sided access to peers' windows, and counted signals.
//!
//! A window on this server is mapped, and reached by a plain copy. One on another server is reached
//! by requests, which its owner [serves](Channels::serve). Either way a transfer is over only once
//! it has taken effect, so no signal can overtake it. Nothing here blocks.

mod far;
mod signals;
mod transfer;

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

pub use transfer::{Part, Transfer, TransferEnd};

use self::far::Traffic;
use self::signals::Counts;
use crate::error::Result;
use crate::kernel::Store;
use crate::memory::{Segment, Window};
use crate::{Context, Delivery, Endpoint, Envelope, Key, Loan, Operand, Outcome, Target};

/// One rank's channels within one communicator. Peers are known by their endpoints.
pub struct Channels {
    rank: usize,
    /// What all its messages have in common. Their lanes count up from this one's.
    envelope: Envelope,
    segment: Segment,
    /// By owner, this rank's own among them.
    windows: FxHashMap<usize, Window>,
    /// The owners, by their windows' addresses.
    owners: BTreeMap<usize, usize>,
    far: FxHashMap<usize, Traffic>,
    signals: FxHashMap<(usize, u32), Counts>,
}

/// What channels run on.
pub struct Carrier<'a> {
    /// The rank's links.
    pub endpoint: &'a mut Endpoint,
    /// The communicator's right to use them.
    pub context: &'a Context,
}

/// How far a transfer or a record has got. It is left as new when that is over.
#[derive(Default)]
pub struct Cursor {
    /// The number of its message, once that is sent.
    sent: Option<u32>,
    done: usize,
    loans: VecDeque<Loan>,
    /// What the last attempt has left for the caller to run.
    pub part: Option<Part>,
}

/// What came of one attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advance {
    /// The last part is done, and had this many bytes.
    Over(usize),
    /// A part of this many bytes is done.
    Moved(usize),
    /// Nothing was done, because the peer with this number has yet to do its part.
    Waiting(usize),
}

impl From<Outcome> for Advance {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Done => Self::Over(0),
            Outcome::Waiting(rank) => Self::Waiting(rank),
        }
    }
}

/// A series of messages between two ranks.
#[derive(Clone, Copy)]
enum Lane {
    Requests,
    Replies,
    Signal(u32),
}

impl Channels {
    /// Makes the window of `rank`, the caller. All ranks give the same `len` and `envelope`, and
    /// keep other messages off the 2^33 lanes from the envelope's.
    pub fn new(rank: usize, len: usize, envelope: Envelope) -> Result<Self> {
        let (window, segment) = Window::new(len)?;
        let (windows, owners, far, signals) = Default::default();
        let mut channels = Self { rank, envelope, segment, windows, owners, far, signals };
        channels.insert(rank, window);
        Ok(channels)
    }

    /// Goes on in a new `context`, with the same windows. No request or signal carries over.
    pub fn restart(&mut self, context: u64) {
        self.envelope.key.context = context;
        self.far.values_mut().for_each(|traffic| *traffic = Traffic::default());
        self.signals.clear();
    }

    /// The start and the length of `owner`'s window, which is this rank's or has been attached.
    pub fn window(&self, owner: usize) -> (*mut u8, usize) {
        (self.windows[&owner].start(), self.windows[&owner].len())
    }

    /// Lets `peer` [attach](Self::attach) this rank's window.
    pub fn offer(&self, on: &mut Carrier<'_>, peer: usize) -> Result<Outcome> {
        match self.windows.contains_key(&peer) || self.is_far(on, peer) {
            true => Ok(Outcome::Done),
            false => on.endpoint.offer_segment(peer, self.envelope.key.context, &self.segment),
        }
    }

    /// Makes `peer`'s window reachable, once that has been offered.
    pub fn attach(&mut self, on: &mut Carrier<'_>, peer: usize) -> Result<Outcome> {
        let (_, len) = self.window(self.rank);
        if self.windows.contains_key(&peer) {
            return Ok(Outcome::Done);
        }
        if self.is_far(on, peer) {
            self.insert(peer, Window::far(len)?);
            self.far.insert(peer, Traffic::default());
            return Ok(Outcome::Done);
        }
        let Some(segment) = on.endpoint.take_segment(peer, self.envelope.key.context) else {
            return on.endpoint.wait_for(peer);
        };
        self.insert(peer, Window::map(&segment, len)?);
        Ok(Outcome::Done)
    }

    /// Where `len` bytes at `start` lie. If that is across the edge of a window, gives its owner.
    pub fn locate(&self, start: *mut u8, len: usize) -> Result<TransferEnd, usize> {
        let end = start.addr().saturating_add(len);
        let nearest = self.owners.range(..end.max(start.addr().saturating_add(1))).next_back();
        let touched = nearest.filter(|(_, owner)| start.addr() < self.windows[owner].end());
        let Some((&first, &owner)) = touched else {
            return Ok(TransferEnd { start, owner: None, is_far: false });
        };
        let window = &self.windows[&owner];
        match first <= start.addr() && end <= first + window.len() {
            true => Ok(TransferEnd { start, owner: Some(owner), is_far: window.is_far() }),
            false => Err(owner),
        }
    }

    fn insert(&mut self, owner: usize, window: Window) {
        self.owners.insert(window.start().addr(), owner);
        self.windows.insert(owner, window);
    }

    fn is_far(&self, on: &Carrier<'_>, peer: usize) -> bool {
        on.endpoint.servers()[peer] != on.endpoint.servers()[self.rank]
    }

    fn envelope(&self, lane: Lane, sequence: u32) -> Envelope {
        let offset = match lane {
            Lane::Requests => 0,
            Lane::Replies => 1,
            Lane::Signal(signal) => 2 + u64::from(signal),
        };
        let lane = self.envelope.key.lane.wrapping_add(offset);
        Envelope { key: Key { lane, sequence, ..self.envelope.key }, ..self.envelope }
    }
}

impl Carrier<'_> {
    /// Sends a copy of a few `bytes`.
    fn tell(
        &mut self,
        envelope: &Envelope,
        rank: usize,
        bytes: &[u8],
        loans: &mut VecDeque<Loan>,
    ) -> Result<Outcome> {
        let (to, payload) = ([Target { rank, step: 0 }].into_iter(), (bytes.as_ptr(), bytes.len()));
        // SAFETY: the slice is readable during this call, and `Delivery::Copy` lends nothing.
        unsafe { self.endpoint.send(self.context, envelope, to, payload, Delivery::Copy, loans) }
    }

    /// Receives what was [told](Self::tell).
    fn hear(&mut self, envelope: &Envelope, rank: usize, bytes: &mut [u8]) -> Result<Outcome> {
        let from = [Operand::Peer(Target { rank, step: 0 })].into_iter();
        let into = (bytes.as_mut_ptr(), bytes.len());
        // SAFETY: the slice is borrowed for writing, and the one operand is a message.
        unsafe { self.endpoint.fold(envelope, into, from, None, Store::Cached) }
    }

    /// Takes back the oldest of `loans`, if there is one.
    fn reclaim(&mut self, loans: &mut VecDeque<Loan>) -> Result<Option<Advance>> {
        let Some(&loan) = loans.front() else { return Ok(None) };
        if let Outcome::Waiting(rank) = self.endpoint.reclaim(loan)? {
            return Ok(Some(Advance::Waiting(rank)));
        }
        loans.pop_front();
        Ok(Some(Advance::Moved(0)))
    }
}
