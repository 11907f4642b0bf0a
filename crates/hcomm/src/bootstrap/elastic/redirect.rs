//! Sends those who come to a running job's address on to its waiting list.

use std::net::IpAddr;
use std::thread;
use std::time::Duration;

use super::{Control, JobAddress, Service};
use crate::bootstrap::io::{ConnId, Event, Io, StateMachine};
use crate::bootstrap::listener::PAUSE;
use crate::bootstrap::message::{Contact, Message, job_addresses, unix_address};
use crate::bootstrap::pending::Pending;
use crate::bootstrap::search::Search;
use crate::bootstrap::sockets::Sockets;
use crate::bootstrap::{Handle, Network, Refusal, network};
use crate::error::Result;

const FIRST_PAUSE: Duration = Duration::from_millis(1);

pub(super) fn start(address: &JobAddress, network: &Network, list: &Handle) -> Result<Service> {
    let list = list.masked(&address.key.secret).to_bytes();
    let (address, network) = (address.clone(), network.clone());
    Service::start("hccl-redirect", move |control| {
        let mut pause = FIRST_PAUSE;
        while !control.is_stopped() {
            let (pending, list) = (Pending::default(), &list[..]);
            let (allowed, until) = (network.allowed.as_deref(), Duration::MAX);
            let mut redirect = Redirect {
                control,
                list,
                allowed,
                pending,
                search: None,
                holder: None,
                pause,
                until,
            };
            if redirect.run(&address, &network).is_err() {
                thread::sleep(PAUSE);
            }
            pause = PAUSE.min(2 * pause);
        }
    })
}

/// It ends a `pause` after each meeting with whoever holds the address, which may then be free.
struct Redirect<'a> {
    control: &'a Control,
    list: &'a [u8],
    allowed: Option<&'a [IpAddr]>,
    pending: Pending,
    /// For the holder, unless this is it.
    search: Option<Search>,
    holder: Option<ConnId>,
    pause: Duration,
    until: Duration,
}

impl Redirect<'_> {
    fn run(&mut self, address: &JobAddress, network: &Network) -> Result<()> {
        let mut sockets = Sockets::new(address.key, network.clone());
        sockets.waker = Some(self.control.waker.clone());
        match &address.root {
            Some(root) if !address.is_here => {
                sockets.lookups = Some(root.look_up(network)?);
                self.search = Some(Search::new(Vec::new(), true, None));
            }
            root => {
                let mut names = job_addresses(address.key.name);
                if names.position(|name| sockets.listen_unix(name).is_ok()) != Some(0) {
                    let holder = Contact::Unix(unix_address(address.key.name));
                    self.search = Some(Search::new(vec![holder], true, None));
                }
                if let Some(root) = root {
                    sockets.admit_only_this_user();
                    match network::listen(None, network.root_ports(root.port)) {
                        Ok((listener, _)) => sockets.listeners.push(listener.into()),
                        Err(_) => self.until = 10 * PAUSE,
                    }
                }
            }
        }
        sockets.run(self)
    }
}

impl StateMachine for Redirect<'_> {
    fn handle(&mut self, event: Event, now: Duration, io: &mut impl Io) {
        match (event, &mut self.search) {
            (Event::Accepted(conn, _, route), _) => self.pending.enter(conn, route, now),
            (Event::Received(conn, message), _) => {
                let Some(route) = self.pending.leave(conn) else { return };
                if let Message::Register(_) = message {
                    let refusal = network::check_listed(self.allowed, route).err();
                    let running = || Refusal::Running { list: self.list.into() };
                    io.send(conn, &Message::Verdict(Err(refusal.unwrap_or_else(running))));
                }
                io.close(conn);
            }
            (Event::Found(contacts), Some(search)) => search.add(contacts),
            (Event::Opened(conn, _), Some(search)) if self.holder.is_none() => {
                search.end(conn, io);
                io.send(conn, &Message::Running { list: self.list.into() });
                self.holder = Some(conn);
            }
            (Event::Closed(conn, reason), search) => {
                self.pending.leave(conn);
                let Some(search) = search else { return };
                let is_near = matches!(search.contact(conn), Some(Contact::Unix(_)));
                if is_near || self.holder == Some(conn) || search.fail(conn, reason, now).is_err() {
                    self.until = now + self.pause;
                    self.finish(io);
                }
            }
            _ => {}
        }
    }

    fn advance(&mut self, now: Duration, io: &mut impl Io) -> Option<Duration> {
        if self.control.is_stopped() || now >= self.until {
            return None;
        }
        let search = self.search.as_mut().filter(|_| self.holder.is_none());
        let next_dial = search.map_or(Duration::MAX, |search| search.dial(now, io));
        Some(next_dial.min(self.pending.make_room(now, io)).min(self.until))
    }

    fn finish(&mut self, io: &mut impl Io) {
        if let Some(mut search) = self.search.take() {
            search.close(io);
        }
    }

    fn has_room(&self) -> bool {
        self.pending.has_room()
    }
}
