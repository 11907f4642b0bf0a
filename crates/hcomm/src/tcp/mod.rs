//! The TCP link, whose messages may go by RDMA instead.
//!
//! Each direction has a connection of its own. The kernel throws away what a process has yet to
//! send if it exits with input unread, and a socket that only sends never has any: so what has been
//! written survives the sender's exit. Nor need two ranks that dial at once agree on anything.

mod acknowledgements;
mod congestion;
mod frame;
#[cfg(test)]
mod fuzz;
mod icmp;
mod link;
mod link_state;
mod pool;
mod rdma_rail;
mod reader;
mod watch;
mod writer;

use std::collections::hash_map::Entry;
use std::io::{ErrorKind, Read};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use self::link::{Common, Stream, TcpLink};
pub(crate) use self::pool::Payload;
use self::watch::{KINDS, LISTENER, REST, UNAUTHENTICATED, Watch};
use self::writer::Bytes;
use crate::error::{Error, Result, failed_to};
use crate::log;
use crate::notice::Notice;
use crate::roce::{self, Adapter, Destination, Usage};
use crate::secure::{LINK_PROOF_BYTES, Secret, Unauthenticated, check_link, prove_link};
use crate::sys::fork::Descriptor;
use crate::sys::poller::Poller;
use crate::wire::{Envelope, Wanted};

/// Callers that keep coming must not keep this thread from all else.
const LONGEST_BACKLOG: usize = 4096;

struct Accepted {
    stream: Stream,
    greeting: Vec<u8>,
}

impl AsFd for Accepted {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

struct Peer {
    link: TcpLink,
    watch: Watch,
    /// Whether it is listed among those with output.
    is_writing: bool,
    is_reported_lost: bool,
}

impl Peer {
    /// Whether a connection has ended in a way that the progress thread has yet to deal with.
    fn needs_service(&self) -> bool {
        self.link.needs_search() || self.link.state.is_reset && !self.is_reported_lost
    }
}

/// One endpoint's links to the ranks on other servers.
pub(crate) struct Network {
    rank: usize,
    secret: Secret,
    addresses: Vec<SocketAddr>,
    listener: Descriptor<TcpListener>,
    poller: Arc<Poller>,
    peers: FxHashMap<usize, Peer>,
    writing: Vec<usize>,
    unauthenticated: Unauthenticated<Accepted>,
    common: Common,
    /// Whether a thread may be asleep, counting on the poller.
    has_sleeper: bool,
}

impl Network {
    pub fn new(
        rank: usize,
        secret: Secret,
        addresses: Vec<SocketAddr>,
        listener: TcpListener,
        poller: Arc<Poller>,
        rdma: &roce::Settings,
    ) -> Result<Self> {
        let adapter = Adapter::open(rdma, rank, addresses[rank].ip()).map(Arc::new);
        match (&adapter, rdma.usage) {
            (Err(why), Usage::Always) => return Err(Error::NoRdma(why.clone()).into()),
            (Err(why), Usage::IfPossible) if log::enabled(roce::level_of_fallback()) => {
                log::write(
                    roce::level_of_fallback(),
                    format_args!("rank {rank}: using TCP between servers, not RDMA: {why}"),
                );
            }
            _ => {}
        }
        listener.set_nonblocking(true).map_err(failed_to("listen for peers"))?;
        poller.watch(&listener, LISTENER)?;
        Ok(Self {
            rank,
            secret,
            unauthenticated: Unauthenticated::new(UNAUTHENTICATED, addresses.len()),
            addresses,
            listener: listener.into(),
            poller,
            peers: FxHashMap::default(),
            writing: Vec::new(),
            common: Common::new(rank, adapter),
            has_sleeper: false,
        })
    }

    pub fn owns(token: u64) -> bool {
        token & KINDS != 0
    }

    pub fn linked(&self) -> impl Iterator<Item = usize> {
        self.peers.keys().copied()
    }

    pub fn connect(&mut self, rank: usize) -> Result<()> {
        self.with_link(rank, |_, _| Ok(()))
    }

    /// Queues a message, which is copied unless it may be `lent`, and returns its serial number.
    ///
    /// # Safety
    /// The bytes are readable. If lent, they stay unchanged until the message is written or its
    /// context is closed.
    pub unsafe fn send(
        &mut self,
        rank: usize,
        envelope: &Envelope,
        step: u32,
        (data, len): (*const u8, usize),
        lent: bool,
        copy: Option<Payload>,
    ) -> Result<u64> {
        // SAFETY: the caller's. An empty message may have a null pointer.
        let data = if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(data, len) } };
        self.with_link(rank, |link, common| {
            let bytes = match lent {
                true => Bytes::Lent(data),
                false => Bytes::Owned(copy.unwrap_or_else(|| common.pool.copy(data))),
            };
            link.send(envelope.key_at(step), envelope.fingerprint, bytes, common)
        })
    }

    /// The RDMA device, port and GID in use, if any is.
    pub fn rdma_port(&self) -> Option<String> {
        self.common.adapter.as_ref().ok().map(|adapter| adapter.port())
    }

    /// Why RDMA to `rank` has failed, if it has.
    pub fn fault(&self, rank: usize) -> Option<&str> {
        self.peers.get(&rank)?.link.state.fault.as_deref()
    }

    /// # Safety
    /// As for [`Endpoint::expect`](crate::Endpoint::expect).
    pub unsafe fn expect(
        &mut self,
        rank: usize,
        destination: Destination,
        start: *mut u8,
    ) -> Result<()> {
        if self.common.adapter.is_err() {
            return Ok(());
        }
        self.with_link(rank, |link, common| {
            // SAFETY: the caller's.
            unsafe { link.expect(destination, start, common) };
            Ok(())
        })
    }

    pub fn is_written(&mut self, rank: usize, serial: u64) -> Result<bool> {
        self.with_link(rank, |link, common| link.is_written(serial, common))
    }

    /// The payload of the wanted message, which stays readable until [`finish`](Self::finish).
    /// It may be put in `destination`, which must then be the same in every attempt.
    pub fn find(
        &mut self,
        rank: usize,
        wanted: &Wanted<'_>,
        destination: Option<&mut [u8]>,
    ) -> Result<Option<*const u8>> {
        self.with_link(rank, |link, common| link.find(wanted, destination, common))
    }

    pub fn finish(&mut self, rank: usize) -> Result<()> {
        self.with_link(rank, |link, common| {
            link.take_found(common).into_iter().for_each(|payload| link.free(payload, common));
            Ok(())
        })
    }

    /// The first half of [`finish`](Self::finish). A message that RDMA has placed has no payload.
    pub fn take(&mut self, rank: usize) -> Result<Option<Payload>> {
        self.with_link(rank, |link, common| Ok(link.take_found(common)))
    }

    /// The second half.
    pub fn release(&mut self, rank: usize, payload: Payload) -> Result<()> {
        self.with_link(rank, |link, common| {
            link.free(payload, common);
            Ok(())
        })
    }

    /// Room for a copy of a message.
    pub fn room(&mut self, len: usize) -> Payload {
        self.common.pool.take(len)
    }

    /// Sends a control packet, if it can.
    pub fn post(&mut self, rank: usize, packet: &[u8]) {
        let _ = self.with_link(rank, |link, common| {
            link.post(packet, common);
            Ok(())
        });
        self.flush();
    }

    pub fn close(&mut self, context: u64) {
        self.common.closed.insert(context);
        let _ = self.with_every_link(|link, common| {
            link.purge(context, common);
            Ok(())
        });
    }

    pub fn confirm_context(&mut self, rank: usize, context: u64) {
        if let Some(peer) = self.peers.get_mut(&rank) {
            peer.link.writer.confirm_context(context);
        }
    }

    pub fn drain(&mut self) -> Result<()> {
        self.with_every_link(|link, common| link.read(common).map(|()| link.acknowledge()))
    }

    /// Writes what has been queued. Until then, a round's messages to one peer can share a packet.
    pub fn write(&mut self) {
        self.writing.retain(|rank| {
            let Some(peer) = self.peers.get_mut(rank) else { return false };
            peer.link.write(&mut self.common);
            self.common.needs_service |= peer.needs_service();
            peer.is_writing = peer.link.has_output();
            peer.is_writing
        });
    }

    /// Ends a burst of transfers, and leaves to the progress thread what it must see to.
    pub fn flush(&mut self) {
        self.write();
        self.common.burst += 1;
        for rank in &self.writing {
            if let Some(Peer { link, watch, .. }) = self.peers.get_mut(rank)
                && watch.misses_room(link)
                && (self.has_sleeper || watch.resting_since.is_none())
            {
                self.common.needs_service |= watch.resume(*rank, link, &self.poller).is_err();
            }
        }
        // Bytes that this thread took may have been a sleeper's.
        let robbed_sleeper = std::mem::take(&mut self.common.moved) && self.has_sleeper;
        if std::mem::take(&mut self.common.needs_service)
            || robbed_sleeper
            || !self.common.mail.is_empty()
        {
            self.has_sleeper = false;
            self.poller.wake();
        }
    }

    pub fn announce_nap(&mut self) {
        self.has_sleeper = true;
        for (&rank, Peer { link, watch, .. }) in &mut self.peers {
            self.common.needs_service |= watch.resume(rank, link, &self.poller).is_err();
        }
    }

    /// Watches the sockets that have rested, has doubts settled, and tells how soon to call this
    /// again.
    pub fn keep_time(&mut self) -> Result<Option<Duration>> {
        let (now, mut soonest) = (Instant::now(), None);
        for (&rank, Peer { link, watch, .. }) in &mut self.peers {
            if watch.resting_since.is_some_and(|since| since + REST <= now) {
                watch.resume(rank, link, &self.poller)?;
            }
            if link.deadline().is_some_and(|deadline| deadline <= now) {
                self.poller.wake();
            }
            let rest_ends = watch.resting_since.map(|since| since + REST);
            soonest = [soonest, rest_ends, link.deadline()].into_iter().flatten().min();
        }
        Ok(soonest.map(|due| due.saturating_duration_since(now)))
    }

    /// Handles the poller's `tokens`. The caller then takes the mail, and wakes every sleeper.
    pub fn service(&mut self, tokens: impl Iterator<Item = u64>) -> Result<()> {
        self.has_sleeper = false;
        self.common.burst += 1;
        let mut result = Ok(());
        for token in tokens {
            let rank = (token & !KINDS) as usize;
            result = result.and(match (token & KINDS, self.peers.get_mut(&rank)) {
                (LISTENER, _) => self.accept(),
                (UNAUTHENTICATED, _) => self.greet(token),
                (_, Some(Peer { link, watch, .. })) => {
                    watch.note_report(token);
                    link.check_outgoing();
                    self.with_link(rank, |link, common| link.read(common))
                }
                (_, None) => Ok(()),
            });
        }
        self.write();
        result.and(self.look_into_ends())
    }

    /// The control packets that have come, with their senders.
    pub fn take_mail(&mut self) -> Vec<(usize, Vec<u8>)> {
        std::mem::take(&mut self.common.mail)
    }

    fn look_into_ends(&mut self) -> Result<()> {
        let left: Vec<_> = self
            .peers
            .iter()
            .filter(|(_, peer)| peer.link.needs_search())
            .map(|(&rank, _)| rank)
            .collect();
        if !left.is_empty() {
            // What a peer sent before it went may still be waiting at the listener.
            self.accept()?;
            for token in self.unauthenticated.tokens() {
                self.greet(token)?;
            }
        }
        for rank in left {
            let Some(Peer { link, watch, .. }) = self.peers.get_mut(&rank) else { continue };
            watch::close_ended(link, &self.poller);
            if link.deserves_another_call() {
                link.call_again(&prove_link(&self.secret, self.rank, rank))?;
                watch.note_report(watch::OUTGOING);
                watch.resume(rank, link, &self.poller)?;
                self.connect(rank)?;
            } else {
                link.state.is_searched_for = true;
            }
        }
        for Peer { link, watch, .. } in self.peers.values_mut() {
            watch.adopt_channel(link);
            link.look_into_end(&mut self.common)?;
            watch::close_ended(link, &self.poller);
        }
        Ok(())
    }

    /// The links that have been lost since this was last asked.
    pub fn new_losses(&mut self) -> impl Iterator<Item = Notice> {
        self.peers.iter_mut().filter(|(_, peer)| !peer.is_reported_lost).filter_map(
            |(&rank, peer)| {
                let notice = match peer.link.state.is_reset {
                    true => Notice::Reset(rank),
                    false => peer.link.has_exited().then_some(Notice::Exit(rank))?,
                };
                peer.is_reported_lost = true;
                Some(notice)
            },
        )
    }

    pub fn listen(&self) -> Result<()> {
        self.poller.watch(&self.listener, LISTENER)
    }

    pub fn stop_listening(&self) {
        self.poller.forget(&self.listener);
    }

    fn accept(&mut self) -> Result<()> {
        for _ in 0..LONGEST_BACKLOG {
            let stream = match self.listener.accept() {
                Ok((stream, _)) => stream,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                Err(error) => return Err(failed_to("accept a peer's connection")(error)),
            };
            stream.set_nonblocking(true).map_err(failed_to("accept a peer's connection"))?;
            let accepted = Accepted { stream: stream.into(), greeting: Vec::new() };
            let token = self.unauthenticated.enter(accepted, &self.poller)?;
            self.greet(token)?;
        }
        Ok(())
    }

    /// Reads a new connection's greeting, and drops it if it is no peer.
    fn greet(&mut self, token: u64) -> Result<()> {
        let Some(Accepted { stream, greeting }) = self.unauthenticated.get(token) else {
            return Ok(());
        };
        let read =
            (&**stream).take((LINK_PROOF_BYTES - greeting.len()) as u64).read_to_end(greeting);
        if read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            return Ok(());
        }
        let Some(Accepted { stream, greeting }) = self.unauthenticated.leave(token, &self.poller)
        else {
            return Ok(());
        };
        let Some(rank) = check_link(&self.secret, &greeting, self.rank, self.addresses.len())
        else {
            return Ok(());
        };
        self.with_link(rank, |link, common| {
            link.admit(stream);
            link.read(common)
        })?;
        self.peers.entry(rank).and_modify(|peer| peer.watch.note_report(watch::INCOMING));
        Ok(())
    }

    fn with_every_link(
        &mut self,
        action: impl Fn(&mut TcpLink, &mut Common) -> Result<()>,
    ) -> Result<()> {
        let ranks: Vec<_> = self.linked().collect();
        ranks.into_iter().try_for_each(|rank| self.with_link(rank, &action))
    }

    /// Uses the link to `rank`, which is dialled on first use, and notes what that left to do.
    fn with_link<R>(
        &mut self,
        rank: usize,
        action: impl FnOnce(&mut TcpLink, &mut Common) -> Result<R>,
    ) -> Result<R> {
        let peer = match self.peers.entry(rank) {
            Entry::Occupied(peer) => peer.into_mut(),
            Entry::Vacant(vacant) => {
                let greeting = prove_link(&self.secret, self.rank, rank);
                let mut link = TcpLink::dial(rank, self.addresses[rank], &greeting, &self.common)?;
                let mut watch = Watch::default();
                watch.resume(rank, &mut link, &self.poller)?;
                vacant.insert(Peer { link, watch, is_writing: false, is_reported_lost: false })
            }
        };
        let result = action(&mut peer.link, &mut self.common);
        self.common.needs_service |= peer.needs_service();
        if peer.link.has_output() && !std::mem::replace(&mut peer.is_writing, true) {
            self.writing.push(rank);
        }
        result
    }
}
