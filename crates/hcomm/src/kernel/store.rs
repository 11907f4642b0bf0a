//! How output is written, and where it must start for that.

pub(super) const CACHE_LINE: usize = 64;

/// Below this many bytes, aligning the output costs more than it saves.
const WORTH_ALIGNING: usize = 2048;

/// Whether output goes through the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    /// Ordinary stores, for output that will be read soon.
    Cached,
    /// Non-temporal stores, for buffers far larger than the cache: the output's old contents are
    /// not fetched. The call fences them, so a release store after it publishes them as usual.
    Streaming,
}

/// How many bytes of `out` come before its first whole cache line, or `None` if it is too short
/// to be worth splitting there.
#[inline]
pub(super) fn unaligned_head(out: *mut u8, bytes: usize) -> Option<usize> {
    (bytes >= WORTH_ALIGNING).then(|| out.addr().wrapping_neg() % CACHE_LINE)
}
