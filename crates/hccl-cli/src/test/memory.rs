//! The memory that calls are tested on.

use anyhow::Result;
use hccl::Buffer;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum MemoryKind {
    /// The library's memory, which peers read in place; calls are queued on a stream
    Runtime,
    /// The process's heap; each call blocks
    Plain,
}

/// Held as `i128`, which is aligned for every element type.
pub enum Memory {
    Runtime(Buffer<i128>),
    Plain(Vec<i128>),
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
        }
    }

    pub fn with_bytes<T>(&mut self, visit: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        Ok(match self {
            Self::Runtime(buffer) => visit(bytemuck::cast_slice_mut(&mut buffer.write()?)),
            Self::Plain(elements) => visit(bytemuck::cast_slice_mut(elements)),
        })
    }
}
