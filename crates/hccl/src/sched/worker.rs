//! Threads that a stream starts on first need.

use std::sync::mpsc::{Sender, channel};
use std::thread::{self, JoinHandle};

use crate::base::{Lock, Result, Ticket, spawn};

pub(super) type Order = Box<dyn FnOnce() + Send>;

/// Runs what it is sent, in order. If it is dropped, it finishes that unwatched.
pub(super) struct WorkerThread {
    pub orders: Sender<Order>,
    thread: JoinHandle<()>,
}

impl WorkerThread {
    pub fn start(name: &str) -> Result<Self> {
        let (orders, inbox) = channel::<Order>();
        Ok(Self { orders, thread: spawn(name, move || inbox.iter().for_each(|order| order()))? })
    }

    pub fn is_current_thread(&self) -> bool {
        self.thread.thread().id() == thread::current().id()
    }

    /// Waits for it to finish the last order.
    pub fn join(self) {
        drop(self.orders);
        let _ = self.thread.join();
    }
}

/// The thread that drives a stream when no other will, and the last ticket that it was asked for.
#[derive(Default)]
pub(super) struct Worker(Lock<Option<(WorkerThread, Ticket)>>);

impl Worker {
    /// Has it `drive` the stream up to `ticket`, unless it has been asked for that already.
    pub fn run(&self, ticket: Ticket, drive: impl FnOnce() + Send + 'static) {
        let mut worker = self.0.lock();
        if worker.is_none() {
            // Without a thread, the queue still moves when somebody waits for it.
            *worker = WorkerThread::start("hccl-stream").ok().map(|thread| (thread, 0));
        }
        if let Some((thread, asked)) = worker.as_mut().filter(|(_, asked)| *asked < ticket) {
            *asked = ticket;
            let _ = thread.orders.send(Box::new(drive));
        }
    }

    /// Ends the thread. The queue must be empty.
    pub fn dismiss(&self) {
        let worker = self.0.lock().take();
        worker.into_iter().for_each(|(thread, _)| thread.join());
    }
}
