//! How fast data moves.
//!
//! Times are computed with `+`, `*`, `/` and square roots alone, which round alike on every machine.

/// One kind of link.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinkModel {
    /// Bytes per second, in each direction.
    pub bandwidth: f64,
    /// Seconds from a message's departure to its arrival.
    pub latency: f64,
    /// Seconds of a rank's time to send a message, and again to receive one.
    pub overhead: f64,
    /// Bytes that a token bucket lets through at once after a pause. Only the simulator heeds it.
    pub burst: f64,
}

impl LinkModel {
    /// With this many `times` the bandwidth.
    pub(crate) fn faster(self, times: f64) -> Self {
        Self { bandwidth: self.bandwidth * times, ..self }
    }
}

/// The links of a cluster.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Links {
    /// Within a server. Each rank has this bandwidth, for copying and reducing too.
    pub memory: LinkModel,
    /// From a socket or core complex to the others of its server. Its ranks share this bandwidth.
    pub domain: LinkModel,
    /// From a server to the network. Its ranks share this bandwidth.
    pub network: LinkModel,
    /// From a super pod to the others. Its servers share this bandwidth.
    pub pod: LinkModel,
}

impl Links {
    /// What selection assumes, since ranks must choose alike without measuring: TCP over 10 Gbit/s.
    pub const ASSUMED: Self = Self {
        memory: LinkModel { bandwidth: 5e9, latency: 0.5e-6, overhead: 0.1e-6, burst: 0.0 },
        domain: LinkModel { bandwidth: 20e9, latency: 1e-6, overhead: 0.1e-6, burst: 0.0 },
        network: LinkModel { bandwidth: 1.25e9, latency: 15e-6, overhead: 5e-6, burst: 0.0 },
        pod: LinkModel { bandwidth: 5e9, latency: 50e-6, overhead: 5e-6, burst: 0.0 },
    };

    /// What it assumes if every rank has RDMA: 100 Gbit/s, and no kernel in a message's way.
    pub const ASSUMED_RDMA: Self = Self {
        network: LinkModel { bandwidth: 12.5e9, latency: 3e-6, overhead: 0.5e-6, burst: 0.0 },
        pod: LinkModel { bandwidth: 50e9, latency: 10e-6, overhead: 0.5e-6, burst: 0.0 },
        ..Self::ASSUMED
    };

    /// The links of a server that is taken for a cluster, with its domains for servers.
    pub(crate) fn inside_server(&self) -> Self {
        Self { network: self.domain, ..*self }
    }
}
