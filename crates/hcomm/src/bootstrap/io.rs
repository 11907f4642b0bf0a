//! The boundary between a bootstrap's logic and its I/O, real or simulated.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::message::{Contact, Message};
use crate::link::net::paths::Spare;
use crate::secure::{CloseReason, Name};
use crate::sys::stream::Route;

/// A connection. Numbers grow, and are not reused.
pub(super) type ConnId = u64;

#[derive(Debug)]
pub(super) enum Event {
    /// More contacts at which the root may be.
    Found(Vec<Contact>),
    /// Somebody who knows the bootstrap's name has connected, and has proved nothing yet.
    Accepted(ConnId, Name, Option<Route>),
    /// The one who was dialled holds the secret.
    Opened(ConnId, Option<Route>),
    /// Only from those who hold the secret.
    Received(ConnId, Message),
    Closed(ConnId, CloseReason),
    /// Somebody who knows the bootstrap's name has another secret or protocol.
    Rejected(Option<Route>, CloseReason),
}

/// What the logic can do. Nothing blocks, and a connection that has ended is ignored.
pub(super) trait Io {
    fn dial(&mut self, contact: Contact) -> ConnId;

    /// On a connection that is still opening, the message waits.
    fn send(&mut self, conn: ConnId, message: &Message);

    /// What was sent on an open connection is still delivered.
    fn close(&mut self, conn: ConnId);

    /// Opens the rank's TCP listener at `ip`, unless the user chose otherwise, or else on loopback.
    fn listen(&mut self, ip: Option<IpAddr>) -> Result<SocketAddr, String>;

    /// Opens listeners at the rank's other addresses, as far as it can.
    fn listen_at_spares(&mut self, main: SocketAddr, backup: Option<IpAddr>) -> Vec<Spare>;

    /// Closes the bootstrap's listeners, for good.
    fn stop_accepting(&mut self);
}

/// The root or a peer. Times count from its start.
pub(super) trait StateMachine {
    fn handle(&mut self, event: Event, now: Duration, io: &mut impl Io);

    /// Acts on what has happened. Returns when to call again at the latest, or `None` at the end.
    fn advance(&mut self, now: Duration, io: &mut impl Io) -> Option<Duration>;

    /// Sends what must wait until nobody listens any more, once `advance` has returned `None`.
    fn finish(&mut self, _: &mut impl Io) {}

    /// Whether to accept another connection. The others wait in the kernel's backlog.
    fn has_room(&self) -> bool;
}
