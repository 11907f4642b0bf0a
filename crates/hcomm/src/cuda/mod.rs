//! NVIDIA GPUs, through their driver alone, which is opened on first use.
//!
//! None of this has run on a GPU yet: the tests use a simulated driver.

mod device;
mod ffi;
mod kernels;
mod memory;
mod runtime;
mod stream;

pub use device::{Device, Uuid};
pub use kernels::{Fold, MAX_INPUTS};
pub use memory::{Imported, IpcHandle, Memory, PinnedMemory, Registered};
pub use stream::{Event, Stream};

/// A place in the address space that a process's devices share. The host cannot follow it.
pub type Address = u64;

/// A failure of the driver. Callers add the rank and the call.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// There is no driver, or it finds no GPU.
    #[error("no GPU is available: {0}; check `nvidia-smi`")]
    Unavailable(String),
    /// There is a driver, but it does not load or start.
    #[error(
        "NVIDIA's driver is installed, but cannot be used: {0}; check `nvidia-smi`, \
         LD_LIBRARY_PATH, and that the driver is for CUDA 12 or later"
    )]
    Unusable(String),
    /// The number is not a visible device's.
    #[error("there is no GPU {index} among {count}; choose another, or check CUDA_VISIBLE_DEVICES")]
    NoSuchDevice {
        /// What was asked for.
        index: usize,
        /// How many are visible.
        count: usize,
    },
    /// The device's memory has run out.
    #[error("cannot {0}: the GPU is out of memory; free some, or ask for less")]
    OutOfMemory(&'static str),
    /// The device was opened by this process's parent.
    #[error(
        "CUDA does not survive a fork; start the process with `exec`, or fork before using a GPU"
    )]
    Forked,
    /// The device has ended all of this process's work, for good.
    #[error("cannot {action}: the GPU has failed with {answer}; restart the process")]
    Faulted {
        /// What was being done when that was found.
        action: &'static str,
        /// The name of the driver's error.
        answer: String,
    },
    /// Any other answer of the driver.
    #[error("cannot {action}: the driver says {answer}")]
    Refused {
        /// What was being done.
        action: &'static str,
        /// The name of its error.
        answer: String,
    },
}

/// The result of a call to the driver.
pub type Result<T> = std::result::Result<T, Error>;
