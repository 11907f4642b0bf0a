//! When the poller reports a link's sockets.
//!
//! A waiting thread reads the sockets itself, and a poller that reported every message too would
//! take its core from it. So a socket is reported once, and watched again only when a thread goes
//! to sleep or after a rest, which still lets a rank that is busy elsewhere answer its peers.

use std::time::{Duration, Instant};

use super::link::{Connection, TcpLink};
use crate::error::Result;
use crate::sys::poller::{Interest, Poller};

pub(super) const REST: Duration = Duration::from_millis(10);

/// Poller tokens: one of these, plus a rank or an unauthenticated connection's number.
pub(super) const INCOMING: u64 = 1 << 60;
pub(super) const OUTGOING: u64 = 2 << 60;
pub(super) const UNAUTHENTICATED: u64 = 3 << 60;
pub(super) const LISTENER: u64 = 4 << 60;
pub(super) const COMPLETIONS: u64 = 5 << 60;
pub(super) const KINDS: u64 = 7 << 60;

/// What the poller would report of one link.
#[derive(Default)]
pub(super) struct Watch {
    input: bool,
    completions: bool,
    /// The outgoing connection's end, and whether room in it too.
    output: Option<bool>,
    /// Since when it has been less than there is to watch.
    pub resting_since: Option<Instant>,
}

impl Watch {
    pub fn note_report(&mut self, token: u64) {
        match token & KINDS {
            INCOMING => self.input = false,
            COMPLETIONS => self.completions = false,
            _ => self.output = None,
        }
        self.resting_since.get_or_insert_with(Instant::now);
    }

    /// Sees to it that a new completion channel comes to be watched.
    pub fn adopt_channel(&mut self, link: &mut TcpLink) {
        if !self.completions && link.rdma().is_some() {
            self.resting_since.get_or_insert_with(Instant::now);
        }
    }

    /// Whether the link has output that nothing would prompt anybody to write.
    pub fn misses_room(&self, link: &TcpLink) -> bool {
        link.awaits_socket() && self.output != Some(true)
    }

    /// Watches all that the link is waiting for.
    pub fn resume(&mut self, rank: usize, link: &mut TcpLink, poller: &Poller) -> Result<()> {
        self.resting_since = None;
        if let Some(stream) = link.incoming.stream().filter(|_| !self.input) {
            poller.watch_once(stream, INCOMING + rank as u64, Interest::READABLE)?;
            self.input = true;
        }
        if let Some(stream) =
            link.outgoing.stream().filter(|_| self.output.is_none() || self.misses_room(link))
        {
            let room = if link.awaits_socket() { Interest::WRITABLE } else { Interest::READABLE };
            poller.watch_once(stream, OUTGOING + rank as u64, Interest::READABLE | room)?;
            self.output = Some(link.awaits_socket());
        }
        if let Some(rdma) = link.rdma().filter(|_| !self.completions) {
            rdma.arm();
            poller.watch_once(&*rdma, COMPLETIONS + rank as u64, Interest::READABLE)?;
            self.completions = true;
            if rdma.poll() {
                poller.wake();
            }
        }
        Ok(())
    }
}

/// Closes the link's connections that have ended.
pub(super) fn close_ended(link: &mut TcpLink, poller: &Poller) {
    for connection in [&mut link.incoming, &mut link.outgoing] {
        if let Connection::Ended(stream) = connection
            && let Some(stream) = stream.take()
        {
            poller.forget(stream);
        }
    }
}
