//! Filling a rank's memory before a call, and judging it afterwards.

use std::fmt;
use std::ops::Range;

use super::shape::{Shape, Source};
use super::values::Values;

/// Values repeat after this many elements, so large buffers are filled and compared at the speed
/// of memory. It is prime, so data that is misplaced by whole chunks still differs.
const PERIOD: usize = 65_521;

/// Each expected result takes every rank's input, so many ranks get a shorter period.
fn period_for(ranks: usize) -> usize {
    match ranks {
        ..=8 => PERIOD,
        9..=64 => 8191,
        _ => 1021,
    }
}

pub struct Checker {
    pub shape: Shape,
    pub values: Values,
}

/// What one rank found wrong.
#[derive(Debug, PartialEq, Eq)]
pub struct Faults {
    pub count: usize,
    pub first: Fault,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Fault {
    buffer: &'static str,
    index: usize,
    found: u128,
    expected: u128,
}

/// A stretch of memory, and one period of what belongs there.
struct Stretch {
    bytes: Range<usize>,
    period: Vec<u8>,
}

impl Checker {
    /// Writes the input, and fills the rest of the output with bytes that are all wrong.
    pub fn prepare(&self, memory: &mut [u8]) {
        for mut block in self.output() {
            block.period.iter_mut().for_each(|byte| *byte = !*byte);
            block.write(memory);
        }
        self.input().iter().for_each(|input| input.write(memory));
    }

    /// Compares the output bit for bit, and the input too unless the call may overwrite it.
    pub fn faults(&self, memory: &[u8]) -> Option<Faults> {
        let ((input, output), size) = (self.shape.buffers(), self.shape.element_size);
        let kept =
            self.input().filter(|_| input.end.min(output.end) <= input.start.max(output.start));
        let stretches = (self.output().map(|block| ("output", output.start, block)))
            .chain(kept.map(|kept| ("input", input.start, kept)));
        let mut faults = None;
        for (buffer, start, stretch) in stretches {
            for (offset, found, expected) in stretch.differences(memory, size) {
                let first = Fault { buffer, index: (offset - start) / size, found, expected };
                faults.get_or_insert(Faults { count: 0, first }).count += 1;
            }
        }
        faults
    }

    fn input(&self) -> Option<Stretch> {
        let bytes = Some(self.shape.buffers().0).filter(|bytes| !bytes.is_empty())?;
        Some(self.stretch(bytes, Source::Input { rank: self.shape.rank, start: 0 }))
    }

    fn output(&self) -> impl Iterator<Item = Stretch> {
        let len = self.shape.block_bytes();
        let starts = self.shape.buffers().1.step_by(len).enumerate();
        starts
            .map(move |(block, at)| self.stretch(at..at + len, self.shape.source_of_output(block)))
    }

    fn stretch(&self, bytes: Range<usize>, source: Source) -> Stretch {
        let (size, len) = (self.shape.element_size, period_for(self.values.ranks));
        let mut period = vec![0; bytes.len().min(len * size)];
        for (index, element) in period.chunks_mut(size).enumerate() {
            let bits = match source {
                Source::Input { rank, start } => self.values.input(rank, (start + index) % len),
                Source::Reduction { start } => self.values.reduced((start + index) % len),
            };
            element.copy_from_slice(&bits.to_le_bytes()[..size]);
        }
        Stretch { bytes, period }
    }
}

impl Stretch {
    fn write(&self, memory: &mut [u8]) {
        for chunk in memory[self.bytes.clone()].chunks_mut(self.period.len()) {
            chunk.copy_from_slice(&self.period[..chunk.len()]);
        }
    }

    /// Each wrong element's offset in `memory`, its bits, and the right bits.
    fn differences(&self, memory: &[u8], size: usize) -> impl Iterator<Item = (usize, u128, u128)> {
        let len = self.period.len();
        let chunks = self.bytes.clone().step_by(len).zip(memory[self.bytes.clone()].chunks(len));
        chunks.filter(|(_, chunk)| !self.period.starts_with(chunk)).flat_map(
            move |(start, chunk)| {
                let pairs = chunk.chunks(size).map(bits).zip(self.period.chunks(size).map(bits));
                let placed =
                    pairs.enumerate().map(move |(i, pair)| (start + i * size, pair.0, pair.1));
                placed.filter(|(_, found, expected)| found != expected)
            },
        )
    }
}

fn bits(element: &[u8]) -> u128 {
    element.iter().rev().fold(0, |bits, &byte| bits << 8 | u128::from(byte))
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { buffer, index, found, expected } = self;
        write!(f, "element {index} of the {buffer} has the bits {found:#x}, not {expected:#x}")
    }
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;
    use hccl::{DataType, Reduction};

    use super::super::operator::Operator;
    use super::*;

    /// Rank 1 of 3, with the memory that it has before the call.
    fn prepared(operator: Operator, count: usize) -> (Checker, Vec<u8>) {
        let (rank, ranks, size) = (1, 3, 4 * count);
        let root = usize::from(operator != Operator::Broadcast);
        let shape = Shape { operator, rank, ranks, root, element_size: 4, size, in_place: false };
        let reduction = operator.reduces().then_some(Reduction::Sum);
        let values = Values { data_type: DataType::F32, reduction, ranks, seed: 1 };
        let (checker, mut memory) = (Checker { shape, values }, vec![0; shape.buffers().1.end]);
        checker.prepare(&mut memory);
        (checker, memory)
    }

    fn finished(operator: Operator, count: usize) -> (Checker, Vec<u8>) {
        let (checker, mut memory) = prepared(operator, count);
        checker.output().for_each(|block| block.write(&mut memory));
        assert_eq!(checker.faults(&memory), None);
        (checker, memory)
    }

    #[test]
    fn an_untouched_output_is_wrong_everywhere() {
        for &operator in Operator::value_variants() {
            let (checker, memory) = prepared(operator, 30);
            let elements = checker.shape.buffers().1.len() / 4;
            assert_eq!(checker.faults(&memory).unwrap().count, elements, "{operator:?}");
        }
    }

    #[test]
    fn one_flipped_bit_is_found_in_either_buffer() {
        let count = 2 * PERIOD + 5;
        let (checker, mut memory) = finished(Operator::AllReduce, count);
        let (input, output) = checker.shape.buffers();
        for (buffer, start) in [("input", input.start), ("output", output.start)] {
            for index in [0, PERIOD, count - 1] {
                memory[start + 4 * index] ^= 1;
                let Faults { count, first } = checker.faults(&memory).unwrap();
                assert_eq!((count, first.buffer, first.index), (1, buffer, index));
                assert_eq!(first.found ^ first.expected, 1);
                memory[start + 4 * index] ^= 1;
            }
        }
    }

    #[test]
    fn misplaced_data_is_found() {
        for operator in [Operator::AllGather, Operator::AllToAll, Operator::ReduceScatter] {
            let (checker, memory) = finished(operator, 3 << 17);
            let (output, block) = (checker.shape.buffers().1, checker.shape.block_bytes());
            for shift in [4, 4096, block / 2, block].into_iter().filter(|&s| s < output.len()) {
                let mut shifted = memory.clone();
                shifted[output.clone()].rotate_left(shift);
                let count = checker.faults(&shifted).unwrap().count;
                assert!(count > output.len() / 5, "{operator:?} by {shift}");
            }
        }
    }

    #[test]
    fn a_sum_that_lacks_a_rank_is_wrong_everywhere() {
        let (checker, mut memory) = finished(Operator::AllReduce, 100);
        let float = |bits: u128| f32::from_bits(bits as u32);
        for (index, element) in memory[checker.shape.buffers().1].chunks_mut(4).enumerate() {
            let partial = float(bits(element)) - float(checker.values.input(2, index));
            element.copy_from_slice(&partial.to_le_bytes());
        }
        assert_eq!(checker.faults(&memory).unwrap().count, 100);
    }
}
