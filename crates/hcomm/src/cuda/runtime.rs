//! What a program's runtime needs of the driver, and collectives do not: copies between any two
//! addresses, queries, timing, and the facts of a device.

use std::ffi::{CStr, CString, c_int, c_uint};
use std::ptr::null_mut;

use super::ffi::{self, CUresult, Driver, Handle};
use super::{Address, Device, Event, Result, Stream};

/// `CUDA_MEMCPY2D`
#[repr(C)]
pub struct RowCopy {
    from: Rows,
    into: Rows,
    width: usize,
    height: usize,
}

#[derive(Default)]
#[repr(C)]
struct Rows {
    x_and_y: [usize; 2],
    memory_type: c_uint,
    host: usize,
    start: Address,
    array: usize,
    pitch: usize,
}

impl Device {
    /// Its model.
    pub fn name(self) -> Result<CString> {
        let (mut device, mut name) = (0, [0_u8; 256]);
        // SAFETY: both calls write only to locals, and the second no more than it is told.
        self.call("name the GPU", |cuda| unsafe {
            match (cuda.cuDeviceGet)(&mut device, self.index() as c_int) {
                ffi::CUDA_SUCCESS => (cuda.cuDeviceGetName)(name.as_mut_ptr().cast(), 255, device),
                result => result,
            }
        })?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().into())
    }

    /// In bytes.
    pub fn free_and_total_memory(self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both pointers lead to locals.
        self.call("measure the GPU's memory", |cuda| unsafe {
            (cuda.cuMemGetInfo_v2)(&mut free, &mut total)
        })?;
        Ok((free, total))
    }

    /// The bytes from `address` to the end of its allocation, if the driver has made that.
    pub fn room_at(self, address: Address) -> Result<Option<usize>> {
        let (mut start, mut bytes) = (0, 0);
        self.call("look up an address", |cuda| {
            // SAFETY: the address is only looked up, and both pointers lead to locals.
            match unsafe { (cuda.cuMemGetAddressRange_v2)(&mut start, &mut bytes, address) } {
                ffi::CUDA_ERROR_NOT_FOUND | ffi::CUDA_ERROR_INVALID_VALUE => ffi::CUDA_SUCCESS,
                result => result,
            }
        })?;
        Ok(bytes.checked_sub(address.wrapping_sub(start) as usize).filter(|&room| room > 0))
    }

    fn is_ready(self, query: impl FnOnce(&Driver) -> CUresult) -> Result<bool> {
        let mut is_ready = true;
        self.call("query a stream", |cuda| match query(cuda) {
            ffi::CUDA_ERROR_NOT_READY => {
                is_ready = false;
                ffi::CUDA_SUCCESS
            }
            result => result,
        })?;
        Ok(is_ready)
    }
}

impl Stream {
    /// Whether all that was queued is over.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: `self` keeps the stream alive.
        self.device().is_ready(|cuda| unsafe { (cuda.cuStreamQuery)(self.handle()) })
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

    /// As [`copy_anywhere`](Self::copy_anywhere), for `height` rows of `width` bytes. Each side is
    /// a start and a pitch.
    ///
    /// # Safety
    /// The same, for every row.
    pub unsafe fn copy_rows(
        &self,
        into: (Address, usize),
        from: (Address, usize),
        (width, height): (usize, usize),
    ) -> Result<()> {
        let memory_type = ffi::CU_MEMORYTYPE_UNIFIED;
        let rows = |(start, pitch)| Rows { memory_type, start, pitch, ..Rows::default() };
        let copy = RowCopy { from: rows(from), into: rows(into), width, height };
        // SAFETY: the caller keeps the rows valid, and the driver reads `copy` before it returns.
        self.device().call("queue a copy of rows", |cuda| unsafe {
            (cuda.cuMemcpy2DAsync_v2)(&copy, self.handle())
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
}

impl Event {
    /// As [`new`](Self::new), for one that also notes when it is reached.
    pub fn timed(device: Device) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: `call` makes a live context current, and the one pointer leads to a local.
        device.call("make an event", |cuda| unsafe {
            (cuda.cuEventCreate)(&mut handle, ffi::CU_EVENT_DEFAULT)
        })?;
        Ok(Self { device, handle: Handle(handle) })
    }

    /// Whether a wait for it would pass at once.
    pub fn is_reached(&self) -> Result<bool> {
        // SAFETY: `self` owns the event, and only `drop` destroys it.
        self.device.is_ready(|cuda| unsafe { (cuda.cuEventQuery)(self.handle.0) })
    }

    /// Negative if this one came first. Both are [timed](Self::timed) and have been reached.
    pub fn milliseconds_since(&self, earlier: &Self) -> Result<f32> {
        let mut milliseconds = 0.0;
        // SAFETY: the borrows keep both events alive, and the one pointer leads to a local.
        self.device.call("time two events, which must be of one GPU", |cuda| unsafe {
            (cuda.cuEventElapsedTime)(&mut milliseconds, earlier.handle.0, self.handle.0)
        })?;
        Ok(milliseconds)
    }
}

/// Host memory that every device can copy to and from without waiting.
pub struct PinnedMemory {
    device: Device,
    start: Handle,
}

impl PinnedMemory {
    /// Allocates `bytes` bytes, with any contents.
    pub fn new(device: Device, bytes: usize) -> Result<Self> {
        let mut start = null_mut();
        // SAFETY: its one pointer leads to a local.
        device.call("allocate pinned memory", |cuda| unsafe {
            (cuda.cuMemHostAlloc)(&mut start, bytes.max(1), ffi::CU_MEMHOSTALLOC_PORTABLE)
        })?;
        Ok(Self { device, start: Handle(start) })
    }

    /// Its first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.0.cast()
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: the allocation is this value's. `Stream`'s unsafe methods have callers keep it
        // until work ends.
        let _ = self.device.call("free", |cuda| unsafe { (cuda.cuMemFreeHost)(self.start.0) });
    }
}
