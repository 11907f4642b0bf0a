//! How a call is cut into chunks, by the executor and by the models of it. A chunk has one
//! piece of every block.

use crate::schedule::Collective;

/// What one chunk may move on one rank. Pieces shrink with more ranks to keep to it.
const CHUNK_BYTES: usize = 4 << 20;
/// A block no longer than this is never cut.
pub const SMALLEST_PIECE: usize = 4 << 10;
/// No piece is longer than this.
pub const LARGEST_PIECE: usize = 256 << 10;
/// Below this, the overlap of two pieces saves less than the second one costs.
const SMALLEST_OVERLAP: usize = 32 << 10;

/// The bits that number the messages of one chunk from one rank to another.
pub const MESSAGE_BITS: u32 = 18;

/// How many chunks a rank may run ahead of the readers of its data.
pub const WINDOW: usize = 4;

/// The most of a block that one chunk has, for a call that may stage `buffer` bytes. It depends
/// only on what all ranks share. Without a `collective`, the call is a send or a receive.
pub fn piece_bytes(
    collective: Option<Collective>,
    ranks: usize,
    longest_block: usize,
    buffer: usize,
) -> usize {
    let peers = if collective.is_some() { ranks } else { 1 };
    let chunk = CHUNK_BYTES.min(1 << (buffer / (2 * WINDOW)).max(1).ilog2());
    let most = (chunk / peers.next_power_of_two()).clamp(SMALLEST_PIECE, LARGEST_PIECE);
    match collective {
        Some(collective) if collective.root().is_none() => most,
        // Data that flows one way is cut finer, so that its receiver starts while it is staged.
        _ => most.min((longest_block / WINDOW).next_power_of_two().max(SMALLEST_OVERLAP)),
    }
}

/// The whole schedule runs once for each chunk.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Chunking {
    pub chunks: usize,
    /// The mean bytes of a piece.
    pub piece: f64,
}

impl Chunking {
    pub fn new(collective: Collective, ranks: usize, blocks: usize, bytes: usize) -> Self {
        let block = bytes.div_ceil(blocks);
        let most = piece_bytes(Some(collective), ranks, block, usize::MAX);
        let chunks = block.div_ceil(most).max(1);
        Self { chunks, piece: bytes as f64 / blocks as f64 / chunks as f64 }
    }
}
