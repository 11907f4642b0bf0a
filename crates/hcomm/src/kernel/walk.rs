//! How a loop walks its buffers: a head up to a cache line of the output, then blocks, then a tail.

pub(crate) const CACHE_LINE: usize = 64;

/// Vectors handled in one turn of a long loop: whole cache lines on every instruction set.
pub(super) const BLOCK: usize = 4;

/// Below this many bytes, aligning the output costs more than it saves.
const WORTH_ALIGNING: usize = 2048;

/// How many bytes of `out` come before its first whole cache line, or `None` if it is too short
/// to be worth splitting there.
#[inline]
pub(super) fn unaligned_head(out: *mut u8, bytes: usize) -> Option<usize> {
    (bytes >= WORTH_ALIGNING).then(|| out.addr().wrapping_neg() % CACHE_LINE)
}

/// The offsets of the blocks of `V` that fit in `start..end`, and the offset of the tail.
#[inline(always)]
pub(super) fn blocks<V>(start: usize, end: usize) -> (impl Iterator<Item = usize>, usize) {
    let block = size_of::<[V; BLOCK]>();
    let count = (end - start) / block;
    ((0..count).map(move |index| start + index * block), start + count * block)
}
