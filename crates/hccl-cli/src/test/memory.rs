//! The memory that calls are tested on.

use anyhow::Result;
use hccl::{Buffer, DataType, Operands, Stream};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum MemoryKind {
    /// The library's memory, which peers read in place; calls are queued on a stream
    Runtime,
    /// The process's heap; each call blocks
    Plain,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum DeviceKind {
    // An empty variable is as none.
    #[value(alias = "")]
    Cpu,
    Cuda,
}

/// Held as `i128`, which is aligned for every element type.
pub enum Memory {
    Runtime(Buffer<i128>),
    Plain(Vec<i128>),
    #[cfg(feature = "cuda")]
    Gpu(super::gpu::Memory),
}

impl Memory {
    pub fn new(kind: MemoryKind, bytes: usize) -> Result<Self> {
        let len = bytes.div_ceil(size_of::<i128>());
        Ok(match kind {
            MemoryKind::Runtime => Self::Runtime(Buffer::zeroed(len)?),
            MemoryKind::Plain => {
                let mut elements = Vec::new();
                elements.try_reserve_exact(len)?;
                elements.resize(len, 0);
                Self::Plain(elements)
            }
        })
    }

    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        match self {
            Self::Runtime(buffer) => buffer.as_ptr().cast(),
            Self::Plain(elements) => elements.as_mut_ptr().cast(),
            #[cfg(feature = "cuda")]
            Self::Gpu(gpu) => std::ptr::without_provenance_mut(gpu.buffer.address() as usize),
        }
    }

    pub fn with_bytes<T>(&mut self, visit: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        Ok(match self {
            Self::Runtime(buffer) => visit(bytemuck::cast_slice_mut(&mut buffer.write()?)),
            Self::Plain(elements) => visit(bytemuck::cast_slice_mut(elements)),
            #[cfg(feature = "cuda")]
            Self::Gpu(gpu) => gpu.with_bytes(visit)?,
        })
    }

    /// A GPU's calls go on a stream of its own, whatever `stream` is.
    ///
    /// # Safety
    /// As for [`Operands::raw`], and both pointers are into this memory.
    pub unsafe fn operands<'a>(
        &'a self,
        (input, output): (*const u8, *mut u8),
        (count, data_type): (usize, DataType),
        stream: Option<&'a Stream>,
    ) -> Operands<'a> {
        #[cfg(feature = "cuda")]
        if let Self::Gpu(gpu) = self {
            // SAFETY: the caller's.
            return unsafe { gpu.stream.with_raw(input as u64, output as u64, count, data_type) };
        }
        // SAFETY: the caller's.
        unsafe { Operands::raw(input, output, count, data_type, stream) }
    }

    /// Waits for the calls on its [`operands`](Self::operands).
    pub fn synchronize(&self, stream: Option<&Stream>) -> hccl::Result<()> {
        #[cfg(feature = "cuda")]
        if let Self::Gpu(gpu) = self {
            return gpu.stream.synchronize();
        }
        stream.map_or(Ok(()), Stream::synchronize)
    }
}
