//! Waiting for one call of a stream, rather than for all of them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{QueuedTask, Stream, Ticket};
use crate::error::Result;
use crate::sync::Lock;

/// All that a stream held when [`Stream::pending`] was called. Unlike an [`Event`](super::Event),
/// it adds nothing to the stream, so it is cheap enough to take after every call.
///
/// ```
/// # let world = hccl::Communicator::from_env()?;
/// let stream = hccl::Stream::new();
/// world.barrier_on(&stream)?;
/// let barrier = stream.pending();
/// while !barrier.wait_within(std::time::Duration::from_secs(1))? {
///     println!("still waiting");
/// }
/// # Ok::<(), hccl::Error>(())
/// ```
#[derive(Clone)]
pub struct Pending(QueuedTask);

impl Stream {
    /// A handle to all that is queued so far.
    #[doc(hidden)]
    pub fn pending(&self) -> Pending {
        Pending(self.queue.end())
    }

    /// Has what is queued go on in the background now. Otherwise a small call does so only once a
    /// peer is waiting for it.
    #[doc(hidden)]
    pub fn start(&self) {
        self.queue.leave_to_background();
    }

    /// Replaces the [timeout](crate::Config::timeout) of the calls that are queued from now on.
    /// With `None`, each has its communicator's again.
    #[doc(hidden)]
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.queue.set_timeout(timeout);
    }
}

impl Pending {
    /// Whether it is over, with or without a failure. This only looks.
    pub fn is_finished(&self) -> bool {
        self.0.queue.has_finished(self.0.ticket)
    }

    /// Waits for at most `timeout`, and tells whether it is over. Fails if any of it has failed,
    /// unless [`Stream::synchronize`] has reported that.
    pub fn wait_within(&self, timeout: Duration) -> Result<bool> {
        let QueuedTask { queue, ticket } = &self.0;
        queue.check_maker()?;
        if !self.is_finished() && !queue.wait_until(*ticket, Instant::now().checked_add(timeout)) {
            return Ok(false);
        }
        queue.failure_by(*ticket).map_or(Ok(true), Err)
    }

    /// Runs `notice` when it is over, before anyone else can see that, or now if it is. This is no
    /// wait, and does not [start](Stream::start) the stream.
    ///
    /// `notice` runs on any thread and under the library's locks, so it may only pass the news on.
    pub fn notify(&self, notice: impl FnOnce() + Send + 'static) -> Result<()> {
        let QueuedTask { queue, ticket } = &self.0;
        queue.check_maker().map(|()| queue.notify(*ticket, notice))
    }
}

type Notice = Box<dyn FnOnce() + Send>;

/// What a queue runs as its tasks end. It is used only under the lock of the queue's tasks.
#[derive(Default)]
pub(super) struct Notices {
    has_any: AtomicBool,
    by_ticket: Lock<BTreeMap<Ticket, Vec<Notice>>>,
}

impl Notices {
    pub fn add(&self, ticket: Ticket, notice: impl FnOnce() + Send + 'static) {
        self.by_ticket.lock().entry(ticket).or_default().push(Box::new(notice));
        self.has_any.store(true, Relaxed);
    }

    #[inline(always)]
    pub fn give(&self, ticket: Ticket) {
        if self.has_any.load(Relaxed) {
            self.run(ticket);
        }
    }

    #[cold]
    fn run(&self, ticket: Ticket) {
        let mut by_ticket = self.by_ticket.lock();
        by_ticket.remove(&ticket).into_iter().flatten().for_each(|notice| notice());
        self.has_any.store(!by_ticket.is_empty(), Relaxed);
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("is_finished", &self.is_finished()).finish()
    }
}
