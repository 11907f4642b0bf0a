//! Which pairs of addresses lead to each rank on another server.

use std::net::{IpAddr, SocketAddr};

/// The most paths to one peer.
pub(crate) const MAX_PATHS: usize = 8;

/// One way to a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Path {
    /// The address to dial from, unless that is left to the kernel.
    pub local: Option<IpAddr>,
    pub remote: SocketAddr,
    /// What this end's interface claims, in Mbit/s.
    pub speed: Option<u32>,
}

#[derive(Default)]
pub(crate) struct Paths {
    /// Where each rank on another server listens. It is empty if there is none.
    addresses: Vec<Option<SocketAddr>>,
}

impl Paths {
    /// Given every rank's address and server.
    pub fn new(rank: usize, addresses: &[SocketAddr], servers: &[u32]) -> Self {
        let if_remote = |(&address, &server)| (server != servers[rank]).then_some(address);
        Self { addresses: addresses.iter().zip(servers).map(if_remote).collect() }
    }

    #[inline]
    pub fn is_remote(&self, rank: usize) -> bool {
        matches!(self.addresses.get(rank), Some(Some(_)))
    }

    /// From 1 to [`MAX_PATHS`] for a remote peer. The first leads to its main address, and the
    /// others may lead nowhere.
    pub fn to(&self, peer: usize) -> Vec<Path> {
        Vec::from_iter(self.addresses[peer].map(|remote| Path { local: None, remote, speed: None }))
    }

    /// Whether a path is to carry nothing for as long as another works.
    pub fn is_standby(&self, _peer: usize, _path: &Path) -> bool {
        false
    }
}
