//! Running calls in the background.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::data::{Operands, Target};
use crate::base::{Access, Buffer, Element, Error, Result, Ticket, Use};
use crate::call::{Form, check_bounds};
use crate::graph::StreamState;
use crate::sched::{Bytes, Callbacks, Write};

/// A queue of calls that run in order, while the caller does other things.
///
/// Queueing never waits for a peer. The calls may belong to different communicators. They may
/// share buffers, so one can read what an earlier one wrote; if that is on another stream, it waits
/// for it. Dropping a stream waits for its calls.
///
/// ```
/// use hccl::{Buffer, Communicator, Reduction, Stream};
///
/// let world = Communicator::from_env()?;
/// let stream = Stream::new();
/// let gradients = Buffer::from_slice(&vec![1.0_f32; 256 * world.size()])?;
/// let shard = Buffer::zeroed(256)?;
/// world.reduce_scatter(stream.with_pair(&gradients, &shard), Reduction::Sum)?;
/// world.all_gather(stream.with_pair(&shard, &gradients))?;
/// // ... compute something else ...
/// stream.synchronize()?;
/// assert_eq!(gradients.read()?[0], world.size() as f32);
/// # Ok::<(), hccl::Error>(())
/// ```
#[derive(Default, derive_more::Debug)]
#[debug("Stream {{ .. }}")]
pub struct Stream {
    pub(crate) state: Arc<StreamState>,
    callbacks: Callbacks,
}

impl Stream {
    /// An empty stream.
    pub fn new() -> Self {
        Self::default()
    }

    /// The [`Data`](crate::Data) for a call on this stream that is in place or has one buffer.
    pub fn with<'a, T: Element>(&'a self, buffer: &'a Buffer<T>) -> Operands<'a> {
        Operands::new(
            T::DATA_TYPE,
            (buffer.memory(), buffer.memory()),
            Form::InPlace,
            Some(self.target()),
        )
    }

    /// The [`Data`](crate::Data) for a call on this stream that reads one buffer and writes another.
    pub fn with_pair<'a, T: Element>(
        &'a self,
        input: &'a Buffer<T>,
        output: &'a Buffer<T>,
    ) -> Operands<'a> {
        Operands::new(
            T::DATA_TYPE,
            (input.memory(), output.memory()),
            Form::Separate,
            Some(self.target()),
        )
    }

    /// Waits for all calls queued so far, and returns the first failure since the last time. Calls
    /// behind a failed one still run, unless they belong to its communicator.
    #[inline(always)]
    pub fn synchronize(&self) -> Result<()> {
        self.state.check_synchronize()?;
        let excused = self.state.queue.done.excused();
        self.state.queue.wait_for_all();
        #[cfg(feature = "cuda")]
        if let Some(gpu) = self.state.gpu.get() {
            return self.state.queue.take_failure(excused).and(gpu.synchronize());
        }
        self.state.queue.take_failure(excused)
    }

    /// As [`synchronize`](Self::synchronize), but returns `false` if `timeout` runs out first. The
    /// calls then go on.
    pub fn synchronize_within(&self, timeout: Duration) -> Result<bool> {
        self.state.check_synchronize()?;
        let excused = self.state.queue.done.excused();
        let deadline = Instant::now().checked_add(timeout);
        match self.state.queue.wait_until(Ticket::MAX, deadline) {
            #[cfg(feature = "cuda")]
            true if self.state.gpu.get().is_some_and(|gpu| !gpu.ends_by(deadline)) => Ok(false),
            #[cfg(feature = "cuda")]
            true if self.state.gpu.get().is_some() => self.synchronize().map(|()| true),
            true => self.state.queue.take_failure(excused).map(|()| true),
            false => Ok(false),
        }
    }

    /// Whether all calls have finished, so that [`synchronize`](Self::synchronize) would not wait.
    pub fn is_idle(&self) -> bool {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = self.state.gpu.get() {
            return gpu.is_idle();
        }
        self.state.queue.check_maker().is_err()
            || self.state.queue.query(self.state.queue.end().ticket)
    }

    /// Ends all that is queued, at once. That fails the communicators of unfinished calls. A
    /// [callback](Self::call) that has started runs on, but no longer holds up the stream.
    pub fn cancel(&self) {
        if self.state.queue.check_maker().is_ok() {
            self.state.queue.cancel();
        }
    }

    /// Queues a copy between buffers of one length that do not overlap.
    pub fn copy<T: Element>(&self, from: &Buffer<T>, into: &Buffer<T>) -> Result<()> {
        if from.len() != into.len() {
            let (given, room) = (from.len(), into.len());
            return Err(Error::invalid(format!(
                "the source has {given} elements, but the target {room}"
            )));
        }
        let (from, into, bytes) = (from.memory(), into.memory(), from.len() * size_of::<T>());
        let uses = [from.storage.zip(Some(Access::Read)), into.storage.zip(Some(Access::Write))];
        let uses: Vec<_> = uses.into_iter().flatten().collect();
        self.write(into.start, Bytes::From(from.start), bytes, &uses)
    }

    /// Queues a copy of bytes that Rust does not own. They must not overlap.
    ///
    /// # Safety
    /// As for [`Operands::raw`].
    pub unsafe fn copy_raw(&self, from: *const u8, into: *mut u8, bytes: usize) -> Result<()> {
        self.write(into, Bytes::From(from), bytes, &[])
    }

    /// Queues filling bytes that Rust does not own with `value`.
    ///
    /// # Safety
    /// As for [`Operands::raw`].
    pub unsafe fn fill_raw(&self, into: *mut u8, value: u8, bytes: usize) -> Result<()> {
        self.write(into, Bytes::Repeated(value), bytes, &[])
    }

    fn write(&self, into: *mut u8, bytes: Bytes, len: usize, uses: &[Use<'_>]) -> Result<()> {
        if let Bytes::From(from) = bytes {
            check_bounds("source", from, len)?;
        }
        check_bounds("target", into, len)?;
        hcomm::note_use(into, len);
        match bytes {
            Bytes::From(from) if from == into.cast_const() => Ok(()),
            Bytes::From(from) if from.addr().abs_diff(into.addr()) < len => Err(Error::invalid(
                "the source and the target overlap; copy through a third buffer",
            )),
            _ => self.state.enqueue_write(Write { into, bytes, left: len }, uses),
        }
    }

    /// Queues `function`, which runs on another thread and holds up the stream until it returns.
    /// So it must not wait for this stream or for a buffer that a later call uses, nor drop the
    /// last handle of a later call's communicator.
    pub fn call(&self, function: impl FnOnce() + Send + 'static) -> Result<()> {
        self.state.queue.check_maker()?;
        self.state.refuse_in_capture("a callback")?;
        #[cfg(feature = "cuda")]
        self.state.gpu.get().map_or(Ok(()), |gpu| gpu.push_wait_for_gpu())?;
        self.callbacks.push(&self.state.queue, Box::new(function))
    }

    #[inline(always)]
    pub(crate) fn target(&self) -> Target<'_> {
        Target::Host(&self.state)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let callbacks = std::mem::take(&mut self.callbacks);
        match self.state.queue.check_maker() {
            Ok(()) => callbacks.close(&self.state.queue),
            Err(_) => std::mem::forget((self.state.clone(), callbacks)),
        }
    }
}
