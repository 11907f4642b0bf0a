//! A network with a fixed delay, which counts each node's sockets and bytes.

use std::collections::{BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use crate::bootstrap::io::{ConnId, Event, Io};
use crate::bootstrap::message::{Contact, Message};
use crate::link::net::paths::Spare;
use crate::secure::CloseReason;
use crate::sys::stream::Route;

const DELAY: Duration = Duration::from_micros(100);

/// Both ways together.
const HANDSHAKE_BYTES: usize = 800;

#[derive(Default)]
pub(super) struct Net {
    pub now: Duration,
    pub nodes: Vec<State>,
    /// The node at each end of each connection. End `n` leads to end `n ^ 1`.
    ends: Vec<usize>,
    /// What has been sent to each end that is still to be accepted.
    early: Vec<Option<Vec<Event>>>,
    in_flight: VecDeque<(Duration, ConnId, Event)>,
    alarms: BTreeSet<(Duration, usize)>,
}

#[derive(Default)]
pub(super) struct State {
    server: usize,
    conns: BTreeSet<ConnId>,
    backlog: VecDeque<(ConnId, Option<Route>)>,
    alarm: Duration,
    is_deaf: bool,
    pub is_stopped: bool,
    pub has_used_tcp: bool,
    pub most_conns: usize,
    /// Sent and received.
    pub bytes: usize,
}

impl Net {
    /// With each node's server.
    pub fn new(servers: Vec<usize>) -> Self {
        let alarms = (0..servers.len()).map(|node| (Duration::ZERO, node)).collect();
        let nodes =
            servers.into_iter().map(|server| State { server, ..State::default() }).collect();
        Self { nodes, alarms, ..Self::default() }
    }

    /// The port is the node's number.
    pub fn address(&self, node: usize) -> SocketAddr {
        let ip = Ipv4Addr::from(0xc612_0000 + self.nodes[node].server as u32);
        SocketAddr::new(ip.into(), node as u16)
    }

    pub fn spare(&self, node: usize) -> Spare {
        let ip = Ipv4Addr::from(0xc613_0000 + self.nodes[node].server as u32).into();
        Spare { ip, port: None, is_backup: false }
    }

    pub fn node(&mut self, node: usize) -> Node<'_> {
        Node { net: self, node }
    }

    /// The next node to run, and its event unless an alarm woke it.
    pub fn next(&mut self) -> Option<(usize, Option<Event>)> {
        loop {
            let arrival = self.in_flight.front().map_or(Duration::MAX, |it| it.0);
            if let Some(&(time, node)) = self.alarms.first().filter(|it| it.0 < arrival) {
                self.alarms.pop_first();
                self.now = self.now.max(time);
                return Some((node, None));
            }
            let (time, conn, event) = self.in_flight.pop_front()?;
            let node = self.ends[conn as usize];
            self.now = self.now.max(time);
            if let Some(early) = &mut self.early[conn as usize] {
                early.push(event);
            } else if self.nodes[node].conns.contains(&conn) && !self.nodes[node].is_stopped {
                return Some((node, Some(event)));
            }
        }
    }

    pub fn freeze(&mut self, node: usize) {
        self.nodes[node].is_stopped = true;
        self.alarms.remove(&(self.nodes[node].alarm, node));
    }

    pub fn end(&mut self, node: usize) {
        self.freeze(node);
        self.node(node).stop_accepting();
        for conn in self.nodes[node].conns.clone() {
            self.node(node).close(conn);
        }
    }

    fn post(&mut self, conn: ConnId, event: Event) {
        self.in_flight.push_back((self.now + DELAY, conn, event));
    }

    fn hold(&mut self, node: usize, conn: ConnId) {
        let state = &mut self.nodes[node];
        state.conns.insert(conn);
        state.most_conns = state.most_conns.max(state.conns.len());
        state.bytes += HANDSHAKE_BYTES;
    }

    fn set_alarm(&mut self, node: usize, time: Duration) {
        self.alarms.remove(&(self.nodes[node].alarm, node));
        self.nodes[node].alarm = time;
        self.alarms.insert((time, node));
    }
}

/// One node's view of the network.
pub(super) struct Node<'a> {
    net: &'a mut Net,
    node: usize,
}

impl Node<'_> {
    pub fn now(&self) -> Duration {
        self.net.now
    }

    pub fn accept(&mut self) -> Option<Event> {
        let (conn, route) = self.net.nodes[self.node].backlog.pop_front()?;
        self.net.hold(self.node, conn);
        let back = route.map(|route| Route { local: route.remote, remote: route.local });
        self.net.post(conn ^ 1, Event::Opened(conn ^ 1, back));
        for event in self.net.early[conn as usize].take().unwrap().into_iter().rev() {
            self.net.in_flight.push_front((self.net.now, conn, event));
        }
        Some(Event::Accepted(conn, super::KEY.name, route))
    }

    pub fn sleep_until(self, time: Option<Duration>) {
        match time {
            Some(time) => self.net.set_alarm(self.node, time),
            None => self.net.end(self.node),
        }
    }
}

impl Io for Node<'_> {
    fn dial(&mut self, contact: Contact) -> ConnId {
        let (conn, net) = (self.net.ends.len() as ConnId, &mut *self.net);
        let (peer, route) = match contact {
            Contact::Unix(address) => (u128::from_le_bytes(address.0) as usize, None),
            Contact::Tcp(at) => (
                at.port().into(),
                Some(Route { local: at.ip(), remote: net.address(self.node).ip() }),
            ),
        };
        let server = net.nodes[self.node].server;
        let is_there = |it: &State| !it.is_deaf && (route.is_some() || it.server == server);
        let is_there = net.nodes.get(peer).is_some_and(is_there);
        net.nodes[self.node].has_used_tcp |= route.is_some();
        net.ends.extend([self.node, if is_there { peer } else { self.node }]);
        net.early.extend([None, Some(Vec::new())]);
        net.hold(self.node, conn);
        if !is_there {
            net.post(conn, Event::Closed(conn, CloseReason::Absent));
        } else {
            net.nodes[peer].backlog.push_back((conn ^ 1, route));
            if !net.nodes[peer].is_stopped {
                net.set_alarm(peer, net.now);
            }
        }
        conn
    }

    fn send(&mut self, conn: ConnId, message: &Message) {
        if !self.net.nodes[self.node].conns.contains(&conn) {
            return;
        }
        let bytes = match message {
            Message::Verdict(Ok(roster)) => roster.len(),
            _ => postcard::to_stdvec(message).unwrap().len(),
        };
        for node in [self.node, self.net.ends[conn as usize ^ 1]] {
            self.net.nodes[node].bytes += bytes;
        }
        self.net.post(conn ^ 1, Event::Received(conn ^ 1, message.clone()));
    }

    fn close(&mut self, conn: ConnId) {
        if self.net.nodes[self.node].conns.remove(&conn) {
            self.net.post(conn ^ 1, Event::Closed(conn ^ 1, CloseReason::Dropped));
        }
    }

    fn listen(&mut self, _: Option<IpAddr>) -> Result<SocketAddr, String> {
        self.net.nodes[self.node].has_used_tcp = true;
        Ok(self.net.address(self.node))
    }

    /// Each server has a second interface.
    fn listen_at_spares(&mut self, _: SocketAddr, _: Option<IpAddr>) -> Vec<Spare> {
        vec![self.net.spare(self.node)]
    }

    fn stop_accepting(&mut self) {
        self.net.nodes[self.node].is_deaf = true;
        for (conn, _) in std::mem::take(&mut self.net.nodes[self.node].backlog) {
            self.net.post(conn ^ 1, Event::Closed(conn ^ 1, CloseReason::Dropped));
        }
    }
}
