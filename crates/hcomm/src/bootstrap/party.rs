//! The boundary between a meeting's logic and its I/O, real or simulated.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::message::{Door, Message};
use crate::secure::Name;

/// A connection. Numbers grow, and are not reused.
pub(super) type Line = u64;

/// The two ends of a TCP connection.
#[derive(Clone, Copy, Debug)]
pub(super) struct Route {
    pub local: IpAddr,
    pub remote: IpAddr,
}

#[derive(Debug)]
pub(super) enum Event {
    /// More doors at which the host may be.
    Found(Vec<Door>),
    /// Somebody who knows the meeting's name has connected, and has proved nothing yet.
    Accepted(Line, Name, Option<Route>),
    /// The one who was dialled holds the secret.
    Opened(Line, Option<Route>),
    /// Only from those who hold the secret.
    Heard(Line, Message),
    Closed(Line, Miss),
    /// Somebody who knows the meeting's name has another secret or protocol.
    Misfit(Option<Route>, Miss),
}

/// Why a line ended, or never opened.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Miss {
    #[error("nobody of this job listens")]
    Absent,
    #[error("the connection was dropped")]
    Dropped,
    #[error("no answer")]
    Silent,
    #[error("{0}")]
    Unreachable(String),
    #[error("it holds another secret, so give every rank the same HCCL_TOKEN")]
    WrongSecret,
    #[error("it speaks protocol {0}, so use the same version of hccl on every rank")]
    Protocol(u16),
}

/// What the logic can do. Nothing blocks, and a line that has ended is ignored.
pub(super) trait Wires {
    fn dial(&mut self, door: Door) -> Line;

    /// On a line that is still opening, the message waits.
    fn send(&mut self, line: Line, message: &Message);

    /// What was sent on an open line is still delivered.
    fn close(&mut self, line: Line);

    /// Opens the rank's TCP listener at `ip`, unless the user chose otherwise, or else on loopback.
    fn listen(&mut self, ip: Option<IpAddr>) -> Result<SocketAddr, String>;

    /// For good.
    fn stop_accepting(&mut self);
}

/// The host or a rank. Times count from its start.
pub(super) trait Party {
    fn handle(&mut self, event: Event, now: Duration, wires: &mut impl Wires);

    /// Acts on what has happened. Returns when to call again at the latest, or `None` at the end.
    fn advance(&mut self, now: Duration, wires: &mut impl Wires) -> Option<Duration>;

    /// Whether to accept another connection. The others wait in the kernel's backlog.
    fn has_room(&self) -> bool;
}
