//! Recording what streams are given, instead of running it.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::{fmt, mem};

use super::Graph;
use super::carrier::Seat;
use super::hazards::Hazards;
use super::node::{Call, Node, Script, Work};
use super::replay::Shared;
use crate::call::{Op, Pattern, Request, Step};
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
    /// The buffers that scripts use, and those that other nodes do, each with its node.
    script_uses: Vec<(usize, BufferUse)>,
    other_uses: Vec<(usize, BufferUse)>,
    spoilt_by: Option<Error>,
}

/// The address of a buffer's storage, and what is done to it.
type BufferUse = (usize, Access);

/// Captures, each with the process that began it.
type Begun = RefCell<Vec<(Maker, Weak<Lock<Recorder>>)>>;

thread_local! {
    /// The captures that this thread of the system has begun. Some may have ended.
    static BEGUN: Begun = const { RefCell::new(Vec::new()) };
}

/// What lies behind a point in a stream. Only a fence, such as a barrier, is ordered by that.
#[derive(Clone, Default)]
struct Frontier {
    fences: Vec<usize>,
    /// The nodes that no fence has followed yet.
    loose: Vec<usize>,
    /// The script at this point, which further steps may join unless an event marks its end.
    open_script: Option<usize>,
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
        if let Some(known) = self.known_seat(communicator) {
            return Ok(known);
        }
        if self.seats_another_rank_of(communicator) {
            let message = "a graph holds the calls of one rank of a communicator; capture a graph \
                           for each";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.recording.seats.push(communicator.seat());
        Ok(self.recording.seats.len() - 1)
    }

    fn known_seat(&self, communicator: &Communicator) -> Option<usize> {
        self.recording.seats.iter().position(|seat| seat.belongs_to(communicator))
    }

    fn seats_another_rank_of(&self, communicator: &Communicator) -> bool {
        let identity = communicator.seat().seating.communicator;
        let mut seats = self.recording.seats.iter();
        seats.any(|seat| seat.seating.communicator == identity && !seat.belongs_to(communicator))
    }

    fn add<'a>(
        &mut self,
        queue: &Queue,
        work: Work,
        uses: impl Iterator<Item = Use<'a>> + Clone,
    ) -> Result<()> {
        let (node, (reads, writes)) = (self.recording.nodes.len(), self.footprint(&work));
        let is_script = work.script_seat().is_some();
        let mut after = self.rivals(uses.clone(), work.script_seat());
        // Steps that joined such a script later might wait for this node.
        for (_, frontier) in &mut self.branches {
            frontier.open_script.take_if(|script| after.contains(script));
        }
        let frontier = self.frontier(queue).ok_or_else(ended)?;
        after.extend(&frontier.fences);
        frontier.open_script = is_script.then_some(node);
        if is_script || matches!(&work, Work::Call(_, call) if call.signature.op == Op::Barrier) {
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
        self.note_uses(node, uses, is_script);
        Ok(())
    }

    fn add_script(&mut self, queue: &Queue, seat: usize, script: Script) -> Result<()> {
        let steps = script.steps.clone();
        let uses = steps.iter().flat_map(Step::uses);
        let rivals = self.rivals(uses.clone(), Some(seat));
        let open = self.frontier(queue).and_then(|frontier| frontier.open_script);
        if let Some(node) = open
            && let Node { work: Work::Script(its_seat, open), after } =
                &mut self.recording.nodes[node]
            && *its_seat == seat
            && rivals.iter().all(|rival| after.contains(rival))
        {
            open.steps.extend(script.steps);
            open.output_bytes = open.output_bytes.max(script.output_bytes);
            self.note_uses(node, uses, true);
            return Ok(());
        }
        self.add(queue, Work::Script(seat, script), uses)
    }

    /// As on streams, a script and any other node use a buffer in turn, if either writes it. Only
    /// the scripts of one seat are left to order themselves, by notifies.
    fn rivals<'a>(&self, uses: impl Iterator<Item = Use<'a>>, seat: Option<usize>) -> Vec<usize> {
        let is_foreign =
            |(node, _): &&(usize, _)| self.recording.nodes[*node].work.script_seat() != seat;
        let others = if seat.is_some() { &self.other_uses[..] } else { &[] };
        let earlier = self.script_uses.iter().filter(is_foreign).chain(others);
        let rivals = uses.flat_map(|(storage, access)| {
            earlier.clone().filter(move |(_, (buffer, theirs))| {
                *buffer == Arc::as_ptr(storage).addr() && [access, *theirs].contains(&Access::Write)
            })
        });
        rivals.map(|&(node, _)| node).collect()
    }

    fn note_uses<'a>(&mut self, node: usize, uses: impl Iterator<Item = Use<'a>>, is_script: bool) {
        let list = if is_script { &mut self.script_uses } else { &mut self.other_uses };
        for (storage, access) in uses {
            list.push((node, (Arc::as_ptr(storage).addr(), access)));
            self.recording.uses.push((storage.clone(), access));
        }
    }

    /// The addresses that `work` reads, and those that it writes.
    fn footprint(&self, work: &Work) -> (Vec<Range<usize>>, Vec<Range<usize>>) {
        match work {
            Work::Call(seat, call) => {
                let position = self.recording.seats[*seat].position();
                (call.input.addresses(position), call.output.addresses(position))
            }
            Work::Write(write) => (vec![write.reads()], vec![write.writes()]),
            Work::Script(..) => Default::default(),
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
            let Frontier { fences, loose, open_script } = recorder.branch(this, queue)?;
            *open_script = None;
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
