//! The thread that drives a stream when no other will. It starts on first need.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::{Queue, QueuedTask, Ticket};
use crate::error::{Error, Result};
use crate::sync::{Lock, Signal};

/// How long the worker stays away while another thread drives its stream.
const SHORTEST_PAUSE: Duration = Duration::from_micros(250);
const LONGEST_PAUSE: Duration = Duration::from_millis(8);

/// A thread that handles what it is sent, in order.
pub(super) struct Servant<T> {
    orders: Sender<T>,
    thread: JoinHandle<()>,
}

impl<T: Send + 'static> Servant<T> {
    pub fn start(name: &str, handle: impl FnMut(T) + Send + 'static) -> Result<Self> {
        let (orders, inbox) = channel();
        let thread =
            thread::Builder::new().name(name.into()).spawn(move || inbox.iter().for_each(handle));
        Ok(Self { orders, thread: thread.map_err(Error::no_thread)? })
    }

    pub fn orders(&self) -> &Sender<T> {
        &self.orders
    }

    pub fn is_current_thread(&self) -> bool {
        self.thread.thread().id() == thread::current().id()
    }

    /// Waits for it to handle the last order. Dropping it lets it do that unwatched.
    pub fn dismiss(self) {
        drop(self.orders);
        let _ = self.thread.join();
    }
}

#[derive(Default)]
pub(super) struct Worker {
    /// The thread, and the last ticket that it has been asked for.
    thread: Lock<Option<(Servant<QueuedTask>, Ticket)>>,
    /// Raised as it sees each task finish.
    pub moved: Arc<Signal>,
}

impl Worker {
    pub fn drive(&self, queue: &Arc<Queue>, ticket: Ticket) {
        let mut thread = self.thread.lock();
        if thread.is_none() {
            // Without a thread, the queue still moves when somebody waits for it.
            *thread = Servant::start("hccl-stream", Self::work).ok().map(|servant| (servant, 0));
        }
        if let Some((servant, asked)) = thread.as_mut().filter(|(_, asked)| *asked < ticket) {
            *asked = ticket;
            let _ = servant.orders().send(QueuedTask { queue: queue.clone(), ticket });
        }
    }

    /// One task at a time, since another stream may be waiting for an earlier one than `last`.
    fn work(QueuedTask { queue, ticket: last }: QueuedTask) {
        crate::engine::work_in_background();
        let mut pause = SHORTEST_PAUSE;
        loop {
            let next = queue.next_ticket();
            queue.worker.moved.raise();
            if next > last {
                return queue.leave_to_background();
            }
            if queue.stand_in(next) {
                pause = SHORTEST_PAUSE;
            } else {
                thread::sleep(pause);
                pause = LONGEST_PAUSE.min(2 * pause);
            }
        }
    }

    /// Ends the thread. The queue must be empty.
    pub fn dismiss(&self) {
        let thread = self.thread.lock().take();
        if let Some((servant, _)) = thread {
            servant.dismiss();
        }
    }
}
