//! What travels over an endpoint's sockets: link set-up, wake-ups, letters and announcements.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{Endpoint, Outcome, Presence};
use crate::error::Result;
use crate::memory::Segment;
use crate::notice::Notice;
use crate::secure::Secret;
use crate::sys::poller::Ready;
use crate::sys::socket::{Attempt, Socket};
use crate::tcp::Network;
use crate::wire::MAX_CONTROL;

/// Poller tokens. Those below these are ranks.
pub(super) const LISTENER: u64 = 1 << 32;
pub(super) const FIRST_UNAUTHENTICATED: u64 = LISTENER + 1;

const DEAFNESS: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
enum Packet {
    /// The first packet, which brings the sender's outbox and heap.
    Hello {
        secret: Secret,
        rank: usize,
    },
    Wake,
    Letter(Vec<u8>),
    Announcement {
        context: u64,
        bytes: Vec<u8>,
    },
    /// It brings a segment for this context.
    Offer(u64),
}

impl Endpoint {
    /// Sends a few bytes to `rank`'s progress thread. They are lost if it has stopped reading.
    pub fn post(&mut self, rank: usize, bytes: Vec<u8>) {
        self.tell(rank, &Packet::Letter(bytes));
    }

    /// Tells every rank something about a context, unless something has been said already.
    pub fn announce(&mut self, context: u64, bytes: Vec<u8>) {
        if self.announcements.contains_key(&context) {
            return;
        }
        self.announcements.insert(context, bytes.clone());
        // Every link, not just the overlay's, so that the news arrives before a close does.
        let packet = Packet::Announcement { context, bytes };
        let remote = self.network.iter().flat_map(|network| network.linked());
        for rank in remote.chain(self.linked.iter().copied()).collect::<Vec<_>>() {
            self.tell(rank, &packet);
        }
    }

    /// Tells `rank` again what was announced about a context, which a full socket may have lost.
    pub fn repeat_announcement(&mut self, rank: usize, context: u64) {
        if let Some(bytes) = self.announcements.get(&context).cloned() {
            self.tell(rank, &Packet::Announcement { context, bytes });
        }
    }

    /// The first thing announced about a context, by any rank.
    pub fn announcement(&self, context: u64) -> Option<&[u8]> {
        self.announcements.get(&context).map(Vec::as_slice)
    }

    /// Passes a segment to `rank`, which is on this server.
    pub(crate) fn offer_segment(
        &mut self,
        rank: usize,
        context: u64,
        segment: &Segment,
    ) -> Result<Outcome> {
        if self.connect(rank)?
            && let Some(socket) = &self.peer(rank)?.outgoing
            && let Attempt::Done(()) = socket.send(&Packet::Offer(context), &[segment.as_fd()])?
        {
            return Ok(Outcome::Done);
        }
        self.wait_for(rank)
    }

    pub(crate) fn take_segment(&mut self, rank: usize, context: u64) -> Option<Segment> {
        self.offers.remove(&(rank, context))
    }

    /// Handles what the poller found. After an error this endpoint takes no connections for a while.
    pub fn service(&mut self, ready: &Ready, notices: &mut Vec<Notice>) -> Result<()> {
        let result = self.try_service(ready, notices);
        if result.is_err() {
            self.deaf_until = Some(Instant::now() + DEAFNESS);
            // A connection that cannot be accepted would end every wait at once.
            self.poller.forget(&self.listener);
            self.network.iter().for_each(|network| network.stop_listening());
        }
        result
    }

    /// Does what has fallen due, and tells how soon to call this again.
    pub fn keep_time(&mut self) -> Result<Option<Duration>> {
        if self.deaf_until.take_if(|until| *until <= Instant::now()).is_some() {
            self.poller.watch(&self.listener, LISTENER)?;
            self.network.iter().try_for_each(|network| network.listen())?;
        }
        let deafness = self.deaf_until.map(|until| until.saturating_duration_since(Instant::now()));
        let links = self.network.as_mut().map_or(Ok(None), |network| network.keep_time())?;
        Ok(deafness.into_iter().chain(links).min())
    }

    fn heed(&mut self, from: usize, packet: Packet, notices: &mut Vec<Notice>) {
        match packet {
            Packet::Letter(bytes) => notices.push(Notice::Letter { from, bytes }),
            Packet::Announcement { context, bytes } => {
                self.announce(context, bytes);
                notices.push(Notice::Announcement(context));
            }
            Packet::Hello { .. } | Packet::Wake | Packet::Offer(_) => {}
        }
    }

    fn try_service(&mut self, ready: &Ready, notices: &mut Vec<Notice>) -> Result<()> {
        let tokens = ready.tokens.iter().copied();
        // One failure must not skip the rest, which the poller would report for ever, or never.
        let (mut result, mut mail) = (Ok(()), Vec::new());
        if let Some(network) = &mut self.network {
            result = network.service(tokens.clone().filter(|&token| Network::owns(token)));
            mail = network.take_mail();
        }
        for (rank, bytes) in mail {
            if let Ok(packet) = postcard::from_bytes(&bytes) {
                self.heed(rank, packet, notices);
            }
        }
        notices.extend(self.network.iter_mut().flat_map(|network| network.new_losses()));
        for token in tokens.filter(|&token| !Network::owns(token)) {
            result = result.and(match token {
                LISTENER => self.accept(),
                FIRST_UNAUTHENTICATED.. => self.greet(token),
                rank => self.read(rank as usize, notices),
            });
        }
        for index in 0..self.linked.len() {
            let rank = self.linked[index];
            result = result.and(match self.peer(rank)?.presence {
                Presence::Leaving => self.see_off(rank, notices),
                // An earlier attempt may have found the peer busy.
                _ => self.connect(rank).map(drop),
            });
        }
        result
    }

    /// Opens our half of the link to `rank`, and tells whether what we write now reaches it.
    #[inline(always)]
    pub(super) fn connect(&mut self, rank: usize) -> Result<bool> {
        let peer = self.peer(rank)?;
        match peer.presence {
            Presence::Here if peer.outgoing.is_none() => self.dial(rank),
            presence => Ok(presence == Presence::Here),
        }
    }

    #[cold]
    fn dial(&mut self, rank: usize) -> Result<bool> {
        let hello = Packet::Hello { secret: self.roster.secret, rank: self.rank };
        let memory = [self.outbox.segment.as_fd(), self.heap.segment.as_fd()];
        let attempt = match Socket::connect(self.roster.addresses[rank])? {
            Attempt::Done(socket) => socket.send(&hello, &memory)?.map(|()| socket),
            unconnected => unconnected,
        };
        match attempt {
            Attempt::Done(socket) => {
                self.poller.watch(&socket, rank as u64)?;
                self.peer(rank)?.outgoing = Some(socket);
                return Ok(true);
            }
            Attempt::Busy => {}
            Attempt::Closed => {
                self.peer(rank)?.presence = Presence::Leaving;
                self.poller.wake();
            }
        }
        Ok(false)
    }

    #[cold]
    pub(super) fn wake(&mut self, rank: usize) {
        self.tell(rank, &Packet::Wake);
    }

    /// A full socket will wake its reader anyway, and a closed one is noticed by the poller.
    fn tell(&mut self, rank: usize, packet: &Packet) {
        if let Some(network) = self.network_to(rank) {
            if let Some(bytes) =
                postcard::to_stdvec(packet).ok().filter(|bytes| bytes.len() <= MAX_CONTROL)
            {
                network.post(rank, &bytes);
            }
        } else if let Ok(true) = self.connect(rank)
            && let Some(socket) = self.peers[rank].as_ref().and_then(|peer| peer.outgoing.as_ref())
        {
            let _ = socket.send(packet, &[]);
        }
    }

    fn accept(&mut self) -> Result<()> {
        while let Some(socket) = self.listener.accept()? {
            let token = self.unauthenticated.enter(socket, &self.poller)?;
            self.greet(token)?;
        }
        Ok(())
    }

    /// Reads a new connection's greeting, and drops it if it is no peer.
    fn greet(&mut self, token: u64) -> Result<()> {
        let Some(socket) = self.unauthenticated.get(token) else { return Ok(()) };
        let first = socket.receive(&mut [0; 128]);
        if let Ok(Attempt::Busy) = first {
            return Ok(());
        }
        let Some(socket) = self.unauthenticated.leave(token, &self.poller) else { return Ok(()) };
        match first? {
            Attempt::Done((Packet::Hello { secret, rank }, files))
                if secret == self.roster.secret && rank < self.peers.len() =>
            {
                self.admit(rank, socket, files)
            }
            _ => Ok(()),
        }
    }

    fn admit(&mut self, rank: usize, socket: Socket, files: Vec<OwnedFd>) -> Result<()> {
        let segments: Vec<_> = files.into_iter().filter_map(Segment::adopt).collect();
        let Ok(memory) = segments.try_into() else { return Ok(()) };
        if self.peer(rank)?.link.is_attached() {
            return Ok(());
        }
        let (us, ranks) = (self.rank, self.peers.len());
        self.link(rank)?.attach(us, ranks, memory)?;
        self.poller.watch(&socket, rank as u64)?;
        self.peer(rank)?.incoming = Some(socket);
        self.connect(rank).map(drop)
    }

    /// Takes what `rank` has sent, and notices if either socket has closed.
    fn read(&mut self, rank: usize, notices: &mut Vec<Notice>) -> Result<()> {
        let mut buffer = [0; MAX_CONTROL];
        loop {
            let peer = self.peer(rank)?;
            // Nothing arrives on the outgoing socket but its end.
            let Some(socket) = peer.incoming.as_ref().or(peer.outgoing.as_ref()) else {
                return Ok(());
            };
            match socket.receive(&mut buffer)? {
                Attempt::Done((Packet::Offer(context), mut files)) => {
                    let segment = files.pop().filter(|_| !self.closed.contains(&context));
                    let segment = segment.and_then(Segment::adopt);
                    self.offers.extend(segment.map(|segment| ((rank, context), segment)));
                }
                Attempt::Done((packet, _)) => self.heed(rank, packet, notices),
                Attempt::Busy if !peer.outgoing.as_ref().is_some_and(Socket::is_closed) => {
                    return Ok(());
                }
                Attempt::Busy | Attempt::Closed => {
                    peer.presence = Presence::Leaving;
                    return Ok(());
                }
            }
        }
    }

    /// Picks up all that `rank` sent before it went, even if its connection is not yet accepted.
    fn see_off(&mut self, rank: usize, notices: &mut Vec<Notice>) -> Result<()> {
        let mut result = Ok(());
        if !self.peer(rank)?.link.is_attached() {
            result = self.accept();
            for token in self.unauthenticated.tokens() {
                result = result.and(self.greet(token));
            }
        }
        result = result.and(self.read(rank, notices));
        let peer = self.peer(rank)?;
        peer.presence = Presence::Gone;
        notices.push(Notice::Exit(rank));
        for socket in [peer.incoming.take(), peer.outgoing.take()].into_iter().flatten() {
            self.poller.forget(socket);
        }
        result
    }
}

#[cfg(all(test, not(loom)))]
mod fuzz;

#[test]
fn packets_are_as_recorded() {
    test_golden::postcard::<Packet>("packet");
}
