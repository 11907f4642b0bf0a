//! One thread that drives any number of streams, and reports the end of each.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::{Stream, Ticket};
use crate::engine::{Effort, Nap, Progress, wait};
use crate::error::{Error, Result};
use crate::sync::{Lock, Maker, Signal, check_maker};

/// Handing work to the thread and its result back costs about this much, so a caller whose work is
/// the only one first tries to finish it.
const LINGER: Duration = Duration::from_micros(200);

/// So many of the oldest flights may question their peers in one sweep, and as many of the others
/// in turn. Thousands of questions at once would only keep a late peer from catching up.
const REVIEWED: usize = 8;

/// A sleeper hears of one engine only, and not of what a later flight in the sweep took from a
/// socket for an earlier one. So with several flights, it looks again this often.
const LONGEST_SHARED_NAP: Duration = Duration::from_millis(10);

/// Runs any number of independent pieces of work on one thread, and reports the end of each.
///
/// No piece waits for another, so ranks may start them in different orders, each on a
/// [lane](crate::Communicator::lane) of its own. Dropping the dispatcher waits for all of them.
///
/// ```
/// use hccl::{Buffer, Communicator, Dispatcher, Reduction};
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
    flights: Vec<Flight>,
    is_closed: bool,
    /// What the thread is sleeping on.
    alarm: Option<Arc<Signal>>,
}

/// A piece of work that has been started.
struct Flight {
    stream: Stream,
    queueing: Result<()>,
    done: Box<dyn FnOnce(Result<()>) + Send>,
}

impl Dispatcher {
    /// Starts its thread.
    pub fn new() -> Result<Self> {
        let shared = Arc::<Shared>::default();
        let mut sweeper = Sweeper { shared: shared.clone(), ..Sweeper::default() };
        let thread = thread::Builder::new()
            .name("hccl-dispatch".into())
            .spawn(move || wait(|effort| sweeper.sweep(effort)))
            .map_err(Error::no_thread)?;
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
        stream.queue.add_driver();
        let flight = Flight { queueing: calls(&stream), stream, done: Box::new(done) };
        let is_alone = self.shared.unfinished.fetch_add(1, Relaxed) == 0;
        let queue = &flight.stream.queue;
        if queue.has_finished(queue.end().ticket)
            || (is_alone && queue.wait_until(Ticket::MAX, Some(Instant::now() + LINGER)))
        {
            return self.shared.land(flight);
        }
        self.shared.post(|inbox| inbox.flights.push(flight));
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

    fn land(&self, Flight { stream, queueing, done }: Flight) {
        let result = queueing.and(stream.synchronize());
        drop(stream);
        self.unfinished.fetch_sub(1, Relaxed);
        done(result);
    }
}

/// The dispatcher's thread.
#[derive(Default)]
struct Sweeper {
    shared: Arc<Shared>,
    /// The oldest first.
    flights: Vec<Flight>,
    /// The first of the younger flights that are next to be reviewed.
    turn: usize,
    idle: Arc<Signal>,
}

impl Sweeper {
    /// Polls every flight once. `Done` means that the dispatcher is gone, and all its work too.
    fn sweep(&mut self, effort: Effort) -> Progress<()> {
        let mut inbox = self.shared.inbox.lock();
        let mut has_moved = !inbox.flights.is_empty();
        self.flights.append(&mut inbox.flights);
        if self.flights.is_empty() {
            inbox.alarm = Some(self.idle.clone());
            let nap = Progress::stuck_on(&self.idle, Effort::BeforeSleep, Duration::MAX);
            return if inbox.is_closed { Progress::Done(()) } else { nap };
        }
        drop(inbox);

        if effort >= Effort::Thorough {
            self.turn = (self.turn + REVIEWED) % self.flights.len().next_multiple_of(REVIEWED);
        }
        let (in_turn, mut indices) = (self.turn..self.turn + REVIEWED, 0..);
        let (mut oversubscribed, mut nap) = (false, None::<Nap>);
        let is_over = |flight: &mut Flight| {
            let is_reviewed = indices.next().is_some_and(|i| i < REVIEWED || in_turn.contains(&i));
            match flight.poll(if is_reviewed { effort } else { Effort::Glance }) {
                Progress::Done(()) => return true,
                Progress::Moved => has_moved = true,
                Progress::Stuck { oversubscribed: theirs } => oversubscribed |= theirs,
                Progress::Sleep(theirs) => nap = nap.take().or(Some(theirs)),
            }
            false
        };
        let mut has_landed = false;
        for flight in self.flights.extract_if(.., is_over) {
            has_landed = true;
            // The panic has been reported, and the other flights still need this thread.
            let _ = catch_unwind(AssertUnwindSafe(|| self.shared.land(flight)));
        }
        match nap {
            _ if has_moved || has_landed => Progress::Moved,
            Some(nap) => self.sleep(nap),
            None => Progress::Stuck { oversubscribed },
        }
    }

    fn sleep(&self, mut nap: Nap) -> Progress<()> {
        let mut inbox = self.shared.inbox.lock();
        inbox.alarm = Some(nap.news.clone());
        if self.flights.len() > 1 {
            nap.longest = nap.longest.min(LONGEST_SHARED_NAP);
        }
        if inbox.flights.is_empty() { Progress::Sleep(nap) } else { Progress::Moved }
    }
}

impl Flight {
    fn poll(&self, effort: Effort) -> Progress<()> {
        match self.stream.queue.poll(effort) {
            // A glance says so too of a slice that is beyond its budget.
            Progress::Moved if effort == Effort::Glance => self.stream.queue.poll(Effort::Quick),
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

impl fmt::Debug for Dispatcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dispatcher").field("unfinished", &self.shared.unfinished).finish()
    }
}
