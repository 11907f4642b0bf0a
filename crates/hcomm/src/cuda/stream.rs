//! Streams, and all but kernels that can be queued on them.

use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;

use super::ffi::{self, Handle};
use super::{Address, Device, Memory, Result};

/// A queue of work on a device. Dropping it does not wait, and what it holds still runs.
pub struct Stream {
    device: Device,
    handle: Handle,
    is_ours: bool,
}

impl Stream {
    /// A stream that is independent of the device's default one.
    pub fn new(device: Device) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: `call` makes a live context current, and the one pointer leads to a local.
        device.call("make a stream", |cuda| unsafe {
            (cuda.cuStreamCreate)(&mut handle, ffi::CU_STREAM_NON_BLOCKING)
        })?;
        Ok(Self { device, handle: Handle(handle), is_ours: true })
    }

    /// Somebody else's stream.
    ///
    /// # Safety
    /// `handle` is a stream of the device's primary context, and outlives this value.
    pub unsafe fn borrow(device: Device, handle: *mut c_void) -> Self {
        Self { device, handle: Handle(handle), is_ours: false }
    }

    /// Where it runs.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Its `CUstream`.
    pub fn handle(&self) -> *mut c_void {
        self.handle.0
    }

    /// Waits for all that is queued.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: `self` owns the stream, or the caller of `borrow` keeps it alive.
        self.device
            .call("finish a stream", |cuda| unsafe { (cuda.cuStreamSynchronize)(self.handle()) })
    }

    /// Whether all that was queued is over.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: `self` keeps the stream alive.
        self.device().is_ready(|cuda| unsafe { (cuda.cuStreamQuery)(self.handle()) })
    }

    /// Whether its work goes into a CUDA graph instead of running.
    pub fn is_capturing(&self) -> Result<bool> {
        let mut status = 0;
        // SAFETY: `self` keeps the stream alive, and the one pointer leads to a local.
        self.device.call("query a stream", |cuda| unsafe {
            (cuda.cuStreamIsCapturing)(self.handle(), &mut status)
        })?;
        Ok(status != ffi::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Makes `event`, which is of this device, stand for all that is queued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: the two borrows keep the stream and the event alive.
        self.device.call("record an event", |cuda| unsafe {
            (cuda.cuEventRecord)(event.handle.0, self.handle())
        })
    }

    /// Holds later work until what `event` now stands for is over.
    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: the two borrows keep both alive, and the wait does not need the event afterwards.
        self.device.call("wait for an event", |cuda| unsafe {
            (cuda.cuStreamWaitEvent)(self.handle(), event.handle.0, 0)
        })
    }

    /// Queues setting a flag, after a fence that makes all earlier work visible.
    ///
    /// # Safety
    /// `flag` is an atomic word that stays mapped for this device until the stream has passed here.
    pub unsafe fn write_value(&self, flag: Address, value: u32) -> Result<()> {
        let fenced = ffi::CU_STREAM_WRITE_VALUE_DEFAULT;
        // SAFETY: `self` keeps the stream alive, and the caller keeps the flag mapped.
        self.device.call("queue a signal", |cuda| unsafe {
            (cuda.cuStreamWriteValue32_v2)(self.handle(), flag, value, fenced)
        })
    }

    /// Holds later work until a flag has reached `value`, counting round. No kernel runs meanwhile.
    ///
    /// # Safety
    /// As for [`write_value`](Self::write_value).
    pub unsafe fn wait_for_value(&self, flag: Address, value: u32) -> Result<()> {
        // SAFETY: `self` keeps the stream alive, and the caller keeps the flag mapped.
        self.device.call("queue a wait", |cuda| unsafe {
            (cuda.cuStreamWaitValue32_v2)(self.handle(), flag, value, ffi::CU_STREAM_WAIT_VALUE_GEQ)
        })
    }

    /// Queues a copy, each side of which is in the host's memory or in any device's. If the host's
    /// is not pinned, this may wait for the stream.
    ///
    /// # Safety
    /// Both have `bytes` bytes until the stream has passed here, and they do not overlap.
    pub unsafe fn copy_anywhere(&self, into: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller keeps both ranges valid and apart.
        self.device().call("queue a copy", |cuda| unsafe {
            (cuda.cuMemcpyAsync)(into, from, bytes, self.handle())
        })
    }

    /// Queues setting `bytes` bytes to `value`.
    ///
    /// # Safety
    /// They are this device's, and stay allocated until the stream has passed here.
    pub unsafe fn fill(&self, into: Address, value: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller keeps the range valid.
        self.device().call("queue a fill", |cuda| unsafe {
            (cuda.cuMemsetD8Async)(into, value, bytes, self.handle())
        })
    }

    /// Zeroes `memory`, and waits for that.
    pub fn clear(&self, memory: &Memory) -> Result<()> {
        // SAFETY: the memory is borrowed until the stream has finished.
        unsafe { self.fill(memory.address(), 0, memory.bytes())? };
        self.synchronize()
    }

    /// Copies `bytes` into `memory` at `offset`, and waits for that.
    ///
    /// # Panics
    /// If they do not fit.
    pub fn upload(&self, bytes: &[u8], memory: &Memory, offset: usize) -> Result<()> {
        let into = within(memory, offset, bytes.len());
        // SAFETY: both are borrowed until the stream has finished, or has failed for good.
        self.device.call("copy to the GPU", |cuda| unsafe {
            (cuda.cuMemcpyHtoDAsync_v2)(into, bytes.as_ptr().cast(), bytes.len(), self.handle())
        })?;
        self.synchronize()
    }

    /// The reverse of [`upload`](Self::upload).
    pub fn download(&self, memory: &Memory, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let from = within(memory, offset, bytes.len());
        // SAFETY: `within` checked the range, and both stay borrowed until the stream has finished.
        self.device.call("copy from the GPU", |cuda| unsafe {
            (cuda.cuMemcpyDtoHAsync_v2)(bytes.as_mut_ptr().cast(), from, bytes.len(), self.handle())
        })?;
        self.synchronize()
    }
}

fn within(memory: &Memory, offset: usize, bytes: usize) -> Address {
    assert!(memory.bytes().checked_sub(offset).is_some_and(|room| bytes <= room));
    memory.address() + offset as Address
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.is_ours {
            // SAFETY: `new` made the stream for `self` alone, and the driver finishes its work.
            let _ =
                self.device.call("end", |cuda| unsafe { (cuda.cuStreamDestroy_v2)(self.handle()) });
        }
    }
}

/// A place in a stream. Until it is first recorded, it counts as reached.
pub struct Event {
    pub(super) device: Device,
    pub(super) handle: Handle,
}

impl Event {
    /// An event for `device`'s streams to record. Any device's may wait for it.
    pub fn new(device: Device) -> Result<Self> {
        Self::with_flags(device, ffi::CU_EVENT_DISABLE_TIMING)
    }

    pub(super) fn with_flags(device: Device, flags: c_uint) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: `call` makes a live context current, and the one pointer leads to a local.
        device.call("make an event", |cuda| unsafe { (cuda.cuEventCreate)(&mut handle, flags) })?;
        Ok(Self { device, handle: Handle(handle) })
    }

    /// Whether a wait for it would pass at once.
    pub fn is_reached(&self) -> Result<bool> {
        // SAFETY: `self` owns the event, and only `drop` destroys it.
        self.device.is_ready(|cuda| unsafe { (cuda.cuEventQuery)(self.handle.0) })
    }

    /// Waits until it is reached.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: `self` owns the event, and only `drop` destroys it.
        self.device
            .call("finish a stream", |cuda| unsafe { (cuda.cuEventSynchronize)(self.handle.0) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: `self` alone owns the event, and queued work does not need it.
        let _ = self.device.call("end", |cuda| unsafe { (cuda.cuEventDestroy_v2)(self.handle.0) });
    }
}
