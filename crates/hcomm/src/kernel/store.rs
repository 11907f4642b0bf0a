//! The ways to write output.

use super::processor::streams_slowly;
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
pub struct CacheShare(usize);

impl CacheShare {
    pub(crate) fn among(ranks: usize) -> Self {
        const TYPICAL: usize = 32 << 20;
        Self(match machine::caches()[..] {
            // There the last level is too slow to read without asking ahead.
            [_data, _code, own, ..] if streams_slowly() => own,
            [.., shared] => shared / ranks,
            [] => TYPICAL / ranks,
        })
    }

    /// For a call that writes `bytes`, and reads about as many.
    #[inline]
    pub fn is_outgrown_by(self, bytes: usize) -> bool {
        bytes.saturating_mul(2) > self.0
    }
}
