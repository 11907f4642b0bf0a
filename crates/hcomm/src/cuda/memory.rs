//! Memory that a device can reach: its own, another process's, and the host's.

use std::ops::Range;
use std::ptr::null_mut;

use super::ffi::{self, Handle, Opaque};
use super::{Address, Device, Result};

/// What another process needs to map a [`Memory`].
pub type IpcHandle = [u8; size_of::<Opaque>()];

/// An allocation on a device. Dropping it waits for all of the device's streams.
pub struct Memory {
    device: Device,
    address: Address,
    bytes: usize,
}

impl Memory {
    /// Allocates `bytes` bytes, with any contents.
    pub fn new(device: Device, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: its one pointer leads to a local. The driver would refuse a length of zero.
        device.call("allocate device memory", |cuda| unsafe {
            (cuda.cuMemAlloc_v2)(&mut address, bytes.max(1))
        })?;
        Ok(Self { device, address, bytes })
    }

    /// Where it lies.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Its first byte.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Its length.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Device {
    /// Lets other processes map the allocation around `address`, and gives its addresses. It must not
    /// be freed while any of them does.
    pub fn export(self, address: Address) -> Result<(IpcHandle, Range<Address>)> {
        let (mut handle, mut start, mut bytes) = (Opaque([0; _]), 0, 0);
        // SAFETY: the address is only looked up, and both calls write only to locals.
        self.call("share device memory", |cuda| unsafe {
            match (cuda.cuMemGetAddressRange_v2)(&mut start, &mut bytes, address) {
                ffi::CUDA_SUCCESS => (cuda.cuIpcGetMemHandle)(&mut handle, start),
                result => result,
            }
        })?;
        Ok((handle.0, start..start + bytes as Address))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // Freeing usually waits too, but does not promise it.
        let _ = self.device.synchronize();
        // SAFETY: the allocation is this value's, and no queued work is left to use it.
        let _ = self.device.call("free", |cuda| unsafe { (cuda.cuMemFree_v2)(self.address) });
    }
}

/// Another process's [`Memory`], on this device or on one that it has peer access to.
pub struct Imported {
    device: Device,
    address: Address,
}

impl Imported {
    /// Maps it for `device`'s kernels.
    pub fn new(device: Device, handle: IpcHandle) -> Result<Self> {
        let (mut address, flags) = (0, ffi::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
        device.call(
            "map another process's device memory, which needs CUDA IPC and peer access",
            |cuda| {
                // SAFETY: the driver checks the handle, and writes only to a local.
                unsafe { (cuda.cuIpcOpenMemHandle_v2)(&mut address, Opaque(handle), flags) }
            },
        )?;
        Ok(Self { device, address })
    }

    /// Its first byte.
    pub fn address(&self) -> Address {
        self.address
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's. `Stream`'s unsafe methods have callers keep it until work ends.
        let _ =
            self.device.call("unmap", |cuda| unsafe { (cuda.cuIpcCloseMemHandle)(self.address) });
    }
}

/// Host memory that is pinned, and mapped for a device.
pub struct Registered {
    device: Device,
    start: Handle,
    address: Address,
}

impl Registered {
    /// Registers `bytes` bytes from `start`.
    ///
    /// # Safety
    /// They stay mapped and writable until this is dropped.
    pub unsafe fn new(device: Device, start: *mut u8, bytes: usize) -> Result<Self> {
        const ACTION: &str = "map host memory for the GPU";
        // SAFETY: the caller keeps the bytes mapped and writable until `drop` has unregistered
        // them.
        device.call(ACTION, |cuda| unsafe {
            (cuda.cuMemHostRegister_v2)(start.cast(), bytes, ffi::CU_MEMHOSTREGISTER_DEVICEMAP)
        })?;
        let mut registered = Self { device, start: Handle(start.cast()), address: 0 };
        // SAFETY: it has just been registered, and the call writes only to the field.
        device.call(ACTION, |cuda| unsafe {
            (cuda.cuMemHostGetDevicePointer_v2)(&mut registered.address, start.cast(), 0)
        })?;
        Ok(registered)
    }

    /// Where the device sees the host's `place`, which lies in this memory.
    pub fn address_of<T>(&self, place: &T) -> Address {
        self.address + (std::ptr::from_ref(place).addr() - self.start.0.addr()) as Address
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        // SAFETY: it is still mapped. `Stream`'s unsafe methods have callers keep it until work ends.
        let _ =
            self.device.call("unpin", |cuda| unsafe { (cuda.cuMemHostUnregister)(self.start.0) });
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
