//! The links that ranks share.
//!
//! A server's link sends messages in the order in which it is given them. Each further link on
//! their way serves them in the order in which they start to leave their servers, and a message is
//! through when the last one has. A domain's link serves messages in the order of their rounds.

use std::collections::VecDeque;

use crate::links::{LinkModel, Links};
use crate::schedule::Span;
use crate::topology::Topology;

/// The widest boundary that a message crosses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reach {
    Server,
    Pod,
    Cluster,
    /// From one domain of a server to another.
    Domains,
}

impl Reach {
    pub fn is_local(self) -> bool {
        matches!(self, Self::Server | Self::Domains)
    }
}

/// One send on its way.
#[derive(Clone, Copy)]
pub(super) struct Flight {
    pub from: usize,
    pub to: usize,
    pub blocks: Span,
    pub reach: Reach,
    /// When its round began, and when the sender had done its work for it.
    pub sent: f64,
    pub handed_over: f64,
}

/// One direction of a link.
#[derive(Clone, Copy)]
struct Wire {
    /// When it is next free. The time since then fills its token bucket.
    free: f64,
}

impl Default for Wire {
    fn default() -> Self {
        Self { free: f64::NEG_INFINITY }
    }
}

impl Wire {
    /// When `bytes` that come `now` are through.
    fn serve(&mut self, link: LinkModel, bytes: f64, now: f64) -> f64 {
        self.free = self.free.max(now - link.burst / link.bandwidth) + bytes / link.bandwidth;
        self.free.max(now)
    }
}

#[derive(Clone, Copy, Default)]
struct Port {
    outward: Wire,
    inward: Wire,
}

#[derive(Clone, Default)]
struct Server {
    port: Port,
    /// The flights that have yet to start, and when each will have left.
    queue: VecDeque<(Flight, f64)>,
    bytes_sent: f64,
}

pub(super) struct Fabric<'a> {
    topology: &'a Topology,
    pub links: &'a Links,
    /// The bytes of one block's message.
    pub piece: f64,
    servers: Vec<Server>,
    pods: Vec<Port>,
    domains: Vec<Port>,
}

impl<'a> Fabric<'a> {
    pub fn new(topology: &'a Topology, links: &'a Links, piece: f64) -> Self {
        let servers = vec![Server::default(); topology.servers()];
        let [pods, domains] =
            [topology.pods(), topology.domains()].map(|count| vec![Port::default(); count]);
        Self { topology, links, piece, servers, pods, domains }
    }

    pub fn reach(&self, from: usize, to: usize) -> Reach {
        match [from, to].map(|rank| self.topology.server_of(rank)) {
            _ if self.topology.domain_of(from) == self.topology.domain_of(to) => Reach::Server,
            [here, there] if here == there => Reach::Domains,
            [here, there] if self.topology.pod_of(here) == self.topology.pod_of(there) => {
                Reach::Pod
            }
            _ => Reach::Cluster,
        }
    }

    pub fn link(&self, reach: Reach) -> LinkModel {
        match reach {
            Reach::Server => self.links.memory,
            Reach::Domains => self.links.domain,
            Reach::Pod => self.links.network,
            Reach::Cluster => self.links.pod,
        }
    }

    /// When a flight within a server is through. In one domain, the receiver reads it in place.
    pub fn hand_over(&mut self, flight: Flight) -> f64 {
        if flight.reach == Reach::Server {
            return flight.sent;
        }
        let (link, bytes) = (self.links.domain, self.bytes(flight));
        let [here, there] = [flight.from, flight.to].map(|rank| self.topology.domain_of(rank));
        let left = self.domains[here].outward.serve(link, bytes, flight.sent);
        left.max(self.domains[there].inward.serve(link, bytes, flight.sent))
    }

    /// Queues a flight to another server. Returns its own server, when it starts to leave, which is
    /// the time to call [`depart`](Self::depart), and when it has left.
    pub fn queue(&mut self, flight: Flight) -> (usize, f64, f64) {
        let (here, bytes) = (self.topology.server_of(flight.from), self.bytes(flight));
        let ready = flight.sent + self.link(flight.reach).overhead;
        let server = &mut self.servers[here];
        let start = server.port.outward.free.max(ready);
        let left = server.port.outward.serve(self.links.network, bytes, ready);
        server.bytes_sent += bytes;
        server.queue.push_back((flight, left));
        (here, start, left)
    }

    /// The flight that starts to leave a server `now`, and when it is through.
    pub fn depart(&mut self, here: usize, now: f64) -> Option<(Flight, f64)> {
        let (flight, left) = self.servers[here].queue.pop_front()?;
        let (there, bytes) = (self.topology.server_of(flight.to), self.bytes(flight));
        let mut through =
            left.max(self.servers[there].port.inward.serve(self.links.network, bytes, now));
        if flight.reach == Reach::Cluster {
            let [here, there] = [here, there].map(|server| self.topology.pod_of(server));
            through = through.max(self.pods[here].outward.serve(self.links.pod, bytes, now));
            through = through.max(self.pods[there].inward.serve(self.links.pod, bytes, now));
        }
        Some((flight, through))
    }

    pub fn most_bytes_sent(&self) -> f64 {
        self.servers.iter().map(|server| server.bytes_sent).fold(0.0, f64::max)
    }

    fn bytes(&self, flight: Flight) -> f64 {
        flight.blocks.count as f64 * self.piece
    }
}
