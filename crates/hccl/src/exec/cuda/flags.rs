//! The flags by which ranks and their streams tell each other how far they have got.
//!
//! They lie in host memory that all ranks map, so a rank can free its own stream without the GPU.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use hcomm::cuda::{Address, Device, MAX_INPUTS, Registered};

use super::from_driver;
use crate::base::Result;

/// A fold reads every rank in one pass.
pub(crate) const MAX_RANKS: usize = MAX_INPUTS;

/// What a rank tells a peer. They alternate: each piece is taken before the next is staged.
#[derive(Clone, Copy)]
pub(crate) enum News {
    /// There is a piece for the peer in the rank's staging buffer.
    Staged,
    /// The rank has read the peer's piece.
    Taken,
}

/// Counts one kind of news from one rank to another.
#[derive(Clone, Copy)]
pub(crate) struct Counter {
    pub news: News,
    pub from: usize,
    pub to: usize,
}

/// Both counts wrap.
#[repr(C, align(64))]
struct Flag {
    /// How many signals the rank has put on its stream, and how many the stream has given.
    queued: AtomicU32,
    given: AtomicU32,
    /// The length of the block that the latest signal is about.
    block_bytes: AtomicUsize,
}

#[repr(C, align(4096))]
struct Page {
    counters: [[[Flag; MAX_RANKS]; MAX_RANKS]; 2],
    /// One more than the first rank whose signals no longer mean anything.
    failed_rank: AtomicUsize,
}

pub(crate) struct Flags {
    /// Dropped first, while the memory is still mapped.
    registered: Registered,
    address: usize,
    _owner: Box<dyn Send + Sync>,
    ranks: usize,
}

impl Flags {
    pub const BYTES: usize = size_of::<Page>();

    /// # Safety
    /// All `ranks` give the same [`BYTES`](Self::BYTES) of zeroes at the `start` of a page, and use
    /// them for nothing else. They stay mapped for as long as their `owner` lives.
    pub unsafe fn new(
        device: Device,
        (start, owner): (*mut u8, Box<dyn Send + Sync>),
        ranks: usize,
    ) -> Result<Self> {
        // SAFETY: the caller keeps the bytes mapped while `_owner` lives, which is dropped later.
        let registered =
            unsafe { Registered::new(device, start, Self::BYTES) }.map_err(from_driver)?;
        Ok(Self { registered, address: start.expose_provenance(), _owner: owner, ranks })
    }

    fn page(&self) -> &Page {
        // SAFETY: the caller of `new` gave aligned zeroes, which all ranks use only as these atomics.
        unsafe { &*std::ptr::with_exposed_provenance(self.address) }
    }

    fn flag(&self, Counter { news, from, to }: Counter) -> &Flag {
        &self.page().counters[news as usize][from][to]
    }

    /// The word that streams write and wait for.
    pub fn address(&self, counter: Counter) -> Address {
        self.registered.address_of(&self.flag(counter).given)
    }

    pub fn queued(&self, counter: Counter) -> u32 {
        self.flag(counter).queued.load(Acquire)
    }

    /// Says that signal number `count` is on this rank's stream, and so may be waited for.
    pub fn note_queued(&self, counter: Counter, count: u32, block_bytes: usize) {
        self.flag(counter).block_bytes.store(block_bytes, Relaxed);
        self.flag(counter).queued.store(count, Release);
    }

    /// Whether `from` has queued a piece for `to`, which has yet to queue its reading.
    pub fn is_on_offer(&self, from: usize, to: usize) -> bool {
        let taken = Counter { news: News::Taken, from: to, to: from };
        self.queued(Counter { news: News::Staged, from, to }) != self.queued(taken)
    }

    /// The length of the block that a piece on offer belongs to.
    pub fn offered_bytes(&self, from: usize, to: usize) -> usize {
        self.flag(Counter { news: News::Staged, from, to }).block_bytes.load(Relaxed)
    }

    pub fn is_given(&self, counter: Counter, count: u32) -> bool {
        self.flag(counter).given.load(Acquire).wrapping_sub(count).cast_signed() >= 0
    }

    /// Warns all ranks that their streams may pass their waits and yet read nonsense.
    pub fn spoil(&self, rank: usize) {
        let _ = self.page().failed_rank.compare_exchange(0, rank + 1, SeqCst, SeqCst);
    }

    pub fn failed_rank(&self) -> Option<usize> {
        let rank = self.page().failed_rank.load(SeqCst).checked_sub(1)?;
        Some(rank.min(self.ranks - 1))
    }

    /// Ends the waits of `rank`'s streams. A peer's stream that is still running may undo that.
    pub fn release(&self, rank: usize) {
        self.spoil(rank);
        for from in 0..self.ranks {
            for news in [News::Staged, News::Taken] {
                let counter = Counter { news, from, to: rank };
                self.flag(counter).given.store(self.queued(counter), SeqCst);
            }
        }
    }
}
