//! Nothing blocks: all work is polled, with an [`Effort`], and answers with its [`Progress`].

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::error::Result;
use super::sync::Signal;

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

/// What a poll has achieved.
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

    /// The answer for two things together. One that is over has moved.
    #[inline(always)]
    pub fn merge<U>(self, other: Progress<U>) -> Self {
        match (self, other) {
            (Self::Moved, _) | (_, Progress::Moved | Progress::Done(_)) => Self::Moved,
            (Self::Sleep(nap), Progress::Sleep(other)) => {
                Self::Sleep(Nap { longest: nap.longest.min(other.longest), ..nap })
            }
            (Self::Sleep(nap), _) | (_, Progress::Sleep(nap)) => Self::Sleep(nap),
            (ours, Progress::Stuck { oversubscribed }) => Self::Stuck {
                oversubscribed: oversubscribed
                    || matches!(ours, Self::Stuck { oversubscribed: true }),
            },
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
