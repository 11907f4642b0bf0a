//! Whether to stage through the cache or past it.
//!
//! Between cores that share a cache, cached stores are about three times as fast as streaming ones.
//! Between dies or sockets they are half as fast, since each line must first be taken back from the
//! core that read it last. A virtual machine hides which holds, and changes it, so both are timed.

use std::time::{Duration, Instant};

use crate::kernel::{self, Store};

/// A shorter copy is over before its stores are, so its time says nothing.
const TIMED_FROM: usize = 8 << 10;

/// One copy in so many tries the way that has been slower.
const TRY_OTHER_EVERY: u32 = 32;

/// What copies of about one size have cost lately.
#[derive(Clone, Copy, Default)]
pub(super) struct Stager {
    /// Nanoseconds per byte, or 0 if not tried yet.
    cached: f32,
    streaming: f32,
    copies: u32,
}

impl Stager {
    /// # Safety
    /// As for [`kernel::copy`].
    #[inline]
    pub unsafe fn copy(&mut self, slot: *mut u8, data: *const u8, len: usize) {
        let start = (len >= TIMED_FROM && kernel::may_share_by_streaming()).then(Instant::now);
        let store = if start.is_some() { self.choose() } else { Store::Cached };
        // SAFETY: the caller keeps the data readable and the slot writable, and the two apart.
        unsafe { kernel::copy(slot, data, len, store) };
        if let Some(start) = start {
            self.learn(store, start.elapsed(), len);
        }
    }

    fn choose(&mut self) -> Store {
        self.copies = self.copies.wrapping_add(1);
        // Streaming must win clearly, since it also sends the reader to memory.
        let streaming_wins = self.streaming > 0.0 && self.cached > 1.3 * self.streaming;
        let tries_other = self.copies % TRY_OTHER_EVERY == 4;
        if streaming_wins != tries_other { Store::Streaming } else { Store::Cached }
    }

    /// Page faults and interruptions only ever add time, so a lower cost is believed at once, and
    /// a higher one by degrees.
    fn learn(&mut self, store: Store, time: Duration, len: usize) {
        let cost = if store == Store::Cached { &mut self.cached } else { &mut self.streaming };
        let sample = time.as_nanos() as f32 / len as f32;
        *cost = if *cost == 0.0 { sample } else { sample.min(1.25 * *cost) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 320 copies stream, when each way takes this many microseconds.
    fn streamed(stager: &mut Stager, cached: u64, streaming: u64) -> usize {
        let mut copy = || {
            let store = stager.choose();
            let micros = if store == Store::Cached { cached } else { streaming };
            stager.learn(store, Duration::from_micros(micros), 65536);
            store
        };
        (0..320).filter(|_| copy() == Store::Streaming).count()
    }

    #[test]
    fn the_choice_follows_the_cores_as_they_move() {
        let mut stager = Stager::default();
        assert_eq!(streamed(&mut stager, 3, 7), 10);
        assert!(streamed(&mut stager, 16, 7) > 290);
        assert!(streamed(&mut stager, 3, 7) < 45);
    }

    #[test]
    fn one_interrupted_copy_changes_nothing() {
        let mut stager = Stager::default();
        streamed(&mut stager, 3, 7);
        stager.learn(Store::Cached, Duration::from_millis(4), 65536);
        assert_eq!(streamed(&mut stager, 3, 7), 10);
    }
}
