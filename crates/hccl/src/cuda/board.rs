//! The flags by which ranks and their streams tell each other how far they have got.
//!
//! They lie in host memory that all ranks map, so a rank can free its own stream without the GPU.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use hcomm::cuda::{Address, Device, MAX_INPUTS, Registered};

use super::from_driver;
use crate::error::Result;
use crate::primitives::{Channel, Window};
use crate::{Communicator, Config};

/// A fold reads every rank in one pass.
pub(super) const MAX_RANKS: usize = MAX_INPUTS;

/// What a rank tells a peer. They alternate: each piece is taken before the next is staged.
#[derive(Clone, Copy)]
pub(super) enum News {
    /// There is a piece for the peer in the rank's staging buffer.
    Staged,
    /// The rank has read the peer's piece.
    Taken,
}

/// One series of news.
#[derive(Clone, Copy)]
pub(super) struct Line {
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
struct Flags {
    lines: [[[Flag; MAX_RANKS]; MAX_RANKS]; 2],
    /// One more than the first rank whose signals no longer mean anything.
    spoiler: AtomicUsize,
}

const WINDOW_MEBIBYTES: usize = size_of::<Flags>().div_ceil(1 << 20);

pub(super) struct Board {
    /// Dropped first, while the window is still mapped.
    registered: Registered,
    window: Window<u8>,
    ranks: usize,
}

impl Board {
    /// All ranks call this. The memory is rank 0's window, in a communicator that has no other use.
    pub fn share(world: &Communicator, device: Device) -> Result<Self> {
        let all = Vec::from_iter(0..world.size());
        let own = world.subset(&all, &Config::new().variable("HCCL_BUFFSIZE", WINDOW_MEBIBYTES))?;
        let window: Window<u8> = match own.rank() {
            0 => Channel::open(&own, &all[1..]).and_then(|_| own.window())?,
            _ => Channel::open(&own, &[0])?[0].window(),
        };
        // SAFETY: the window is long enough, and stays mapped for as long as its handle lives.
        let registered = unsafe { Registered::new(device, window.as_ptr(), size_of::<Flags>()) };
        Ok(Self { registered: registered.map_err(from_driver)?, window, ranks: all.len() })
    }

    fn flags(&self) -> &Flags {
        // SAFETY: as in `share`. A window starts on a page and holds zeroes at first, and this one
        // is used only through these atomics.
        unsafe { &*self.window.as_ptr().cast() }
    }

    fn flag(&self, Line { news, from, to }: Line) -> &Flag {
        &self.flags().lines[news as usize][from][to]
    }

    /// The word that streams write and wait for.
    pub fn address(&self, line: Line) -> Address {
        self.registered.address_of(&self.flag(line).given)
    }

    pub fn queued(&self, line: Line) -> u32 {
        self.flag(line).queued.load(Acquire)
    }

    /// Says that signal number `count` is on this rank's stream, and so may be waited for.
    pub fn note_queued(&self, line: Line, count: u32, block_bytes: usize) {
        self.flag(line).block_bytes.store(block_bytes, Relaxed);
        self.flag(line).queued.store(count, Release);
    }

    /// Whether `from` has queued a piece for `to`, which has yet to queue its reading.
    pub fn is_on_offer(&self, from: usize, to: usize) -> bool {
        let taken = Line { news: News::Taken, from: to, to: from };
        self.queued(Line { news: News::Staged, from, to }) != self.queued(taken)
    }

    /// The length of the block that a piece on offer belongs to.
    pub fn offered_bytes(&self, from: usize, to: usize) -> usize {
        self.flag(Line { news: News::Staged, from, to }).block_bytes.load(Relaxed)
    }

    pub fn is_given(&self, line: Line, count: u32) -> bool {
        self.flag(line).given.load(Acquire).wrapping_sub(count).cast_signed() >= 0
    }

    /// Warns all ranks that their streams may pass their waits and yet read nonsense.
    pub fn spoil(&self, rank: usize) {
        let _ = self.flags().spoiler.compare_exchange(0, rank + 1, SeqCst, SeqCst);
    }

    pub fn spoiler(&self) -> Option<usize> {
        let rank = self.flags().spoiler.load(SeqCst).checked_sub(1)?;
        Some(rank.min(self.ranks - 1))
    }

    /// Ends the waits of `rank`'s streams. A peer's stream that is still running may undo that.
    pub fn release(&self, rank: usize) {
        self.spoil(rank);
        for from in 0..self.ranks {
            for news in [News::Staged, News::Taken] {
                let line = Line { news, from, to: rank };
                self.flag(line).given.store(self.queued(line), SeqCst);
            }
        }
    }
}
