//! Memory of the user's that the ranks of one server read and write through pointers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hcomm::Allocation;

use crate::api::Communicator;
use crate::base::{Lock, Progress, Result};
use crate::exec::{Patience, State, WindowId};
use crate::graph::Exposed;
use crate::sched::{Member, wait};

/// One rank's window. Its memory is not reused while a peer can reach it: if one still can when
/// this is dropped, then never.
#[derive(derive_more::Debug)]
#[debug("SharedWindow {{ .. }}")]
pub struct SharedWindow {
    member: Arc<Member>,
    id: WindowId,
    /// Its own addresses and those of its counterparts, by rank.
    exposed: Lock<BTreeMap<usize, Exposed>>,
}

impl SharedWindow {
    /// A window of the first `len` bytes of `memory`, which its user reaches at `address`. It waits
    /// for no peer. Symmetric ones pair up with every rank's, in the order of their making, and
    /// others by [`exchange`](Self::exchange).
    pub fn new(
        communicator: &Communicator,
        (memory, len): (Arc<Allocation>, usize),
        address: usize,
        is_symmetric: bool,
    ) -> Result<Self> {
        let member = communicator.member.clone();
        let id = member
            .with_state(|state, group| Ok(state.open_window(group, (memory, len), is_symmetric)))?;
        let exposed = Lock::new([(member.position.rank, Exposed::new(address, len))].into());
        Ok(Self { member, id, exposed })
    }

    /// Pairs it with the next window that each of `ranks` exchanges with this one. It does not wait.
    pub fn exchange(&self, ranks: &[usize]) -> Result<()> {
        let exchange = || {
            ranks.iter().try_for_each(|&rank| self.member.position.check("a peer", rank))?;
            self.member.with_state(|state, group| state.exchange_window(group, self.id, ranks))
        };
        exchange().map_err(|error| error.met_by(self.rank(), "exchanging a window"))
    }

    /// The caller's rank.
    pub fn rank(&self) -> usize {
        self.member.position.rank
    }

    /// The start and the length of another `rank`'s counterpart, which it waits for. Once either
    /// window has ended, the addresses lead to memory that nothing else uses.
    pub fn peer(&self, rank: usize) -> Result<(*mut u8, usize)> {
        let window = (self.member.group, self.id);
        let found = self.member.position.check("the peer", rank).and_then(|()| {
            self.wait(None, |state, patience| state.poll_peer_window(window, rank, patience))
        });
        let (start, len) =
            found.map_err(|error| error.met_by(self.rank(), "reaching a peer's window"))?;
        self.exposed.lock().entry(rank).or_insert_with(|| Exposed::new(start.addr(), len));
        Ok((start, len))
    }

    /// Ends it, once every peer that has a pointer has let go. It waits for at most `limit`, or else
    /// the connect timeout, and may be tried again.
    pub fn close(&self, limit: Option<Duration>) -> Result<()> {
        let window = (self.member.group, self.id);
        self.wait(limit, |state, patience| state.poll_closing_window(window, patience))
            .map_err(|error| error.met_by(self.rank(), "deregistering a window"))
    }

    fn wait<T>(
        &self,
        limit: Option<Duration>,
        poll: impl Fn(&mut State, &mut Patience) -> Result<Progress<T>>,
    ) -> Result<T> {
        let usual = self.member.with_state(|state, group| Ok(state.connect_timeout(group)))?;
        let mut patience = Patience::new(limit.unwrap_or(usual));
        wait(|_| {
            let polled = poll(&mut self.member.runtime.lock().state, &mut patience);
            match polled.map(Progress::finished) {
                Ok(Err(unfinished)) => unfinished,
                Ok(Ok(result)) => Progress::Done(Ok(result)),
                Err(error) => Progress::Done(Err(error)),
            }
        })
    }
}

impl Drop for SharedWindow {
    fn drop(&mut self) {
        if self.member.check_maker().is_ok() {
            self.member.runtime.lock().state.forget_window(self.member.group, self.id);
        }
    }
}
