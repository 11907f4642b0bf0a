//! The keeper's side of the waiting list.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use super::{Control, JobAddress, SILENCE, Service, redirect};
use crate::bootstrap::io::{ConnId, Event, Io, StateMachine};
use crate::bootstrap::listener::{Maker, PAUSE, warn_of_no_network};
use crate::bootstrap::message::{Application, Message, RankInfo, Ticket, unix_address};
use crate::bootstrap::network::check_listed;
use crate::bootstrap::pending::Pending;
use crate::bootstrap::place::Place;
use crate::bootstrap::sockets::Sockets;
use crate::bootstrap::{Agreed, Handle, MAX_RANKS, Network, Refusal};
use crate::error::Result;
use crate::secure::{Credential, Secret};
use crate::sys::lock;
use crate::sys::machine::random;
use crate::sys::stream::Route;
use crate::wire::HostName;

/// The processes that wait to be admitted to a job. Dropping it sends them to look again.
pub struct WaitingList {
    handle: Handle,
    /// What newcomers prove: the handle's, with the token.
    secret: Secret,
    /// First, so that nobody is sent to a list that has closed.
    _redirect: Option<Service>,
    service: Service,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    waiters: HashMap<ConnId, Waiter>,
    tickets: Vec<(ConnId, Ticket)>,
    members: Members,
}

struct Waiter {
    number: Option<u32>,
    host: HostName,
    last_heard: Duration,
}

/// The communicator that the list serves.
#[derive(Default)]
struct Members {
    numbers: HashSet<u32>,
    keeper: usize,
    ranks: usize,
    report: Option<Box<dyn FnMut(usize) + Send>>,
    reported: usize,
}

impl State {
    /// A replacement must wait until no member has its number.
    fn admissible(&self) -> impl Iterator<Item = (ConnId, Option<u32>)> {
        let all = self.waiters.iter().map(|(&conn, waiter)| (conn, waiter.number));
        all.filter(|(_, number)| number.is_none_or(|it| !self.members.numbers.contains(&it)))
            .take(MAX_RANKS.saturating_sub(self.members.ranks))
    }

    fn report(&mut self) {
        let count = self.admissible().count();
        if let Members { report: Some(report), reported, .. } = &mut self.members
            && std::mem::replace(reported, count) != count
        {
            report(count);
        }
    }
}

impl WaitingList {
    /// Starts taking newcomers that have these `settings` and this `token`: from other servers only
    /// if it `is_public`, and by a launcher's variables only if there is an `address`.
    pub fn open(
        (network, is_public): (&Network, bool),
        (settings, token): (Agreed, &str),
        address: Option<&JobAddress>,
    ) -> Result<Self> {
        let key = Credential { name: random()?, secret: random()? };
        let (proven, allowed) = (key.with_token(token), network.allowed.clone());
        let mut sockets = Sockets::new(proven, Network::default());
        let mut maker = Maker { place: Place::here(), ..Maker::default() };
        match is_public.then(|| network.listen_as_maker()) {
            Some(Ok((socket, port, addresses))) => {
                sockets.listeners.push(socket.into());
                (maker.port, maker.addresses) = (port, addresses);
            }
            Some(Err(reason)) => warn_of_no_network(&reason),
            None => {}
        }
        sockets.listen_unix(unix_address(key.name))?;
        let (handle, state) = (Handle::running(key, maker), Arc::<Mutex<State>>::default());
        let shared = state.clone();
        let service = Service::start("hccl-list", move |control| {
            sockets.waker = Some(control.waker.clone());
            let (state, pending) = (&*shared, Pending::default());
            let mut list = List { control, state, settings, allowed, pending };
            while sockets.run(&mut list).is_err() && !control.is_stopped() {
                // The clock starts again. Those who waited come back.
                list.pending = Pending::default();
                lock(state).waiters.clear();
                sockets.close_all();
                thread::sleep(PAUSE);
            }
        })?;
        let start = |address| redirect::start(address, network, &handle);
        let _redirect = address.map(start).transpose()?;
        Ok(Self { handle, secret: proven.secret, _redirect, service, state })
    }

    /// What leads to this list, with the token.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// From now on the job has these `members`, and this process is number `keeper` of them. Each
    /// change in the [`count`](Self::count), which starts at 0, is given to `report`.
    pub fn serve(
        &self,
        members: &[RankInfo],
        keeper: usize,
        report: impl FnMut(usize) + Send + 'static,
    ) {
        let (numbers, ranks) = (members.iter().filter_map(|it| it.number).collect(), members.len());
        let mut state = lock(&self.state);
        state.members =
            Members { numbers, keeper, ranks, report: Some(Box::new(report)), reported: 0 };
        state.report();
    }

    /// How many could be admitted now.
    pub fn count(&self) -> usize {
        lock(&self.state).admissible().count()
    }

    /// Sends all who can be admitted to meet the `members` at `root`, and returns the ranks that they
    /// get, in ascending order. Ranks are in the order of their numbers, and those without come last.
    pub fn call(&self, members: &[RankInfo], root: &Handle, timeout: Duration) -> Vec<usize> {
        let mut state = lock(&self.state);
        let mut all = Vec::from_iter(members.iter().map(|it| (None, it.number)));
        all.extend(state.admissible().map(|(conn, number)| (Some(conn), number)));
        all.sort_by_key(|&(conn, number)| (number.is_none(), number, conn));
        let (ranks, root_info) = (all.len(), Vec::from(root.masked(&self.secret).to_bytes()));
        let mut newcomers = Vec::new();
        for (rank, conn) in all.into_iter().enumerate().filter_map(|(at, it)| Some((at, it.0?))) {
            state.waiters.remove(&conn);
            state
                .tickets
                .push((conn, Ticket { root_info: root_info.clone(), rank, ranks, timeout }));
            newcomers.push(rank);
        }
        state.report();
        self.service.control.waker.wake();
        newcomers
    }
}

struct List<'a> {
    control: &'a Control,
    state: &'a Mutex<State>,
    settings: Agreed,
    allowed: Option<Vec<IpAddr>>,
    pending: Pending,
}

impl List<'_> {
    fn enter(
        &self,
        (conn, route): (ConnId, Option<Route>),
        application: Application,
        now: Duration,
        io: &mut impl Io,
    ) {
        let (Application { number, settings, host }, mut state) = (application, lock(self.state));
        let mut turn_away = |conn, refusal| {
            io.send(conn, &Message::Verdict(Err(refusal)));
            io.close(conn);
        };
        let rank = number.map_or(state.members.ranks, |number| number as usize);
        let compare = |()| self.settings.compare(&settings, (state.members.keeper, rank));
        if let Err(refusal) = check_listed(self.allowed.as_deref(), route).and_then(compare) {
            return turn_away(conn, refusal);
        }
        // The later one stays, since a launcher may have started it in place of a frozen one.
        let is_rival = |_: &ConnId, it: &mut Waiter| number.is_some() && it.number == number;
        for (earlier, waiter) in state.waiters.extract_if(is_rival) {
            turn_away(earlier, Refusal::Duplicate { rank, hosts: (waiter.host, host.clone()) });
        }
        state.waiters.insert(conn, Waiter { number, host, last_heard: now });
    }

    fn disconnect(&mut self, conn: ConnId, io: &mut impl Io) {
        self.pending.leave(conn);
        lock(self.state).waiters.remove(&conn);
        io.close(conn);
    }
}

impl StateMachine for List<'_> {
    fn handle(&mut self, event: Event, now: Duration, io: &mut impl Io) {
        match event {
            Event::Accepted(conn, _, route) => self.pending.enter(conn, route, now),
            Event::Received(conn, Message::Apply(it)) => match self.pending.leave(conn) {
                Some(route) => self.enter((conn, route), it, now, io),
                None => self.disconnect(conn, io),
            },
            Event::Received(conn, Message::Probe) => {
                if let Some(waiter) = lock(self.state).waiters.get_mut(&conn) {
                    waiter.last_heard = now;
                    io.send(conn, &Message::Stay);
                }
            }
            Event::Received(conn, _) | Event::Closed(conn, _) => self.disconnect(conn, io),
            Event::Found(_) | Event::Opened(..) | Event::Rejected(..) => {}
        }
    }

    fn advance(&mut self, now: Duration, io: &mut impl Io) -> Option<Duration> {
        let mut state = lock(self.state);
        for (conn, ticket) in state.tickets.drain(..) {
            io.send(conn, &Message::Ticket(ticket));
            io.close(conn);
        }
        let silent = state.waiters.extract_if(|_, it| now >= it.last_heard + SILENCE);
        silent.for_each(|(conn, _)| io.close(conn));
        state.report();
        let due = state.waiters.values().map(|it| it.last_heard + SILENCE);
        let next = due.fold(self.pending.make_room(now, io), Duration::min);
        (!self.control.is_stopped()).then_some(next)
    }

    fn has_room(&self) -> bool {
        self.pending.has_room()
    }
}
