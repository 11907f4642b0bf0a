//! The ways to write output.

use super::calibration::streams_slowly;
use crate::sys::machine;

/// Whether output goes through the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    /// Ordinary stores, for output that will be read soon.
    Cached,
    /// Non-temporal stores, for buffers far larger than the cache: the output's old contents are
    /// not fetched. The call fences them, so a release store after it publishes them as usual.
    ///
    /// Short outputs and in-place folds use ordinary stores anyway, which are faster for them.
    Streaming,
    /// Ordinary stores, for buffers larger than the cache: all lines are asked for ahead.
    Prefetched,
}

impl Store {
    /// The best way for buffers that outgrow their [`CacheShare`]. Only output that `is_write_only`
    /// gains by streaming.
    #[inline]
    pub fn beyond_cache(is_write_only: bool) -> Self {
        match streams_slowly() {
            true => Self::Prefetched,
            false if is_write_only => Self::Streaming,
            false => Self::Cached,
        }
    }
}

/// How much cache a rank can count on.
#[derive(Clone, Copy)]
pub struct CacheShare {
    /// Its core's own, unless that is unknown or there is no other.
    own: Option<usize>,
    /// Its part of the last level.
    shared: usize,
}

impl CacheShare {
    pub(crate) fn among(ranks: usize) -> Self {
        const TYPICAL: usize = 32 << 20;
        let caches = machine::caches();
        let own = if let [_data, _code, own, _shared, ..] = caches[..] { Some(own) } else { None };
        Self { own, shared: caches.last().unwrap_or(&TYPICAL) / ranks }
    }

    pub(crate) fn own(self) -> Option<usize> {
        self.own
    }

    /// For a call that writes `bytes`, and reads about as many.
    #[inline]
    pub fn is_outgrown_by(self, bytes: usize) -> bool {
        let outgrows = |cache| bytes.saturating_mul(2) > cache;
        // Where streaming is slow, the last level is too slow to read without asking ahead.
        outgrows(self.shared) || self.own.is_some_and(outgrows) && streams_slowly()
    }
}
