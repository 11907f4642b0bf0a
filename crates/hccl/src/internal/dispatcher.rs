//! One thread that drives any number of streams, and reports the end of each.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::api::Stream;
use crate::base::{Effort, Lock, Maker, Progress, Result, Signal, Ticket, check_maker, spawn};
use crate::sched::{LONGEST_SHARED_NAP, sweep, wait};

/// Handing work to the thread and its result back costs about this much, so a caller whose work is
/// the only one first tries to finish it.
const LINGER: Duration = Duration::from_micros(200);

/// So many of the oldest pieces of work may question their peers in one sweep, and as many of the others
/// in turn. Thousands of questions at once would only keep a late peer from catching up.
const REVIEWED: usize = 8;

/// Runs any number of independent pieces of work on one thread, and reports the end of each.
///
/// No piece waits for another, so ranks may start them in different orders, each on a
/// [lane](crate::Communicator::lane) of its own. Dropping the dispatcher waits for all of them.
///
/// ```
/// use hccl::internal::Dispatcher;
/// use hccl::{Buffer, Communicator, Reduction};
///
/// let (world, dispatcher) = (Communicator::from_env()?, Dispatcher::new()?);
/// let (report, reports) = std::sync::mpsc::channel();
/// for layer in 0..100 {
///     let (gradients, report) = (Buffer::from_slice(&[1.0_f32; 64])?, report.clone());
///     dispatcher.start(
///         |stream| world.lane(layer).all_reduce(stream.with(&gradients), Reduction::Sum),
///         move |result| report.send(result).unwrap(),
///     );
/// }
/// reports.iter().take(100).collect::<hccl::Result<()>>()?;
/// # Ok::<(), hccl::Error>(())
/// ```
#[derive(derive_more::Debug)]
#[debug("Dispatcher {{ unfinished: {:?} }}", shared.unfinished)]
pub struct Dispatcher {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    maker: Maker,
}

#[derive(Default)]
struct Shared {
    inbox: Lock<Inbox>,
    unfinished: AtomicUsize,
}

#[derive(Default)]
struct Inbox {
    pieces: Vec<Work>,
    is_closed: bool,
    /// What the thread is sleeping on.
    alarm: Option<Arc<Signal>>,
}

/// A piece of work that has been started.
struct Work {
    stream: Stream,
    queueing: Result<()>,
    done: Box<dyn FnOnce(Result<()>) + Send>,
}

impl Dispatcher {
    /// Starts its thread.
    pub fn new() -> Result<Self> {
        let shared = Arc::<Shared>::default();
        let mut driver = Driver { shared: shared.clone(), ..Driver::default() };
        let thread = spawn("hccl-dispatch", move || wait(|effort| driver.poll(effort)))?;
        Ok(Self { shared, thread: Some(thread), maker: Maker::default() })
    }

    /// Has `calls` queue a piece of work on a new stream. Once all that it queued is over, `done`
    /// gets the first failure of either.
    ///
    /// `done` runs on the dispatcher's thread, or before this returns if the work is brief. It may
    /// start more, but must not wait for other work. Dropping the last handle of a communicator
    /// waits for its calls, so let `done` own a handle where it may be the last.
    pub fn start(
        &self,
        calls: impl FnOnce(&Stream) -> Result<()>,
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        if let Err(error) = check_maker(self.maker, "dispatcher") {
            return done(Err(error));
        }
        let stream = Stream::new();
        stream.state.queue.add_driver();
        let work = Work { queueing: calls(&stream), stream, done: Box::new(done) };
        let is_alone = self.shared.unfinished.fetch_add(1, Relaxed) == 0;
        let queue = &work.stream.state.queue;
        if queue.end().has_finished()
            || (is_alone && queue.wait_until(Ticket::MAX, Some(Instant::now() + LINGER)))
        {
            return self.shared.report(work);
        }
        self.shared.post(|inbox| inbox.pieces.push(work));
    }
}

impl Shared {
    fn post(&self, change: impl FnOnce(&mut Inbox)) {
        let mut inbox = self.inbox.lock();
        change(&mut inbox);
        let alarm = inbox.alarm.take();
        drop(inbox);
        alarm.inspect(|alarm| alarm.raise());
    }

    fn report(&self, Work { stream, queueing, done }: Work) {
        let result = queueing.and(stream.synchronize());
        drop(stream);
        self.unfinished.fetch_sub(1, Relaxed);
        done(result);
    }
}

/// The dispatcher's thread.
#[derive(Default)]
struct Driver {
    shared: Arc<Shared>,
    /// The oldest first.
    pieces: Vec<Work>,
    /// The first of the younger pieces that are next to be reviewed.
    turn: usize,
    idle: Arc<Signal>,
}

impl Driver {
    /// Polls every piece once. `Done` means that the dispatcher is gone, and all its work too.
    fn poll(&mut self, effort: Effort) -> Progress<()> {
        let mut inbox = self.shared.inbox.lock();
        let has_moved = !inbox.pieces.is_empty();
        self.pieces.append(&mut inbox.pieces);
        if self.pieces.is_empty() {
            inbox.alarm = Some(self.idle.clone());
            let nap = Progress::stuck_on(&self.idle, Effort::BeforeSleep, Duration::MAX);
            return if inbox.is_closed { Progress::Done(()) } else { nap };
        }
        drop(inbox);

        if effort >= Effort::Thorough {
            self.turn = (self.turn + REVIEWED) % self.pieces.len().next_multiple_of(REVIEWED);
        }
        let (in_turn, mut indices) = (self.turn..self.turn + REVIEWED, 0..);
        let poll = |work: &mut Work| {
            let is_reviewed = indices.next().is_some_and(|i| i < REVIEWED || in_turn.contains(&i));
            let (queue, effort) =
                (&work.stream.state.queue, if is_reviewed { effort } else { Effort::Glance });
            match queue.poll(effort) {
                // A glance says so too of a piece that is beyond its budget.
                Progress::Moved if effort == Effort::Glance => queue.poll(Effort::Quick),
                progress => progress,
            }
        };
        // The panic has been reported, and the other pieces still need this thread.
        let end = |work| drop(catch_unwind(AssertUnwindSafe(|| self.shared.report(work))));
        match sweep(&mut self.pieces, LONGEST_SHARED_NAP, poll, end) {
            _ if has_moved => Progress::Moved,
            Progress::Sleep(nap) => {
                let mut inbox = self.shared.inbox.lock();
                inbox.alarm = Some(nap.news.clone());
                if inbox.pieces.is_empty() { Progress::Sleep(nap) } else { Progress::Moved }
            }
            progress => progress,
        }
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        if !self.maker.is_this_process() {
            return std::mem::forget((self.shared.clone(), self.thread.take()));
        }
        self.shared.post(|inbox| inbox.is_closed = true);
        // A panicking rank should die and be named, not wait for its peers.
        let may_wait = |it: &JoinHandle<()>| {
            !thread::panicking() && it.thread().id() != thread::current().id()
        };
        if let Some(thread) = self.thread.take().filter(may_wait) {
            let _ = thread.join();
        }
    }
}
