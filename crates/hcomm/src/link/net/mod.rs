//! The link between servers: a [channel], and the [rails](rail) that carry it.

pub(crate) mod channel;
mod healing;
mod link;
#[allow(dead_code)]
pub(crate) mod paths;
pub mod rail;
mod route;

use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

pub use self::healing::{Healing, Retry};
pub(crate) use self::link::NetLink;
use self::paths::Paths;
use self::rail::rdma::{Adapter, Settings};
use super::token;
use crate::error::{Result, failed_to};
use crate::secure::{LINK_PROOF_BYTES, Secret, Unauthenticated, check_link};
use crate::sys::fork::Descriptor;
use crate::sys::poller::Poller;
use crate::sys::tcp::Connection;

/// A new connection, and as much of its greeting as has come.
pub(crate) struct Accepted(Connection, [u8; LINK_PROOF_BYTES], usize);

impl AsFd for Accepted {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// What an endpoint's links to other servers share.
pub(crate) struct Network {
    rank: usize,
    secret: Secret,
    ranks: usize,
    pub paths: Paths,
    pub listeners: Vec<Descriptor<TcpListener>>,
    pub unauthenticated: Unauthenticated<Accepted>,
    poller: Arc<Poller>,
    /// Or why this endpoint does not use RDMA.
    pub adapter: Result<Arc<Adapter>, String>,
    pub shared: channel::Shared,
    /// The peers whose links have been used since they were last written, or still have output.
    pub listed: Vec<usize>,
    /// Whether any has been listed in this burst of transfers.
    pub is_in_use: bool,
    /// Counts bursts. A socket that had no more in one is not tried again in it.
    pub burst: u64,
    /// Whether a thread may be asleep, counting on the poller.
    pub has_sleeper: bool,
    /// Set when the progress thread has something to do that no socket tells it of.
    needs_service: bool,
}

impl Network {
    /// One that reaches nobody.
    pub fn new(rank: usize, ranks: usize, secret: Secret, poller: Arc<Poller>) -> Self {
        Self {
            rank,
            secret,
            ranks,
            paths: Paths::default(),
            listeners: Vec::new(),
            unauthenticated: Unauthenticated::new(token::UNAUTHENTICATED, ranks),
            poller,
            adapter: Err(String::new()),
            shared: channel::Shared::default(),
            listed: Vec::new(),
            is_in_use: false,
            burst: 0,
            has_sleeper: false,
            needs_service: false,
        }
    }

    /// Reaches the ranks on other servers.
    pub fn open(
        &mut self,
        listeners: Vec<TcpListener>,
        paths: Paths,
        rdma: &Settings,
    ) -> Result<()> {
        self.adapter = Adapter::open_if_able(rdma, self.rank, paths.main(self.rank).ip())?;
        (self.listeners, self.paths) = (listeners.into_iter().map(Into::into).collect(), paths);
        Ok(())
    }

    /// Where `rank` listens, if it is on another server.
    #[inline]
    pub fn address(&self, rank: usize) -> Option<SocketAddr> {
        self.paths.is_remote(rank).then(|| self.paths.main(rank))
    }

    /// Notes that a link is being used, so that the end of the burst sees to it.
    #[inline]
    pub fn list(&mut self, link: &mut NetLink) {
        self.is_in_use = true;
        if !std::mem::replace(&mut link.is_listed, true) {
            self.listed.push(link.channel.peer);
        }
    }

    /// Leaves to the progress thread what it must see to. Call it with the listed links written.
    pub fn end_burst(&mut self) {
        (self.burst, self.is_in_use) = (self.burst + 1, !self.listed.is_empty());
        // Bytes that this thread took may have been a sleeper's.
        let may_concern_sleeper = std::mem::take(&mut self.shared.moved) && self.has_sleeper;
        if std::mem::take(&mut self.needs_service)
            || may_concern_sleeper
            || !self.shared.mail.is_empty()
        {
            self.has_sleeper = false;
            self.poller.wake();
        }
    }

    /// The token of the next connection that was waiting at the listener.
    pub fn accept(&mut self) -> Result<Option<u64>> {
        let next = self.listeners.iter().find_map(|it| Connection::accept(it).transpose());
        let accepted = next.transpose().map_err(failed_to("accept a peer's connection"))?;
        let accepted = accepted.map(|connection| Accepted(connection, [0; LINK_PROOF_BYTES], 0));
        accepted.map(|it| self.unauthenticated.enter(it, &self.poller)).transpose()
    }

    /// Reads a new connection's greeting, and gives it with its rank, or drops it if it is no peer.
    pub fn greet(&mut self, token: u64) -> Option<(usize, Connection)> {
        let Accepted(connection, greeting, filled) = self.unauthenticated.get(token)?;
        if let Ok(count) = connection.read(&[(&mut greeting[*filled..]).into()]) {
            *filled += count;
            if *filled < LINK_PROOF_BYTES {
                return None;
            }
        }
        let Accepted(connection, greeting, filled) =
            self.unauthenticated.leave(token, &self.poller)?;
        let rank = check_link(&self.secret, &greeting[..filled], self.rank, self.ranks)?;
        Some((rank, connection))
    }
}
