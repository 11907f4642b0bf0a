//! CUDA streams, as the data of a call.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use hcomm::cuda as driver;

use super::{Buffer, Device, call, from_driver};
use crate::call::Request;
use crate::data::{Form, Memory, Operands};
use crate::error::Result;
use crate::sync::Lock;
use crate::{Communicator, DataType, Element};

/// A CUDA stream, on which all of a call's kernels and waits are queued.
///
/// It keeps the communicators of its calls until it is synchronized or dropped.
pub struct Stream {
    /// Takes the backing wherever a host's stream can go. Nothing is ever queued on it.
    pub(crate) carrier: crate::Stream,
    backing: Arc<Backing>,
}

pub(crate) struct Backing {
    stream: driver::Stream,
    /// Those whose calls it has had since it was last synchronized.
    users: Lock<Vec<Communicator>>,
}

impl Backing {
    #[cold]
    pub fn enqueue(&self, communicator: &Communicator, requests: &[Request<'_>]) -> Result<()> {
        communicator.check_maker()?;
        call::enqueue(communicator, &self.stream, requests)?;
        let mut users = self.users.lock();
        if !users.iter().any(|user| user.is_same_rank(communicator)) {
            users.push(communicator.clone());
        }
        Ok(())
    }
}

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
    /// value.
    pub unsafe fn from_raw(device: Device, stream: *mut c_void) -> Self {
        // SAFETY: the caller's.
        Self::of(unsafe { driver::Stream::borrow(device.0, stream) })
    }

    fn of(stream: driver::Stream) -> Self {
        let (mut carrier, users) = (crate::Stream::new(), Lock::default());
        let backing = carrier.gpu.insert(Arc::new(Backing { stream, users })).clone();
        Self { carrier, backing }
    }

    /// Its `CUstream`, for launching kernels.
    pub fn as_raw(&self) -> *mut c_void {
        self.driven().handle()
    }

    /// The [`Data`](crate::Data) for a call on this stream that is in place or has one buffer.
    pub fn with<'a, T: Element>(&'a self, buffer: &'a Buffer<T>) -> Operands<'a> {
        let both = memory(buffer.address(), buffer.len());
        Operands::new(T::DATA_TYPE, (both, both), Form::InPlace, Some(&self.carrier))
    }

    /// The [`Data`](crate::Data) for a call on this stream that reads one buffer and writes another.
    pub fn with_pair<'a, T: Element>(
        &'a self,
        input: &'a Buffer<T>,
        output: &'a Buffer<T>,
    ) -> Operands<'a> {
        let pair = (memory(input.address(), input.len()), memory(output.address(), output.len()));
        Operands::new(T::DATA_TYPE, pair, Form::Separate, Some(&self.carrier))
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
        Operands::new(data_type, pair, Form::Raw { count }, Some(&self.carrier))
    }

    /// Waits for all that is queued. Fails if a call that was queued since the last time may have
    /// been cut short, which a failure of its communicator does so as to free the stream.
    pub fn synchronize(&self) -> Result<()> {
        self.carrier.queue.check_maker()?;
        let users = std::mem::take(&mut *self.backing.users.lock());
        let finished = self.driven().synchronize().map_err(from_driver);
        let outcomes = users.iter().map(|user| {
            let outcome = user.team().and_then(|team| team.conclude(&finished));
            outcome.map_err(|error| error.met_by(user.rank(), "synchronizing a GPU's stream"))
        });
        outcomes.fold(Ok(()), Result::and).and(finished)
    }

    pub(super) fn driven(&self) -> &driver::Stream {
        &self.backing.stream
    }
}

/// The checks of a call only compare addresses, so they serve a device's too.
fn memory(address: u64, len: usize) -> Memory<'static> {
    Memory { start: std::ptr::without_provenance_mut(address as usize), len, storage: None }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream on GPU {}", self.driven().device().index())
    }
}
