//! The one loop that drives whatever can be polled. It spins briefly, then yields, then sleeps.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

use crate::base::{Effort, Nap, Progress};

/// Quick polls before the first yield. Each spins for a few microseconds.
const SPINS: u32 = 16;
/// Every so many yields, a poll is thorough.
const YIELDS_PER_REVIEW: u32 = 8;
/// Waking up costs some tens of microseconds, which is little after a wait of this length.
const SLEEP_AFTER: Duration = Duration::from_millis(2);

/// A sleeper hears of one runtime only, and not of what one job took from a socket for another.
/// So with several jobs to drive, it looks again this often.
pub(crate) const LONGEST_SHARED_NAP: Duration = Duration::from_millis(10);

/// Polls until done.
#[inline(always)]
pub(crate) fn wait<T>(poll: impl FnMut(Effort) -> Progress<T>) -> T {
    drive(SLEEP_AFTER, |nap| nap.news.wait(nap.seen, nap.longest), poll)
}

/// As [`wait`], for a thread that has its own way to `sleep`.
#[inline(always)]
pub(super) fn drive<T>(
    sleep_after: Duration,
    mut sleep: impl FnMut(Nap),
    mut poll: impl FnMut(Effort) -> Progress<T>,
) -> T {
    let fresh = Backoff { effort: Effort::Quick, polls: 0, yielding_since: None, sleep_after };
    let mut backoff = fresh;
    loop {
        match poll(backoff.effort) {
            Progress::Done(result) => return result,
            Progress::Moved => backoff = fresh,
            Progress::Stuck { oversubscribed } => backoff.pause(oversubscribed),
            Progress::Sleep(nap) => sleep(nap),
        }
    }
}

/// Polls each of `items` once, and hands those that are over to `end`. The answer is never `Done`.
#[inline(always)]
pub(crate) fn sweep<T, U>(
    items: &mut Vec<T>,
    longest_shared_nap: Duration,
    mut poll: impl FnMut(&mut T) -> Progress<()>,
    end: impl FnMut(T),
) -> Progress<U> {
    let mut all = Progress::Stuck { oversubscribed: false };
    let is_over = |item: &mut T| {
        let progress = poll(item);
        let is_over = matches!(progress, Progress::Done(()));
        all = std::mem::replace(&mut all, Progress::Moved).merge(progress);
        is_over
    };
    items.extract_if(.., is_over).for_each(end);
    if let (Progress::Sleep(nap), 2..) = (&mut all, items.len()) {
        nap.longest = nap.longest.min(longest_shared_nap);
    }
    all
}

/// How long nothing has moved, and what to do about it.
#[derive(Clone, Copy)]
struct Backoff {
    effort: Effort,
    polls: u32,
    yielding_since: Option<Instant>,
    sleep_after: Duration,
}

impl Backoff {
    fn pause(&mut self, oversubscribed: bool) {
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
