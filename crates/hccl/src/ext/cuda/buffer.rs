//! Typed handles to device memory.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use super::Stream;
use crate::base::{Element, Error, Result};
use crate::exec::cuda::{Allocation, from_driver};

/// A counted handle to a GPU's memory.
///
/// Clones and [slices](Self::slice) share the memory. Dropping the last one waits for all of the
/// device's streams. As elsewhere in CUDA, nothing orders two streams' work on one buffer.
#[derive(Clone, derive_more::Debug)]
#[debug("Buffer[{}; {}] on GPU {}", T::DATA_TYPE, self.len(), memory.device().index())]
pub struct Buffer<T: Element> {
    memory: Arc<Allocation>,
    range: Range<usize>,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    /// Allocates `len` zeroes on `stream`'s device, and waits for the stream.
    pub fn zeroed(stream: &Stream, len: usize) -> Result<Self> {
        let (stream, bytes) = (stream.driven(), len.saturating_mul(size_of::<T>()));
        let memory = Allocation::new(stream.device(), bytes).map_err(from_driver)?;
        stream.clear(&memory).map_err(from_driver)?;
        Ok(Self { memory, range: 0..len, element: PhantomData })
    }

    /// As [`zeroed`](Self::zeroed), for a copy of `elements`.
    pub fn from_slice(stream: &Stream, elements: &[T]) -> Result<Self> {
        let buffer = Self::zeroed(stream, elements.len())?;
        buffer.write(stream, elements).map(|()| buffer)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// A handle to part of this buffer.
    pub fn slice(&self, range: Range<usize>) -> Result<Self> {
        Ok(Self { range: crate::base::part_of(&self.range, range)?, ..self.clone() })
    }

    /// The `CUdeviceptr` of the first element, for [`Stream::with_raw`] and for kernels.
    pub fn address(&self) -> u64 {
        self.memory.address() + self.offset() as u64
    }

    /// Replaces all elements, after what `stream` holds, and waits for that.
    pub fn write(&self, stream: &Stream, elements: &[T]) -> Result<()> {
        if elements.len() != self.len() {
            let (given, room) = (elements.len(), self.len());
            return Err(Error::invalid(format!(
                "the source has {given} elements, but the target {room}"
            )));
        }
        let bytes = bytemuck::cast_slice(elements);
        stream.driven().upload(bytes, &self.memory, self.offset()).map_err(from_driver)
    }

    /// [Synchronizes](Stream::synchronize) `stream`, and copies the elements to the host.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        stream.synchronize()?;
        let mut elements = vec![T::zeroed(); self.len()];
        let bytes = bytemuck::cast_slice_mut(&mut elements);
        stream.driven().download(&self.memory, self.offset(), bytes).map_err(from_driver)?;
        Ok(elements)
    }

    fn offset(&self) -> usize {
        self.range.start * size_of::<T>()
    }
}
