//! The two ways to write output.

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
}
