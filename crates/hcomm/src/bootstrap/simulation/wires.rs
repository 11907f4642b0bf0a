//! A network with a fixed delay, which counts each node's sockets and bytes.

use std::collections::{BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use crate::bootstrap::message::{Door, Message};
use crate::bootstrap::party::{Event, Line, Miss, Route, Wires};

const DELAY: Duration = Duration::from_micros(100);

/// Both ways together.
const HANDSHAKE_BYTES: usize = 128;

#[derive(Default)]
pub(super) struct Net {
    pub now: Duration,
    pub nodes: Vec<State>,
    /// The node at each end of each connection. Line `n` leads to line `n ^ 1`.
    ends: Vec<usize>,
    /// What has been sent to each end that is still to be accepted.
    early: Vec<Option<Vec<Event>>>,
    in_flight: VecDeque<(Duration, Line, Event)>,
    alarms: BTreeSet<(Duration, usize)>,
}

#[derive(Default)]
pub(super) struct State {
    server: usize,
    lines: BTreeSet<Line>,
    backlog: VecDeque<(Line, Option<Route>)>,
    alarm: Duration,
    is_deaf: bool,
    pub is_stopped: bool,
    pub has_used_tcp: bool,
    pub most_lines: usize,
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
            let (time, line, event) = self.in_flight.pop_front()?;
            let node = self.ends[line as usize];
            self.now = self.now.max(time);
            if let Some(early) = &mut self.early[line as usize] {
                early.push(event);
            } else if self.nodes[node].lines.contains(&line) && !self.nodes[node].is_stopped {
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
        for line in self.nodes[node].lines.clone() {
            self.node(node).close(line);
        }
    }

    fn post(&mut self, line: Line, event: Event) {
        self.in_flight.push_back((self.now + DELAY, line, event));
    }

    fn hold(&mut self, node: usize, line: Line) {
        let state = &mut self.nodes[node];
        state.lines.insert(line);
        state.most_lines = state.most_lines.max(state.lines.len());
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
        let (line, route) = self.net.nodes[self.node].backlog.pop_front()?;
        self.net.hold(self.node, line);
        let back = route.map(|route| Route { local: route.remote, remote: route.local });
        self.net.post(line ^ 1, Event::Opened(line ^ 1, back));
        for event in self.net.early[line as usize].take().unwrap().into_iter().rev() {
            self.net.in_flight.push_front((self.net.now, line, event));
        }
        Some(Event::Accepted(line, super::KEY.name, route))
    }

    pub fn sleep_until(self, time: Option<Duration>) {
        match time {
            Some(time) => self.net.set_alarm(self.node, time),
            None => self.net.end(self.node),
        }
    }
}

impl Wires for Node<'_> {
    fn dial(&mut self, door: Door) -> Line {
        let (line, net) = (self.net.ends.len() as Line, &mut *self.net);
        let (peer, route) = match door {
            Door::Near(address) => (u128::from_le_bytes(address.0) as usize, None),
            Door::Far(at) => (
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
        net.hold(self.node, line);
        if !is_there {
            net.post(line, Event::Closed(line, Miss::Absent));
        } else {
            net.nodes[peer].backlog.push_back((line ^ 1, route));
            if !net.nodes[peer].is_stopped {
                net.set_alarm(peer, net.now);
            }
        }
        line
    }

    fn send(&mut self, line: Line, message: &Message) {
        if !self.net.nodes[self.node].lines.contains(&line) {
            return;
        }
        let bytes = match message {
            Message::Verdict(Ok(roster)) => roster.0.len(),
            _ => postcard::to_stdvec(message).unwrap().len(),
        };
        for node in [self.node, self.net.ends[line as usize ^ 1]] {
            self.net.nodes[node].bytes += bytes;
        }
        self.net.post(line ^ 1, Event::Heard(line ^ 1, message.clone()));
    }

    fn close(&mut self, line: Line) {
        if self.net.nodes[self.node].lines.remove(&line) {
            self.net.post(line ^ 1, Event::Closed(line ^ 1, Miss::Dropped));
        }
    }

    fn listen(&mut self, _: Option<IpAddr>) -> Result<SocketAddr, String> {
        self.net.nodes[self.node].has_used_tcp = true;
        Ok(self.net.address(self.node))
    }

    fn stop_accepting(&mut self) {
        self.net.nodes[self.node].is_deaf = true;
        for (line, _) in std::mem::take(&mut self.net.nodes[self.node].backlog) {
            self.net.post(line ^ 1, Event::Closed(line ^ 1, Miss::Dropped));
        }
    }
}
