//! Calls on the memory and streams of NVIDIA GPUs.
//!
//! **This has never run on a GPU,** only on a simulated driver, and its interface may change.
//!
//! Once a communicator has a device [attached](crate::Communicator::attach), its operations take
//! [`stream.with(&buffer)`](Stream::with) as their data:
//!
//! ```no_run
//! use hccl::cuda::{Buffer, Device, Stream};
//! use hccl::{Communicator, Reduction};
//!
//! let world = Communicator::from_env()?;
//! let device = Device::open(world.rank() % Device::count()?)?;
//! world.attach(device)?;
//! let stream = Stream::new(device)?;
//! let gradients = Buffer::from_slice(&stream, &[1.0_f32; 1024])?;
//! world.all_reduce(stream.with(&gradients), Reduction::Sum)?;
//! assert_eq!(gradients.to_vec(&stream)?[0], world.size() as f32);
//! # Ok::<(), hccl::Error>(())
//! ```
//!
//! Such a call waits on the host until its peers have made theirs, or in a [`group`](crate::group)
//! the group's end does. That is because streams share in-order hardware queues: work that is queued
//! after a wait may be stuck behind it. So no rank queues a wait until the peer has queued the signal
//! that ends it.
//!
//! A call waits for the GPU if its data goes through the host, as it does between servers. It may
//! also do so when it has to allocate or map device memory.

mod attach;
mod buffer;
mod stream;

pub use buffer::Buffer;
pub use stream::Stream;

use crate::base::Result;
use crate::exec::cuda::from_driver;

/// A GPU. The library shares its primary context with CUDA's runtime.
#[derive(Clone, Copy, PartialEq, derive_more::Debug)]
#[debug("GPU {}", self.index())]
pub struct Device(hcomm::cuda::Device);

impl Device {
    /// How many GPUs this process can see. Without a driver or a GPU, the error is
    /// [`Unsupported`](crate::ErrorKind::Unsupported). For a driver that is installed but does not
    /// work, it is [`System`](crate::ErrorKind::System).
    pub fn count() -> Result<usize> {
        hcomm::cuda::Device::count().map_err(from_driver)
    }

    /// Opens one of them, and loads the library's kernels into it.
    pub fn open(index: usize) -> Result<Self> {
        hcomm::cuda::Device::open(index).map(Self).map_err(from_driver)
    }

    /// Its number among the visible GPUs.
    pub fn index(self) -> usize {
        self.0.index()
    }
}
