//! The words by which the streams of a server's ranks tell each other how far they have got.
//!
//! They lie in host memory that all those ranks map, so a rank can free its own stream without the GPU.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, SeqCst};

use hcomm::cuda::{Address, Device, Error, MAX_INPUTS, Registered, Result, Stream};

/// A fold reads every rank in one pass.
pub(crate) const MAX_RANKS: usize = MAX_INPUTS;

pub(super) const MAX_SLOTS: usize = 1 << u8::BITS;

/// The largest page of any processor.
const PAGE: usize = 64 << 10;

/// A count that `giver`'s streams raise, and that wraps. The `owner` raises it once there is data
/// for its peers in its `slot`, and any other rank once it is done with that data.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Flag {
    pub owner: usize,
    pub slot: u8,
    pub giver: usize,
}

/// The first word tells who has failed. Then each slot of each rank has a flag for every rank, and a
/// word that is set while kernels use other ranks' buffers.
pub(crate) struct Flags {
    /// Dropped first, while the memory is still mapped.
    registered: Registered,
    address: usize,
    _owner: Box<dyn Send + Sync>,
    /// In ascending order.
    ranks: Vec<usize>,
}

impl Flags {
    pub fn bytes_for(ranks: usize) -> usize {
        ((1 + ranks * MAX_SLOTS * (ranks + 1)) * size_of::<u32>()).next_multiple_of(PAGE)
    }

    /// Fails unless `device`'s streams can set them and wait for them.
    ///
    /// # Safety
    /// All `ranks` give the same [`bytes_for`](Self::bytes_for) zeroes at the `start` of a page, and
    /// use them for nothing else. They stay mapped for as long as their `owner` lives.
    pub unsafe fn new(
        device: Device,
        (start, owner): (*mut u8, Box<dyn Send + Sync>),
        (rank, ranks): (usize, Vec<usize>),
    ) -> Result<Self> {
        // SAFETY: the caller keeps the bytes mapped while `_owner` lives, which is dropped later.
        let registered = unsafe { Registered::new(device, start, Self::bytes_for(ranks.len()))? };
        let flags = Self { registered, address: start.expose_provenance(), _owner: owner, ranks };
        flags.probe(device, flags.serving(rank, 0)).map(|()| flags)
    }

    /// No attribute of a device tells whether it has these operations, so this tries them.
    fn probe(&self, device: Device, word: &AtomicU32) -> Result<()> {
        let (stream, address) = (Stream::new(device)?, self.registered.address_of(word));
        // SAFETY: the word is mapped until the stream has finished.
        let written = unsafe { stream.write_value(address, 1) }.and_then(|()| stream.synchronize());
        // A wait for a word that the write has not reached would never end.
        let waited = written.and_then(|()| match word.load(Acquire) {
            // SAFETY: as above.
            1 => unsafe { stream.wait_for_value(address, 1) }.and_then(|()| stream.synchronize()),
            _ => Err(Error::Refused {
                action: "signal from a stream",
                answer: "nothing, but no signal has come".into(),
            }),
        });
        word.store(0, SeqCst);
        waited
    }

    fn words(&self) -> &[AtomicU32] {
        let len = Self::bytes_for(self.ranks.len()) / size_of::<u32>();
        // SAFETY: the caller of `new` gave aligned zeroes, which all ranks use only as these atomics.
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.address), len) }
    }

    fn place_of(&self, rank: usize) -> usize {
        self.ranks.partition_point(|&other| other < rank)
    }

    fn word(&self, owner: usize, slot: u8, index: usize) -> &AtomicU32 {
        let slot = self.place_of(owner) * MAX_SLOTS + usize::from(slot);
        &self.words()[1 + slot * (self.ranks.len() + 1) + index]
    }

    fn count(&self, Flag { owner, slot, giver }: Flag) -> &AtomicU32 {
        self.word(owner, slot, self.place_of(giver))
    }

    fn serving(&self, rank: usize, slot: u8) -> &AtomicU32 {
        self.word(rank, slot, self.ranks.len())
    }

    pub(super) fn address(&self, flag: Flag) -> Address {
        self.registered.address_of(self.count(flag))
    }

    pub(super) fn is_given(&self, flag: Flag, count: u32) -> bool {
        self.count(flag).load(Acquire).wrapping_sub(count).cast_signed() >= 0
    }

    /// Ends a wait, once the flags are [spoilt](Self::spoil). A giver that still runs may undo that.
    pub(super) fn force(&self, flag: Flag, count: u32) {
        if !self.is_given(flag, count) {
            self.count(flag).store(count, SeqCst);
        }
    }

    /// Warns all ranks that their streams may pass their waits and yet read nonsense. From here on,
    /// no kernel begins to use another rank's buffers.
    pub(super) fn spoil(&self, rank: usize) {
        let place = self.place_of(rank) as u32;
        let _ = self.words()[0].compare_exchange(0, place + 1, SeqCst, SeqCst);
    }

    /// The first that has spoilt them.
    pub fn failed_rank(&self) -> Option<usize> {
        let place = self.words()[0].load(SeqCst).checked_sub(1)? as usize;
        self.ranks.get(place).or(self.ranks.last()).copied()
    }

    /// The word that `rank` sets before it uses other ranks' buffers, and the one that it then reads.
    pub(super) fn serving_and_spoilt(&self, rank: usize, slot: u8) -> (Address, Address) {
        let address = |word: &AtomicU32| self.registered.address_of(word);
        (address(self.serving(rank, slot)), address(&self.words()[0]))
    }

    /// For a `rank` whose GPU has failed, and will never say so itself.
    pub fn end_serving(&self, rank: usize) {
        self.spoil(rank);
        (0..=u8::MAX).for_each(|slot| self.serving(rank, slot).store(0, SeqCst));
    }

    /// Whether kernels of `rank` may be using other ranks' buffers.
    pub(super) fn is_serving(&self, rank: usize) -> bool {
        (0..=u8::MAX).any(|slot| self.serving(rank, slot).load(SeqCst) != 0)
    }
}
