//! How a call is cut into passes, by the executor and by the models of it.

use crate::schedule::Collective;

/// What one pass may move on one rank. Slices shrink with more ranks to keep to it.
const PASS_BYTES: usize = 4 << 20;
/// A block no longer than this is never cut.
pub const SMALLEST_SLICE: usize = 4 << 10;
/// No slice is longer than this.
pub const LARGEST_SLICE: usize = 256 << 10;
/// Below this, the overlap of two slices saves less than the second one costs.
const SMALLEST_OVERLAP: usize = 32 << 10;

/// The bits that number the messages of one pass from one rank to another.
pub const MESSAGE_BITS: u32 = 18;

/// How many passes a rank may run ahead of the readers of its data.
pub const WINDOW: usize = 4;

/// The most of a block that one pass handles, for a call that may stage `buffer` bytes. It depends
/// only on what all ranks share. Without a `collective`, the call is a send or a receive.
pub fn slice_bytes(
    collective: Option<Collective>,
    ranks: usize,
    longest_block: usize,
    buffer: usize,
) -> usize {
    let peers = if collective.is_some() { ranks } else { 1 };
    let pass = PASS_BYTES.min(1 << (buffer / (2 * WINDOW)).max(1).ilog2());
    let most = (pass / peers.next_power_of_two()).clamp(SMALLEST_SLICE, LARGEST_SLICE);
    match collective {
        Some(collective) if collective.root().is_none() => most,
        // Data that flows one way is cut finer, so that its receiver starts while it is staged.
        _ => most.min((longest_block / WINDOW).next_power_of_two().max(SMALLEST_OVERLAP)),
    }
}

/// The whole schedule runs once in each pass, on one slice of every block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slicing {
    pub passes: usize,
    /// The mean bytes of a slice.
    pub slice: f64,
}

impl Slicing {
    pub fn new(collective: Collective, ranks: usize, blocks: usize, bytes: usize) -> Self {
        let block = bytes.div_ceil(blocks);
        let most = slice_bytes(Some(collective), ranks, block, usize::MAX);
        let passes = block.div_ceil(most).max(1);
        Self { passes, slice: bytes as f64 / blocks as f64 / passes as f64 }
    }
}
