//! GPUs, and calls to the driver on their behalf.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};

use super::ffi::{self, CUdevice, CUresult, Driver, Handle};
use super::kernels::Kernels;
use super::{Address, Error, Result};
use crate::sys::fork::{Maker, PerProcess};
use crate::sys::lock;

/// A GPU's primary context, which CUDA's runtime uses too. It stays open for the process's life.
#[derive(Clone, Copy)]
pub struct Device(&'static Opened);

/// The same in every process, however it numbers its GPUs. Each part of a divided GPU has its own.
pub type Uuid = [u8; 16];

struct Opened {
    index: usize,
    context: Context,
    kernels: Kernels,
}

pub(super) struct Context {
    driver: &'static Driver,
    device: CUdevice,
    handle: Handle,
    maker: Maker,
    fault: OnceLock<Error>,
}

impl Context {
    fn primary(index: usize) -> Result<Self> {
        let (driver, count) = (Driver::get()?, Device::count()?);
        if index >= count {
            return Err(Error::NoSuchDevice { index, count });
        }
        let (mut device, mut handle) = (0, null_mut());
        // SAFETY: the driver checks the index, and both pointers lead to locals of the right types.
        unsafe {
            driver.check("find the GPU", (driver.cuDeviceGet)(&mut device, index as c_int))?;
            driver.check("open the GPU", (driver.cuDevicePrimaryCtxRetain)(&mut handle, device))?;
        }
        Ok(Self {
            driver,
            device,
            handle: Handle(handle),
            maker: Maker::default(),
            fault: OnceLock::new(),
        })
    }

    /// Makes a call with this context current, and leaves the thread's own as it was.
    pub fn call(&self, action: &'static str, call: impl FnOnce(&Driver) -> CUresult) -> Result<()> {
        let Self { driver, handle, maker, .. } = *self;
        if !maker.is_this_process() {
            return Err(Error::Forked);
        }
        // SAFETY: `primary` retained the context, and nothing releases it.
        self.check(action, unsafe { (driver.cuCtxPushCurrent_v2)(handle.0) })?;
        let result = call(driver);
        // SAFETY: the push above succeeded on this thread, and the one pointer leads to a temporary.
        unsafe { (driver.cuCtxPopCurrent_v2)(&mut null_mut()) };
        self.check(action, result)
    }

    fn check(&self, action: &'static str, result: CUresult) -> Result<()> {
        self.driver.check(action, result).inspect_err(|error| {
            if let Error::Faulted { .. } = error {
                self.fault.get_or_init(|| error.clone());
            }
        })
    }
}

impl Device {
    /// How many GPUs this process can see.
    pub fn count() -> Result<usize> {
        let (driver, mut count) = (Driver::get()?, 0);
        // SAFETY: `Driver::get` has started the driver, and the one pointer leads to a local `int`.
        driver.check("count the GPUs", unsafe { (driver.cuDeviceGetCount)(&mut count) })?;
        Ok(count as usize)
    }

    /// Opens a GPU, and loads every kernel now: loading one later could wait for a stream that is
    /// waiting for a peer.
    pub fn open(index: usize) -> Result<Self> {
        static OPENED: PerProcess<Mutex<Vec<Device>>> = PerProcess::new(Mutex::default);
        let mut opened = lock(&OPENED);
        if let Some(&device) = opened.iter().find(|device| device.index() == index) {
            return Ok(device);
        }
        let context = Context::primary(index)?;
        let kernels = Kernels::load(&context)?;
        let device = Self(Box::leak(Box::new(Opened { index, context, kernels })));
        opened.push(device);
        Ok(device)
    }

    /// Its number among the visible GPUs.
    pub fn index(self) -> usize {
        self.0.index
    }

    /// What tells it from all other GPUs.
    pub fn uuid(self) -> Result<Uuid> {
        let (device, mut uuid) = (self.handle(), Uuid::default());
        // SAFETY: it writes only to a local of the right type.
        self.call("identify the GPU", |cuda| unsafe {
            (cuda.cuDeviceGetUuid_v2)(&mut uuid, device)
        })?;
        Ok(uuid)
    }

    /// The first [`Faulted`](Error::Faulted) that any thread has got from it. This does not call the
    /// driver, and so cannot block.
    pub fn fault(self) -> Option<&'static Error> {
        self.0.context.fault.get()
    }

    /// Waits for all of its streams.
    pub fn synchronize(self) -> Result<()> {
        // SAFETY: it takes no arguments, and `call` makes a live context current.
        self.call("wait for the GPU", |cuda| unsafe { (cuda.cuCtxSynchronize)() })
    }

    /// Lets its kernels use `other`'s memory.
    pub fn reach(self, other: Self) -> Result<()> {
        if self == other {
            return Ok(());
        }
        self.call("reach another GPU's memory, which needs peer access", |cuda| {
            // SAFETY: `Context::primary` retained the other context, and nothing releases it.
            match unsafe { (cuda.cuCtxEnablePeerAccess)(other.0.context.handle.0, 0) } {
                ffi::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => ffi::CUDA_SUCCESS,
                result => result,
            }
        })
    }

    /// Whether `address` lies in memory that was allocated for this device.
    pub fn owns(self, address: Address) -> Result<bool> {
        let (mut owner, wanted): (c_int, _) = (-1, ffi::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
        self.call("look up an address", |cuda| {
            // SAFETY: this attribute is an `int`, and the address is only looked up.
            match unsafe { (cuda.cuPointerGetAttribute)((&raw mut owner).cast(), wanted, address) }
            {
                ffi::CUDA_ERROR_INVALID_VALUE => ffi::CUDA_SUCCESS,
                result => result,
            }
        })?;
        Ok(owner == self.index() as c_int)
    }

    pub(super) fn call(
        self,
        action: &'static str,
        call: impl FnOnce(&Driver) -> CUresult,
    ) -> Result<()> {
        self.0.context.call(action, call)
    }

    pub(super) fn is_ready(self, query: impl FnOnce(&Driver) -> CUresult) -> Result<bool> {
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

    pub(super) fn handle(self) -> CUdevice {
        self.0.context.device
    }

    pub(super) fn kernels(self) -> &'static Kernels {
        &self.0.kernels
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}
