//! One peer's channel and rails, and when each rail is read, written and watched.
//!
//! A waiting thread reads the rails itself, and a poller that reported every message too would
//! take its core from it. So a rail is reported once, and watched again only when a thread goes to
//! sleep or after a rest, which still lets a rank that is busy elsewhere answer its peers.

use std::time::{Duration, Instant};

use super::Network;
use super::channel::{Bytes, Channel, Payload, Sought};
use super::rail::tcp::{Loss, Opening, Tcp};
use super::route::Route;
use crate::error::{Error, Result};
use crate::link::token::COMPLETIONS;
use crate::link::{Fault, Notice, Packet};
use crate::sys::machine;
use crate::wire::{Envelope, MAX_CONTROL};

const REST: Duration = Duration::from_millis(10);

pub(crate) struct NetLink {
    pub channel: Channel,
    pub tcp: Tcp,
    #[cfg(test)]
    pub simulated: Option<super::rail::simulated::Simulated>,
    pub(super) route: Route,
    loss: Option<Loss>,
    is_reported_lost: bool,
    /// The bursts in which the sockets were last found empty and full.
    empty_in: Option<u64>,
    full_in: Option<u64>,
    /// Since when the poller has watched less than there is to watch.
    pub(super) resting_since: Option<Instant>,
    pub(super) is_listed: bool,
    /// How many frames the peer is to acknowledge before this end closes.
    closes_after: u64,
}

impl NetLink {
    /// Starts connecting to `peer`.
    pub fn dial(peer: usize, network: &mut Network) -> Result<Self> {
        let mut channel = Channel::new(peer);
        let mut link = Self {
            tcp: Tcp::dial(&mut channel, network)?,
            #[cfg(test)]
            simulated: None,
            route: Route::new(&mut channel, network),
            channel,
            loss: None,
            is_reported_lost: false,
            empty_in: None,
            full_in: None,
            resting_since: None,
            is_listed: false,
            closes_after: 0,
        };
        link.tcp.rank_paths(&mut link.channel, &network.paths);
        // For the dials' deadlines.
        network.needs_service = true;
        link.watch().map(|()| link)
    }

    /// Takes a connection that has proved to be the peer's.
    pub fn admit(&mut self, (opening, path): (Opening, u8), network: &mut Network) -> Result<()> {
        // What the last one on that path has brought would come again only if the peer lives on.
        self.empty_in = None;
        self.read(None, network)?;
        if self.loss.is_none() { self.tcp.admit(opening, path) } else { Ok(()) }
    }

    /// Queues a message, and returns its serial number.
    pub fn send(
        &mut self,
        (envelope, step): (&Envelope, u32),
        bytes: Bytes,
        network: &mut Network,
    ) -> Result<u64> {
        self.tell_time();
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
        if let Some(bytes) = bytes.filter(|_| self.loss.is_none()) {
            self.channel.post(&bytes, &mut network.shared.pool);
        }
    }

    /// Takes a message's loan back, if it is in the kernel's hands or the peer's. Fails if it never
    /// will be.
    pub fn reclaim(&mut self, serial: u64, network: &mut Network) -> Result<bool> {
        // The acknowledgement may make a copy needless, and frees room that is still in the cache.
        if self.channel.expects_ack(serial) {
            self.empty_in = None;
        } else if self.channel.reclaim(serial, &mut network.shared.pool) {
            return Ok(true);
        }
        // For credit or the acknowledgement, and because the peer may be waiting for the same.
        self.read_messages(None, network)?;
        self.write(network);
        match self.channel.reclaim(serial, &mut network.shared.pool) {
            false if self.loss.is_some() => Err(self.error()),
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
            None if self.loss.is_some() => Err(self.error()),
            found => Ok(found),
        }
    }

    /// Takes the message last found off the link. It is charged until the channel frees its
    /// payload. One that RDMA has placed has none.
    pub fn take(&mut self, network: &mut Network) -> Option<Payload> {
        let (key, payload) = self.channel.take_found();
        self.with_rdma(network, |rdma| rdma.finish(key));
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
        self.with_rdma(network, |rdma| rdma.revoke(context));
        self.channel.purge(context, &mut network.shared.pool);
    }

    /// Takes all that has come, so that the peer does not wait for room.
    pub fn drain(&mut self, network: &mut Network) -> Result<()> {
        self.read(None, network).map(|()| self.tcp.acknowledge_now())
    }

    /// Writes what the rails have room for, and tells whether the link is to stay listed.
    pub fn flush(&mut self, network: &mut Network) -> bool {
        self.write(network);
        self.is_listed = self.tcp.has_output(&self.channel) || self.has_rdma_output();
        self.is_listed
    }

    /// Sees to it that something prompts the writing of what is left.
    pub fn watch_for_room(&mut self, network: &mut Network) {
        if (network.has_sleeper || self.resting_since.is_none())
            && self.tcp.awaits_room_unwatched(&self.channel)
        {
            self.watch_or_report(network);
        }
    }

    /// The progress thread meets a failure to watch again, and can report it.
    pub fn watch_or_report(&mut self, network: &mut Network) {
        if self.watch().is_err() {
            self.rest();
            network.needs_service = true;
        }
    }

    /// Ends a rest, wakes the poller at a deadline, and tells when to call this again.
    pub fn keep_time(&mut self, now: Instant, network: &Network) -> Result<Option<Instant>> {
        if self.resting_since.is_some_and(|since| since + REST <= now) {
            self.watch()?;
        }
        let deadline = self.tcp.deadline().into_iter().chain(self.route.deadline()).min();
        if deadline.is_some_and(|deadline| deadline <= now) {
            network.poller.wake();
        }
        Ok(self.resting_since.map(|since| since + REST).into_iter().chain(deadline).min())
    }

    /// Takes the poller's report of a token of this kind and number. A review follows.
    pub fn service(&mut self, rail: (u64, usize)) {
        if let Some(rdma) = self.route.rdma().filter(|_| rail.0 == COMPLETIONS) {
            rdma.note_report(rail.1);
        }
        self.tcp.service(rail, &mut self.channel);
        self.rest();
    }

    /// Reads every rail, heals those that have broken, and finds out whether the link has ended.
    pub fn review(&mut self, network: &mut Network) -> Result<()> {
        // The time comes first: this process may be stopped between the two.
        let (now, read) = (Instant::now(), self.read(None, network));
        let read = read.and_then(|()| self.review_rdma(network));
        if self.loss.is_none()
            && let Some(loss) = self.tcp.review(now, &mut self.channel)
        {
            self.end(loss, network);
        }
        read.and(self.tcp.watch(&self.channel, self.resting_since.is_some()))
    }

    /// How the link has been lost, the first time that it is asked after that.
    pub fn report_loss(&mut self) -> Option<Notice> {
        let notice = match self.loss.as_ref()? {
            Loss::Exit => Notice::Exit(self.channel.peer),
            Loss::Fault(_) => Notice::Broken(self.channel.peer),
        };
        (!std::mem::replace(&mut self.is_reported_lost, true)).then_some(notice)
    }

    pub fn fault(&self) -> Option<&Fault> {
        let Loss::Fault(fault) = self.loss.as_ref()? else { return None };
        Some(fault)
    }

    /// Asks the peer to acknowledge all that has been queued.
    pub fn start_closing(&mut self) {
        if !self.channel.is_settled() {
            self.closes_after = self.channel.ask_for_ack();
        }
    }

    /// Whether it has done so since, or never will.
    pub fn may_close(&self) -> bool {
        self.channel.acknowledged() >= self.closes_after || self.loss.is_some()
    }

    /// Ends the link, unless it has ended. Its peer learns of that when it dials again.
    #[cold]
    pub(super) fn end(&mut self, loss: Loss, network: &mut Network) {
        if self.loss.is_some() {
            return;
        }
        let loss = self.route.explain(loss);
        let is_exit = matches!(loss, Loss::Exit);
        // After a final reset, the peer's dial must open, for it to find the same.
        if !is_exit && !matches!(loss, Loss::Fault(Fault::Reset)) {
            network.given_up.insert(self.channel.peer);
        }
        self.loss = Some(loss);
        if is_exit {
            self.channel.note_exit(&mut network.shared);
            // One that is damaged is only left out.
            let _ = self.heed_notes(network);
        }
        self.end_rdma();
        self.tcp.close();
        (network.shared.moved, network.needs_service) = (true, true);
    }

    #[cold]
    fn error(&self) -> Box<Error> {
        let peer = self.channel.peer;
        Box::new(if self.fault().is_some() { Error::Broken(peer) } else { Error::Exited(peer) })
    }

    pub(super) fn rest(&mut self) {
        self.resting_since.get_or_insert_with(Instant::now);
    }

    /// Has the poller report all that the link is waiting for.
    fn watch(&mut self) -> Result<()> {
        self.resting_since = None;
        self.tcp.watch(&self.channel, false)?;
        self.route.rdma().map_or(Ok(()), |rdma| rdma.watch())
    }

    #[inline]
    fn tell_time(&mut self) {
        if self.channel.is_striping() {
            self.channel.now = machine::now();
        }
    }

    fn write(&mut self, network: &mut Network) {
        if self.has_rdma_output() {
            self.write_rdma(network);
        }
        if self.full_in != Some(network.burst) && self.tcp.has_output(&self.channel) {
            network.needs_service |= self.tcp.send(&mut self.channel, &mut network.shared);
            self.full_in = self.tcp.has_output(&self.channel).then_some(network.burst);
        }
    }

    /// As [`read`](Self::read), but makes no system call while all frames come by RDMA.
    fn read_messages(&mut self, sought: Option<&Sought<'_>>, network: &mut Network) -> Result<()> {
        if self.route.is_open() && !self.channel.has_gap() {
            self.tell_time();
            return self.read_rdma(network);
        }
        self.want_rdma(network);
        self.read(sought, network)
    }

    /// Reads every rail until it has no more, or the `sought` message has come.
    fn read(&mut self, sought: Option<&Sought<'_>>, network: &mut Network) -> Result<()> {
        self.tell_time();
        if self.empty_in != Some(network.burst) {
            let has_more = self.tcp.receive(&mut self.channel, sought, &mut network.shared);
            network.needs_service |= self.tcp.drop_ended(&mut self.channel);
            self.empty_in = (!self.check_read(has_more, network)?).then_some(network.burst);
        }
        #[cfg(test)]
        if let Some(rail) = &mut self.simulated {
            rail.turn(&mut self.channel, sought, &mut network.shared)?;
        }
        self.read_rdma(network)
    }

    /// Heeds the notes that a read has brought. If it was damaged, nothing more is read.
    #[inline]
    pub(super) fn check_read(&mut self, read: Result<bool>, network: &mut Network) -> Result<bool> {
        if read.is_ok() && self.channel.notes.is_empty() {
            return read;
        }
        let result = self.heed_notes(network).and(read);
        result.inspect_err(|_| self.end(Loss::Fault(Fault::Damaged), network))
    }
}
