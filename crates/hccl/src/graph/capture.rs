//! Recording what streams are given, instead of running it.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::{fmt, mem};

use super::Graph;
use super::carrier::Seat;
use super::hazards::Hazards;
use super::node::{Call, Node, Work};
use super::replay::Shared;
use crate::call::{Op, Pattern, Request};
use crate::error::{Error, ErrorKind, Result};
use crate::storage::{Access, Storage, Use};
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

/// All that has been captured.
#[derive(Default)]
pub(super) struct Recording {
    pub nodes: Vec<Node>,
    pub seats: Vec<Seat>,
    pub uses: Vec<(Arc<Storage>, Access)>,
}

#[derive(Default)]
struct Recorder {
    recording: Recording,
    hazards: Hazards,
    /// The capturing streams. It is empty once the capture is over.
    branches: Vec<(Weak<Queue>, Frontier)>,
    spoilt_by: Option<Error>,
}

/// What lies behind a point in a stream. Only a fence, such as a barrier, is ordered by that.
#[derive(Clone, Default)]
struct Frontier {
    fences: Vec<usize>,
    /// The nodes that no fence has followed yet.
    loose: Vec<usize>,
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
    pub fn check(&self) -> Result<()> {
        check_maker(self.maker, "capture")?;
        self.recorder.lock().spoilt_by.clone().map_or(Ok(()), Err)
    }

    /// Whether `stream` is part of it.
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

impl Recorder {
    /// The frontier of `queue`, which is drawn into the capture if it is not in it.
    fn branch(&mut self, this: &Arc<Lock<Self>>, queue: &Arc<Queue>) -> Result<&mut Frontier> {
        if self.frontier(queue).is_none() {
            if queue.capturing.is_active.swap(true, Relaxed) {
                return Err(Error::invalid("the stream is in another capture; end that first"));
            }
            *queue.capturing.recorder.lock() = Arc::downgrade(this);
            self.branches.push((Arc::downgrade(queue), Frontier::default()));
        }
        self.frontier(queue).ok_or_else(ended)
    }

    fn frontier(&mut self, queue: &Queue) -> Option<&mut Frontier> {
        let branch = self.branches.iter_mut().find(|(own, _)| std::ptr::eq(own.as_ptr(), queue));
        branch.map(|(_, frontier)| frontier)
    }

    fn release(&mut self) {
        for queue in self.branches.drain(..).filter_map(|(queue, _)| queue.upgrade()) {
            queue.capturing.is_active.store(false, Relaxed);
        }
    }

    fn seat_of(&mut self, communicator: &Communicator) -> Result<usize> {
        let seats = &mut self.recording.seats;
        if let Some(known) = seats.iter().position(|seat| seat.belongs_to(communicator)) {
            return Ok(known);
        }
        let new = communicator.seat();
        if seats.iter().any(|seat| seat.seating.communicator == new.seating.communicator) {
            let message = "a graph holds the calls of one rank of a communicator; capture a graph \
                           for each";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        seats.push(new);
        Ok(seats.len() - 1)
    }

    fn add<'a>(
        &mut self,
        queue: &Queue,
        work: Work,
        uses: impl Iterator<Item = Use<'a>>,
    ) -> Result<()> {
        let (node, (reads, writes)) = (self.recording.nodes.len(), self.footprint(&work));
        let frontier = self.frontier(queue).ok_or_else(ended)?;
        let mut after = frontier.fences.clone();
        if matches!(&work, Work::Call(_, call) if call.signature.op == Op::Barrier) {
            after.append(&mut frontier.loose);
            frontier.fences = vec![node];
        } else {
            frontier.loose.push(node);
        }
        for (ranges, access) in [(reads, Access::Read), (writes, Access::Write)] {
            ranges.into_iter().for_each(|it| self.hazards.note(node, (it, access), &mut after));
        }
        after.sort_unstable();
        after.dedup();
        self.recording.nodes.push(Node { work, after });
        self.recording.uses.extend(uses.map(|(storage, access)| (storage.clone(), access)));
        Ok(())
    }

    /// The addresses that `work` reads, and those that it writes.
    fn footprint(&self, work: &Work) -> (Vec<Range<usize>>, Vec<Range<usize>>) {
        match work {
            Work::Call(seat, call) => {
                let position = self.recording.seats[*seat].position();
                (call.input.addresses(position), call.output.addresses(position))
            }
            Work::Write(write) => (vec![write.reads()], vec![write.writes()]),
        }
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

    /// Where this stream has got to in its capture.
    #[cold]
    pub(crate) fn trail(&self) -> Result<Trail> {
        let frontier = self.with_recorder(|it| it.frontier(self).cloned().ok_or_else(ended))?;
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

impl Recorder {
    fn spoil(&mut self) -> Error {
        let spoilt = "the capture was spoilt by a synchronize; capture again without it";
        self.spoilt_by = Some(Error::invalid(spoilt));
        Error::invalid(
            "cannot synchronize during a capture, whose calls do not run; end the capture, and \
             synchronize after a replay",
        )
    }
}

impl Trail {
    /// Has what `queue` is given from now on follow this point, and tells whether its capture is
    /// still under way.
    pub fn lead(&self, queue: &Arc<Queue>) -> Result<bool> {
        queue.check_maker()?;
        let led = self.while_active(|recorder, this| {
            let Frontier { fences, loose } = recorder.branch(this, queue)?;
            for (own, more) in [(fences, &self.1.fences), (loose, &self.1.loose)] {
                own.extend(more);
                own.sort_unstable();
                own.dedup();
            }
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
        (!recorder.branches.is_empty()).then(|| action(&mut recorder, &this))
    }
}

#[cold]
fn uncapturable(what: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("a graph cannot hold {what}; end the capture first"))
}

fn ended() -> Error {
    Error::invalid("another thread has just ended the stream's capture; end it after all its calls")
}
