//! How a loop walks its buffers: a head up to a cache line of the output, then blocks, then a tail.

pub(super) const CACHE_LINE: usize = 64;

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
///
/// With `two_fronts`, they alternate between the two halves of the range. The hardware then
/// prefetches both at once, which draws more from DRAM than one front with software prefetch.
/// Four fronts are far slower than one on Zen 3.
#[inline(always)]
pub(super) fn blocks<V>(
    start: usize,
    end: usize,
    two_fronts: bool,
) -> (impl Iterator<Item = usize>, usize) {
    let block = size_of::<[V; BLOCK]>();
    let count = (end - start) / block;
    let (count, mut step, two_steps) =
        if two_fronts { (count & !1, count / 2 * block, block) } else { (count, block, 2 * block) };
    let mut next = start;
    let offsets = (0..count).map(move |_| {
        let at = next;
        next = next.wrapping_add(step);
        step = two_steps.wrapping_sub(step);
        at
    });
    (offsets, start + count * block)
}
