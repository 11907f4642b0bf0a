//! One peer's channel and rails, and when each rail is read, written and watched.
//!
//! A waiting thread reads the rails itself, and a poller that reported every message too would
//! take its core from it. So a rail is reported once, and watched again only when a thread goes to
//! sleep or after a rest, which still lets a rank that is busy elsewhere answer its peers.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::Network;
use super::channel::{Bytes, Channel, FIRST, Payload, Sought};
use super::rail::Rail;
use super::rail::rdma::Rdma;
use super::rail::tcp::Tcp;
use super::route::Route;
use crate::error::{Error, Result};
use crate::link::token::COMPLETIONS;
use crate::link::{Notice, Packet};
use crate::secure::prove_link;
use crate::sys::tcp::Connection;
use crate::wire::{Envelope, MAX_CONTROL};

const REST: Duration = Duration::from_millis(10);

pub(crate) struct NetLink {
    pub channel: Channel,
    pub(super) tcp: Tcp,
    pub(super) rdma: Option<Box<Rdma>>,
    #[cfg(test)]
    pub simulated: Option<super::rail::simulated::Simulated>,
    pub(super) route: Route,
    /// Why the rail that carried the messages has broken, unless that is TCP.
    pub fault: Option<String>,
    /// The bursts in which the sockets were last found empty and full.
    empty_in: Option<u64>,
    full_in: Option<u64>,
    /// Since when the poller has watched less than there is to watch.
    resting_since: Option<Instant>,
    pub(super) is_listed: bool,
    is_reported_lost: bool,
}

impl NetLink {
    /// Starts connecting to `peer`.
    pub fn dial(peer: usize, address: SocketAddr, network: &Network) -> Result<Self> {
        let greeting = prove_link(&network.secret, network.rank, peer);
        let mut channel = Channel::new(peer);
        let mut link = Self {
            tcp: Tcp::dial((peer, address), greeting, network.poller.clone())?,
            rdma: None,
            #[cfg(test)]
            simulated: None,
            route: Route::new(&mut channel, network),
            channel,
            fault: None,
            empty_in: None,
            full_in: None,
            resting_since: None,
            is_listed: false,
            is_reported_lost: false,
        };
        link.watch(network).map(|()| link)
    }

    /// Takes the peer's connection, which has proved that the peer is who we dialled.
    pub fn admit(&mut self, incoming: Connection, network: &mut Network) -> Result<()> {
        self.tcp.admit(incoming);
        self.channel.trust();
        self.rest();
        self.read(None, network)
    }

    /// Queues a message, and returns its serial number.
    pub fn send(
        &mut self,
        (envelope, step): (&Envelope, u32),
        bytes: Bytes,
        network: &mut Network,
    ) -> Result<u64> {
        let message = self.channel.number(envelope.key_at(step), envelope.fingerprint, bytes);
        let serial = message.serial;
        match self.route {
            Route::Settled => self.channel.send(message),
            _ => self.send_by_rdma(message, network)?,
        }
        Ok(serial)
    }

    /// Queues a control packet, if it can.
    pub fn tell(&mut self, packet: &Packet, network: &mut Network) {
        let bytes = postcard::to_stdvec(packet).ok().filter(|bytes| bytes.len() <= MAX_CONTROL);
        if let Some(bytes) = bytes.filter(|_| self.tcp.is_sending()) {
            self.channel.post(&bytes, &mut network.shared.pool);
        }
    }

    /// Whether a message is in the kernel's hands, or the peer's. Fails if it never will be.
    pub fn is_sent(&mut self, serial: u64, network: &mut Network) -> Result<bool> {
        if !self.channel.is_sent(serial) {
            // For credit, and because the peer may be waiting for the same.
            self.read_messages(None, network)?;
            self.write(network);
        }
        match self.channel.is_sent(serial) {
            false if self.is_broken() => Err(self.loss()),
            is_sent => Ok(is_sent),
        }
    }

    /// The payload of the sought message, if it has come. Fails if it never will.
    pub fn find(
        &mut self,
        sought: &Sought<'_>,
        network: &mut Network,
    ) -> Result<Option<*const u8>> {
        if !self.channel.has(sought) {
            self.read_messages(Some(sought), network)?;
        }
        match self.channel.find(sought)? {
            None if self.is_broken() || self.tcp.has_input_ended() => Err(self.loss()),
            found => Ok(found),
        }
    }

    /// Takes the message last found off the link. It is charged until the channel frees its
    /// payload. One that RDMA has placed has none.
    pub fn take(&mut self, network: &mut Network) -> Option<Payload> {
        let (key, payload) = self.channel.take_found();
        self.with_rdma(network, |rdma| rdma.direct.finish(key));
        payload
    }

    /// Ends the reading of the message last found.
    pub fn finish(&mut self, network: &mut Network) {
        if let Some(payload) = self.take(network) {
            self.channel.free(payload, &mut network.shared.pool);
        }
    }

    /// Drops what has come for a context, and stops using its memory.
    pub fn purge(&mut self, context: u64, network: &mut Network) {
        // This hands the context's unfinished writes to the channel, so it goes first.
        self.with_rdma(network, |rdma| rdma.direct.revoke(context));
        self.channel.purge(context, &mut network.shared.pool);
    }

    /// Takes all that has come, so that the peer does not wait for room.
    pub fn drain(&mut self, network: &mut Network) -> Result<()> {
        self.read(None, network).map(|()| self.tcp.acknowledge_now())
    }

    /// Writes what the rails have room for, and tells whether the link is to stay listed.
    pub fn flush(&mut self, network: &mut Network) -> bool {
        self.write(network);
        network.needs_service |= self.tcp.needs_search() || self.unreported_loss().is_some();
        self.is_listed = self.needs_room() || self.has_rdma_output();
        self.is_listed
    }

    /// Sees to it that something prompts the writing of what is left.
    pub fn watch_for_room(&mut self, network: &mut Network) {
        if self.needs_room()
            && !self.tcp.is_watched_for_room()
            && (network.has_sleeper || self.resting_since.is_none())
        {
            self.watch_or_report(network);
        }
    }

    /// The progress thread meets a failure to watch again, and can report it.
    pub fn watch_or_report(&mut self, network: &mut Network) {
        if self.watch(network).is_err() {
            self.rest();
            network.needs_service = true;
        }
    }

    /// Ends a rest, wakes the poller at a deadline, and tells when to call this again.
    pub fn keep_time(&mut self, now: Instant, network: &Network) -> Result<Option<Instant>> {
        if self.resting_since.is_some_and(|since| since + REST <= now) {
            self.watch(network)?;
        }
        let rdma = self.rdma.as_ref().and_then(|rdma| rdma.deadline);
        let deadline = self.tcp.state.deadline().into_iter().chain(rdma).min();
        if deadline.is_some_and(|deadline| deadline <= now) {
            network.poller.wake();
        }
        Ok(self.resting_since.map(|since| since + REST).into_iter().chain(deadline).min())
    }

    /// Takes the poller's report of a token of this kind.
    pub fn service(&mut self, kind: u64, network: &mut Network) -> Result<()> {
        if let Some(rdma) = self.rdma.as_mut().filter(|_| kind == COMPLETIONS) {
            rdma.is_watched = false;
        }
        self.tcp.note_report(kind);
        self.rest();
        self.read(None, network)
    }

    /// Whether the peer may have gone, with its connection still waiting at the listener.
    pub fn needs_search(&self) -> bool {
        self.tcp.needs_search()
    }

    /// Call it once the listener has been searched. No message has been on a connection that is
    /// dialled again.
    pub fn end_search(&mut self, network: &Network) -> Result<()> {
        if self.tcp.redial()? {
            self.channel.restart(FIRST);
            self.full_in = None;
            self.watch(network)?;
        }
        Ok(())
    }

    /// Goes on finding out why the outgoing connection has ended, if it has.
    pub fn look_into_end(&mut self, network: &mut Network) -> Result<()> {
        if !self.tcp.state.is_searched_for {
            return Ok(());
        }
        // The time comes first: this process may be stopped between the two.
        let (now, read) = (Instant::now(), self.read(None, network));
        self.tcp.judge(now);
        read
    }

    /// How the link has been lost, the first time that it is asked after that.
    pub fn report_loss(&mut self) -> Option<Notice> {
        self.unreported_loss().inspect(|_| self.is_reported_lost = true)
    }

    fn unreported_loss(&self) -> Option<Notice> {
        match self.fault.is_some() || self.tcp.state.is_reset {
            _ if self.is_reported_lost => None,
            true => Some(Notice::Reset(self.channel.peer)),
            false => self.tcp.has_peer_exited().then_some(Notice::Exit(self.channel.peer)),
        }
    }

    fn is_broken(&self) -> bool {
        self.fault.is_some() || self.tcp.is_broken()
    }

    #[cold]
    fn loss(&self) -> Box<Error> {
        Box::new(if self.fault.is_some() {
            Error::Reset(self.channel.peer)
        } else {
            self.tcp.loss()
        })
    }

    pub(super) fn rest(&mut self) {
        self.resting_since.get_or_insert_with(Instant::now);
    }

    /// Has the poller report all that the link is waiting for.
    fn watch(&mut self, network: &Network) -> Result<()> {
        self.resting_since = None;
        self.tcp.watch(self.needs_room())?;
        self.rdma.as_mut().map_or(Ok(()), |rdma| rdma.watch(&network.poller))
    }

    fn needs_room(&self) -> bool {
        self.tcp.needs_room(self.channel.has_output(FIRST))
    }

    fn write(&mut self, network: &mut Network) {
        if self.has_rdma_output() {
            self.write_rdma(network);
        }
        if self.needs_room() && self.full_in != Some(network.burst) {
            if self.tcp.greet() {
                self.tcp.send(&mut self.channel, &mut network.shared);
            }
            self.full_in = self.needs_room().then_some(network.burst);
        }
    }

    /// As [`read`](Self::read), but makes no system call once messages come by RDMA.
    fn read_messages(&mut self, sought: Option<&Sought<'_>>, network: &mut Network) -> Result<()> {
        if self.route == Route::Rdma {
            return self.read_rdma(network);
        }
        self.want_rdma(network);
        self.read(sought, network)
    }

    /// Reads every rail until it has no more, or the `sought` message has come.
    fn read(&mut self, sought: Option<&Sought<'_>>, network: &mut Network) -> Result<()> {
        if self.tcp.is_receiving() && self.empty_in != Some(network.burst) {
            let has_more = self.tcp.receive(&mut self.channel, sought, &mut network.shared);
            network.shared.moved |= !self.tcp.is_receiving();
            self.empty_in = (!self.check_read(has_more, network)?).then_some(network.burst);
        }
        #[cfg(test)]
        if let Some(rail) = &mut self.simulated {
            self.fault = rail.turn(&mut self.channel, sought, &mut network.shared)?;
        }
        if self.route != Route::Settled {
            self.read_rdma(network)?;
            self.review_rdma(network);
        }
        Ok(())
    }

    /// Heeds the notes that a read has brought. If it was damaged, nothing more is read.
    #[inline]
    pub(super) fn check_read(&mut self, read: Result<bool>, network: &mut Network) -> Result<bool> {
        if read.is_ok() && self.channel.notes.is_empty() {
            return read;
        }
        self.heed_notes(network).and(read).inspect_err(|_| {
            self.end_rdma();
            self.tcp.end_incoming();
        })
    }
}
