//! Messages between two endpoints on different servers.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};
use socket2::{Domain, SockRef, Socket, Type};

use super::acknowledgements::Owed;
use super::congestion::avoid_bbr;
use super::frame::{CREDIT, Frame, charge};
use super::icmp;
use super::link_state::LinkState;
use super::pool::{Payload, Pool};
use super::rdma_rail::RdmaRail;
use super::reader::{Landing, Reader};
use super::writer::{Bytes, Message, Writer};
use crate::error::{Error, Result, failed_to};
use crate::roce::Adapter;
use crate::sys::fork::Descriptor;
use crate::wire::{Fingerprint, Key, Wanted};

/// What all of an endpoint's links share.
pub(super) struct Common {
    pub rank: usize,
    /// Or why this endpoint does not use RDMA.
    pub adapter: Result<Arc<Adapter>, String>,
    pub pool: Pool,
    /// Contexts whose messages are dropped.
    pub closed: FxHashSet<u64>,
    /// Control packets that have come, with their senders.
    pub mail: Vec<(usize, Vec<u8>)>,
    /// Counts bursts of transfers. A socket that had no more in one is not tried again in it.
    pub burst: u64,
    /// Set when any bytes pass, or a connection ends.
    pub moved: bool,
    /// Set when the progress thread has something to do that no socket tells it of.
    pub needs_service: bool,
}

impl Common {
    pub fn new(rank: usize, adapter: Result<Arc<Adapter>, String>) -> Self {
        let (pool, closed, mail, burst, moved, needs_service) = Default::default();
        Self { rank, adapter, pool, closed, mail, burst, moved, needs_service }
    }
}

pub(super) type Stream = Descriptor<TcpStream>;

pub(super) enum Connection {
    NotYet,
    Open(Stream),
    /// Kept until the poller has forgotten it.
    Ended(Option<Stream>),
}

impl Connection {
    pub fn stream(&self) -> Option<&TcpStream> {
        if let Self::Open(stream) = self { Some(stream) } else { None }
    }

    fn end(&mut self) {
        if let Self::Open(stream) = std::mem::replace(self, Self::Ended(None)) {
            *self = Self::Ended(Some(stream));
        }
    }
}

/// The message that a receiver is waiting for, and where it may go at once.
struct Sought<'a> {
    key: Key,
    landing: Option<Landing<'a>>,
}

pub(super) struct TcpLink {
    pub peer: usize,
    address: SocketAddr,
    pub outgoing: Connection,
    pub incoming: Connection,
    pub state: LinkState,
    /// It may read what the writer has been lent, so it goes first.
    pub rail: Option<Box<RdmaRail>>,
    pub writer: Writer,
    reader: Reader,
    owed: Owed,
    /// The bursts in which the sockets were last found empty and full.
    empty_in: Option<u64>,
    full_in: Option<u64>,
    arrived: FxHashMap<Key, (Fingerprint, Payload)>,
    /// The message that was last found.
    reading: Key,
    /// The messages that the peer has been asked for.
    asked: FxHashSet<Key>,
    /// Charges: of all that has come, of what is finished with, and of what the peer knows is.
    received: u64,
    freed: u64,
    reported: u64,
}

impl TcpLink {
    /// Starts connecting to `peer`.
    pub fn dial(
        peer: usize,
        address: SocketAddr,
        greeting: &[u8],
        common: &Common,
    ) -> Result<Self> {
        let mut writer = Writer::starting_with(greeting);
        let rail = (common.adapter.as_ref().ok())
            .map(|adapter| Box::new(RdmaRail::new(adapter.clone(), std::mem::take(&mut writer))));
        let mut link = Self {
            peer,
            address,
            outgoing: Connection::NotYet,
            incoming: Connection::NotYet,
            state: LinkState::default(),
            rail,
            writer,
            reader: Reader::new(),
            owed: Owed::default(),
            empty_in: None,
            full_in: None,
            arrived: FxHashMap::default(),
            reading: Key::default(),
            asked: FxHashSet::default(),
            received: 0,
            freed: 0,
            reported: 0,
        };
        link.connect().map(|()| link)
    }

    fn connect(&mut self) -> Result<()> {
        let failed = failed_to("open a TCP connection");
        let socket =
            Socket::new(Domain::for_address(self.address), Type::STREAM.nonblocking(), None);
        let stream = Stream::from(TcpStream::from(socket.map_err(&failed)?));
        let socket = SockRef::from(&stream);
        socket.set_tcp_nodelay(true).map_err(&failed)?;
        avoid_bbr(&socket);
        icmp::keep_errors(&stream, self.address, true);
        let connected = socket.connect(&self.address.into());
        self.outgoing = Connection::Open(stream);
        if let Some(error) = connected.err().filter(|e| e.raw_os_error() != Some(libc::EINPROGRESS))
        {
            self.break_off(error);
        }
        Ok(())
    }

    /// Whether our connection, which has ended, may only have been dropped before it was
    /// authenticated. No message has been on it.
    pub fn deserves_another_call(&mut self) -> bool {
        matches!(self.incoming, Connection::NotYet) && self.state.allows_another_call()
    }

    pub fn call_again(&mut self, greeting: &[u8]) -> Result<()> {
        self.socket_writer().restart_with(greeting);
        self.full_in = None;
        self.connect()
    }

    /// Takes the peer's connection, which has proved that the peer is who we dialled.
    pub fn admit(&mut self, stream: Stream) {
        if let Connection::NotYet = self.incoming {
            self.incoming = Connection::Open(stream);
            self.writer.trust();
            self.outgoing.stream().inspect(|ours| icmp::keep_errors(ours, self.address, false));
        }
    }

    /// Queues a message, and returns its serial number.
    pub fn send(
        &mut self,
        key: Key,
        fingerprint: Fingerprint,
        bytes: Bytes,
        common: &mut Common,
    ) -> Result<u64> {
        let serial = self.writer.next_serial();
        let message = Message { serial, key, fingerprint, bytes };
        if self.rail.is_none() {
            self.writer.send(message);
        } else if let Some(unsent) = self.send_directly(message, common)? {
            self.writer.send(unsent);
        }
        Ok(serial)
    }

    pub fn post(&mut self, packet: &[u8], common: &mut Common) {
        if self.outgoing.stream().is_some() {
            self.socket_writer()
                .signal(Frame::Control { len: packet.len() }, common.pool.copy(packet));
        }
    }

    /// Whether a message is in the kernel's hands, or the peer's. Fails if it never will be.
    pub fn is_written(&mut self, serial: u64, common: &mut Common) -> Result<bool> {
        self.write(common);
        if !self.writer.is_written(serial) {
            // For credit, and because the peer may be waiting for the same.
            self.read_messages(None, common)?;
            self.write(common);
        }
        match self.writer.is_written(serial) {
            false if self.is_broken() || self.has_exited() => Err(self.loss()),
            is_written => Ok(is_written),
        }
    }

    /// The payload of the wanted message, if it has come. Fails if it never will.
    pub fn find(
        &mut self,
        wanted: &Wanted<'_>,
        destination: Option<&mut [u8]>,
        common: &mut Common,
    ) -> Result<Option<*const u8>> {
        let key = wanted.envelope.key_at(wanted.step);
        let frame =
            Frame::Message { key, fingerprint: wanted.envelope.fingerprint, len: wanted.len };
        let landing = destination.map(|destination| Landing { frame, destination });
        let mut sought = Sought { key, landing };
        if !self.arrived.contains_key(&key) {
            self.read_messages(Some(&mut sought), common)?;
        }
        if let Some((theirs, payload)) = self.arrived.get_mut(&key) {
            wanted.check(self.peer, *theirs, payload.len())?;
            self.reading = key;
            let Some(Landing { destination, .. }) = sought.landing.filter(|_| payload.landed > 0)
            else {
                return Ok(Some(payload.as_ptr()));
            };
            payload.land(destination, wanted.len);
            return Ok(Some(destination.as_ptr()));
        }
        if let Some(rail) = &self.rail
            && let Some(place) = rail.find(self.peer, key, wanted)?
        {
            self.reading = key;
            return Ok(Some(place));
        }
        if self.received - self.reported >= CREDIT && self.asked.insert(key) {
            self.writer.signal(Frame::Want(key), Payload::default());
        }
        match self.incoming {
            Connection::Ended(_) => Err(self.loss()),
            _ if self.is_broken() || self.has_exited() => Err(self.loss()),
            _ => Ok(None),
        }
    }

    /// Takes the message last found off the link. It is charged until it is [freed](Self::free).
    pub fn take_found(&mut self, common: &mut Common) -> Option<Payload> {
        self.finish_directly(self.reading, common);
        self.arrived.remove(&self.reading).map(|(_, payload)| payload)
    }

    /// Drops what has come for a context, and stops using its memory.
    pub fn purge(&mut self, context: u64, common: &mut Common) {
        self.revoke(context, common);
        self.writer.withdraw(context, &mut common.pool);
        self.asked.retain(|key| key.context != context);
        let dropped: Vec<_> = self.arrived.extract_if(|key, _| key.context == context).collect();
        dropped.into_iter().for_each(|(_, (_, payload))| self.free(payload, common));
    }

    /// Whether there are frames that the socket or the pipe has yet to take.
    pub fn has_output(&self) -> bool {
        self.awaits_socket() || self.uses_rdma() && self.writer.has_ready()
    }

    pub fn awaits_socket(&self) -> bool {
        let writer = self.rail.as_ref().map_or(&self.writer, |rail| &rail.control);
        writer.has_ready() && self.outgoing.stream().is_some()
    }

    pub fn socket_writer(&mut self) -> &mut Writer {
        self.rail.as_mut().map_or(&mut self.writer, |rail| &mut rail.control)
    }

    fn uses_rdma(&self) -> bool {
        self.rail.as_ref().is_some_and(|rail| rail.is_open())
    }

    pub fn write(&mut self, common: &mut Common) {
        self.write_pipe(common);
        let Some(stream) = self.outgoing.stream().filter(|_| self.full_in != Some(common.burst))
        else {
            return;
        };
        let writer = self.rail.as_mut().map_or(&mut self.writer, |rail| &mut rail.control);
        match writer.write(stream, &mut common.pool) {
            Ok(moved) => common.moved |= moved,
            Err(error) => self.break_off(error),
        }
        self.full_in = self.awaits_socket().then_some(common.burst);
    }

    /// Reads until there is no more.
    pub fn read(&mut self, common: &mut Common) -> Result<()> {
        self.read_until(None, common)
    }

    /// As [`read`](Self::read), but stops once the `sought` message has come.
    fn read_until(&mut self, sought: Option<&mut Sought>, common: &mut Common) -> Result<()> {
        self.read_socket(sought, common)?;
        if self.rail.is_some() {
            self.read_pipe(common)?;
            self.review_rdma(common);
        }
        Ok(())
    }

    /// As [`read_until`](Self::read_until), but makes no system call once messages come by RDMA.
    fn read_messages(&mut self, sought: Option<&mut Sought>, common: &mut Common) -> Result<()> {
        if self.uses_rdma() {
            return self.read_pipe(common);
        }
        self.want_rdma(common);
        self.read_until(sought, common)
    }

    fn read_socket(&mut self, sought: Option<&mut Sought>, common: &mut Common) -> Result<()> {
        let until = sought.as_ref().map(|sought| sought.key);
        let mut landing = sought.and_then(|sought| sought.landing.as_mut());
        // More than the peer sends unasked, so a peer that keeps sending cannot keep us here.
        let enough = self.received + 2 * CREDIT;
        while let Some(stream) =
            self.incoming.stream().filter(|_| self.empty_in != Some(common.burst))
        {
            match self.reader.fill(stream, landing.as_deref_mut()) {
                Ok(has_more) => self.empty_in = (!has_more).then_some(common.burst),
                Err(error) => {
                    self.state.note_incoming_end(&error);
                    self.incoming.end();
                    common.moved = true;
                }
            }
            while let Some((frame, payload)) =
                self.reader.next(&mut common.pool).map_err(|_| self.damaged())?
            {
                common.moved = true;
                self.owed.add_frame();
                self.take(frame, payload, common)?;
            }
            if self.owed.is_due() {
                self.acknowledge();
            }
            if until.is_some_and(|key| self.arrived.contains_key(&key)) || self.received > enough {
                break;
            }
        }
        Ok(())
    }

    /// Has TCP acknowledge the frames that have been read, in case the peer waits for that.
    pub fn acknowledge(&mut self) {
        if let Some(stream) = self.incoming.stream().filter(|_| self.owed.is_any()) {
            self.owed.pay(stream);
        }
    }

    /// Whether the peer has gone, and all that it sent has been read.
    pub fn has_exited(&self) -> bool {
        self.state.is_searched_for && self.incoming.stream().is_none() && !self.is_broken()
    }

    fn is_broken(&self) -> bool {
        self.state.is_reset || self.state.is_searched_for && self.state.obstacle.is_some()
    }

    /// Whether the peer may have gone, with its connection still waiting at the listener.
    pub fn needs_search(&self) -> bool {
        matches!(self.outgoing, Connection::Ended(_)) && !self.state.is_searched_for
    }

    /// Goes on finding out why the outgoing connection has ended, if it has.
    pub fn look_into_end(&mut self, common: &mut Common) -> Result<()> {
        if self.state.is_searched_for {
            // The time comes first: this process may be stopped between the two.
            let (now, read) = (Instant::now(), self.read(common));
            self.state.judge(self.incoming.stream().map(|_| self.reader.total), now);
            if self.state.is_reset && self.incoming.stream().is_some() {
                // The peer may have no other way to learn of it.
                self.incoming.end();
            }
            return read;
        }
        Ok(())
    }

    /// Notices if the outgoing connection has ended. Nothing else ever comes on it.
    pub fn check_outgoing(&mut self) {
        match self.outgoing.stream().map(|stream| stream.peek(&mut [0])) {
            Some(Ok(_)) => self.break_off(ErrorKind::BrokenPipe.into()),
            Some(Err(error)) if error.kind() != ErrorKind::WouldBlock => self.break_off(error),
            _ => {}
        }
    }

    pub fn take(&mut self, frame: Frame, payload: Payload, common: &mut Common) -> Result<()> {
        match frame {
            Frame::Message { key, fingerprint, len } => {
                self.received += charge(len);
                if common.closed.contains(&{ key.context }) {
                    self.free(payload, common);
                    return Ok(());
                }
                self.note_arrival(key);
                self.arrived.insert(key, (fingerprint, payload));
                self.report_credit();
                return Ok(());
            }
            Frame::Control { .. } => common.mail.push((self.peer, payload.to_vec())),
            Frame::Credit(freed) => self.writer.credit(freed),
            Frame::Want(key) if common.closed.contains(&{ key.context }) => {}
            Frame::Want(key) => self.writer.want(key),
            Frame::Got(key) => self.writer.forget_want(key),
            Frame::Note { .. } => {
                let note = postcard::from_bytes(&payload).map_err(|_| self.damaged())?;
                self.heed(note, common);
            }
        }
        common.pool.give(payload);
        Ok(())
    }

    pub fn note_arrival(&mut self, key: Key) {
        if self.asked.remove(&key) {
            self.writer.signal(Frame::Got(key), Payload::default());
        }
    }

    pub fn free(&mut self, payload: Payload, common: &mut Common) {
        self.freed += charge(payload.len());
        common.pool.give(payload);
        self.report_credit();
    }

    /// In large steps, unless the peer has run out.
    fn report_credit(&mut self) {
        let step = if self.received - self.reported >= CREDIT { 1 } else { CREDIT / 4 };
        if self.freed - self.reported >= step {
            self.reported = self.freed;
            self.writer.signal(Frame::Credit(self.freed), Payload::default());
        }
    }

    fn break_off(&mut self, mut error: io::Error) {
        if error.kind() == ErrorKind::ConnectionRefused
            && self.outgoing.stream().is_some_and(icmp::has_error)
        {
            error = io::Error::other("a firewall has rejected the connection");
        }
        self.outgoing.end();
        self.state.note_outgoing_end(error);
    }

    /// Nothing more can be told apart on the stream.
    pub fn damaged(&mut self) -> Box<Error> {
        self.end_rdma();
        self.incoming.end();
        self.reader = Reader::new();
        Error::Damaged(self.peer).into()
    }

    fn loss(&self) -> Box<Error> {
        let Self { peer, address, .. } = *self;
        Box::new(match &self.state.obstacle {
            _ if self.state.is_reset => Error::Reset(peer),
            Some(error) => Error::Unreachable { peer, address, reason: error.to_string() },
            None => Error::Exited(peer),
        })
    }
}
