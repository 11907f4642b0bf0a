//! The threads that run roots. All the root infos that a process has pending share one thread and
//! one pair of sockets.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Member;
use super::io::{ConnId, Event, Io, StateMachine};
use super::message::unix_address;
use super::network::Network;
use super::place::{Place, Process};
use super::registry::Registry;
use super::root::Root;
use super::sockets::Sockets;
use crate::error::{Error, Result, failed_to};
use crate::log::{self, Level};
use crate::secure::{Credential, Name};
use crate::sys::fork::PerProcess;
use crate::sys::lock;
use crate::sys::machine::random;

/// How long to leave callers waiting after the descriptors have run out.
pub(super) const PAUSE: Duration = Duration::from_millis(100);

/// Those that still listen. Root infos share one if their makers' settings are the same.
static OPEN: PerProcess<Mutex<Vec<Arc<Listener>>>> = PerProcess::new(Mutex::default);

/// The process that made a root info, and where it listens.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Maker {
    pub place: Place,
    pub port: u16,
    /// Best first.
    pub addresses: Vec<IpAddr>,
}

struct Listener {
    maker: Maker,
    network: Option<Network>,
    /// Its bootstraps' names start as this one's does.
    key: Credential,
    start: Instant,
    /// Lock [`OPEN`] first, if both are needed.
    bootstraps: Mutex<Bootstraps>,
}

#[derive(Default)]
struct Bootstraps {
    /// Of every bootstrap that has not ended.
    keys: HashMap<Name, Credential>,
    /// Those that nobody has come to, each with the time at which it was made and that of its end.
    unused: HashMap<Name, (Root, Duration, Duration)>,
    ends: BTreeSet<(Duration, Name)>,
}

fn new_root(timeout: Duration, rank: Option<Member>, network: Option<&Network>) -> Result<Root> {
    let allowed = network.and_then(|network| network.allowed.clone());
    Ok(Root::new(Registry::new(random()?, timeout), Process::this(), rank, random()?, allowed))
}

pub(super) fn warn_of_no_network(reason: &Error) {
    if log::enabled(Level::Warning) {
        let line = format_args!("this root info is good on this server only: {reason}");
        log::write(Level::Warning, line);
    }
}

fn spawn(serve: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = thread::Builder::new().name("hccl-root".into()).spawn(serve);
    thread.map(drop).map_err(failed_to("start the root's thread"))
}

/// Runs one root on `sockets` of its own, with a thread that ends with it. `rank` is this
/// process's.
pub(super) fn start_alone(
    mut sockets: Sockets,
    timeout: Duration,
    rank: Option<Member>,
    network: Option<&Network>,
) -> Result<()> {
    let mut root = new_root(timeout, rank, network)?;
    spawn(move || {
        if let Err(error) = sockets.run(&mut root) {
            root.fail(error.to_string());
            sockets.stop_accepting();
            root.finish(&mut sockets);
        }
    })
}

/// Starts the root of a root info, which ends if nobody has joined after `timeout`.
pub(super) fn start(
    timeout: Duration,
    network: Option<&Network>,
    token: &str,
) -> Result<(Credential, Maker)> {
    let mut key = Credential { name: random()?, secret: random()? };
    let (root, place) = (new_root(timeout, None, network)?, Place::here());
    let mut open = lock(&OPEN);
    let listener = Listener::find_or_open(&mut open, place, network, key)?;
    key.name[..8].copy_from_slice(&listener.key.name[..8]);
    let (mut bootstraps, made) = (lock(&listener.bootstraps), listener.start.elapsed());
    let end = made.saturating_add(timeout);
    bootstraps.keys.insert(key.name, key.with_token(token));
    bootstraps.unused.insert(key.name, (root, made, end));
    bootstraps.ends.insert((end, key.name));
    Ok((key, listener.maker.clone()))
}

impl Listener {
    fn find_or_open(
        open: &mut Vec<Arc<Self>>,
        place: Place,
        network: Option<&Network>,
        key: Credential,
    ) -> Result<Arc<Self>> {
        let fits = |it: &&Arc<Self>| it.maker.place == place && it.network.as_ref() == network;
        if let Some(listener) = open.iter().find(fits) {
            return Ok(listener.clone());
        }
        let mut sockets = Sockets::new(key, Network::default());
        let (port, addresses) = match network.map(Network::listen_as_maker) {
            Some(Ok((socket, port, addresses))) => {
                sockets.listeners.push(socket.into());
                (port, addresses)
            }
            // Settings that were copied from a cluster must not stop a job on one server.
            Some(Err(reason)) => {
                warn_of_no_network(&reason);
                return Self::find_or_open(open, place, None, key);
            }
            None => (0, Vec::new()),
        };
        sockets.listen_unix(unix_address(key.name))?;
        let (network, start, bootstraps) = (network.cloned(), Instant::now(), Mutex::default());
        let maker = Maker { place, port, addresses };
        let listener = Arc::new(Self { maker, network, key, start, bootstraps });
        let (directory, own) = (listener.clone(), listener.clone());
        let find = move |name: &Name| Some(lock(&directory.bootstraps).keys.get(name)?.secret);
        sockets.directory = Some(Arc::new(find));
        spawn(move || own.serve(sockets))?;
        open.push(listener.clone());
        Ok(listener)
    }

    fn serve(&self, mut sockets: Sockets) {
        // Its maker holds the lock until the first bootstrap is entered.
        drop(lock(&OPEN));
        let mut roots =
            ActiveRoots { listener: self, active: HashMap::new(), conns: HashMap::new() };
        while let Err(error) = sockets.run(&mut roots) {
            // A caller that cannot be accepted is known to want the only bootstrap, if there is
            // one.
            let names = Vec::from_iter(lock(&self.bootstraps).keys.keys().take(2).copied());
            if let [name] = names[..] {
                roots.activate(name);
            }
            for (name, (mut root, _)) in roots.active.drain() {
                root.fail(error.to_string());
                self.end(name, &mut sockets);
                root.finish(&mut sockets);
            }
            roots.conns.drain().for_each(|(conn, _)| sockets.close(conn));
            if lock(&self.bootstraps).keys.is_empty() {
                return;
            }
            thread::sleep(PAUSE);
        }
    }

    /// Stops listening with the last bootstrap, so that its ranks find the port free again.
    fn end(&self, name: Name, io: &mut impl Io) {
        let (mut open, mut bootstraps) = (lock(&OPEN), lock(&self.bootstraps));
        bootstraps.keys.remove(&name);
        bootstraps.unused.remove(&name);
        if bootstraps.keys.is_empty() {
            open.retain(|it| !std::ptr::eq(&**it, self));
            io.stop_accepting();
        }
    }
}

/// The roots of the bootstraps that somebody has come to, as one state machine.
struct ActiveRoots<'a> {
    listener: &'a Listener,
    /// Each with the time from which its own counts.
    active: HashMap<Name, (Root, Duration)>,
    conns: HashMap<ConnId, Name>,
}

impl ActiveRoots<'_> {
    fn activate(&mut self, name: Name) {
        let mut bootstraps = lock(&self.listener.bootstraps);
        if let Some((root, made, end)) = bootstraps.unused.remove(&name) {
            bootstraps.ends.remove(&(end, name));
            self.active.insert(name, (root, made));
        }
    }

    /// Ends the unused bootstraps that are due, and returns when the next one is.
    fn expire(&self, now: Duration, io: &mut impl Io) -> Duration {
        loop {
            let mut bootstraps = lock(&self.listener.bootstraps);
            let Some(&(end, name)) = bootstraps.ends.first() else { return Duration::MAX };
            if now < end {
                return end;
            }
            bootstraps.ends.pop_first();
            drop(bootstraps);
            self.listener.end(name, io);
        }
    }
}

impl StateMachine for ActiveRoots<'_> {
    fn handle(&mut self, event: Event, _: Duration, io: &mut impl Io) {
        let (conn, name) = match event {
            Event::Accepted(conn, name, _) => {
                self.activate(name);
                self.conns.insert(conn, name);
                (conn, Some(name))
            }
            Event::Received(conn, _) => (conn, self.conns.get(&conn).copied()),
            Event::Closed(conn, _) => (conn, self.conns.remove(&conn)),
            // A root info holds the secret and the protocol, so no rank has another.
            Event::Rejected(..) | Event::Found(_) | Event::Opened(..) => return,
        };
        match name.and_then(|name| self.active.get_mut(&name)) {
            Some((root, made)) => root.handle(event, self.listener.start.elapsed() - *made, io),
            None => io.close(conn),
        }
    }

    fn advance(&mut self, since_run: Duration, io: &mut impl Io) -> Option<Duration> {
        let (listener, now) = (self.listener, self.listener.start.elapsed());
        let (mut next, before) = (Duration::MAX, self.active.len());
        self.active.retain(|&name, (root, made)| {
            let Some(due) = root.advance(now - *made, io) else {
                listener.end(name, io);
                root.finish(io);
                return false;
            };
            next = next.min(due.saturating_add(*made));
            true
        });
        if self.active.len() < before {
            let ended = self.conns.extract_if(|_, name| !self.active.contains_key(name));
            ended.for_each(|(conn, _)| io.close(conn));
        }
        // Last, since nothing else wakes the thread for a bootstrap that began as the others ended.
        next = next.min(self.expire(now, io));
        let has_ended = lock(&listener.bootstraps).keys.is_empty();
        (!has_ended).then(|| since_run.saturating_add(next.saturating_sub(now)))
    }

    fn has_room(&self) -> bool {
        self.active.values().all(|(root, _)| root.has_room())
    }
}
