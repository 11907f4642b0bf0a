//! The data plane: queues of transfers and notifies.

use std::sync::Arc;
use std::time::Duration;

use super::Span;
use super::batch::submit;
use super::channel::Channel;
use super::span::{Arguments, Route, check_belonging};
use crate::Reduction;
use crate::api::{Communicator, Stream, is_in_group};
use crate::base::{Error, Result};
use crate::call::{Action, NOTIFIES, Notifies, Primitive, Step};
use crate::graph::StreamState;

/// A queue of an operator's steps, with [`NOTIFIES`] notifies. It is no thread of the system.
///
/// A thread's steps run in order, and a transfer has taken effect before the next step starts.
/// Only notifies order the steps of a communicator's different threads, even on the same
/// [`Buffer`](crate::Buffer). Records add up, and each ends one wait.
///
/// A call that is refused has no effect. A step that fails, as by a timeout, fails the communicator.
#[derive(derive_more::Debug)]
#[debug("Thread {{ communicator: {communicator:?}, .. }}")]
pub struct Thread {
    /// Dropped first, which waits for its steps.
    pub(crate) own_stream: Option<Stream>,
    stream: Arc<StreamState>,
    communicator: Communicator,
    notifies: Arc<Notifies>,
}

impl Thread {
    /// A thread whose steps take their turns among all else on `stream`. An operator's main thread
    /// is one, and starts and joins the others by notifies.
    pub fn on_stream(communicator: &Communicator, stream: &Stream) -> Self {
        let (stream, communicator) = (stream.state.clone(), communicator.clone());
        Self { own_stream: None, stream, communicator, notifies: Arc::default() }
    }

    /// A thread with a stream of its own. Dropping it waits for its steps.
    ///
    /// Steps that it gets from a caller who has begun a [capture](Stream::capture) become part of that.
    pub fn new(communicator: &Communicator) -> Self {
        let stream = Stream::new();
        let thread = Self::on_stream(communicator, &stream);
        Self { own_stream: Some(stream), ..thread }
    }

    /// Copies between memory of one type and length, which is the same or apart. As if every window
    /// were mapped, either end may lie in any; but not both on other servers.
    pub fn copy<'a>(&self, from: impl Into<Span<'a>>, into: impl Into<Span<'a>>) -> Result<()> {
        self.transfer(Route::Local, from.into(), into.into(), None)
    }

    /// As [`copy`](Self::copy), but sets `into` to the reduction of itself and `from`. Any number of
    /// ranks may reduce into one part of a window at once.
    pub fn reduce<'a>(
        &self,
        from: impl Into<Span<'a>>,
        into: impl Into<Span<'a>>,
        reduction: Reduction,
    ) -> Result<()> {
        self.transfer(Route::Local, from.into(), into.into(), Some(reduction))
    }

    /// Copies into the window of the `channel`'s peer, which makes no call for it.
    pub fn write<'a>(
        &self,
        channel: &Channel,
        from: impl Into<Span<'a>>,
        into: impl Into<Span<'a>>,
    ) -> Result<()> {
        self.transfer(Route::Write(channel), from.into(), into.into(), None)
    }

    /// As [`write`](Self::write), but [reduces](Self::reduce).
    pub fn write_reduce<'a>(
        &self,
        channel: &Channel,
        from: impl Into<Span<'a>>,
        into: impl Into<Span<'a>>,
        reduction: Reduction,
    ) -> Result<()> {
        self.transfer(Route::Write(channel), from.into(), into.into(), Some(reduction))
    }

    /// Copies from the window of the `channel`'s peer, which makes no call for it.
    pub fn read<'a>(
        &self,
        channel: &Channel,
        from: impl Into<Span<'a>>,
        into: impl Into<Span<'a>>,
    ) -> Result<()> {
        self.transfer(Route::Read(channel), from.into(), into.into(), None)
    }

    /// As [`read`](Self::read), but [reduces](Self::reduce).
    pub fn read_reduce<'a>(
        &self,
        channel: &Channel,
        from: impl Into<Span<'a>>,
        into: impl Into<Span<'a>>,
        reduction: Reduction,
    ) -> Result<()> {
        self.transfer(Route::Read(channel), from.into(), into.into(), Some(reduction))
    }

    /// Records a `notify` of another thread of this communicator.
    pub fn notify(&self, other: &Self, notify: usize) -> Result<()> {
        self.signal(Primitive::ThreadNotifyRecord, notify, None, || {
            check_belonging("notify", &other.communicator, &self.communicator)?;
            Ok(Action::RecordHere(other.notifies.clone(), notify))
        })
    }

    /// Waits for a record of this thread's own `notify`, for at most `timeout`.
    pub fn wait(&self, notify: usize, timeout: Duration) -> Result<()> {
        self.signal(Primitive::ThreadNotifyWait, notify, Some(timeout), || {
            Ok(Action::WaitHere(self.notifies.clone(), notify))
        })
    }

    /// Records a `notify` at the other end of a `channel`.
    pub fn notify_peer(&self, channel: &Channel, notify: usize) -> Result<()> {
        self.signal(Primitive::ChannelNotifyRecord, notify, None, || {
            Ok(Action::Record(channel.endpoint, self.signal_of(channel, notify)?))
        })
    }

    /// Waits for a record of a `notify` at this end of a `channel`, for at most `timeout`.
    pub fn wait_for_peer(&self, channel: &Channel, notify: usize, timeout: Duration) -> Result<()> {
        self.signal(Primitive::ChannelNotifyWait, notify, Some(timeout), || {
            Ok(Action::Wait(channel.endpoint, self.signal_of(channel, notify)?))
        })
    }

    fn signal_of(&self, channel: &Channel, notify: usize) -> Result<u32> {
        check_belonging("channel", &channel.window.communicator, &self.communicator)?;
        Ok(channel.first_signal.wrapping_add(notify as u32))
    }

    fn signal(
        &self,
        primitive: Primitive,
        notify: usize,
        timeout: Option<Duration>,
        action: impl FnOnce() -> Result<Action>,
    ) -> Result<()> {
        self.queue(primitive, || {
            if notify >= NOTIFIES {
                return Err(Error::invalid(format!("notify is {notify}; keep below {NOTIFIES}")));
            }
            Ok(Step { timeout, ..Step::new(primitive.signature(notify), action()?) })
        })
    }

    fn transfer(
        &self,
        route: Route<'_>,
        from: Span<'_>,
        into: Span<'_>,
        reduction: Option<Reduction>,
    ) -> Result<()> {
        let arguments = Arguments { route, from, into, reduction };
        self.queue(arguments.primitive(), || arguments.check(&self.communicator))
    }

    fn queue(&self, primitive: Primitive, check: impl FnOnce() -> Result<Step>) -> Result<()> {
        let step = match is_in_group() {
            true => Err(Error::invalid("a step cannot be part of a group; use a batch")),
            false => check(),
        };
        let rank = self.communicator.rank();
        let step = step.map_err(|error| error.met_by(rank, format_args!("{primitive:?}")))?;
        if self.own_stream.is_some() {
            self.stream.join_callers_capture(&self.communicator.member)?;
        }
        submit(&self.communicator, &self.stream, step)
    }
}
