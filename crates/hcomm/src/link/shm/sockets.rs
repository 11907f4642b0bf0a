//! The Unix sockets that set a link up, carry its packets, and report the peer's exit.
//!
//! Each side connects to send, so two ranks that start at once need not agree on anything.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::Local;
use crate::error::Result;
use crate::link::{Packet, token};
use crate::sys::socket::{Attempt, Socket};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Presence {
    /// It has yet to be sent our memory.
    Unconnected,
    Connected,
    /// A socket has closed, but what the peer sent before may not have been picked up yet.
    Exiting,
    Exited,
}

pub(crate) struct Sockets {
    peer: usize,
    pub presence: Presence,
    /// The peer's id, once it has connected, if it has one in our namespace.
    pub process: Option<i32>,
    outgoing: Option<Socket>,
    incoming: Option<Socket>,
}

impl Sockets {
    pub fn new(peer: usize) -> Self {
        Self {
            peer,
            presence: Presence::Unconnected,
            process: None,
            outgoing: None,
            incoming: None,
        }
    }

    /// Opens our half of the link, and tells whether what we write now reaches the peer.
    #[inline(always)]
    pub fn connect(&mut self, local: &Local) -> Result<bool> {
        if self.presence == Presence::Connected { Ok(true) } else { self.dial(local) }
    }

    #[cold]
    fn dial(&mut self, local: &Local) -> Result<bool> {
        if self.presence != Presence::Unconnected {
            return Ok(false);
        }
        let hello = Packet::Hello { secret: local.secret, rank: local.rank };
        let memory = [local.outbox.segment.as_fd(), local.heap.segment.as_fd()];
        let attempt = match Socket::connect(local.addresses[self.peer])? {
            Attempt::Done(socket) => socket.send(&hello, &memory)?.map(|()| socket),
            unconnected => unconnected,
        };
        match attempt {
            Attempt::Done(socket) => {
                local.poller.watch(&socket, token::LOCAL + self.peer as u64)?;
                (self.outgoing, self.presence) = (Some(socket), Presence::Connected);
            }
            Attempt::Busy => {}
            Attempt::Closed => {
                self.presence = Presence::Exiting;
                local.poller.wake();
            }
        }
        Ok(self.presence == Presence::Connected)
    }

    /// Takes the peer's connection, and answers it with ours.
    pub fn admit(&mut self, incoming: Socket, local: &Local) -> Result<()> {
        local.poller.watch(&incoming, token::LOCAL + self.peer as u64)?;
        self.process = incoming.process();
        self.incoming = Some(incoming);
        self.connect(local).map(drop)
    }

    /// Tells whether the packet has gone. A full socket will wake its reader anyway, and a closed
    /// one is noticed by the poller.
    #[cold]
    pub fn send(
        &mut self,
        packet: &Packet,
        files: &[BorrowedFd<'_>],
        local: &Local,
    ) -> Result<bool> {
        match (self.connect(local)?, &self.outgoing) {
            (true, Some(socket)) => Ok(matches!(socket.send(packet, files)?, Attempt::Done(()))),
            _ => Ok(false),
        }
    }

    /// The peer's next packet. When there is none, it notices if either socket has closed.
    pub fn receive(&mut self, buffer: &mut [u8]) -> Result<Option<(Packet, Vec<OwnedFd>)>> {
        // Nothing arrives on the outgoing socket but its end.
        let Some(socket) = self.incoming.as_ref().or(self.outgoing.as_ref()) else {
            return Ok(None);
        };
        match socket.receive(buffer)? {
            Attempt::Done(received) => return Ok(Some(received)),
            Attempt::Busy if !self.outgoing.as_ref().is_some_and(Socket::is_closed) => {}
            Attempt::Busy | Attempt::Closed => self.presence = Presence::Exiting,
        }
        Ok(None)
    }

    pub fn close(&mut self, local: &Local) {
        self.presence = Presence::Exited;
        for socket in [self.incoming.take(), self.outgoing.take()].into_iter().flatten() {
            local.poller.forget(socket);
        }
    }
}
