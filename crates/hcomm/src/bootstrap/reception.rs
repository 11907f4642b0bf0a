//! One thread and one pair of listeners for all the root infos that a process has pending.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::host::Host;
use super::meeting::Meeting;
use super::message::{Door, Message, nearby};
use super::network::Network;
use super::party::{Event, Line, Party, Wires};
use super::place::{Place, Process};
use super::sockets::Sockets;
use crate::error::{Result, failed_to};
use crate::log::{self, Level};
use crate::secure::{Credential, Name};
use crate::sys::fork::PerProcess;
use crate::sys::machine::random;

/// How long to leave callers waiting after the descriptors have run out.
const PAUSE: Duration = Duration::from_millis(100);

/// Those that still listen. Root infos share one if their makers' settings are the same.
static OPEN: PerProcess<Mutex<Vec<Arc<Reception>>>> = PerProcess::new(Mutex::default);

struct Reception {
    place: Place,
    network: Option<Network>,
    /// Its meetings' names start as this one's does.
    key: Credential,
    port: u16,
    addresses: Vec<IpAddr>,
    start: Instant,
    /// Lock [`OPEN`] first, if both are needed.
    book: Mutex<Book>,
}

#[derive(Default)]
struct Book {
    /// Of every meeting that has not ended.
    keys: HashMap<Name, Credential>,
    /// Those that nobody has come to, each with the time at which it was made and that of its end.
    unused: HashMap<Name, (Host, Duration, Duration)>,
    ends: BTreeSet<(Duration, Name)>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts a meeting that ends if nobody has joined after `timeout`. Returns its key, and the port
/// and addresses at which other servers find it.
pub(super) fn expect(
    place: Place,
    timeout: Duration,
    network: Option<&Network>,
) -> Result<(Credential, u16, Vec<IpAddr>)> {
    let mut key = Credential { name: random()?, secret: random()? };
    let allowed = network.and_then(|network| network.allowed.clone());
    let meeting = Meeting::new(random()?, timeout);
    let host = Host::new(meeting, Process::this(), None, random()?, allowed);

    let mut open = lock(&OPEN);
    let reception = Reception::find_or_open(&mut open, place, network, key)?;
    key.name[..8].copy_from_slice(&reception.key.name[..8]);
    let (mut book, made) = (lock(&reception.book), reception.start.elapsed());
    let end = made.saturating_add(timeout);
    book.keys.insert(key.name, key);
    book.unused.insert(key.name, (host, made, end));
    book.ends.insert((end, key.name));
    Ok((key, reception.port, reception.addresses.clone()))
}

impl Reception {
    fn find_or_open(
        open: &mut Vec<Arc<Self>>,
        place: Place,
        network: Option<&Network>,
        key: Credential,
    ) -> Result<Arc<Self>> {
        let fits = |it: &&Arc<Self>| it.place == place && it.network.as_ref() == network;
        if let Some(reception) = open.iter().find(fits) {
            return Ok(reception.clone());
        }
        let mut sockets = Sockets::new(key, Network::default());
        let (port, addresses) = match network.map(Network::listen_as_maker) {
            Some(Ok((listener, port, addresses))) => {
                sockets.add_listener(listener);
                (port, addresses)
            }
            // Settings that were copied from a cluster must not stop a job on one server.
            Some(Err(reason)) => {
                if log::enabled(Level::Warning) {
                    log::write(
                        Level::Warning,
                        format_args!("this root info is good on this server only: {reason}"),
                    );
                }
                return Self::find_or_open(open, place, None, key);
            }
            None => (0, Vec::new()),
        };
        sockets.listen_nearby(nearby(key.name))?;
        let (network, start, book) = (network.cloned(), Instant::now(), Mutex::default());
        let reception = Arc::new(Self { place, network, key, port, addresses, start, book });
        let (directory, own) = (reception.clone(), reception.clone());
        sockets.directory = Arc::new(move |it| Some(lock(&directory.book).keys.get(it)?.secret));
        let thread = thread::Builder::new().name("hccl-root".into());
        thread.spawn(move || own.serve(sockets)).map_err(failed_to("start the root's thread"))?;
        open.push(reception.clone());
        Ok(reception)
    }

    fn serve(&self, mut sockets: Sockets) {
        // Its maker holds the lock until the first meeting is in the book.
        drop(lock(&OPEN));
        let mut hosts = Hosts { reception: self, active: HashMap::new(), lines: HashMap::new() };
        while let Err(error) = sockets.run(&mut hosts) {
            // A caller that cannot be accepted is known to want the only meeting, if there is one.
            let names = Vec::from_iter(lock(&self.book).keys.keys().take(2).copied());
            if let [name] = names[..] {
                hosts.activate(name);
            }
            for (name, (mut host, _)) in hosts.active.drain() {
                host.fail(error.to_string(), &mut Share { wires: &mut sockets, of: self, name });
            }
            hosts.lines.drain().for_each(|(line, _)| sockets.close(line));
            if lock(&self.book).keys.is_empty() {
                return;
            }
            thread::sleep(PAUSE);
        }
    }

    /// Stops listening with the last meeting, so that its ranks find the port free again.
    fn end(&self, name: Name, wires: &mut impl Wires) {
        let (mut open, mut book) = (lock(&OPEN), lock(&self.book));
        book.keys.remove(&name);
        book.unused.remove(&name);
        if book.keys.is_empty() {
            open.retain(|it| !std::ptr::eq(&**it, self));
            wires.stop_accepting();
        }
    }
}

/// The hosts of the meetings that somebody has come to, as one party.
struct Hosts<'a> {
    reception: &'a Reception,
    /// Each with the time from which its own counts.
    active: HashMap<Name, (Host, Duration)>,
    lines: HashMap<Line, Name>,
}

impl Hosts<'_> {
    fn activate(&mut self, name: Name) {
        let mut book = lock(&self.reception.book);
        if let Some((host, made, end)) = book.unused.remove(&name) {
            book.ends.remove(&(end, name));
            self.active.insert(name, (host, made));
        }
    }

    /// Ends the unused meetings that are due, and returns when the next one is.
    fn expire(&self, now: Duration, wires: &mut impl Wires) -> Duration {
        loop {
            let mut book = lock(&self.reception.book);
            let Some(&(end, name)) = book.ends.first() else { return Duration::MAX };
            if now < end {
                return end;
            }
            book.ends.pop_first();
            drop(book);
            self.reception.end(name, wires);
        }
    }
}

impl Party for Hosts<'_> {
    fn handle(&mut self, event: Event, _: Duration, wires: &mut impl Wires) {
        let (line, name) = match event {
            Event::Accepted(line, name, _) => {
                self.activate(name);
                self.lines.insert(line, name);
                (line, Some(name))
            }
            Event::Heard(line, _) => (line, self.lines.get(&line).copied()),
            Event::Closed(line, _) => (line, self.lines.remove(&line)),
            // A root info holds the secret and the protocol, so no rank has another.
            Event::Misfit(..) | Event::Found(_) | Event::Opened(..) => return,
        };
        match name.and_then(|name| Some((name, self.active.get_mut(&name)?))) {
            Some((name, (host, made))) => {
                let now = self.reception.start.elapsed() - *made;
                host.handle(event, now, &mut Share { wires, of: self.reception, name });
            }
            None => wires.close(line),
        }
    }

    fn advance(&mut self, since_run: Duration, wires: &mut impl Wires) -> Option<Duration> {
        let (of, now) = (self.reception, self.reception.start.elapsed());
        let (mut next, before) = (Duration::MAX, self.active.len());
        self.active.retain(|&name, (host, made)| {
            let due = host.advance(now - *made, &mut Share { wires, of, name });
            due.inspect(|due| next = next.min(due.saturating_add(*made))).is_some()
        });
        if self.active.len() < before {
            let ended = self.lines.extract_if(|_, name| !self.active.contains_key(name));
            ended.for_each(|(line, _)| wires.close(line));
        }
        // Last, since nothing else wakes the thread for a meeting that began as the others ended.
        next = next.min(self.expire(now, wires));
        let has_ended = lock(&of.book).keys.is_empty();
        (!has_ended).then(|| since_run.saturating_add(next.saturating_sub(now)))
    }

    fn has_room(&self) -> bool {
        self.active.values().all(|(host, _)| host.has_room())
    }
}

/// One meeting's use of a reception's wires.
struct Share<'a, W> {
    wires: &'a mut W,
    of: &'a Reception,
    name: Name,
}

impl<W: Wires> Wires for Share<'_, W> {
    fn dial(&mut self, door: Door) -> Line {
        self.wires.dial(door)
    }

    fn send(&mut self, line: Line, message: &Message) {
        self.wires.send(line, message);
    }

    fn close(&mut self, line: Line) {
        self.wires.close(line);
    }

    fn listen(&mut self, ip: Option<IpAddr>) -> Result<SocketAddr, String> {
        self.wires.listen(ip)
    }

    fn stop_accepting(&mut self) {
        self.of.end(self.name, self.wires);
    }
}
