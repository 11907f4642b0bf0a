//! Points in a stream that the host and other streams can wait for, and time.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, MutexGuard, OnceLock, Weak};
use std::time::{Duration, Instant};

use super::stream::Stream;
use crate::base::{
    Config, Effort, Error, ErrorKind, Lock, Maker, Point, Progress, Result, Signal, check_maker,
};
use crate::graph::CapturePoint;
use crate::sched::{After, Local, Queue, RECHECK, Task};

/// A point in a [`Stream`]. Each [`Stream::record`] moves it.
///
/// ```
/// # let world = hccl::Communicator::from_env()?;
/// let (stream, start, end) = (hccl::Stream::new(), hccl::Event::new(), hccl::Event::new());
/// stream.record(&start)?;
/// world.barrier_on(&stream)?;
/// stream.record(&end)?;
/// end.synchronize()?;
/// println!("the barrier took {:?}", end.since(&start)?);
/// # Ok::<(), hccl::Error>(())
/// ```
#[derive(Default, derive_more::Debug)]
#[debug("Event {{ is_latch: {is_latch}, .. }}")]
pub struct Event {
    is_latch: bool,
    marks: Lock<Marks>,
    maker: Maker,
}

#[derive(Default)]
struct Marks {
    /// The latest record.
    recorded: Option<Arc<Mark>>,
    /// What a wait is for, unless there has been no record or wait since the last reset.
    current: Option<Arc<Mark>>,
    /// Records that waits are expecting, the oldest first. A wait that has failed expects nothing.
    expected: VecDeque<Weak<Mark>>,
    /// The latest record, if it was captured. It means nothing once that capture is over.
    captured: Option<CapturePoint>,
}

/// One record of an event.
#[derive(Default)]
struct Mark {
    point: OnceLock<Point<Queue>>,
    /// Whether the event was dropped first, so that it will never have a point.
    is_orphaned: AtomicBool,
    is_set: Arc<Signal>,
    reached: Arc<OnceLock<Instant>>,
    /// On a stream that stands for a GPU's, the point only says that this has been queued there.
    #[cfg(feature = "cuda")]
    on_gpu: crate::graph::GpuMark,
}

impl Event {
    /// An event for which a wait means its latest record, and nothing if there is none.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn new_latch() -> Self {
        Self { is_latch: true, marks: Lock::default(), maker: Maker::default() }
    }

    pub(crate) fn forget_records(&self) {
        if let Ok(mut marks) = self.marks() {
            (marks.current, marks.captured) = (None, None);
        }
    }

    pub(crate) fn was_dropped(&self) -> bool {
        let Ok(Some(mark)) = self.latest() else { return false };
        mark.point.get().is_some_and(Point::has_finished) && mark.reached.get().is_none()
    }

    /// Whether a wait would pass at once.
    pub fn is_complete(&self) -> bool {
        let Ok(current) = self.marks().map(|marks| marks.current.clone()) else { return true };
        let Some(mark) = current else { return !self.is_latch };
        let is_passed = mark.point.get().is_some_and(|it| it.queue.query(it.ticket));
        #[cfg(feature = "cuda")]
        let is_passed = is_passed && mark.on_gpu.is_reached();
        is_passed
    }

    /// Waits for the latest record, and returns the failure of a task before it, if its stream
    /// has yet to report one.
    pub fn synchronize(&self) -> Result<()> {
        self.marks()?.captured.as_ref().map_or(Ok(()), CapturePoint::check_synchronize)?;
        let Some(mark) = self.latest()? else { return Ok(()) };
        let Some(point) = mark.point.get() else { return Ok(()) };
        point.queue.wait_until(point.ticket, None);
        #[cfg(feature = "cuda")]
        point.result().and(mark.on_gpu.synchronize())?;
        point.result()
    }

    /// How long after `earlier` this event was reached; zero if it came first. Both must have been.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        let reached = |event: &Self| {
            let mark =
                event.latest()?.ok_or_else(|| Error::invalid("an event was never recorded"))?;
            let time = mark.reached.get().copied();
            #[cfg(feature = "cuda")]
            let time = time.filter(|_| mark.on_gpu.is_reached());
            let pending = "an event has not been reached yet; synchronize it first";
            time.map(|time| (time, mark)).ok_or_else(|| Error::new(ErrorKind::Busy, pending))
        };
        let (end, start) = (reached(self)?, reached(earlier)?);
        #[cfg(feature = "cuda")]
        if let Some(time) = end.1.on_gpu.since(&start.1.on_gpu) {
            return time;
        }
        Ok(end.0.saturating_duration_since(start.0))
    }

    fn latest(&self) -> Result<Option<Arc<Mark>>> {
        Ok(self.marks()?.recorded.clone())
    }

    fn marks(&self) -> Result<MutexGuard<'_, Marks>> {
        check_maker(self.maker, "event").map(|()| self.marks.lock())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if !self.maker.is_this_process() {
            return std::mem::forget(std::mem::take(&mut self.marks));
        }
        for mark in self.marks.lock().expected.iter().filter_map(Weak::upgrade) {
            mark.is_orphaned.store(true, Ordering::Relaxed);
            mark.is_set.raise();
        }
    }
}

impl Stream {
    /// Moves `event` to the end of this stream.
    pub fn record(&self, event: &Event) -> Result<()> {
        let mut marks = event.marks()?;
        marks.captured = self.is_capturing().then(|| self.state.capture_point()).transpose()?;
        if marks.captured.is_some() {
            return Ok(());
        }
        marks.expected.retain(|mark| mark.strong_count() > 0);
        let mark = marks.expected.front().and_then(Weak::upgrade).unwrap_or_default();
        #[cfg(feature = "cuda")]
        self.state.gpu.get().map_or(Ok(()), |gpu| gpu.push_record(&mark.on_gpu))?;
        let point = self.state.queue.push_local(Task::local(Record(mark.reached.clone())), &[])?;
        mark.point.get_or_init(|| point);
        mark.is_set.raise();
        if marks.expected.pop_front().is_none() {
            marks.current = Some(mark.clone());
        }
        marks.recorded = Some(mark);
        Ok(())
    }

    /// Holds up this stream's later tasks, but not the caller, until `event` is reached.
    pub fn wait(&self, event: &Event) -> Result<()> {
        let mut marks = event.marks()?;
        if marks.captured.as_ref().map_or(Ok(false), |it| it.lead(&self.state))? {
            return Ok(());
        }
        self.state.refuse_in_capture("a wait for an event that was not recorded in its capture")?;
        if let Some(point) = marks.current.as_ref().and_then(|mark| mark.point.get()) {
            self.state.queue.push_local(Task::local(After::task(point.clone())), &[])?;
        } else if event.is_latch {
            let (mark, timeout) =
                (marks.current.clone().unwrap_or_default(), Config::new().settle()?.timeout.length);
            self.state
                .queue
                .push_local(Task::local(Latch { mark: mark.clone(), since: None, timeout }), &[])?;
            if marks.current.replace(mark.clone()).is_none() {
                marks.expected.push_back(Arc::downgrade(&mark));
            }
        }
        #[cfg(feature = "cuda")]
        if let (Some(gpu), Some(mark)) = (self.state.gpu.get(), &marks.current) {
            return gpu.push_wait(&mark.on_gpu);
        }
        Ok(())
    }
}

struct Record(Arc<OnceLock<Instant>>);

impl Local for Record {
    fn poll(&mut self, _: Effort) -> Progress<Result<()>> {
        self.0.get_or_init(Instant::now);
        Progress::Done(Ok(()))
    }
}

/// A wait that was queued before its record. Unlike any other, it can be part of a cycle.
struct Latch {
    mark: Arc<Mark>,
    since: Option<Instant>,
    timeout: Duration,
}

impl Local for Latch {
    fn poll(&mut self, effort: Effort) -> Progress<Result<()>> {
        let unset = Progress::stuck_on(&self.mark.is_set, effort, RECHECK);
        if self.mark.is_orphaned.load(Ordering::Relaxed) {
            let message = "a stream waits for an event that was dropped; record it first";
            return Progress::Done(Err(Error::new(ErrorKind::Aborted, message)));
        }
        let progress =
            self.mark.point.get().map_or(unset, |point| After::task(point.clone()).poll(effort));
        if effort == Effort::BeforeSleep
            && !matches!(progress, Progress::Done(_))
            && self.since.get_or_insert_with(Instant::now).elapsed() >= self.timeout
        {
            let message = format!(
                "a stream has waited {:?} for an event; record it on a stream that is not held up",
                self.timeout
            );
            return Progress::Done(Err(Error::new(ErrorKind::Timeout, message)));
        }
        progress
    }
}
