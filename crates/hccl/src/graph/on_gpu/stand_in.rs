//! Copies on the GPU of a call's buffers that lie elsewhere: on the host, or on another GPU.

use std::ops::Range;

use hcomm::cuda::{Address, Memory, Result, Stream};

use crate::call::Position;
use crate::graph::node::Call;

/// Dropping it waits for the GPU, if it has made any.
pub(super) struct StandIns<'a> {
    stream: &'a Stream,
    memory: Vec<Memory>,
    /// What the calls write, each with the distance to its copy.
    outputs: Vec<(Range<usize>, usize)>,
}

impl<'a> StandIns<'a> {
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, memory: Vec::new(), outputs: Vec::new() }
    }

    /// Queues the copies that `call` needs, and points it at them.
    pub fn serve(&mut self, call: &mut Call, position: Position) -> Result<()> {
        let [reads, writes] = [&call.input, &call.output].map(|side| {
            Vec::from_iter(side.addresses(position).into_iter().filter(|it| !it.is_empty()))
        });
        // A call with one buffer names it on both sides.
        let distances = match call.head.in_place || reads.is_empty() || writes.is_empty() {
            true => [self.add(&reads, &writes)?; 2],
            false => [self.add(&reads, &[])?, self.add(&[], &writes)?],
        };
        call.input.base = call.input.base.wrapping_add(distances[0]);
        call.output.base = call.output.base.wrapping_add(distances[1]);
        Ok(())
    }

    /// Queues the copies of the results.
    pub fn copy_back(&self) -> Result<()> {
        let mut outputs = self.outputs.iter();
        outputs.try_for_each(|(block, distance)| self.copy(block, (0, *distance)))
    }

    /// The distance from a buffer with these blocks to the one that the call is to use.
    fn add(&mut self, reads: &[Range<usize>], writes: &[Range<usize>]) -> Result<usize> {
        let (device, blocks) = (self.stream.device(), || reads.iter().chain(writes));
        let Some(start) = blocks().map(|block| block.start).min() else { return Ok(0) };
        if device.owns(start as Address)? {
            return Ok(0);
        }
        let memory = Memory::new(device, blocks().fold(0, |len, it| len.max(it.end - start)))?;
        let distance = (memory.address() as usize).wrapping_sub(start);
        self.memory.push(memory);
        self.outputs.extend(writes.iter().map(|block| (block.clone(), distance)));
        reads.iter().try_for_each(|block| self.copy(block, (distance, 0))).map(|()| distance)
    }

    /// Each side lies at its distance from the `block`.
    fn copy(&self, block: &Range<usize>, (into, from): (usize, usize)) -> Result<()> {
        let [into, from] = [into, from].map(|it| block.start.wrapping_add(it) as Address);
        // SAFETY: the call's maker keeps its blocks valid until the stream has passed it. Their
        // copies lie in `memory`, which is freed only once the GPU is idle.
        unsafe { self.stream.copy_anywhere(into, from, block.len()) }
    }
}
