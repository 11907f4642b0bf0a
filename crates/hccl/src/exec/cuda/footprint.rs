//! The device memory that a call reads and writes.

use std::sync::Arc;

use hccl_plan::Collective;
use hcomm::cuda::{Address, Device};

use super::allocation::Allocation;
use super::from_driver;
use crate::base::{Error, Result};
use crate::call::{Cut, Pattern, Position, Request, Share};
use crate::exec::chunks::{Chunks, Piece};
use crate::exec::program::Block;

/// A call's blocks, and which of them this rank reads and writes.
pub(super) struct Footprint {
    pub blocks: usize,
    pub chunks: Chunks,
    pub used: [Vec<Block>; 2],
}

impl Footprint {
    pub fn new(pattern: Pattern, rank: usize, blocks: usize, chunks: Chunks) -> Self {
        let indices = |share| match share {
            Share::All => 0..blocks,
            Share::OwnBlock => rank..rank + 1,
            Share::Nothing => 0..0,
        };
        // A broadcast's schedule calls its one buffer the output, even on the root.
        let is_broadcast = matches!(pattern, Pattern::Collective(Collective::Broadcast { .. }));
        let (input, (read, written)) =
            (if is_broadcast { Block::Output } else { Block::Input }, pattern.shares(rank));
        let used =
            [indices(read).map(input).collect(), indices(written).map(Block::Output).collect()];
        Self { blocks, chunks, used }
    }

    /// With the blocks as the caller has them, in one chunk.
    pub fn whole(request: &Request<'_>, Position { rank, ranks }: Position) -> Self {
        let blocks = if let Cut::Free { .. } = request.input.cut { 1 } else { ranks };
        let mut chunks = Chunks::default();
        chunks.bind(request, (blocks, 1), |longest| longest);
        Self::new(request.pattern, rank, blocks, chunks)
    }
}

pub(super) fn address(piece: Piece) -> Address {
    piece.start.addr() as Address
}

/// Returns those of the buffers that this library has allocated.
pub(super) fn check_memory(
    device: Device,
    request: &Request<'_>,
    footprint: &Footprint,
) -> Result<Vec<Arc<Allocation>>> {
    let alignment =
        request.signature.reduction.map_or(1, |_| request.signature.data_type.size() as u64);
    let mut buffers = Vec::new();
    for (name, blocks) in ["input", "output"].into_iter().zip(&footprint.used) {
        let mut pieces = blocks.iter().map(|&block| footprint.chunks.piece(block, 0));
        let Some(start) = pieces.find(|piece| piece.len > 0).map(address) else { continue };
        if !device.owns(start).map_err(from_driver)? {
            let index = device.index();
            return Err(Error::invalid(format!(
                "the {name} buffer is not memory of GPU {index}; copy it there first"
            )));
        }
        if !start.is_multiple_of(alignment) {
            return Err(Error::invalid(format!(
                "the {name} buffer's address is not a multiple of {alignment}; align its elements"
            )));
        }
        buffers.extend(Allocation::around(start));
    }
    Ok(buffers)
}
