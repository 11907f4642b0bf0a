//! A GPU's memory, for `--device cuda`.

use hccl::cuda::{Buffer, Device, Stream};
use hccl::{Communicator, Result};

/// The ranks take the visible GPUs in turn.
pub fn device_of(world: &Communicator) -> Result<Device> {
    Device::open(world.rank() % Device::count()?.max(1))
}

pub struct Memory {
    pub stream: Stream,
    pub buffer: Buffer<i128>,
}

impl Memory {
    pub fn new(world: &Communicator, bytes: usize) -> Result<Self> {
        let (stream, len) = (Stream::new(device_of(world)?)?, bytes.div_ceil(size_of::<i128>()));
        Ok(Self { buffer: Buffer::zeroed(&stream, len)?, stream })
    }

    /// Lends a copy, and keeps the changes to it.
    pub fn with_bytes<T>(&self, visit: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        let mut elements = self.buffer.to_vec(&self.stream)?;
        let result = visit(bytemuck::cast_slice_mut(&mut elements));
        self.buffer.write(&self.stream, &elements).map(|()| result)
    }
}
