//! What the C, Python and TensorFlow interfaces and the `hccl` program need beyond the public
//! interface. It may change in any release.

mod dispatcher;
#[cfg(feature = "cuda")]
pub mod gpu;
mod pending;
mod window;

use std::sync::Arc;
use std::time::Duration;

use hccl_plan::Collective;

pub use dispatcher::Dispatcher;
pub use hcomm::bootstrap::RUN_ID_PREFIX;
pub use pending::Pending;
pub use window::SharedWindow;

pub use crate::api::{group_end, group_start};
pub use crate::exec::status;
pub use crate::ext::primitives::batch::{batch_end, batch_start};

use crate::DataType;
use crate::api::{Communicator, Event, Operands, Stream};
use crate::base::{Memory, Result};
use crate::call::{Blocks, Form, Op};
use crate::ext::primitives::Thread;
use crate::graph::Capture;
use crate::sched::{self, Bytes, Task, Write};

/// What streams share that [halt](StreamExt::stop_on_failure) together.
#[derive(Clone, Default, derive_more::Debug)]
#[debug("Halt {{ .. }}")]
pub struct Halt(Arc<sched::Halt>);

impl Halt {
    /// A new stream that shares it.
    pub fn stream(&self) -> Stream {
        let stream = Stream::new();
        stream.state.queue.share_halt(&self.0);
        stream
    }

    /// Halts its streams as if they were [aborted](StreamExt::abort), until as many calls of
    /// [`lift`](Self::lift).
    pub fn impose(&self) {
        self.0.begin_abort();
    }

    /// Undoes one [`impose`](Self::impose), and ends a halt that a failure has caused.
    pub fn lift(&self) {
        self.0.end_abort();
    }
}

/// More methods of a [`Stream`].
pub trait StreamExt {
    /// A handle to all that is queued so far.
    fn pending(&self) -> Pending;

    /// Has what is queued go on in the background now. Otherwise a small call does so only once a
    /// peer is waiting for it.
    fn start(&self);

    /// Queues work on local memory. A graph cannot hold it.
    ///
    /// `advance` handles about as many bytes as it is told, and says whether that was the last. It
    /// runs, and is dropped, on any thread and under the stream's lock, so it must not block.
    fn compute(&self, advance: impl FnMut(usize) -> bool + Send + 'static) -> Result<()>;

    /// Replaces the [timeout](crate::Config::timeout) of the calls that are queued from now on.
    /// With `None`, each has its communicator's again.
    fn set_timeout(&self, timeout: Option<Duration>);

    /// Makes a failure [`cancel`](Stream::cancel) all behind it, and every later use return it. The
    /// same goes for the streams that share its [`Halt`]. Switching it off again ends that,
    /// if the failure was its own.
    fn stop_on_failure(&self, stop: bool);

    /// As [`cancel`](Stream::cancel), but the communicators of unfinished calls are [suspended](suspend).
    fn abort(&self);

    /// What suspensions and aborts have dropped so far no longer fails or halts it.
    fn excuse(&self);

    /// Queues a copy of `height` rows of `width` bytes. Each side is a start and a pitch.
    ///
    /// # Safety
    /// As for [`Operands::raw`], for every row. Each pitch is at least `width`.
    unsafe fn copy_rows(
        &self,
        from: (*const u8, usize),
        into: (*mut u8, usize),
        width_and_height: (usize, usize),
    ) -> Result<()>;

    /// Whether it is part of `capture`.
    fn is_part_of(&self, capture: &Capture) -> bool;
}

impl StreamExt for Stream {
    fn pending(&self) -> Pending {
        Pending(self.state.queue.end())
    }

    fn start(&self) {
        self.state.queue.leave_to_background();
    }

    fn compute(&self, advance: impl FnMut(usize) -> bool + Send + 'static) -> Result<()> {
        self.state.refuse_in_capture("local work")?;
        self.state.queue.push_local(Task::Compute(Box::new(advance)), &[]).map(drop)
    }

    fn set_timeout(&self, timeout: Option<Duration>) {
        self.state.queue.set_timeout(timeout);
    }

    fn stop_on_failure(&self, stop: bool) {
        if self.state.queue.check_maker().is_ok() {
            self.state.queue.stop_on_failure(stop);
        }
    }

    fn abort(&self) {
        if self.state.queue.check_maker().is_ok() {
            self.state.queue.abort();
        }
    }

    fn excuse(&self) {
        if self.state.queue.check_maker().is_ok() {
            self.state.queue.excuse();
        }
    }

    unsafe fn copy_rows(
        &self,
        (from, from_pitch): (*const u8, usize),
        (into, into_pitch): (*mut u8, usize),
        (width, height): (usize, usize),
    ) -> Result<()> {
        let gaps = (from_pitch - width, into_pitch - width);
        let bytes = Bytes::Rows { from, width: width.max(1), gaps };
        self.state.enqueue_write(Write { into, bytes, left: width * height }, &[])
    }

    fn is_part_of(&self, capture: &Capture) -> bool {
        capture.has(&self.state)
    }
}

/// An event for which a wait may come first: it then means the next record, and fails after
/// `HCCL_EXEC_TIMEOUT` without one, or when the event is dropped.
pub fn latch() -> Event {
    Event::new_latch()
}

/// Makes later waits for `event` ignore the records that earlier ones were for.
pub fn reset(event: &Event) {
    event.forget_records();
}

/// Refuses a lane that the library keeps for itself, as a call on it would.
pub fn check_lane(lane: u64) -> Result<()> {
    crate::call::lane::check(lane)
}

/// Whether the stream of `event`'s latest record has dropped it.
pub fn was_dropped(event: &Event) -> bool {
    event.was_dropped()
}

/// The error that has spoilt `capture`, if one has.
pub fn check_capture(capture: &Capture) -> Result<()> {
    capture.status()
}

/// The RDMA device, port and GID that this rank offers to ranks on other servers, if any. Two ranks
/// that have one use RDMA, unless they find no path between the two.
pub fn rdma_port(communicator: &Communicator) -> Option<String> {
    communicator.member.with_state(|state, _| Ok(state.rdma_port())).ok()?
}

/// A line for each path that this rank has chosen for TCP to `rank`, if that is on another server.
pub fn paths(communicator: &Communicator, rank: usize) -> Vec<String> {
    communicator.member.with_state(|state, group| Ok(state.paths(group, rank))).unwrap_or_default()
}

/// Has `hccl status` call each of the communicator's ranks by this number. That holds for all
/// communicators on the same links, and only when it asks this rank, so all must say the same.
pub fn set_global_ranks(communicator: &Communicator, numbers: &[usize]) -> Result<()> {
    communicator.member.with_state(|state, group| state.set_global_ranks(group, numbers))
}

/// Lets this rank's receives take a send of the same type and fewer elements, which fills their start.
pub fn accept_shorter_sends(communicator: &Communicator) -> Result<()> {
    communicator.member.with_state(|state, group| {
        state.accept_shorter_sends(group);
        Ok(())
    })
}

/// As [`Communicator::close`], but unfinished calls fail here alone. To the others, this rank has
/// exited, which matters only if they still need it.
pub fn leave(communicator: &Communicator) -> Result<()> {
    communicator.check_closable().map(|()| communicator.member.leave())
}

/// As [`Communicator::gather`], into the root's `blocks`. All ranks call this, with the same counts.
pub fn gather_v<'a>(
    communicator: &Communicator,
    data: Operands<'a>,
    blocks: Blocks<'a>,
    root: usize,
) -> Result<()> {
    communicator.rooted_v((Op::Gather, Collective::Gather { root }), data, blocks)
}

/// The reverse of [`gather_v`].
pub fn scatter_v<'a>(
    communicator: &Communicator,
    data: Operands<'a>,
    blocks: Blocks<'a>,
    root: usize,
) -> Result<()> {
    communicator.rooted_v((Op::Scatter, Collective::Scatter { root }), data, blocks)
}

/// Drops the communicator's unfinished calls, on every rank, and refuses more until [`resume`].
pub fn suspend(communicator: &Communicator) -> Result<()> {
    communicator.member.check_maker().map(|()| communicator.member.suspend())
}

/// Suspends the communicator, and makes it work again whatever has failed it. All its ranks call
/// this equally often, and none waits.
pub fn resume(communicator: &Communicator) -> Result<()> {
    let member = &communicator.member;
    let resumed = member.check_maker().and_then(|()| member.resume());
    resumed.map_err(|error| error.met_by(communicator.rank(), "resuming"))
}

/// Whether this rank has suspended the communicator, or has learnt that another has.
pub fn is_suspended(communicator: &Communicator) -> bool {
    communicator.member.with_state(|state, group| Ok(state.is_suspended(group))).unwrap_or(false)
}

/// The stream that [`Thread::new`] made.
pub fn own_stream(thread: &Thread) -> Option<&Stream> {
    thread.own_stream.as_ref()
}

/// As [`Operands::raw`], for memory whose lengths are known. Each side is a start and a number of
/// elements, and is checked as a slice would be. Without an `input` the call is in place.
///
/// # Safety
/// As for [`Operands::raw`].
#[inline]
pub unsafe fn raw_parts(
    input: Option<(*const u8, usize)>,
    output: (*mut u8, usize),
    data_type: DataType,
    stream: Option<&Stream>,
) -> Operands<'_> {
    let memory = |(start, len)| Memory { start, len, storage: None };
    let (from, form) = match input {
        Some((start, len)) => ((start.cast_mut(), len), Form::Separate),
        None => (output, Form::InPlace),
    };
    Operands::new(data_type, (memory(from), memory(output)), form, stream.map(Stream::target))
}
