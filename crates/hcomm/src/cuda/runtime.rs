//! What a program's runtime needs of the driver, and collectives do not: copies of rows, timing, and
//! the facts of a device.

use std::ffi::{CStr, CString, c_uint};

use super::ffi;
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
        let (device, mut name) = (self.handle(), [0_u8; 256]);
        // SAFETY: it writes only to a local, and no more than it is told.
        self.call("name the GPU", |cuda| unsafe {
            (cuda.cuDeviceGetName)(name.as_mut_ptr().cast(), 255, device)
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
}

impl Stream {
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
}

impl Event {
    /// As [`new`](Self::new), for one that also notes when it is reached.
    pub fn timed(device: Device) -> Result<Self> {
        Self::with_flags(device, ffi::CU_EVENT_DEFAULT)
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
