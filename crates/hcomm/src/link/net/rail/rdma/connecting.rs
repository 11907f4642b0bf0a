//! Connecting a queue pair on a thread of its own, so that no call waits for a peer that is not there.

use std::sync::{Arc, OnceLock};
use std::thread::{Builder, JoinHandle};

use super::verbs::{Address, QueuePair, Result};
use crate::sys::fork::Maker;
use crate::sys::poller::Poller;

/// Once it is dropped, the thread no longer holds the pair.
pub(super) struct Connecting {
    outcome: Arc<OnceLock<Result<()>>>,
    thread: Option<JoinHandle<()>>,
    maker: Maker,
}

impl Connecting {
    /// It wakes the `poller` when it has an outcome.
    pub fn start(pair: Arc<QueuePair>, peer: Address, poller: Arc<Poller>) -> Result<Self> {
        let outcome = Arc::new(OnceLock::new());
        let shared = outcome.clone();
        let thread = Builder::new().name("hccl-connect".into()).spawn(move || {
            shared.get_or_init(|| pair.connect(&peer));
            poller.wake();
        });
        let thread =
            thread.map_err(|error| format!("cannot start a thread: {error}; check `ulimit -u`"))?;
        Ok(Self { outcome, thread: Some(thread), maker: Maker::default() })
    }

    pub fn outcome(&self) -> Option<Result<()>> {
        self.outcome.get().cloned()
    }
}

impl Drop for Connecting {
    fn drop(&mut self) {
        match self.thread.take() {
            Some(thread) if self.maker.is_this_process() => drop(thread.join()),
            inherited => std::mem::forget(inherited),
        }
    }
}
