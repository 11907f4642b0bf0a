//! Checks for the calls whose blocks the caller lays out.

use std::ops::Range;

use hcomm::wire::hash_words;
use smallvec::SmallVec;

use super::{Arguments, Buffers, Cut, Form, Layout, Request, Share, check_bounds, extent, overlap};
use crate::base::{Error, Memory, Result};

/// Where each rank's block lies in a buffer, in elements.
#[derive(Clone, Copy, Debug)]
pub struct Blocks<'a> {
    pub(crate) counts: &'a [usize],
    displacements: Option<&'a [usize]>,
}

impl<'a> Blocks<'a> {
    /// Blocks of these lengths, one after another in rank order.
    pub fn packed(counts: &'a [usize]) -> Self {
        Self { counts, displacements: None }
    }

    /// Blocks of these lengths at these places, in any order and with any gaps.
    pub fn displaced(counts: &'a [usize], displacements: &'a [usize]) -> Self {
        Self { counts, displacements: Some(displacements) }
    }

    /// Each block's elements. A range saturates rather than overflow, and an empty one is `0..0`.
    pub(crate) fn ranges(self) -> impl Iterator<Item = Range<usize>> + 'a {
        self.counts.iter().enumerate().scan(0, move |packed: &mut usize, (rank, &count)| {
            let start = self.displacements.map_or(*packed, |displacements| displacements[rank]);
            *packed = start.saturating_add(count);
            Some(if count == 0 { 0..0 } else { start..*packed })
        })
    }

    /// The length of all blocks together, which saturates.
    pub(crate) fn elements(self) -> usize {
        self.counts.iter().copied().fold(0, usize::saturating_add)
    }

    fn check(self, name: &str, ranks: usize) -> Result<()> {
        let displacements = self.displacements.map_or(ranks, <[usize]>::len);
        for (what, len) in [("counts", self.counts.len()), ("displacements", displacements)] {
            if len != ranks {
                let message =
                    format!("the {name} has {len} {what}; give one for each of {ranks} ranks");
                return Err(Error::invalid(message));
            }
        }
        Ok(())
    }
}

fn hash_counts(counts: &[usize]) -> u64 {
    hash_words(counts.iter().map(|&count| count as u64))
}

/// A block's addresses, and its number.
type Placed = (Range<usize>, usize);

impl<'a> Arguments<'a> {
    /// For the calls in which all ranks agree on the `blocks`' counts.
    pub fn uneven(&self, blocks: Blocks<'a>) -> Result<Request<'a>> {
        let mut request = self.lay_out(blocks, blocks)?;
        let elements = blocks.elements();
        request.shared_bytes = elements.saturating_mul(self.buffers.data_type.size());
        request.signature.count = elements as u64;
        request.shared_counts = hash_counts(blocks.counts);
        Ok(request)
    }

    /// For the all-to-alls, in which each pair agrees on its bytes. A `matrix` is shared by all.
    pub fn pairwise(
        &self,
        (sent, received): (Blocks<'a>, Blocks<'a>),
        matrix: Option<&[usize]>,
    ) -> Result<Request<'a>> {
        let mut request = self.lay_out(sent, received)?;
        let (gives, takes) = (sent.counts[self.position.rank], received.counts[self.position.rank]);
        if gives != takes {
            return Err(Error::invalid(format!(
                "the counts have this rank send itself {gives} elements but receive {takes}; \
                 make them equal"
            )));
        }
        if let Some(matrix) = matrix {
            request.shared_counts = hash_counts(matrix);
        }
        Ok(request)
    }

    fn lay_out(&self, sent: Blocks<'a>, received: Blocks<'a>) -> Result<Request<'a>> {
        let Buffers { input, output, .. } = self.buffers;
        let (read, written) = self.pattern.shares(self.position.rank);
        let (mut reads, mut writes) = (SmallVec::new(), SmallVec::new());
        let from = self.place("input", input, read, sent, &mut reads)?;
        let into = self.place("output", output, written, received, &mut writes)?;

        writes.sort_unstable_by_key(|(addresses, _)| addresses.start);
        if let Some(pair) = writes.windows(2).find(|pair| pair[0].0.end > pair[1].0.start) {
            return Err(Error::invalid(format!(
                "the output's displacements make the blocks of ranks {} and {} overlap; \
                 give each its own room",
                pair[0].1, pair[1].1
            )));
        }
        let mut in_place = false;
        for read in &reads {
            let first_beyond = writes.partition_point(|(written, _)| written.end <= read.0.start);
            match writes.get(first_beyond) {
                Some(write) if write == read => in_place = true,
                Some((written, _)) if written.start < read.0.end => return Err(overlap()),
                _ => {}
            }
        }
        self.request(0, 0, (from, into), in_place)
    }

    /// Checks one buffer, and lists its blocks that are not empty.
    fn place(
        &self,
        name: &str,
        memory: Memory<'_>,
        share: Share,
        blocks: Blocks<'a>,
        placed: &mut SmallVec<[Placed; 64]>,
    ) -> Result<Layout<'a>> {
        let (form, size) = (self.buffers.form, self.buffers.data_type.size());
        let (rank, whole) = (self.position.rank, share == Share::All || form == Form::InPlace);
        blocks.check(if share == Share::All { name } else { "call" }, self.position.ranks)?;
        let own = blocks.ranges().nth(rank).unwrap_or_default();
        let end = blocks.ranges().map(|range| range.end).max().unwrap_or(0);
        let needed = match share {
            Share::Nothing => 0,
            _ if whole => end,
            _ => blocks.counts[rank],
        };
        let bytes = extent(name, memory.start, Some(needed), size)?;
        extent(name, std::ptr::dangling(), Some(end), size)?;
        let given = match form {
            Form::Raw { count } if !whole => count,
            _ => memory.len,
        };
        if given < needed || (!whole && given > needed) {
            return Err(Error::invalid(format!(
                "the {name} has {given} elements, but the counts and displacements call for {needed}"
            )));
        }
        // Where the length is known, the blocks may be separate allocations.
        if matches!(form, Form::Raw { .. }) {
            check_bounds(name, memory.start, bytes)?;
        }

        let base = memory.start.wrapping_sub(if whole { 0 } else { own.start * size });
        let address = |element: usize| base.addr().wrapping_add(element * size);
        for (index, range) in blocks.ranges().enumerate() {
            if !range.is_empty() && (share == Share::All || (index == rank && needed > 0)) {
                hcomm::note_use(base.wrapping_add(range.start * size), range.len() * size);
                placed.push((address(range.start)..address(range.end), index));
            }
        }
        Ok(Layout { base, cut: Cut::Uneven { blocks, size } })
    }
}
