//! Recording what streams are given, instead of running it.

use std::cell::RefCell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::{fmt, mem};

use super::Graph;
use super::node::{Call, Script, Work};
use super::recorder::{Frontier, Recorder, Recording, ended};
use super::replay::Shared;
use crate::call::{Pattern, Request, Step};
use crate::error::{Error, ErrorKind, Result};
use crate::storage::Use;
use crate::stream::{Queue, Write};
use crate::sync::{Lock, Maker, check_maker};
use crate::{Communicator, Stream};

/// A capture that is under way, from [`Stream::begin_capture`]. Dropping it discards what it has.
///
/// A stream that [waits](Stream::wait) for an event that was recorded in the capture becomes part
/// of it, until it ends.
#[must_use]
pub struct Capture {
    recorder: Arc<Lock<Recorder>>,
    maker: Maker,
}

/// Captures, each with the process that began it.
type Begun = RefCell<Vec<(Maker, Weak<Lock<Recorder>>)>>;

thread_local! {
    /// The captures that this thread of the system has begun. Some may have ended.
    static BEGUN: Begun = const { RefCell::new(Vec::new()) };
}

/// The point in a capture at which an event was recorded.
pub(crate) struct Trail(Weak<Lock<Recorder>>, Frontier);

/// A stream's part in a capture. Its lock is never held while a recorder's is taken.
#[derive(Default)]
pub(crate) struct Capturing {
    is_active: AtomicBool,
    recorder: Lock<Weak<Lock<Recorder>>>,
}

impl Stream {
    /// Records the calls and copies that `calls` gives this stream, without running them or waiting
    /// for any peer. See [`Graph`].
    pub fn capture(&self, calls: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let capture = self.begin_capture()?;
        calls().and_then(|()| capture.end())
    }

    /// As [`capture`](Self::capture), for all that this stream is given until [`Capture::end`].
    ///
    /// Synchronizing the stream meanwhile is an error, and so is then the capture's end.
    pub fn begin_capture(&self) -> Result<Capture> {
        self.queue.check_maker()?;
        let capture = Capture { recorder: Arc::default(), maker: Maker::default() };
        capture.recorder.lock().branch(&capture.recorder, &self.queue)?;
        let own = (capture.maker, Arc::downgrade(&capture.recorder));
        let _ = BEGUN.try_with(|begun| {
            let mut begun = begun.borrow_mut();
            begun.retain(|(maker, other)| maker.is_this_process() && other.strong_count() > 0);
            begun.push(own);
        });
        Ok(capture)
    }

    /// Whether what this stream is given is being captured.
    #[inline]
    pub fn is_capturing(&self) -> bool {
        self.queue.capturing.is_active()
    }
}

impl Capture {
    /// Ends the capture on all its streams. This never waits for a peer.
    pub fn end(self) -> Result<Graph> {
        self.finish().map(|recording| Graph(Arc::new(Shared::new(recording))))
    }

    /// The error that has spoilt it, if one has.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        check_maker(self.maker, "capture")?;
        self.recorder.lock().spoilt_by.clone().map_or(Ok(()), Err)
    }

    /// Whether `stream` is part of it.
    #[doc(hidden)]
    pub fn includes(&self, stream: &Stream) -> bool {
        self.maker.is_this_process() && self.recorder.lock().frontier(&stream.queue).is_some()
    }

    pub(super) fn finish(self) -> Result<Recording> {
        self.check()?;
        let mut recorder = self.recorder.lock();
        recorder.release();
        Ok(mem::take(&mut recorder.recording))
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        if !self.maker.is_this_process() {
            return mem::forget(self.recorder.clone());
        }
        self.recorder.lock().release();
    }
}

impl fmt::Debug for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Capture").finish_non_exhaustive()
    }
}

impl Capturing {
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.is_active.load(Relaxed)
    }

    /// Refuses what a graph cannot hold, such as "a callback".
    #[inline]
    pub fn refuse(&self, what: &str) -> Result<()> {
        if self.is_active() { Err(uncapturable(what)) } else { Ok(()) }
    }

    pub(super) fn enter(&self, recorder: &Arc<Lock<Recorder>>) -> Result<()> {
        if self.is_active.swap(true, Relaxed) {
            return Err(Error::invalid("the stream is in another capture; end that first"));
        }
        *self.recorder.lock() = Arc::downgrade(recorder);
        Ok(())
    }

    pub(super) fn leave(&self) {
        self.is_active.store(false, Relaxed);
    }
}

impl Queue {
    #[cold]
    pub(crate) fn capture_calls(
        &self,
        communicator: &Communicator,
        requests: &[Request<'_>],
    ) -> Result<()> {
        let rank = communicator.rank();
        let add_all = |recorder: &mut Recorder| {
            if requests.iter().any(|request| request.pattern == Pattern::RecvAny) {
                return Err(uncapturable("a receive from any rank"));
            }
            let seat = recorder.seat_of(communicator)?;
            requests.iter().try_for_each(|request| {
                let uses = request.storage.into_iter().flatten();
                recorder.add(self, Work::Call(seat, Call::of(request, rank)), uses)
            })
        };
        communicator.check()?;
        self.with_recorder(add_all).map_err(|error| error.met_by(rank, "capturing a call"))
    }

    #[cold]
    pub(crate) fn capture_write(&self, write: Write, uses: &[Use<'_>]) -> Result<()> {
        self.with_recorder(|recorder| recorder.add(self, Work::Write(write), uses.iter().copied()))
    }

    #[cold]
    pub(crate) fn capture_steps(
        &self,
        communicator: &Communicator,
        steps: &[Step],
        output_bytes: usize,
    ) -> Result<()> {
        let add = |recorder: &mut Recorder| {
            let seat = recorder.seat_of(communicator)?;
            recorder.add_script(self, seat, Script { steps: steps.to_vec(), output_bytes })
        };
        communicator.check()?;
        self.with_recorder(add).map_err(|it| it.met_by(communicator.rank(), "capturing a step"))
    }

    /// Joins the capture that the calling thread has begun, if that is under way. An operator may
    /// give a thread of its own a wait before it queues the notify that would draw it in.
    #[inline]
    pub(crate) fn join_callers_capture(self: &Arc<Self>, member: &Communicator) -> Result<()> {
        let under_way = |begun: &Begun| {
            let begun = begun.borrow();
            let own = begun.iter().filter(|(maker, _)| maker.is_this_process());
            Vec::from_iter(own.filter_map(|(_, recorder)| recorder.upgrade()))
        };
        match BEGUN.try_with(under_way).unwrap_or_default() {
            recorders if recorders.is_empty() || self.capturing.is_active() => Ok(()),
            recorders => self.join_one_of(recorders, member),
        }
    }

    #[cold]
    fn join_one_of(
        self: &Arc<Self>,
        mut recorders: Vec<Arc<Lock<Recorder>>>,
        member: &Communicator,
    ) -> Result<()> {
        recorders.retain(|recorder| !recorder.lock().seats_another_rank_of(member));
        let seats_it =
            |recorder: &Arc<Lock<Recorder>>| recorder.lock().known_seat(member).is_some();
        if recorders.iter().any(seats_it) {
            recorders.retain(seats_it);
        }
        match &recorders[..] {
            [] => Ok(()),
            [only] => Trail(Arc::downgrade(only), Frontier::default()).lead(self).map(drop),
            _ => Err(Error::invalid(
                "this thread has begun several captures that the step could be part of; give the \
                 operator's first step to its thread on the captured stream, or end the others",
            )
            .met_by(member.rank(), "capturing a step")),
        }
    }

    /// Where this stream has got to in its capture.
    #[cold]
    pub(crate) fn trail(&self) -> Result<Trail> {
        let frontier = self.with_recorder(|recorder| {
            let frontier = recorder.frontier(self).ok_or_else(ended)?;
            frontier.open_script = None;
            Ok(frontier.clone())
        })?;
        Ok(Trail(self.capturing.recorder.lock().clone(), frontier))
    }

    /// Spoils the capture, for a caller who expects its calls to have run.
    #[cold]
    pub(crate) fn spoil_capture(&self) -> Error {
        self.with_recorder(|recorder| Ok(recorder.spoil())).unwrap_or_else(|error| error)
    }

    fn with_recorder<T>(&self, action: impl FnOnce(&mut Recorder) -> Result<T>) -> Result<T> {
        self.check_maker()?;
        let recorder = self.capturing.recorder.lock().upgrade().ok_or_else(ended)?;
        action(&mut recorder.lock())
    }
}

impl Trail {
    /// Has what `queue` is given from now on follow this point, and tells whether its capture is
    /// still under way.
    pub fn lead(&self, queue: &Arc<Queue>) -> Result<bool> {
        queue.check_maker()?;
        let led = self.while_active(|recorder, this| {
            recorder.branch(this, queue)?.follow(&self.1);
            Ok(())
        });
        led.transpose().map(|led| led.is_some())
    }

    /// Fails and spoils its capture, if that is still under way.
    pub fn check_synchronize(&self) -> Result<()> {
        self.while_active(|recorder, _| recorder.spoil()).map_or(Ok(()), Err)
    }

    fn while_active<T>(
        &self,
        action: impl FnOnce(&mut Recorder, &Arc<Lock<Recorder>>) -> T,
    ) -> Option<T> {
        let this = self.0.upgrade()?;
        let mut recorder = this.lock();
        recorder.is_active().then(|| action(&mut recorder, &this))
    }
}

#[cold]
fn uncapturable(what: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("a graph cannot hold {what}; end the capture first"))
}
