//! Checks for the calls whose blocks are all alike.

use std::ops::Range;

use hccl_plan::Collective;

use super::{
    Arguments, Buffers, Cut, Form, Layout, Pattern, Request, Share, check_bounds, extent, overlap,
};
use crate::base::{Error, Memory, Result};

impl<'a> Arguments<'a> {
    #[inline(always)]
    pub fn even(&self) -> Result<Request<'a>> {
        use Collective::*;
        let Buffers { input, output, form, data_type, .. } = self.buffers;
        let (rank, size) = (self.position.rank, data_type.size());
        let (per_rank, one_buffer) = match self.pattern {
            Pattern::Collective(collective) => {
                self.position.check("root", collective.root().unwrap_or(0))?;
                let whole = matches!(collective, AllReduce | Reduce { .. } | Barrier);
                let broadcast = matches!(collective, Broadcast { .. });
                (!whole && !broadcast, broadcast)
            }
            Pattern::Send { to } => {
                self.position.check("destination", to).map(|()| (false, true))?
            }
            Pattern::Recv { from } => {
                self.position.check("source", from).map(|()| (false, true))?
            }
            Pattern::RecvAny => (false, true),
        };
        let blocks = if per_rank { self.position.ranks } else { 1 };
        let (read, written) = self.pattern.shares(rank);
        if one_buffer && input.start != output.start && !(output.len == 0 && read == Share::All) {
            return Err(Error::invalid(
                "this call takes one buffer, which a receiver must lend mutably",
            ));
        }

        let count = match form {
            Form::Raw { count } => count,
            Form::Separate if read == Share::OwnBlock => input.len,
            Form::Separate if written == Share::OwnBlock => output.len,
            _ if read == Share::Nothing => output.len / blocks,
            _ => input.len / blocks,
        };
        let block = count.wrapping_mul(size);
        let shape = Shape { form, count, blocks, size, own_offset: block.wrapping_mul(rank) };
        let (from, reads) = shape.place("input", input, read)?;
        let (into, writes) = shape.place("output", output, written)?;
        let bytes = extent("root's", std::ptr::dangling(), count.checked_mul(blocks), size)?;
        let overlaps = reads.start.max(writes.start) < reads.end.min(writes.end);
        if overlaps && from != into {
            return Err(overlap());
        }

        let cut = if per_rank { Cut::Equal { block } } else { Cut::Free { bytes } };
        // A broadcast's schedule calls its one buffer the output, even on the root.
        let into = if one_buffer && read == Share::All { from } else { into };
        let layouts = (Layout { base: from, cut }, Layout { base: into, cut });
        let shared_bytes = if self.pattern == Pattern::Collective(AllToAll) { 0 } else { bytes };
        self.request(count, shared_bytes, layouts, overlaps)
    }
}

struct Shape {
    form: Form,
    /// The elements of a block, the number of blocks, and the bytes of an element.
    count: usize,
    blocks: usize,
    size: usize,
    own_offset: usize,
}

impl Shape {
    /// Checks a buffer, and returns its base and the addresses that it covers.
    #[inline(always)]
    fn place(
        &self,
        name: &str,
        memory: Memory<'_>,
        share: Share,
    ) -> Result<(*mut u8, Range<usize>)> {
        if share == Share::Nothing {
            return Ok((memory.start, 0..0));
        }
        let is_whole = share == Share::All || self.form == Form::InPlace;
        let (blocks, offset) = if is_whole { (self.blocks, 0) } else { (1, self.own_offset) };
        let needed = self.count.checked_mul(blocks);
        let bytes = extent(name, memory.start, needed, self.size)?;
        if let Form::Raw { .. } = self.form {
            check_bounds(name, memory.start, bytes)?;
        } else if needed != Some(memory.len) {
            return Err(wrong_length(name, memory.len, self.count, blocks));
        }
        hcomm::note_use(memory.start, bytes);
        Ok((memory.start.wrapping_sub(offset), memory.start.addr()..memory.start.addr() + bytes))
    }
}

#[cold]
fn wrong_length(name: &str, len: usize, count: usize, blocks: usize) -> Error {
    Error::invalid(match blocks {
        1 => format!("the {name} has {len} elements; it must have {count}"),
        _ => format!(
            "the {name} has {len} elements; it must have an equal block for each of {blocks} ranks, \
             such as {blocks} x {count}"
        ),
    })
}
