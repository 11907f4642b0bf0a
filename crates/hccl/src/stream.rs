//! Running calls in the background.

use std::fmt;
use std::sync::Arc;

use crate::data::{Form, Operands};
use crate::engine::Queue;
use crate::error::Result;
use crate::{Buffer, Element};

/// A queue of calls that run in order, while the caller does other things.
///
/// Queueing never waits for a peer. Calls on one stream may share buffers, so one can read what
/// the one before it wrote, and they may belong to different communicators. Dropping a stream
/// waits for its calls.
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
#[derive(Default)]
pub struct Stream {
    pub(crate) queue: Arc<Queue>,
}

impl Stream {
    /// An empty stream.
    pub fn new() -> Self {
        Self::default()
    }

    /// The [`Data`](crate::Data) for a call on this stream that is in place or has one buffer.
    pub fn with<'a, T: Element>(&'a self, buffer: &'a Buffer<T>) -> Operands<'a> {
        Operands::new(T::DATA_TYPE, (buffer.memory(), buffer.memory()), Form::InPlace, Some(self))
    }

    /// The [`Data`](crate::Data) for a call on this stream that reads one buffer and writes another.
    pub fn with_pair<'a, T: Element>(
        &'a self,
        input: &'a Buffer<T>,
        output: &'a Buffer<T>,
    ) -> Operands<'a> {
        Operands::new(T::DATA_TYPE, (input.memory(), output.memory()), Form::Separate, Some(self))
    }

    /// Waits for all calls queued so far, and returns the first failure not yet reported. Calls
    /// behind a failed one still run, unless they belong to its communicator.
    #[inline]
    pub fn synchronize(&self) -> Result<()> {
        self.queue.wait_for_all();
        self.queue.take_failure()
    }

    /// Whether all calls have finished, so that [`synchronize`](Self::synchronize) would not wait.
    pub fn is_idle(&self) -> bool {
        self.queue.is_idle()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // A panicking rank should die and be named, not wait for its peers.
        if !std::thread::panicking() {
            self.queue.wait_for_all();
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").finish_non_exhaustive()
    }
}
