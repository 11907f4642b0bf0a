//! Connections that have not yet said who they are.

use std::collections::BTreeMap;
use std::os::fd::AsFd;

use crate::error::Result;
use crate::sys::poller::Poller;

/// How many may wait besides the job's own ranks. More would take the job's descriptors.
const OUTSIDERS: usize = 128;

/// By their tokens in the poller, the oldest first.
pub(crate) struct Unauthenticated<T> {
    waiting: BTreeMap<u64, T>,
    next_token: u64,
    places: usize,
}

impl<T: AsFd> Unauthenticated<T> {
    pub fn new(first_token: u64, ranks: usize) -> Self {
        Self { waiting: BTreeMap::new(), next_token: first_token, places: ranks + OUTSIDERS }
    }

    /// Watches a connection, at the cost of the oldest if there is no room, and returns its token.
    pub fn enter(&mut self, accepted: T, poller: &Poller) -> Result<u64> {
        if self.waiting.len() == self.places
            && let Some((_, oldest)) = self.waiting.pop_first()
        {
            poller.forget(oldest);
        }
        let token = self.next_token;
        self.next_token += 1;
        poller.watch(&accepted, token)?;
        self.waiting.insert(token, accepted);
        Ok(token)
    }

    pub fn get(&mut self, token: u64) -> Option<&mut T> {
        self.waiting.get_mut(&token)
    }

    pub fn leave(&mut self, token: u64, poller: &Poller) -> Option<T> {
        self.waiting.remove(&token).inspect(|accepted| poller.forget(accepted))
    }

    pub fn tokens(&self) -> Vec<u64> {
        self.waiting.keys().copied().collect()
    }
}
