//! What a stream holds besides calls.

use std::ops::Range;
use std::time::Duration;

use super::QueuedTask;
use super::queue::BACKGROUND_BYTES;
use crate::engine::{Effort, Progress};
use crate::error::Result;

/// Waits that have no timeout of their own look again this often, to see a stream stopped.
pub(super) const RECHECK: Duration = Duration::from_millis(100);

/// Work that involves no peer. Any thread may poll it, so it never blocks or runs user code.
pub(crate) trait Task: Send {
    fn poll(&mut self, effort: Effort) -> Progress<Result<()>>;

    /// Whether it should happen soon even if nobody waits for the stream.
    fn is_urgent(&self) -> bool {
        false
    }
}

/// Holds a stream until another stream's task is over.
pub(super) struct After(QueuedTask);

impl After {
    pub fn new(place: QueuedTask) -> Self {
        Self(place)
    }
}

impl Task for After {
    fn poll(&mut self, effort: Effort) -> Progress<Result<()>> {
        let QueuedTask { queue, ticket } = &self.0;
        let stuck = Progress::stuck_on(&queue.worker.moved, effort, RECHECK);
        if queue.has_finished(*ticket) {
            return Progress::Done(Ok(()));
        }
        if effort > Effort::Glance {
            queue.send_for_worker(*ticket);
        }
        stuck
    }
}

/// As [`After`], for a buffer: a failure that may have spoilt it becomes this stream's too.
pub(super) struct Handoff(pub QueuedTask);

impl Task for Handoff {
    fn poll(&mut self, effort: Effort) -> Progress<Result<()>> {
        let QueuedTask { queue, ticket } = &self.0;
        match After::new(self.0.clone()).poll(effort) {
            Progress::Done(_) => Progress::Done(queue.failure_by(*ticket).map_or(Ok(()), Err)),
            unfinished => unfinished,
        }
    }
}

/// Marks a place, or stands in for a task that has ended ahead of its turn.
pub(super) struct Finished(pub Result<()>);

impl Task for Finished {
    fn poll(&mut self, _: Effort) -> Progress<Result<()>> {
        Progress::Done(self.0.clone())
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Bytes {
    From(*const u8),
    Repeated(u8),
}

/// Copies or fills memory, a part at a time.
#[derive(Clone, Copy)]
pub(crate) struct Write {
    pub into: *mut u8,
    pub bytes: Bytes,
    pub left: usize,
}

// SAFETY: whoever queued the task keeps the memory valid until it ends, on whichever thread.
unsafe impl Send for Write {}
// SAFETY: a shared one is only addresses, until somebody who keeps the memory valid runs it.
unsafe impl Sync for Write {}

impl Write {
    pub fn copy(from: *const u8, into: *mut u8, len: usize) -> Self {
        Self { into, bytes: Bytes::From(from), left: len }
    }

    pub fn reads(&self) -> Range<usize> {
        match self.bytes {
            Bytes::From(source) => source.addr()..source.addr() + self.left,
            Bytes::Repeated(_) => 0..0,
        }
    }

    pub fn writes(&self) -> Range<usize> {
        self.into.addr()..self.into.addr() + self.left
    }

    /// Does all of it, and leaves it to be done again.
    #[inline]
    pub fn run(&self) {
        { *self }.advance(usize::MAX);
    }

    /// Does at most `budget` bytes of it, and tells how many.
    #[inline]
    pub fn advance(&mut self, budget: usize) -> usize {
        let len = self.left.min(budget);
        self.left -= len;
        // SAFETY: `left` bytes remain at both pointers, which do not overlap.
        unsafe {
            match &mut self.bytes {
                Bytes::From(source) => {
                    self.into.copy_from_nonoverlapping(*source, len);
                    *source = source.add(len);
                }
                Bytes::Repeated(byte) => self.into.write_bytes(*byte, len),
            }
            self.into = self.into.add(len);
        }
        len
    }
}

impl Task for Write {
    fn poll(&mut self, effort: Effort) -> Progress<Result<()>> {
        self.advance(effort.budget());
        if self.left == 0 { Progress::Done(Ok(())) } else { Progress::Moved }
    }

    fn is_urgent(&self) -> bool {
        self.left >= BACKGROUND_BYTES
    }
}
