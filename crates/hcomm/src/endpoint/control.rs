//! What travels over an endpoint's sockets: link set-up, wake-ups, control messages and announcements.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::{Endpoint, Link, Outcome, connect};
use crate::error::{Error, Result};
use crate::link::shm::{Dialler, Presence};
use crate::link::{Notice, Packet, token};
use crate::memory::{PeerBlock, Segment};
use crate::secure::OBSERVER;
use crate::sys::poller::Ready;
use crate::sys::tcp::Connection;
use crate::wire::MAX_CONTROL;

/// How long no connection is accepted after an error.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(250);

/// Connections that keep coming must not keep this thread from all else.
const LONGEST_BACKLOG: usize = 4096;

impl Endpoint {
    /// Sends a few bytes to `rank`'s progress thread. They are lost if it has stopped reading,
    /// and where that shows at once, this returns false.
    pub fn post(&mut self, rank: usize, bytes: Vec<u8>) -> bool {
        self.tell(rank, &Packet::Control(bytes))
    }

    /// Tells every rank something about a context, unless something has been said already.
    pub fn announce(&mut self, context: u64, bytes: Vec<u8>) {
        if self.announcements.contains_key(&context) {
            return;
        }
        self.announcements.insert(context, bytes.clone());
        // Every link, not just the overlay's, so that the news arrives before a close does.
        let packet = Packet::Announcement { context, bytes };
        for rank in self.linked.clone() {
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
        if let Link::Shm((link, local)) = self.link(rank)?
            && link.sockets.send(&Packet::Offer(context), &[segment.as_fd()], local)?
        {
            return Ok(Outcome::Done);
        }
        self.wait_for(rank)
    }

    pub(crate) fn take_segment(&mut self, rank: usize, context: u64) -> Option<Segment> {
        self.offers.remove(&(rank, context))
    }

    /// Maps the `len` bytes at `offset` of `rank`'s heap for writing, which that has granted.
    pub fn map_block(&mut self, rank: usize, offset: usize, len: usize) -> Result<PeerBlock> {
        match self.link(rank)? {
            Link::Shm((link, _)) => link.map_block(offset, len),
            Link::Net(_) => Err(Error::Damaged(rank).into()),
        }
    }

    /// Handles what the poller found. After an error this endpoint takes no connections for a
    /// while.
    pub fn service(&mut self, ready: &Ready, notices: &mut Vec<Notice>) -> Result<()> {
        let result = self.try_service(ready, notices);
        if result.is_err() {
            self.listen_again_at = Some(Instant::now() + ACCEPT_BACKOFF);
            // A connection that cannot be accepted would end every wait at once.
            self.poller.forget(&self.local.listener);
            self.network.listeners.iter().for_each(|listener| self.poller.forget(listener));
        }
        result
    }

    /// Does what has fallen due, and tells how soon to call this again.
    pub fn keep_time(&mut self) -> Result<Option<Duration>> {
        let now = Instant::now();
        if self.listen_again_at.take_if(|until| *until <= now).is_some() {
            self.listen()?;
        }
        let mut soonest = self.listen_again_at.into_iter().chain(self.observers.due(now)).min();
        for &rank in &self.linked {
            if let Some(Link::Net(link)) = &mut self.links[rank] {
                soonest = soonest.into_iter().chain(link.keep_time(now, &self.network)?).min();
            }
        }
        Ok(soonest.map(|due| due.saturating_duration_since(now)))
    }

    pub(super) fn listen(&self) -> Result<()> {
        self.poller.watch(&self.local.listener, token::LOCAL_LISTENER)?;
        self.network.listeners.iter().try_for_each(|it| self.poller.watch(it, token::LISTENER))
    }

    fn heed(&mut self, from: usize, packet: Packet, notices: &mut Vec<Notice>) {
        match packet {
            Packet::Control(bytes) => notices.push(Notice::Control { from, bytes }),
            Packet::Announcement { context, bytes } => {
                self.announce(context, bytes);
                notices.push(Notice::Announcement(context));
            }
            Packet::Hello { .. } | Packet::Wake | Packet::Offer(_) | Packet::Observer => {}
        }
    }

    fn try_service(&mut self, ready: &Ready, notices: &mut Vec<Notice>) -> Result<()> {
        // The caller goes on to wake every sleeper.
        (self.network.has_sleeper, self.network.burst) = (false, self.network.burst + 1);
        // One failure must not skip the rest, which the poller would report for ever, or never.
        let mut result = Ok(());
        for &token in &ready.tokens {
            let (rail @ (kind, _), rank) = token::parts(token);
            result = result.and(match kind {
                token::LOCAL_LISTENER | token::LISTENER => self.accept(token),
                token::LOCAL_UNAUTHENTICATED | token::UNAUTHENTICATED => self.greet(token),
                _ if token == token::PORTS => {
                    self.network.adapter.iter().try_for_each(|it| it.read_events())
                }
                _ => match self.link(rank)? {
                    Link::Shm(_) => self.read(rank, notices),
                    Link::Net((link, _)) => {
                        link.service(rail);
                        Ok(())
                    }
                },
            });
        }
        if !self.network.listeners.is_empty() {
            result = result.and(self.try_each_link(|link| match link {
                Link::Shm(_) => Ok(()),
                Link::Net((link, network)) => link.review(network),
            }));
            self.write_remote();
        }
        for (rank, bytes) in std::mem::take(&mut self.network.shared.mail) {
            if let Ok(packet) = postcard::from_bytes(&bytes) {
                self.heed(rank, packet, notices);
            }
        }
        for index in 0..self.linked.len() {
            let rank = self.linked[index];
            match self.link(rank)? {
                Link::Net((link, _)) => {
                    notices.extend(link.report_loss());
                    let events = link.take_warnings();
                    self.warn_of(rank, events);
                }
                Link::Shm((link, _)) if link.sockets.presence == Presence::Exiting => {
                    let is_attached = link.is_attached();
                    result = result.and(self.finish_exit(rank, is_attached, notices));
                }
                // An earlier attempt may have found the peer busy.
                link => result = result.and(connect(link)),
            }
        }
        result
    }

    /// Sends a packet, if it can.
    fn tell(&mut self, rank: usize, packet: &Packet) -> bool {
        match self.link(rank) {
            Ok(Link::Shm((link, local))) => link.sockets.send(packet, &[], local).unwrap_or(false),
            Ok(Link::Net((link, network))) => {
                link.tell(packet, network);
                self.flush_remote();
                true
            }
            Err(_) => false,
        }
    }

    /// Takes the connections that are waiting at the listener with this token.
    fn accept(&mut self, listener: u64) -> Result<()> {
        for _ in 0..LONGEST_BACKLOG {
            let accepted = match listener {
                token::LISTENER => self.network.accept()?,
                _ => self.local.accept()?,
            };
            let Some(token) = accepted else { break };
            self.greet(token)?;
        }
        Ok(())
    }

    /// Gives a new connection to its link or to the observers, once it has proved whose it is.
    fn greet(&mut self, token: u64) -> Result<()> {
        if token & token::KINDS == token::UNAUTHENTICATED {
            match self.network.greet(token) {
                Some((OBSERVER, (opening, _))) => self.observers.admit(opening),
                Some((rank, incoming)) => {
                    if let Link::Net((link, network)) = self.link(rank)? {
                        link.admit(incoming, network)?;
                    }
                }
                None => {}
            }
            return Ok(());
        }
        match self.local.greet(token)? {
            Some(Dialler::Peer(rank, incoming, memory)) => {
                if let Link::Shm((link, local)) = self.link(rank)?
                    && !link.is_attached()
                {
                    link.attach(memory, local)?;
                    link.sockets.admit(incoming, local)?;
                }
            }
            // An observer's trouble is not the job's.
            Some(Dialler::Observer(file)) => {
                drop(Connection::adopt(file).map(|it| self.network.enter(it)));
            }
            None => {}
        }
        Ok(())
    }

    /// Looks for the connection of a peer that may have exited before it was accepted.
    fn search(&mut self) -> Result<()> {
        let accepted = self.accept(token::LOCAL_LISTENER);
        let tokens = self.local.unauthenticated.tokens();
        tokens.into_iter().map(|token| self.greet(token)).fold(accepted, Result::and)
    }

    /// Takes the packets that `rank`, on this server, has sent.
    fn read(&mut self, rank: usize, notices: &mut Vec<Notice>) -> Result<()> {
        let mut buffer = [0; MAX_CONTROL];
        while let Link::Shm((link, _)) = self.link(rank)?
            && let Some((packet, mut files)) = link.sockets.receive(&mut buffer)?
        {
            if let Packet::Offer(context) = packet {
                let file = files.pop().filter(|_| !self.has_closed(context));
                self.offers.extend(file.and_then(Segment::adopt).map(|it| ((rank, context), it)));
            }
            self.heed(rank, packet, notices);
        }
        Ok(())
    }

    /// Picks up all that `rank`, on this server, sent before it exited.
    fn finish_exit(
        &mut self,
        rank: usize,
        is_attached: bool,
        notices: &mut Vec<Notice>,
    ) -> Result<()> {
        let found = if is_attached { Ok(()) } else { self.search() };
        let read = self.read(rank, notices);
        if let Link::Shm((link, local)) = self.link(rank)? {
            link.sockets.close(local);
        }
        notices.push(Notice::Exit(rank));
        found.and(read)
    }
}

#[cfg(all(test, not(loom)))]
mod fuzz;
