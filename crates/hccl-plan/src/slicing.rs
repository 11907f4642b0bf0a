//! How the executor cuts a call into passes, with its default buffer size.

use crate::schedule::Collective;

const PASS_BYTES: usize = 4 << 20;
const SMALLEST_SLICE: usize = 4 << 10;
const LARGEST_SLICE: usize = 256 << 10;
const SMALLEST_OVERLAP: usize = 32 << 10;
const WINDOW: usize = 4;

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
        let mut most =
            (PASS_BYTES / ranks.next_power_of_two()).clamp(SMALLEST_SLICE, LARGEST_SLICE);
        if collective.root().is_some() {
            most = most.min((block / WINDOW).next_power_of_two().max(SMALLEST_OVERLAP));
        }
        let passes = block.div_ceil(most).max(1);
        Self { passes, slice: bytes as f64 / blocks as f64 / passes as f64 }
    }
}
