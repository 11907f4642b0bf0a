//! How a thread waits: it spins briefly, then yields, then sleeps.

use std::cell::Cell;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crate::sync::Signal;

/// Quick polls before the first yield. Each spins for a few microseconds.
const SPINS: u32 = 16;
/// Every so many yields, a poll is thorough.
const YIELDS_PER_REVIEW: u32 = 8;
/// Waking up costs some tens of microseconds, which is little after a wait of this length.
pub(super) const SLEEP_AFTER: Duration = Duration::from_millis(2);

/// How hard a poll tries. Each level does all that those before it do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Effort {
    /// One attempt, with little work: the caller has other things to do.
    Glance,
    /// Spins a little, unless that would keep a peer from its core.
    Quick,
    /// Drains every link, asks after awaited peers, and checks the timeout.
    Thorough,
    /// Has the peers wake this rank.
    BeforeSleep,
}

pub(crate) enum Progress<T> {
    Done(T),
    Moved,
    Stuck {
        oversubscribed: bool,
    },
    /// The answer to [`Effort::BeforeSleep`] in place of `Stuck`.
    Sleep(Nap),
}

impl Effort {
    /// The bytes that one poll may move before others get a turn.
    #[inline]
    pub fn budget(self) -> usize {
        if self == Self::Glance { 64 << 10 } else { 2 << 20 }
    }
}

impl<T> Progress<T> {
    /// The answer of a task that waits for another thread to raise `news`. Get it before looking
    /// at the condition.
    pub fn stuck_on(news: &Arc<Signal>, effort: Effort, longest: Duration) -> Self {
        match effort {
            Effort::BeforeSleep => {
                Self::Sleep(Nap { news: news.clone(), seen: news.count(), longest })
            }
            // That thread may need this core.
            _ => Self::Stuck { oversubscribed: true },
        }
    }

    /// The result, or else this answer as one of any type.
    #[inline(always)]
    pub fn finished<U>(self) -> Result<T, Progress<U>> {
        match self {
            Self::Done(result) => Ok(result),
            Self::Moved => Err(Progress::Moved),
            Self::Stuck { oversubscribed } => Err(Progress::Stuck { oversubscribed }),
            Self::Sleep(nap) => Err(Progress::Sleep(nap)),
        }
    }

    /// Cuts a nap short at `deadline`.
    pub fn until(mut self, deadline: Option<Instant>) -> Self {
        if let (Self::Sleep(nap), Some(deadline)) = (&mut self, deadline) {
            nap.longest = nap.longest.min(deadline.saturating_duration_since(Instant::now()));
        }
        self
    }
}

/// Leave to sleep until there is news, or the next inquiry is due.
pub(crate) struct Nap {
    pub news: Arc<Signal>,
    pub seen: u64,
    pub longest: Duration,
}

/// Polls until done.
#[inline(always)]
pub(crate) fn wait<T>(mut poll: impl FnMut(Effort) -> Progress<T>) -> T {
    let mut backoff = Backoff::new(SLEEP_AFTER);
    loop {
        match poll(backoff.effort) {
            Progress::Done(result) => return result,
            Progress::Moved => backoff = Backoff::new(SLEEP_AFTER),
            Progress::Stuck { oversubscribed } => backoff.pause(oversubscribed),
            Progress::Sleep(nap) => nap.news.wait(nap.seen, nap.longest),
        }
    }
}

/// How long nothing has moved, and what to do about it.
pub(super) struct Backoff {
    pub effort: Effort,
    polls: u32,
    yielding_since: Option<Instant>,
    sleep_after: Duration,
}

impl Backoff {
    #[inline]
    pub fn new(sleep_after: Duration) -> Self {
        Self { effort: Effort::Quick, polls: 0, yielding_since: None, sleep_after }
    }

    #[inline]
    pub fn pause(&mut self, oversubscribed: bool) {
        self.polls += 1;
        if oversubscribed || self.polls > SPINS {
            self.effort = self.give_way(oversubscribed);
        }
    }

    fn give_way(&mut self, oversubscribed: bool) -> Effort {
        if oversubscribed {
            thread::yield_now();
        } else if !yield_unless_costly() {
            return Effort::BeforeSleep;
        }
        if !self.polls.is_multiple_of(YIELDS_PER_REVIEW) {
            Effort::Quick
        } else if self.yielding_since.get_or_insert_with(Instant::now).elapsed() < self.sleep_after
        {
            Effort::Thorough
        } else {
            Effort::BeforeSleep
        }
    }
}

/// A yield hands a whole time slice to any other program that wants the core, whereas a sleeper
/// gets the core back as it wakes. So after a long yield, this thread sleeps instead for a while.
fn yield_unless_costly() -> bool {
    const LONG_YIELD: Duration = Duration::from_millis(1);
    thread_local! {
        static AVOID_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
    }
    let start = Instant::now();
    if AVOID_UNTIL.get().is_some_and(|until| start < until) {
        return false;
    }
    thread::yield_now();
    let lost = start.elapsed();
    if lost >= LONG_YIELD {
        AVOID_UNTIL.set(Some(start + (10 * lost).min(Duration::from_millis(100))));
    }
    true
}
