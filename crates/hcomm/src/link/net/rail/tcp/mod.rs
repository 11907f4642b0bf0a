//! The TCP rail, which every link between servers has. It also shows the peer's exit.
//!
//! Each direction has a connection of its own. The kernel throws away what a process has yet to
//! send if it exits with input unread, and a socket that only sends never has any: so what has been
//! written survives the sender's exit. Nor need two ranks that dial at once agree on anything.

mod state;

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use self::state::LinkState;
use super::Rail;
use crate::error::{Error, Result, failed_to};
use crate::link::net::channel::FIRST;
use crate::link::token::{INCOMING, OUTGOING};
use crate::secure::LINK_PROOF_BYTES;
use crate::sys::poller::{Interest, Poller};
use crate::sys::span::{Span, SpanMut};
use crate::sys::tcp::Connection;

/// An incoming connection has no replies for acknowledgements to ride on, so Linux would send one
/// for each message, which makes a short message take up to half as long again. They are held back
/// for fewer frames than the ten packets that a sender starts with. One whose window has shrunk is
/// answered when we come to wait for it.
const MOST_UNACKNOWLEDGED: usize = 8;

pub(crate) struct Tcp {
    peer: usize,
    address: SocketAddr,
    poller: Arc<Poller>,
    /// The proof that starts the outgoing connection, and how much of it has been written.
    greeting: [u8; LINK_PROOF_BYTES],
    greeted: usize,
    /// Each while it is open, with what the poller would report of it.
    outgoing: Option<(Connection, Option<Interest>)>,
    incoming: Option<(Connection, Option<Interest>)>,
    has_peer_dialled: bool,
    /// How many bytes have been read in all, and how many frames since the last acknowledgement.
    received: u64,
    unacknowledged: usize,
    pub state: LinkState,
}

impl Tcp {
    /// Starts connecting to `peer`.
    pub fn dial(
        (peer, address): (usize, SocketAddr),
        greeting: [u8; LINK_PROOF_BYTES],
        poller: Arc<Poller>,
    ) -> Result<Self> {
        let mut tcp = Self {
            peer,
            address,
            poller,
            greeting,
            greeted: 0,
            outgoing: None,
            incoming: None,
            has_peer_dialled: false,
            received: 0,
            unacknowledged: 0,
            state: LinkState::default(),
        };
        tcp.connect().map(|()| tcp)
    }

    fn connect(&mut self) -> Result<()> {
        let outgoing = Connection::new(self.address).map_err(failed_to("open a TCP connection"))?;
        let started = outgoing.connect(self.address);
        (self.outgoing, self.greeted) = (Some((outgoing, None)), 0);
        started.unwrap_or_else(|error| self.end_outgoing(error));
        Ok(())
    }

    /// Call it once the listener has been [searched](Self::needs_search). Tells whether it dialled
    /// again, since our connection may only have been dropped before it was authenticated.
    pub fn redial(&mut self) -> Result<bool> {
        self.state.is_searched_for = self.has_peer_dialled || !self.state.allows_redial();
        if self.state.is_searched_for { Ok(false) } else { self.connect().map(|()| true) }
    }

    /// Takes the peer's connection, which has proved that the peer is who we dialled.
    pub fn admit(&mut self, incoming: Connection) {
        if !std::mem::replace(&mut self.has_peer_dialled, true) {
            self.incoming = Some((incoming, None));
            self.outgoing.iter().for_each(|it| it.0.keep_icmp_errors(self.address, false));
        }
    }

    pub fn is_sending(&self) -> bool {
        self.outgoing.is_some()
    }

    pub fn is_receiving(&self) -> bool {
        self.incoming.is_some()
    }

    /// Whether the peer's connection has come and gone.
    pub fn has_input_ended(&self) -> bool {
        self.has_peer_dialled && self.incoming.is_none()
    }

    /// Whether it has something to write, given whether its channel has.
    pub fn needs_room(&self, has_output: bool) -> bool {
        (has_output || self.greeted < LINK_PROOF_BYTES) && self.is_sending()
    }

    /// Writes what is left of the greeting, and tells whether frames may follow.
    pub fn greet(&mut self) -> bool {
        if self.greeted < LINK_PROOF_BYTES {
            let greeting = self.greeting;
            self.greeted += self.write(&[greeting[self.greeted..].into()]);
        }
        self.greeted == LINK_PROOF_BYTES
    }

    /// Acknowledges the frames that have been read, in case the peer waits for that.
    pub fn acknowledge_now(&mut self) {
        if std::mem::take(&mut self.unacknowledged) > 0 {
            self.incoming.iter().for_each(|(incoming, _)| incoming.acknowledge());
        }
    }

    /// Has the poller report, once, input, an end, and room if that is wanted.
    pub fn watch(&mut self, wants_room: bool) -> Result<()> {
        let input = Interest::READABLE;
        let output = if wants_room { input | Interest::WRITABLE } else { input };
        for (open, kind, wanted) in
            [(&mut self.incoming, INCOMING, input), (&mut self.outgoing, OUTGOING, output)]
        {
            if let Some((connection, watched)) = open
                && watched.is_none_or(|watched| watched | wanted != watched)
            {
                self.poller.watch_once(&*connection, kind + self.peer as u64, wanted)?;
                *watched = Some(wanted);
            }
        }
        Ok(())
    }

    pub fn is_watched_for_room(&self) -> bool {
        matches!(self.outgoing, Some((_, Some(watched))) if watched.is_writable())
    }

    /// Takes the poller's report of a token of this kind, and notices if our connection has ended.
    pub fn note_report(&mut self, kind: u64) {
        match (kind, &mut self.incoming, &mut self.outgoing) {
            (INCOMING, Some((_, watched)), _) | (OUTGOING, _, Some((_, watched))) => {
                *watched = None
            }
            _ => {}
        }
        if let Some(error) = self.outgoing.as_ref().and_then(|(outgoing, _)| outgoing.end()) {
            self.end_outgoing(error);
        }
    }

    /// Whether the peer may have gone, with its connection still waiting at the listener.
    pub fn needs_search(&self) -> bool {
        !self.is_sending() && !self.state.is_searched_for
    }

    /// Goes on finding out why our connection has ended. All that came before `now` has been read.
    pub fn judge(&mut self, now: Instant) {
        self.state.judge(self.is_receiving().then_some(self.received), now);
        if self.state.is_reset {
            // The peer may have no other way to learn of it.
            self.end_incoming();
        }
    }

    /// Whether the peer has gone, and all that it sent has been read.
    pub fn has_peer_exited(&self) -> bool {
        self.is_broken() && !self.state.is_reset && self.state.obstacle.is_none()
    }

    /// Whether it is known why nothing more will pass.
    pub fn is_broken(&self) -> bool {
        let LinkState { is_reset, is_searched_for, ref obstacle, .. } = self.state;
        is_reset || is_searched_for && (obstacle.is_some() || !self.is_receiving())
    }

    pub fn loss(&self) -> Error {
        let Self { peer, address, .. } = *self;
        match &self.state.obstacle {
            _ if self.state.is_reset => Error::Reset(peer),
            Some(error) => Error::Unreachable { peer, address, reason: error.to_string() },
            None => Error::Exited(peer),
        }
    }

    pub fn end_incoming(&mut self) {
        self.incoming.take().into_iter().for_each(|(incoming, _)| self.poller.forget(incoming));
    }

    fn end_outgoing(&mut self, mut error: io::Error) {
        let Some((outgoing, _)) = self.outgoing.take() else { return };
        if error.kind() == ErrorKind::ConnectionRefused && outgoing.has_icmp_error() {
            error = io::Error::other("a firewall has rejected the connection");
        }
        self.poller.forget(outgoing);
        self.state.note_outgoing_end(error);
    }
}

impl Rail for Tcp {
    fn stream(&self) -> usize {
        FIRST
    }

    fn write(&mut self, spans: &[Span<'_>]) -> usize {
        let Some((outgoing, _)) = &self.outgoing else { return 0 };
        outgoing.write(spans).map_err(|error| self.end_outgoing(error)).unwrap_or(0)
    }

    fn read(&mut self, spans: &[SpanMut<'_>]) -> usize {
        let Some((incoming, _)) = &self.incoming else { return 0 };
        let count = incoming.read(spans).unwrap_or_else(|error| {
            self.state.note_incoming_end(&error);
            self.end_incoming();
            0
        });
        self.received += count as u64;
        count
    }

    fn acknowledge(&mut self, frames: usize) -> u64 {
        self.unacknowledged += frames;
        if self.unacknowledged >= MOST_UNACKNOWLEDGED {
            self.acknowledge_now();
        }
        u64::MAX
    }
}
