//! Queueing a graph's replay, which takes several steps under the queue's lock.

use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use super::{BACKGROUND_BYTES, Entry, Queue, QueuedTask, Tasks, Ticket};
use crate::error::Result;
use crate::graph::Replay;
use crate::stream::task::{After, Handoff};

/// A locked queue that takes more tasks.
pub(crate) struct Open<'a> {
    queue: &'a Arc<Queue>,
    tasks: MutexGuard<'a, Tasks>,
}

impl Queue {
    #[inline]
    pub fn open(self: &Arc<Self>) -> Result<Open<'_>> {
        self.check_maker()?;
        let tasks = self.tasks.lock();
        self.check_running().map(|()| Open { queue: self, tasks })
    }
}

impl Open<'_> {
    /// Holds up later tasks until another stream's is over.
    pub fn follow(&mut self, place: &QueuedTask) {
        if !place.queue.has_finished(place.ticket) {
            let after = Box::new(After::new(place.clone()));
            self.queue.append(&mut self.tasks, Entry::Local(after, Vec::new()));
        }
    }

    /// As [`follow`](Self::follow), for a buffer, whose failure becomes this stream's too.
    pub fn take_over(&mut self, place: QueuedTask) {
        self.queue.append(&mut self.tasks, Entry::Local(Box::new(Handoff(place)), Vec::new()));
    }

    #[inline]
    pub fn next_ticket(&self) -> Ticket {
        self.queue.last_ticket(&self.tasks) + 1
    }

    #[inline]
    pub fn timeout(&self) -> Option<Duration> {
        self.tasks.timeout
    }

    /// Queues a replay whose largest step moves `bytes`, and does a little of the queue's work.
    #[inline]
    pub fn push_replay(mut self, replay: Replay, bytes: usize) {
        self.queue.append(&mut self.tasks, Entry::Replay(replay));
        self.queue.glance(&mut self.tasks);
        if bytes >= BACKGROUND_BYTES {
            self.queue.hand_over(&self.tasks);
        }
    }
}
