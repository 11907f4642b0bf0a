//! Waiting for one call of a stream, rather than for all of them.

use std::time::{Duration, Instant};

use crate::base::{Point, Result};
use crate::sched::Queue;

/// All that a stream held when [`pending`](super::StreamExt::pending) was called. Unlike an [`Event`](crate::Event),
/// it adds nothing to the stream, so it is cheap enough to take after every call.
///
/// ```
/// # let world = hccl::Communicator::from_env()?;
/// use hccl::internal::StreamExt;
///
/// let stream = hccl::Stream::new();
/// world.barrier_on(&stream)?;
/// let barrier = stream.pending();
/// while !barrier.wait_within(std::time::Duration::from_secs(1))? {
///     println!("still waiting");
/// }
/// # Ok::<(), hccl::Error>(())
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("Pending {{ is_finished: {} }}", self.is_finished())]
pub struct Pending(pub(super) Point<Queue>);

impl Pending {
    /// Whether it is over, with or without a failure. This only looks.
    pub fn is_finished(&self) -> bool {
        self.0.has_finished()
    }

    /// Waits for at most `timeout`, and tells whether it is over. Fails if any of it has failed,
    /// unless [`synchronize`](crate::Stream::synchronize) has reported that.
    pub fn wait_within(&self, timeout: Duration) -> Result<bool> {
        let Point { queue, ticket } = &self.0;
        queue.check_maker()?;
        if !self.is_finished() && !queue.wait_until(*ticket, Instant::now().checked_add(timeout)) {
            return Ok(false);
        }
        self.0.result().map(|()| true)
    }

    /// Runs `notice` when it is over, before anyone else can see that, or now if it is. This is no
    /// wait, and does not [start](super::StreamExt::start) the stream.
    ///
    /// `notice` runs on any thread and under the library's locks, so it may only pass the news on.
    pub fn notify(&self, notice: impl FnOnce() + Send + 'static) -> Result<()> {
        let Point { queue, ticket } = &self.0;
        queue.check_maker().map(|()| queue.notify(*ticket, notice))
    }
}
