//! How long a rank has been watching.

use std::time::Duration;

/// Waiters look up several times a second, so a longer gap means that this process was stopped.
const LONGEST_GAP: Duration = Duration::from_secs(1);
/// What such a gap counts for, so that even a starved process gives up in the end.
const GLIMPSE: Duration = Duration::from_millis(50);

/// Leaves out the time for which its process was stopped. Otherwise a rank would blame its own
/// absence on a peer, and a job that was suspended as a whole would fail on resuming.
pub(crate) struct Stopwatch {
    last_read: Duration,
    elapsed: Duration,
}

impl Stopwatch {
    pub fn start(now: Duration) -> Self {
        Self { last_read: now, elapsed: Duration::ZERO }
    }

    pub fn read(&mut self, now: Duration) -> Duration {
        let gap = now.saturating_sub(std::mem::replace(&mut self.last_read, now));
        self.elapsed += if gap < LONGEST_GAP { gap } else { GLIMPSE };
        self.elapsed
    }
}
