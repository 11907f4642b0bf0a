//! What a call would do on a cluster that need not exist: the algorithm, its time and its proof.
//!
//! ```
//! use hccl::plan::{Cluster, Forecast, Operation, Tier};
//!
//! let cluster = Cluster::new(4, 2).bandwidth(Tier::Network, 125e6);
//! let config = hccl::Config::new();
//! let forecast = Forecast::new(&cluster, Operation::AllReduce, 64 << 20, &config, |_| {})?;
//! let chosen = &forecast.candidates(|_| {})[0];
//! assert!(chosen.is_simulated && chosen.seconds < 0.9);
//! forecast.verify(|_| {})?;
//! # Ok::<(), hccl::Error>(())
//! ```
//!
//! Methods that can take long tell their `progress` argument what fraction is done.

use std::time::Duration;

use hccl_plan::{Algorithm, Collective, Ensemble, Link, Links, Plan, Policy, Topology, select};

use crate::Config;
use crate::error::{Error, ErrorKind, Result};

const MAX_RANKS: usize = 1 << 16;
/// Up to here every candidate is simulated, and verification is a proof.
const MAX_EXHAUSTIVE_RANKS: usize = 256;
const MAX_DRAWN_RANKS: usize = 32;

/// A collective. Rank 0 is the root, and the uneven forms run as the even ones do.
#[non_exhaustive]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is the method of `Communicator` with the same name")]
pub enum Operation {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    Scatter,
    Gather,
    AllToAll,
}

impl Operation {
    fn collective(self) -> Collective {
        let root = 0;
        match self {
            Self::AllReduce => Collective::AllReduce,
            Self::Broadcast => Collective::Broadcast { root },
            Self::Reduce => Collective::Reduce { root },
            Self::AllGather => Collective::AllGather,
            Self::ReduceScatter => Collective::ReduceScatter,
            Self::Scatter => Collective::Scatter { root },
            Self::Gather => Collective::Gather { root },
            Self::AllToAll => Collective::AllToAll,
        }
    }
}

/// A kind of link.
#[non_exhaustive]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// Within a server. Each rank has the whole bandwidth.
    Memory,
    /// From a server to the network. Its ranks share the bandwidth.
    Network,
    /// From a super pod to the others. Its servers share the bandwidth.
    Pod,
}

/// Equal servers and their links, which start out as those that selection assumes.
#[derive(Clone, Debug)]
#[must_use]
pub struct Cluster {
    servers: usize,
    ranks_per_server: usize,
    servers_per_pod: usize,
    links: Links,
}

impl Cluster {
    /// Servers in one super pod.
    pub fn new(servers: usize, ranks_per_server: usize) -> Self {
        Self { servers, ranks_per_server, servers_per_pod: servers, links: Links::ASSUMED }
    }

    /// Groups the servers into super pods. The last one gets those left over.
    pub fn servers_per_pod(mut self, servers: usize) -> Self {
        self.servers_per_pod = servers;
        self
    }

    /// Bytes per second, in each direction.
    pub fn bandwidth(mut self, tier: Tier, bytes_per_second: f64) -> Self {
        self.link(tier).bandwidth = bytes_per_second;
        self
    }

    /// The time from a message's departure to its arrival.
    pub fn latency(mut self, tier: Tier, latency: Duration) -> Self {
        self.link(tier).latency = latency.as_secs_f64();
        self
    }

    /// A rank's time to send a message, and again to receive one.
    pub fn overhead(mut self, tier: Tier, overhead: Duration) -> Self {
        self.link(tier).overhead = overhead.as_secs_f64();
        self
    }

    fn link(&mut self, tier: Tier) -> &mut Link {
        match tier {
            Tier::Memory => &mut self.links.memory,
            Tier::Network => &mut self.links.network,
            Tier::Pod => &mut self.links.pod,
        }
    }

    fn topology(&self) -> Result<Topology> {
        let Self { servers, ranks_per_server, servers_per_pod, links } = *self;
        let ranks = servers.saturating_mul(ranks_per_server);
        if !(1..=MAX_RANKS).contains(&ranks) {
            return Err(Error::invalid(format!(
                "the cluster has {servers} x {ranks_per_server} ranks; give it from 1 to {MAX_RANKS}"
            )));
        }
        if servers_per_pod == 0 {
            return Err(Error::invalid("a super pod has no servers; give it at least one"));
        }
        if ![links.memory, links.network, links.pod].iter().all(|link| link.bandwidth >= 1.0) {
            return Err(Error::invalid(
                "a link carries nothing; give it at least a byte per second",
            ));
        }
        let servers = (0..ranks).map(|rank| rank / ranks_per_server);
        Ok(Topology::new(servers.map(|server| (server as u32, (server / servers_per_pod) as u32))))
    }
}

/// One way to run the call.
#[non_exhaustive]
#[derive(Clone, Debug)]
pub struct Candidate {
    /// The algorithm, and which ranks cross the network.
    pub name: String,
    /// The predicted time.
    pub seconds: f64,
    /// Whether that comes from simulating its schedules, and not from a formula.
    pub is_simulated: bool,
    /// The most that any server sends to the network, if it was simulated.
    pub network_bytes: Option<u64>,
}

/// How a plan was found to be right.
#[non_exhaustive]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// Every block was followed as a symbol.
    Proof,
    /// Every block was followed as a sum of hashes, which does not show the order of reduction.
    Hashes,
}

/// The plan that the library would choose for one call.
#[derive(Debug)]
pub struct Forecast {
    operation: Operation,
    topology: Topology,
    links: Links,
    bytes: usize,
    policy: Policy,
    plan: Plan,
    /// Missing if the schedules are too long to hold.
    ensemble: Option<Ensemble>,
}

impl Forecast {
    /// Chooses as a communicator with `config` would, and makes every rank's schedule. `bytes` is
    /// the longer of a rank's input and output.
    pub fn new(
        cluster: &Cluster,
        operation: Operation,
        bytes: usize,
        config: &Config,
        mut progress: impl FnMut(f64),
    ) -> Result<Self> {
        let (topology, policy) = (cluster.topology()?, config.settle()?.policy);
        let collective = operation.collective();
        let plan = select(collective, &topology, shared_bytes(operation, bytes), &policy);
        let ensemble = Ensemble::of_plan(plan, collective, &topology, &mut progress);
        Ok(Self { operation, topology, links: cluster.links, bytes, policy, plan, ensemble })
    }

    /// Why the plan was chosen, as the log would say.
    pub fn reason(&self) -> String {
        let bytes = shared_bytes(self.operation, self.bytes);
        hccl_plan::reason(self.operation.collective(), &self.topology, bytes, &self.policy)
    }

    /// The chosen plan, and then the best of each other algorithm, the fastest first. Past 256 ranks
    /// the others are priced by formula.
    pub fn candidates(&self, mut progress: impl FnMut(f64)) -> Vec<Candidate> {
        let Self { topology, policy, .. } = self;
        let collective = self.operation.collective();
        let mut candidates = vec![self.price(self.plan, self.ensemble.as_ref(), &mut progress)];
        for &algorithm in Algorithm::ALL {
            let policy = Policy::new(policy.strict, Some(algorithm));
            let plan =
                select(collective, topology, shared_bytes(self.operation, self.bytes), &policy);
            if plan != self.plan {
                let is_small = topology.ranks() <= MAX_EXHAUSTIVE_RANKS;
                let ensemble =
                    is_small.then(|| Ensemble::of_plan(plan, collective, topology, &mut |_| {}));
                candidates.push(self.price(plan, ensemble.flatten().as_ref(), &mut |_| {}));
            }
        }
        candidates[1..].sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        candidates
    }

    fn price(
        &self,
        plan: Plan,
        ensemble: Option<&Ensemble>,
        progress: &mut dyn FnMut(f64),
    ) -> Candidate {
        let Self { topology, links, bytes, .. } = self;
        let prediction =
            ensemble.map(|all| hccl_plan::simulate(all, topology, *bytes, links, progress));
        let by_formula =
            || hccl_plan::estimate(plan, self.operation.collective(), topology, *bytes, links);
        Candidate {
            name: plan.to_string(),
            seconds: prediction.map_or_else(by_formula, |prediction| prediction.seconds),
            is_simulated: prediction.is_some(),
            network_bytes: prediction.map(|prediction| prediction.network_bytes.round() as u64),
        }
    }

    /// Checks that the chosen plan brings every input where it belongs exactly once, in place or
    /// not, and cannot deadlock even on links that hold nothing.
    pub fn verify(&self, mut progress: impl FnMut(f64)) -> Result<Evidence> {
        let (collective, ranks) = (self.operation.collective(), self.topology.ranks());
        let outcome = if ranks <= MAX_EXHAUSTIVE_RANKS {
            let schedule = |rank| self.plan.schedule(collective, &self.topology, rank);
            hccl_plan::verify(collective, ranks, schedule).map(|_| Evidence::Proof)
        } else {
            hccl_plan::verify_streaming(self.ensemble()?, &mut progress).map(|()| Evidence::Hashes)
        };
        outcome.map_err(|fault| {
            Error::new(ErrorKind::Mismatch, format!("{} is wrong: {fault}", self.plan))
        })
    }

    /// An SVG image of the chosen plan, for up to 32 ranks.
    pub fn svg(&self) -> Result<String> {
        let Self { operation, topology, plan, .. } = self;
        if topology.ranks() > MAX_DRAWN_RANKS {
            let message =
                format!("{topology} are too many to draw; take at most {MAX_DRAWN_RANKS} ranks");
            return Err(Error::invalid(message));
        }
        Ok(hccl_plan::draw(
            self.ensemble()?,
            topology,
            &format!("{operation:?}: {plan}, {topology}"),
        ))
    }

    fn ensemble(&self) -> Result<&Ensemble> {
        self.ensemble.as_ref().ok_or_else(|| {
            let Self { plan, topology, .. } = self;
            let message = format!(
                "the schedules of {plan} for {topology} are too long to hold; \
                 take fewer ranks, or an algorithm with fewer steps"
            );
            Error::new(ErrorKind::Unsupported, message)
        })
    }
}

/// The ranks of an all-to-all do not share its size, so selection never sees it.
fn shared_bytes(operation: Operation, bytes: usize) -> usize {
    if operation == Operation::AllToAll { 0 } else { bytes }
}
