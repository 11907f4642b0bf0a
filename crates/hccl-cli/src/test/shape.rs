//! Where one rank's input and output lie, and what belongs in the output.

use std::ops::Range;

use super::operator::Operator::{self, *};

/// Separate buffers start on pages of their own, as if each had been allocated.
const PAGE: usize = 4096;

/// One rank's part in a call.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub operator: Operator,
    pub rank: usize,
    pub ranks: usize,
    pub root: usize,
    pub element_size: usize,
    /// The size that was asked for, in bytes.
    pub size: usize,
    pub in_place: bool,
}

/// Where a run of elements comes from.
#[derive(Clone, Copy)]
pub enum Source {
    Input { rank: usize, start: usize },
    Reduction { start: usize },
}

impl Shape {
    /// The elements in one block, rounded as the tester does.
    pub fn count(&self) -> usize {
        let elements = self.size.div_ceil(self.element_size);
        let per_rank = elements.div_ceil(self.ranks);
        match self.operator {
            AllToAll | AllToAllV | AllToAllVc if per_rank >= 128 => per_rank.next_multiple_of(128),
            operator if operator.has_block_per_rank() => per_rank,
            _ => elements,
        }
    }

    pub fn block_bytes(&self) -> usize {
        self.count() * self.element_size
    }

    /// The bytes that count towards bandwidth.
    pub fn bytes(&self) -> usize {
        self.block_bytes() * if self.operator.has_block_per_rank() { self.ranks } else { 1 }
    }

    /// The input's and the output's bytes within one allocation. One that is not needed is empty.
    pub fn buffers(&self) -> (Range<usize>, Range<usize>) {
        let (block, (inputs, outputs)) = (self.block_bytes(), self.blocks());
        let (input_start, output_start) = match (inputs, outputs) {
            _ if !self.in_place && self.operator != Broadcast => {
                (0, (inputs * block).next_multiple_of(PAGE))
            }
            (1, 2..) => (self.rank * block, 0),
            (2.., 1) => (0, self.rank * block),
            _ => (0, 0),
        };
        (input_start..input_start + inputs * block, output_start..output_start + outputs * block)
    }

    /// How many blocks this rank reads, and how many it writes.
    fn blocks(&self) -> (usize, usize) {
        let (all, on_root) = (self.ranks, usize::from(self.rank == self.root));
        match self.operator {
            AllReduce | SendRecv => (1, 1),
            Broadcast => (on_root, 1 - on_root),
            Reduce => (1, on_root),
            AllGather | AllGatherV => (1, all),
            Gather => (1, on_root * all),
            ReduceScatter | ReduceScatterV => (all, 1),
            Scatter => (on_root * all, 1),
            AllToAll | AllToAllV | AllToAllVc => (all, all),
        }
    }

    pub fn source_of_output(&self, block: usize) -> Source {
        let own = self.rank * self.count();
        match self.operator {
            AllReduce | Reduce => Source::Reduction { start: 0 },
            ReduceScatter | ReduceScatterV => Source::Reduction { start: own },
            Broadcast => Source::Input { rank: self.root, start: 0 },
            Scatter => Source::Input { rank: self.root, start: own },
            AllGather | AllGatherV | Gather => Source::Input { rank: block, start: 0 },
            AllToAll | AllToAllV | AllToAllVc => Source::Input { rank: block, start: own },
            SendRecv => Source::Input { rank: self.previous_rank(), start: 0 },
        }
    }

    pub fn next_rank(&self) -> usize {
        (self.rank + 1) % self.ranks
    }

    pub fn previous_rank(&self) -> usize {
        (self.rank + self.ranks - 1) % self.ranks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_and_bytes_are_the_testers() {
        for (operator, size, count, bytes) in [
            (AllReduce, 10, 3, 12),
            (Broadcast, 8192, 2048, 8192),
            (AllGather, 8190, 683, 8196),
            (Scatter, 3, 1, 12),
            (AllToAll, 1521, 127, 1524),
            (AllToAllV, 1536, 128, 1536),
            (AllToAllVc, 1539, 256, 3072),
        ] {
            let (rank, ranks, root, element_size, in_place) = (1, 3, 0, 4, false);
            let shape = Shape { operator, rank, ranks, root, element_size, size, in_place };
            assert_eq!((shape.count(), shape.bytes()), (count, bytes), "{shape:?}");
        }
    }
}
