//! The links that ranks share.
//!
//! Each direction of each link serves messages in the order in which they are sent. A message is
//! through when the last of the links on its way has served it.

use crate::links::{Link, Links};
use crate::topology::Topology;

/// The widest boundary that a message crosses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reach {
    Server,
    Pod,
    Cluster,
}

/// When each direction of a link is next free.
#[derive(Clone, Copy, Default)]
struct Port {
    outward: f64,
    inward: f64,
}

pub(super) struct Fabric<'a> {
    topology: &'a Topology,
    pub links: &'a Links,
    servers: Vec<Port>,
    pods: Vec<Port>,
    bytes_sent: Vec<f64>,
}

impl<'a> Fabric<'a> {
    pub fn new(topology: &'a Topology, links: &'a Links) -> Self {
        let ports = |count| vec![Port::default(); count];
        let (servers, pods) = (ports(topology.servers()), ports(topology.pods()));
        Self { topology, links, servers, pods, bytes_sent: vec![0.0; topology.servers()] }
    }

    pub fn reach(&self, from: usize, to: usize) -> Reach {
        match [from, to].map(|rank| self.topology.server_of(rank)) {
            [here, there] if here == there => Reach::Server,
            [here, there] if self.topology.pod_of(here) == self.topology.pod_of(there) => {
                Reach::Pod
            }
            _ => Reach::Cluster,
        }
    }

    pub fn link(&self, reach: Reach) -> Link {
        match reach {
            Reach::Server => self.links.memory,
            Reach::Pod => self.links.network,
            Reach::Cluster => self.links.pod,
        }
    }

    /// When `bytes` sent at `now` have left their server, and when they are through. Within a server
    /// the receiver reads them in place.
    pub fn carry(&mut self, from: usize, to: usize, bytes: f64, now: f64) -> (f64, f64) {
        let [here, there] = [from, to].map(|rank| self.topology.server_of(rank));
        if here == there {
            return (now, now);
        }
        let serve = |free: &mut f64, link: Link| {
            *free = free.max(now) + bytes / link.bandwidth;
            *free
        };
        self.bytes_sent[here] += bytes;
        let left = serve(&mut self.servers[here].outward, self.links.network);
        let mut through = left.max(serve(&mut self.servers[there].inward, self.links.network));
        let [here, there] = [here, there].map(|server| self.topology.pod_of(server));
        if here != there {
            through = through.max(serve(&mut self.pods[here].outward, self.links.pod));
            through = through.max(serve(&mut self.pods[there].inward, self.links.pod));
        }
        (left, through)
    }

    pub fn most_bytes_sent(&self) -> f64 {
        self.bytes_sent.iter().copied().fold(0.0, f64::max)
    }
}
