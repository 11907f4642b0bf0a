//! Runs a state machine on real sockets and the real clock.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use super::io::{ConnId, Event, Io, StateMachine};
use super::message::{Contact, Message};
use super::{ANSWER_TIME, Network, Refusal};
use crate::error::{Error, Result, failed_to};
use crate::link::net::paths::Spare;
use crate::secure::{CloseReason, Credential, Directory, Input, Session};
use crate::sys::fork::Descriptor;
use crate::sys::machine::random;
use crate::sys::socket::{Address, is_this_user};
use crate::sys::stream::{self, Route, Stream, Waker, interfaces, is_exhaustion, route_of};

/// How often to look for what a name has resolved to.
const LOOKUP_INTERVAL: Duration = Duration::from_millis(10);

/// How many accepted connections may have said nothing. The oldest makes way for the next at once,
/// so no crowd of them delays a rank, which speaks as soon as it has connected, or else tries
/// again.
const MAX_SILENT: usize = 48;

/// So that a flood of new connections does not starve the open ones.
const ACCEPTS_PER_TURN: usize = 64;

#[derive(Default)]
pub(super) struct Sockets {
    key: Credential,
    /// The secrets of those who may connect, if they are others than the `key`'s.
    pub directory: Option<Directory>,
    network: Network,
    /// They close when accepting stops.
    pub listeners: Vec<Descriptor<Stream>>,
    /// It serves the tree first, and the links afterwards.
    pub link_listener: Option<Stream>,
    /// They serve only the links.
    pub spare_listeners: Vec<Stream>,
    is_accepting: bool,
    /// This server's addresses, if its processes must come by the Unix socket.
    own_addresses: Option<Vec<IpAddr>>,
    connections: BTreeMap<ConnId, Connection>,
    last_conn: ConnId,
    events: VecDeque<Event>,
    pub lookups: Option<Receiver<Vec<Contact>>>,
    /// Lets another thread have the state machine advanced.
    pub waker: Option<Arc<Waker>>,
    /// A lack of descriptors or the like, which ends the run.
    failure: Option<Box<Error>>,
}

struct Connection {
    socket: Descriptor<Stream>,
    session: Session,
    /// For one that was accepted over TCP.
    route: Option<Route>,
    /// For one that was dialled, when it must be open.
    due: Option<Instant>,
    /// It stays only until its output is written.
    is_closing: bool,
}

impl Sockets {
    pub fn new(key: Credential, network: Network) -> Self {
        Self { key, network, is_accepting: true, ..Self::default() }
    }

    /// Listens for this user's processes on this server.
    pub fn listen_unix(&mut self, address: Address) -> Result<()> {
        let listener = stream::listen_unix(&unix_name(address));
        let listener = listener.map_err(|error| match error.kind() {
            ErrorKind::AddrInUse => Refusal::Taken.into(),
            _ => failed_to("listen for peers")(error),
        });
        self.listeners.push(listener?.into());
        Ok(())
    }

    /// Closes the way over TCP to this server's processes, since it does not show their user.
    pub fn admit_only_this_user(&mut self) {
        self.own_addresses = Some(interfaces().into_iter().map(|(_, ip)| ip).collect());
    }

    pub fn close_all(&mut self) {
        self.connections.clear();
        self.events.clear();
    }

    fn all_listeners(&self) -> impl Iterator<Item = &Stream> {
        self.listeners.iter().map(|it| &**it).chain(&self.link_listener)
    }

    /// Returns when the state machine has finished and its last messages are written.
    pub fn run(&mut self, machine: &mut impl StateMachine) -> Result<()> {
        let start = Instant::now();
        while let Some(next) = machine.advance(start.elapsed(), self) {
            let is_accepting = self.is_accepting && machine.has_room();
            let has_callers = self.exchange(next.saturating_sub(start.elapsed()), is_accepting);
            for turn in 0.. {
                while let Some(event) = self.events.pop_front() {
                    if let Event::Opened(..) = event {
                        self.lookups = None;
                    }
                    machine.handle(event, start.elapsed(), self);
                }
                let may_accept = self.is_accepting && machine.has_room() && turn < ACCEPTS_PER_TURN;
                if !(has_callers && may_accept && self.accept()) {
                    break;
                }
            }
            self.failure.take().map_or(Ok(()), Err)?;
        }
        self.stop_accepting();
        machine.finish(self);
        let due = Instant::now() + ANSWER_TIME;
        while self.connections.values().any(|it| it.session.has_unsent()) && Instant::now() < due {
            self.exchange(due - Instant::now(), false);
            self.events.clear();
        }
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Waits for at most `timeout`, then reads and writes. Returns whether somebody is connecting.
    fn exchange(&mut self, mut timeout: Duration, is_accepting: bool) -> bool {
        if let Some(lookups) = &self.lookups {
            self.events.extend(lookups.try_iter().map(Event::Found));
            timeout = timeout.min(LOOKUP_INTERVAL);
        }
        if !self.events.is_empty() || self.failure.is_some() {
            timeout = Duration::ZERO;
        }
        for due in self.connections.values().filter_map(|it| it.due) {
            timeout = timeout.min(due - Instant::now());
        }
        let listeners = self.all_listeners().filter(|_| is_accepting);
        let sources = (self.connections.values())
            .map(|it| (it.socket.as_fd(), !it.session.output.is_empty()))
            .chain(self.waker.iter().map(|it| (it.as_fd(), false)))
            .chain(listeners.map(|it| (it.as_fd(), false)));
        let ready = stream::wait_for(sources, timeout).unwrap_or_else(|error| {
            self.failure = Some(failed_to("wait for peers")(error));
            Vec::new()
        });
        let (mut ready, now) = (ready.into_iter(), Instant::now());
        self.connections.retain(|&conn, connection| {
            let outcome = match ready.next() {
                Some(true) => connection.serve(conn, &mut self.events),
                _ if connection.due.is_some_and(|due| now >= due) => Err(CloseReason::Silent),
                _ => Ok(()),
            };
            let Err(reason) = outcome else {
                return !connection.is_closing || connection.session.has_unsent();
            };
            self.events.push_back(Event::Closed(conn, reason));
            false
        });
        if let Some(waker) = &self.waker
            && ready.next() == Some(true)
        {
            waker.reset();
        }
        ready.any(|is_ready| is_ready)
    }

    /// Takes one waiting connection, if there is one.
    fn accept(&mut self) -> bool {
        // In turn, so that a crowd at one listener does not shut out the other.
        if !self.listeners.is_empty() {
            self.listeners.rotate_left(1);
        }
        let accepted = (self.all_listeners())
            .filter_map(|it| stream::accept(it).transpose())
            .find(|it| it.as_ref().err().is_none_or(is_exhaustion));
        let Some(accepted) = accepted else { return false };
        let accepted = accepted.map_err(failed_to("accept a peer's connection"));
        match accepted.and_then(|socket| Ok((socket, random()?))) {
            Ok((socket, nonce)) => {
                // Fails only for a Unix socket, which has no delay.
                let _ = socket.set_tcp_nodelay(true);
                let directory = self.directory.clone().unwrap_or_else(|| self.key.directory());
                let session = Session::accepting(directory, nonce);
                let (route, socket) = (route_of(&socket), Descriptor::from(socket));
                if route.map_or_else(|| is_this_user(&socket), |route| self.is_open_to(route)) {
                    self.last_conn += 1;
                    let connection =
                        Connection { socket, session, route, due: None, is_closing: false };
                    self.take_in(self.last_conn, connection);
                    self.drop_a_silent(MAX_SILENT);
                }
                true
            }
            Err(_) if self.drop_a_silent(0) => true,
            Err(error) => {
                self.failure = Some(error);
                false
            }
        }
    }

    fn is_open_to(&self, Route { local, remote }: Route) -> bool {
        let is_link_local = matches!(remote, IpAddr::V6(ip) if ip.is_unicast_link_local());
        self.own_addresses.as_ref().is_none_or(|own| {
            !(remote == local || remote.is_loopback() || is_link_local || own.contains(&remote))
        })
    }

    /// Reads at once, since a rank that has waited in the backlog has already spoken.
    fn take_in(&mut self, conn: ConnId, mut connection: Connection) {
        match connection.serve(conn, &mut self.events) {
            Ok(()) => drop(self.connections.insert(conn, connection)),
            Err(reason) => self.events.push_back(Event::Closed(conn, reason)),
        }
    }

    /// Drops the oldest connection that has said nothing, if there are more than `most`.
    fn drop_a_silent(&mut self, most: usize) -> bool {
        let silent = || self.connections.iter().filter(|(_, it)| it.session.awaits_hello());
        let oldest = silent().next().map(|(&conn, _)| conn).filter(|_| silent().count() > most);
        oldest.and_then(|conn| self.connections.remove(&conn)).is_some()
    }

    /// Whether to encrypt a connection that this end has started to make.
    fn encrypts(&self, contact: Contact, socket: &Stream) -> bool {
        let Contact::Tcp(peer) = contact else { return false };
        let source = socket.local_addr().ok().and_then(|it| it.as_socket());
        !self.network.is_trusted
            && source.is_none_or(|it| stream::leaves_machine(peer.ip(), it.ip()))
    }

    fn connect(&self, contact: Contact) -> io::Result<Stream> {
        match contact {
            Contact::Unix(address) => stream::connect_unix(&unix_name(address)),
            // A wrong source is reported, to every rank, when this one listens there.
            Contact::Tcp(at) => stream::connect_tcp(at, self.network.source_towards(at.ip())),
        }
    }
}

impl Io for Sockets {
    fn dial(&mut self, contact: Contact) -> ConnId {
        self.last_conn += 1;
        let conn = self.last_conn;
        match (self.connect(contact), random()) {
            (Ok(socket), Ok(nonce)) => {
                let session = Session::dialling(self.key, nonce, self.encrypts(contact, &socket));
                let (socket, due) = (socket.into(), Some(Instant::now() + ANSWER_TIME));
                let connection =
                    Connection { socket, session, route: None, due, is_closing: false };
                self.connections.insert(conn, connection);
            }
            (_, Err(error)) => self.failure = Some(error),
            (Err(error), _) if is_exhaustion(&error) => {
                self.failure = Some(failed_to("connect to a peer")(error))
            }
            (Err(error), _) => self.events.push_back(Event::Closed(conn, reason_of(&error))),
        }
        conn
    }

    fn send(&mut self, conn: ConnId, message: &Message) {
        if let Some(connection) = self.connections.get_mut(&conn) {
            connection.session.send(message);
            if connection.session.is_open() {
                connection.write();
            }
        }
    }

    fn close(&mut self, conn: ConnId) {
        match self.connections.get_mut(&conn) {
            Some(it) if it.session.is_open() && it.session.has_unsent() => it.is_closing = true,
            _ => drop(self.connections.remove(&conn)),
        }
    }

    fn listen(&mut self, ip: Option<IpAddr>) -> Result<SocketAddr, String> {
        let (listener, address) = self.network.listen_for_links(ip).map_err(|error| {
            let reason = error.to_string();
            if let Error::System { .. } = *error {
                self.failure = Some(error);
            }
            reason
        })?;
        self.link_listener = Some(listener);
        Ok(address)
    }

    fn listen_at_spares(&mut self, main: SocketAddr, backup: Option<IpAddr>) -> Vec<Spare> {
        let spares;
        (self.spare_listeners, spares) =
            self.network.listen_at_spares(main, backup).into_iter().unzip();
        spares
    }

    fn stop_accepting(&mut self) {
        self.is_accepting = false;
        for listener in self.listeners.drain(..) {
            // Closing alone is not enough while a forked child holds a copy of the descriptor.
            let _ = listener.shutdown(Shutdown::Both);
        }
    }
}

impl Connection {
    fn serve(&mut self, conn: ConnId, events: &mut VecDeque<Event>) -> Result<(), CloseReason> {
        let outcome = self.read(conn, events);
        self.write();
        if let (Err(reason @ (CloseReason::WrongSecret | CloseReason::Protocol(_))), None) =
            (&outcome, self.due)
        {
            events.push_back(Event::Rejected(self.route, reason.clone()));
        }
        outcome
    }

    /// Reads once, so that a flood on one connection does not starve the others.
    fn read(&mut self, conn: ConnId, events: &mut VecDeque<Event>) -> Result<(), CloseReason> {
        let mut chunk = [0; 16 << 10];
        match (&*self.socket).read(&mut chunk) {
            Ok(0) => return Err(CloseReason::Dropped),
            Ok(count) => self.session.input.extend(&chunk[..count]),
            Err(error) if is_transient(&error) => {}
            Err(error) => return Err(reason_of(&error)),
        }
        while let Some(input) = self.session.receive()? {
            self.due = None;
            events.push_back(match input {
                Input::Named(name) => Event::Accepted(conn, name, self.route),
                Input::ListenerProved => Event::Opened(conn, route_of(&self.socket)),
                Input::DiallerProved => continue,
                Input::Message(message) => Event::Received(conn, message),
            });
        }
        Ok(())
    }

    fn write(&mut self) {
        let output = &mut self.session.output;
        if output.is_empty() {
            return;
        }
        match stream::send(&self.socket, output) {
            Ok(count) => drop(output.drain(..count)),
            Err(error) if is_transient(&error) => {}
            // Reading reports the end, after whatever the peer said before it.
            Err(_) => output.clear(),
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Closing alone is not enough while a forked child holds a copy of the descriptor.
        let _ = self.socket.shutdown(Shutdown::Write);
    }
}

fn unix_name(address: Address) -> String {
    format!("hccl-bootstrap-{:032x}", u128::from_be_bytes(address.0))
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

fn reason_of(error: &io::Error) -> CloseReason {
    match error.kind() {
        ErrorKind::ConnectionRefused => CloseReason::Absent,
        ErrorKind::TimedOut => CloseReason::Silent,
        ErrorKind::ConnectionReset | ErrorKind::WouldBlock | ErrorKind::Interrupted => {
            CloseReason::Dropped
        }
        _ => CloseReason::Unreachable(error.to_string()),
    }
}
