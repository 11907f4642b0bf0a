//! The shared-memory link.
//!
//! For messages, a rank writes only its own memory, and maps its peers' read-only. Its outbox holds one half of
//! each of its links, and the slots through which it stages data that peers cannot reach.

mod frame;
mod half;
mod link;
mod loans;
mod outbox;
mod ring;
mod rotation;
mod sockets;
mod staging;
mod sync;

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustc_hash::FxHashSet;

pub(crate) use self::frame::{CELL_BYTES, INLINE_BYTES, Lent};
pub(crate) use self::link::{Head, ShmLink, Taken};
pub(crate) use self::loans::Collateral;
pub(crate) use self::outbox::{Lease, Outbox, Reserved};
pub(crate) use self::ring::order_wakeups;
pub(crate) use self::sockets::Presence;
use super::{Packet, token};
use crate::error::Result;
use crate::memory::{Heap, Segment};
use crate::secure::{Secret, Unauthenticated};
use crate::sys::poller::Poller;
use crate::sys::socket::{Address, Attempt, Listener, Socket};

/// Who has connected from this server.
pub(crate) enum Dialler {
    /// With its rank, its outbox and its heap.
    Peer(usize, Socket, [Segment; 2]),
    /// It has proved nothing yet.
    Observer(OwnedFd),
}

/// What an endpoint's links within its server share.
pub(crate) struct Local {
    rank: usize,
    ranks: usize,
    /// These two are known once the ranks have met.
    pub secret: Secret,
    pub addresses: Vec<Address>,
    pub heap: &'static Heap,
    pub outbox: Outbox,
    pub listener: Listener,
    pub unauthenticated: Unauthenticated<Socket>,
    poller: Arc<Poller>,
    /// Contexts whose messages are dropped.
    pub closed: FxHashSet<u64>,
    /// The peers whose links have been used since the last flush.
    pub listed: Vec<usize>,
}

impl Local {
    /// Also gives the address at which it listens.
    pub fn new(rank: usize, ranks: usize, poller: Arc<Poller>) -> Result<(Self, Address)> {
        let (listener, address) = Listener::bind_anywhere()?;
        let local = Self {
            rank,
            ranks,
            secret: Secret::default(),
            addresses: Vec::new(),
            heap: Heap::get()?,
            outbox: Outbox::new(ranks)?,
            listener,
            unauthenticated: Unauthenticated::new(token::LOCAL_UNAUTHENTICATED, ranks),
            poller,
            closed: FxHashSet::default(),
            listed: Vec::new(),
        };
        Ok((local, address))
    }

    /// The token of the next connection that was waiting at the listener.
    pub fn accept(&mut self) -> Result<Option<u64>> {
        self.listener.accept()?.map(|it| self.unauthenticated.enter(it, &self.poller)).transpose()
    }

    /// Reads a new connection's greeting, and drops a stranger's.
    pub fn greet(&mut self, token: u64) -> Result<Option<Dialler>> {
        let first = match self.unauthenticated.get(token).map(|it| it.receive(&mut [0; 128])) {
            None | Some(Ok(Attempt::Busy)) => return Ok(None),
            Some(first) => first,
        };
        let socket = self.unauthenticated.leave(token, &self.poller);
        Ok(match first? {
            Attempt::Done((Packet::Hello { secret, rank }, files))
                if secret == self.secret && rank < self.ranks =>
            {
                let memory = Vec::from_iter(files.into_iter().filter_map(Segment::adopt));
                socket
                    .zip(memory.try_into().ok())
                    .map(|(it, memory)| Dialler::Peer(rank, it, memory))
            }
            Attempt::Done((Packet::Observer, mut files)) => files.pop().map(Dialler::Observer),
            _ => None,
        })
    }
}
