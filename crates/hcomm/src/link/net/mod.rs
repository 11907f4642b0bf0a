//! The link between servers: a [channel], and the [rails](rail) that carry it.

pub(crate) mod channel;
mod healing;
mod link;
pub(crate) mod paths;
pub mod rail;
mod route;
mod warnings;

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::sync::Arc;

pub use self::healing::{Healing, Retry};
pub(crate) use self::link::NetLink;
use self::paths::Paths;
use self::rail::rdma::Adapter;
use self::rail::tcp::Opening;
use self::warnings::Warnings;
use super::token;
use crate::error::{Result, failed_to};
use crate::secure::{Directory, Secret, Session, Unauthenticated, link_dialler, link_directory};
use crate::sys::fork::Descriptor;
use crate::sys::machine::random;
use crate::sys::poller::Poller;
use crate::sys::tcp::Connection;

/// What an endpoint's links to other servers share.
pub(crate) struct Network {
    pub rank: usize,
    secret: Secret,
    directory: Directory,
    pub paths: Paths,
    pub healing: Healing,
    /// Each rank's super pod.
    pub pods: Vec<u32>,
    pub encrypts: bool,
    /// There is none if all ranks are on this server.
    pub listeners: Vec<Descriptor<TcpListener>>,
    unauthenticated: Unauthenticated<Opening>,
    /// The peers whose links have failed here. They are told so when they dial.
    given_up: BTreeSet<usize>,
    pub warnings: Warnings,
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
            directory: link_directory(&secret, rank, ranks),
            paths: Paths::default(),
            healing: Healing::default(),
            pods: Vec::new(),
            encrypts: true,
            listeners: Vec::new(),
            given_up: BTreeSet::new(),
            warnings: Warnings::default(),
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
    pub fn open(&mut self, listeners: Vec<TcpListener>, paths: Paths) -> Result<()> {
        for listener in listeners {
            listener.set_nonblocking(true).map_err(failed_to("listen for peers"))?;
            self.listeners.push(listener.into());
        }
        self.paths = paths;
        Ok(())
    }

    /// What follows the break of a connection to `peer`.
    fn retry(&self, peer: usize) -> Retry {
        let Healing { within_pod, between_pods, .. } = self.healing;
        if self.pods.get(peer) == self.pods.get(self.rank) { within_pod } else { between_pods }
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

    /// The token of the next connection that was waiting at a listener.
    pub fn accept(&mut self) -> Result<Option<u64>> {
        // In turn, so that a crowd at one listener does not shut out the others.
        self.listeners.rotate_left(1);
        let next = self.listeners.iter().find_map(|it| Connection::accept(it).transpose());
        let Some(connection) = next else { return Ok(None) };
        self.enter(connection.map_err(failed_to("accept a peer's connection"))?).map(Some)
    }

    /// Begins the handshake on a new connection, and returns its token.
    pub fn enter(&mut self, connection: Connection) -> Result<u64> {
        let opening =
            Opening::new(connection, Session::accepting(self.directory.clone(), random()?));
        self.unauthenticated.enter(opening, &self.poller)
    }

    /// Goes on with a new connection's handshake. At its end, gives the peer's rank, the connection
    /// and its path's number, or drops it if it is no peer's.
    pub fn greet(&mut self, token: u64) -> Option<(usize, (Opening, u8))> {
        let opening = self.unauthenticated.get(token)?;
        opening.session.has_given_up = self.given_up.contains(&link_dialler(&opening.name).0);
        let outcome = opening.advance();
        if matches!(outcome, Ok(false)) {
            return None;
        }
        let opening =
            self.unauthenticated.leave(token, &self.poller).filter(|_| outcome.is_ok())?;
        let (rank, path) = link_dialler(&opening.name);
        Some((rank, (opening, path)))
    }
}
