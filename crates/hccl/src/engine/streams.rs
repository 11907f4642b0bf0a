//! The streams that hold a communicator's calls.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use crate::stream::{Queue, QueuedTask, Ticket};

#[derive(Default)]
pub(super) struct Streams {
    /// By address, each with the ticket of its last call.
    known: BTreeMap<usize, (Weak<Queue>, Ticket)>,
    /// How many were left when those that are gone were last forgotten.
    kept: usize,
}

impl Streams {
    #[inline]
    pub fn note(&mut self, queue: &Arc<Queue>, ticket: Ticket) {
        match self.known.get_mut(&Arc::as_ptr(queue).addr()) {
            Some((_, last)) => *last = ticket,
            None => self.add(queue, ticket),
        }
    }

    #[inline(never)]
    fn add(&mut self, queue: &Arc<Queue>, ticket: Ticket) {
        if self.known.len() > 2 * self.kept {
            self.forget_dropped();
        }
        self.known.insert(Arc::as_ptr(queue).addr(), (Arc::downgrade(queue), ticket));
    }

    pub fn forget_dropped(&mut self) {
        self.known.retain(|_, (queue, _)| queue.strong_count() > 0);
        self.kept = self.known.len();
    }

    /// The last call of each stream that has yet to finish it.
    pub fn unfinished(&self) -> impl Iterator<Item = QueuedTask> {
        self.known.values().filter_map(|(queue, last)| {
            let queue = queue.upgrade().filter(|queue| !queue.has_finished(*last))?;
            Some(QueuedTask { queue, ticket: *last })
        })
    }
}
