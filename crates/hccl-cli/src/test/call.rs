//! Making the call under test.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hccl::{Blocks, Communicator, DataType, Event, Operands, Reduction, Stream, Transfer};

use super::memory::{Memory, MemoryKind};
use super::operator::Operator::*;
use super::options::Options;
use super::shape::Shape;

/// A call and its memory. It goes by raw pointers, so that one copy of the code serves every type.
pub struct Call<'a> {
    world: &'a Communicator,
    shape: Shape,
    data_type: DataType,
    reduction: Reduction,
    /// The V operations' count for each rank, or VC's for each pair.
    counts: Vec<usize>,
    stream: Option<Stream>,
    memory: Memory,
}

impl<'a> Call<'a> {
    pub fn new(world: &'a Communicator, shape: Shape, options: &Options) -> Result<Self> {
        let (input, output) = shape.buffers();
        let bytes = input.end.max(output.end);
        let memory = match options.device {
            #[cfg(feature = "cuda")]
            super::memory::DeviceKind::Cuda => {
                super::gpu::Memory::new(world, bytes).map(Memory::Gpu).map_err(Into::into)
            }
            _ => Memory::new(options.memory, bytes),
        };
        let memory =
            memory.with_context(|| format!("cannot allocate {bytes} bytes; lower --maxbytes"))?;
        let counts = if shape.operator == AllToAllVc { shape.ranks.pow(2) } else { shape.ranks };
        Ok(Self {
            world,
            shape,
            data_type: options.data_type.value,
            reduction: options.reduction().value,
            counts: vec![shape.count(); counts],
            stream: (options.memory == MemoryKind::Runtime).then(Stream::new),
            memory,
        })
    }

    pub fn with_memory<T>(&mut self, visit: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        self.memory.with_bytes(visit)
    }

    /// Makes the call `times` times back to back, and waits for the last.
    pub fn repeat(&mut self, times: u32) -> hccl::Result<()> {
        let base = self.memory.as_mut_ptr();
        // SAFETY: the next line waits for the calls.
        let started = unsafe { self.start_all(base, times) };
        self.memory.synchronize(self.stream.as_ref()).and(started)
    }

    /// How long `timed` calls take, after `untimed` ones.
    pub fn time(&mut self, untimed: u32, timed: u32) -> hccl::Result<Duration> {
        self.repeat(untimed)?;
        let start = Instant::now();
        self.repeat(timed).map(|()| start.elapsed())
    }

    /// As [`time`](Self::time), but no call starts until every rank has queued them all.
    pub fn time_without_queueing(&mut self, untimed: u32, timed: u32) -> hccl::Result<Duration> {
        let base = self.memory.as_mut_ptr();
        let Some(stream) = &self.stream else { return self.time(untimed, timed) };
        let (start, end) = (Event::new(), Event::new());
        let queue_and_release = || {
            // If anything here fails, dropping the latch frees the stream.
            let latch = hccl::internal::latch();
            stream.wait(&latch)?;
            for (times, event) in [(untimed, &start), (timed, &end)] {
                // SAFETY: the stream is synchronized below, whatever happens here.
                unsafe { self.start_all(base, times) }?;
                stream.record(event)?;
            }
            // On a lane of its own, since the held calls come first on theirs.
            self.world.lane(1).barrier()?;
            Stream::new().record(&latch)
        };
        queue_and_release().and(stream.synchronize())?;
        end.since(&start)
    }

    /// # Safety
    /// `base` is the start of `memory`, and nothing else uses that until the calls have finished.
    unsafe fn start_all(&self, base: *mut u8, times: u32) -> hccl::Result<()> {
        let (input, output) = self.shape.buffers();
        let (input, output) = (base.wrapping_add(input.start), base.wrapping_add(output.start));
        let (count, stream) = (self.shape.count(), self.stream.as_ref());
        // SAFETY: `new` allocated all that `shape` says the call reads and writes, and the caller
        // keeps everything else away from it.
        let operands = |input, output| unsafe {
            self.memory.operands((input, output), (count, self.data_type), stream)
        };
        (0..times).try_for_each(|_| self.start(input, output, operands))
    }

    fn start<'s>(
        &'s self,
        input: *mut u8,
        output: *mut u8,
        operands: impl Fn(*const u8, *mut u8) -> Operands<'s>,
    ) -> hccl::Result<()> {
        let Self { world, shape, reduction, .. } = *self;
        let (data, blocks) = (operands(input, output), Blocks::packed(&self.counts));
        match shape.operator {
            AllReduce => world.all_reduce(data, reduction),
            AllGather => world.all_gather(data),
            AllGatherV => world.all_gather_v(data, blocks),
            ReduceScatter => world.reduce_scatter(data, reduction),
            ReduceScatterV => world.reduce_scatter_v(data, blocks, reduction),
            Broadcast => world.broadcast(data, shape.root),
            Reduce => world.reduce(data, reduction, shape.root),
            Scatter => world.scatter(data, shape.root),
            Gather => world.gather(data, shape.root),
            AllToAll => world.all_to_all(data),
            AllToAllV => world.all_to_all_v(data, blocks, blocks),
            AllToAllVc => world.all_to_all_vc(data, &self.counts),
            SendRecv => world.batch_send_recv([
                Transfer::send(operands(input, input), shape.next_rank()),
                Transfer::recv(operands(output, output), shape.previous_rank()),
            ]),
        }
    }
}
