//! CUDA streams, as the data of a call.

use std::ffi::c_void;

use hcomm::cuda as driver;

use super::{Buffer, Device};
use crate::DataType;
use crate::api::{Operands, Target};
use crate::base::{Element, Memory, Result};
use crate::call::Form;
use crate::exec::cuda::from_driver;
use crate::sched::gpu::GpuStream;

/// A CUDA stream, on which all of a call's kernels and waits are queued.
///
/// It keeps the communicators of its calls until it is synchronized or dropped.
#[derive(derive_more::Debug)]
#[debug("Stream on GPU {}", self.driven().device().index())]
pub struct Stream(pub(crate) GpuStream);

impl Stream {
    /// A new stream, which is independent of the device's default one.
    pub fn new(device: Device) -> Result<Self> {
        driver::Stream::new(device.0).map(Self::of).map_err(from_driver)
    }

    /// A `CUstream` or `cudaStream_t` that other code has made. Only
    /// [`synchronize`](Self::synchronize) tells whether its calls' outputs are sound.
    ///
    /// # Safety
    /// It is a stream of `device`'s primary context, or null for the default one, and outlives this
    /// value and any [`group`](crate::group) that has its calls.
    pub unsafe fn from_raw(device: Device, stream: *mut c_void) -> Self {
        // SAFETY: the caller promises that the handle is this device's, and outlives the value.
        Self::of(unsafe { driver::Stream::borrow(device.0, stream) })
    }

    fn of(stream: driver::Stream) -> Self {
        Self(GpuStream::new(stream))
    }

    /// Its `CUstream`, for launching kernels.
    pub fn as_raw(&self) -> *mut c_void {
        self.driven().handle()
    }

    /// The [`Data`](crate::Data) for a call on this stream that is in place or has one buffer.
    pub fn with<'a, T: Element>(&'a self, buffer: &'a Buffer<T>) -> Operands<'a> {
        let both = memory(buffer.address(), buffer.len());
        Operands::new(T::DATA_TYPE, (both, both), Form::InPlace, Some(Target::Gpu(&self.0)))
    }

    /// The [`Data`](crate::Data) for a call on this stream that reads one buffer and writes another.
    pub fn with_pair<'a, T: Element>(
        &'a self,
        input: &'a Buffer<T>,
        output: &'a Buffer<T>,
    ) -> Operands<'a> {
        let pair = (memory(input.address(), input.len()), memory(output.address(), output.len()));
        Operands::new(T::DATA_TYPE, pair, Form::Separate, Some(Target::Gpu(&self.0)))
    }

    /// As [`Operands::raw`], for two `CUdeviceptr`s of this stream's device.
    ///
    /// # Safety
    /// All that the call reads and writes stays allocated until the stream has passed it.
    pub unsafe fn with_raw(
        &self,
        input: u64,
        output: u64,
        count: usize,
        data_type: DataType,
    ) -> Operands<'_> {
        let pair = (memory(input, usize::MAX), memory(output, usize::MAX));
        Operands::new(data_type, pair, Form::Raw { count }, Some(Target::Gpu(&self.0)))
    }

    /// Waits for all that is queued. Fails if a call that was queued since the last time may have
    /// been cut short, which a failure of its communicator does so as to free the stream.
    pub fn synchronize(&self) -> Result<()> {
        self.0.synchronize()
    }

    pub(super) fn driven(&self) -> &driver::Stream {
        &self.0.stream
    }
}

/// The checks of a call only compare addresses, so they serve a device's too.
fn memory(address: u64, len: usize) -> Memory<'static> {
    Memory { start: std::ptr::without_provenance_mut(address as usize), len, storage: None }
}
