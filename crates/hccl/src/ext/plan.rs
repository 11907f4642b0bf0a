//! What a call would do on a cluster that need not exist: the algorithm, its time and its proof.
//!
//! ```
//! use hccl::plan::{Cluster, Forecast, Tier};
//! use hccl::schedule::Collective;
//!
//! let cluster = Cluster::new(4, 2).bandwidth(Tier::Network, 125e6);
//! let config = hccl::Config::new();
//! let forecast = Forecast::new(&cluster, Collective::AllReduce, 64 << 20, &config, |_| {})?;
//! let chosen = &forecast.candidates(|_| {})[0];
//! assert!(chosen.is_simulated && chosen.seconds < 0.9);
//! forecast.verify(|_| {})?;
//! # Ok::<(), hccl::Error>(())
//! ```
//!
//! Methods that can take long tell their `progress` argument what fraction is done.

use std::time::Duration;

use hccl_plan::{
    Algorithm, Collective, Counterexample, Ensemble, LinkModel, Links, Plan, Policy, Prediction,
    Progress, Topology, draw, estimate, prove, reason, select, simulate, verify_streaming,
};

use super::schedule::{Operator, too_long_to_hold};
use crate::base::{Config, Error, ErrorKind, Part, Result};
use crate::call::Position;

const MAX_RANKS: usize = 1 << 16;
/// Up to here every candidate is simulated, and verification is a proof.
const MAX_EXHAUSTIVE_RANKS: usize = 256;
const MAX_DRAWN_RANKS: usize = 32;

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
    /// From a socket or core complex to the others of its server. Its ranks share the bandwidth.
    Domain,
}

/// Equal servers and their links, which start out as those that selection assumes.
#[derive(Clone, Debug)]
#[must_use]
pub struct Cluster {
    servers: usize,
    ranks_per_server: usize,
    servers_per_pod: usize,
    ranks_per_domain: usize,
    links: Links,
}

impl Cluster {
    /// Servers in one super pod.
    pub fn new(servers: usize, ranks_per_server: usize) -> Self {
        let (servers_per_pod, ranks_per_domain) = (servers, ranks_per_server);
        Self { servers, ranks_per_server, servers_per_pod, ranks_per_domain, links: Links::ASSUMED }
    }

    /// Groups the servers into super pods. The last one gets those left over.
    pub fn servers_per_pod(mut self, servers: usize) -> Self {
        self.servers_per_pod = servers;
        self
    }

    /// Groups each server's ranks into domains: sockets or core complexes. The last one gets those
    /// left over. Only forecasts know of domains; a communicator plans as if there were none.
    pub fn ranks_per_domain(mut self, ranks: usize) -> Self {
        self.ranks_per_domain = ranks;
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

    /// The bytes that a server's link carries at once after a pause, if a token bucket limits it.
    pub fn network_burst(mut self, bytes: usize) -> Self {
        self.links.network.burst = bytes as f64;
        self
    }

    fn link(&mut self, tier: Tier) -> &mut LinkModel {
        match tier {
            Tier::Memory => &mut self.links.memory,
            Tier::Domain => &mut self.links.domain,
            Tier::Network => &mut self.links.network,
            Tier::Pod => &mut self.links.pod,
        }
    }

    fn topology(&self) -> Result<Topology> {
        let Self { servers, ranks_per_server, servers_per_pod, ranks_per_domain, links } = *self;
        let ranks = servers.saturating_mul(ranks_per_server);
        if !(1..=MAX_RANKS).contains(&ranks) {
            return Err(Error::invalid(format!(
                "the cluster has {servers} x {ranks_per_server} ranks; give it from 1 to {MAX_RANKS}"
            )));
        }
        if servers_per_pod == 0 {
            return Err(Error::invalid("a super pod has no servers; give it at least one"));
        }
        if ranks_per_domain == 0 {
            return Err(Error::invalid("a domain has no ranks; give it at least one"));
        }
        if ![links.memory, links.domain, links.network, links.pod]
            .iter()
            .all(|link| link.bandwidth >= 1.0)
        {
            return Err(Error::invalid(
                "a link carries nothing; give it at least a byte per second",
            ));
        }
        let servers = (0..ranks).map(|rank| rank / ranks_per_server);
        let places = servers.map(|server| (server as u32, (server / servers_per_pod) as u32));
        Ok(Topology::new(places)
            .with_domains(|rank| (rank % ranks_per_server / ranks_per_domain) as u32))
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

/// What runs a call.
#[derive(Debug, derive_more::Display)]
enum Chosen {
    Plan(Plan),
    #[display("{name}")]
    Operator {
        name: String,
        evidence: Evidence,
    },
}

/// The plan that one call would follow. The uneven forms run as the even ones do.
#[derive(Debug)]
pub struct Forecast {
    collective: Collective,
    topology: Topology,
    links: Links,
    bytes: usize,
    policy: Policy,
    chosen: Chosen,
    /// Missing if a built-in plan's schedules are too long to hold.
    ensemble: Option<Ensemble>,
}

impl Forecast {
    /// Chooses as a communicator with `config` would, and makes every rank's schedule. `bytes` is
    /// the longer of a rank's input and output. The choice is RDMA's if `HCCL_LINK` is `roce`.
    pub fn new(
        cluster: &Cluster,
        collective: Collective,
        bytes: usize,
        config: &Config,
        mut progress: impl FnMut(f64),
    ) -> Result<Self> {
        let (topology, settings) = (cluster.topology()?, config.settle()?);
        let topology = topology.with_rdma(settings.rdma.usage == hcomm::roce::Usage::Always);
        let policy = settings.policy;
        Position { rank: 0, ranks: topology.ranks() }
            .check("root", collective.root().unwrap_or(0))?;
        let plan = select(collective, &topology, bytes, &policy);
        let ensemble = Ensemble::of_plan(plan, collective, &topology, &mut progress);
        let (links, chosen) = (cluster.links, Chosen::Plan(plan));
        Ok(Self { collective, topology, links, bytes, policy, chosen, ensemble })
    }

    /// As [`new`](Self::new), for a call that runs `operator`. Only schedules that are right can be
    /// simulated, so this verifies them. All blocks count as equally long.
    pub fn of_operator(
        cluster: &Cluster,
        operator: &Operator,
        bytes: usize,
        mut progress: impl FnMut(f64),
    ) -> Result<Self> {
        let topology = cluster.topology()?;
        let ranks = topology.ranks();
        let ensemble = operator.ensemble(ranks, &mut |done| progress(done / 2.0))?;
        let evidence = examine(&ensemble, ranks, &mut |done| progress(0.5 + done / 2.0))
            .map_err(|counterexample| operator.refusal(ranks, counterexample))?;
        Ok(Self {
            collective: operator.collective,
            topology,
            links: cluster.links,
            bytes,
            policy: Policy::default(),
            chosen: Chosen::Operator { name: operator.name.clone(), evidence },
            ensemble: Some(ensemble),
        })
    }

    /// Why the plan was chosen, as the log would say.
    pub fn reason(&self) -> String {
        let Self { collective, ref topology, bytes, ref policy, .. } = *self;
        match self.chosen {
            Chosen::Plan(_) => reason(collective, topology, bytes, policy),
            Chosen::Operator { .. } => Part::REASON.into(),
        }
    }

    /// The chosen plan, and then the best of each other algorithm, the fastest first. Past 256 ranks
    /// the others are priced by formula. With domains, the plan that a communicator would run is
    /// among them.
    pub fn candidates(&self, mut progress: impl FnMut(f64)) -> Vec<Candidate> {
        let Self { collective, ref topology, bytes, policy, .. } = *self;
        let mut candidates = vec![match (&self.ensemble, &self.chosen) {
            (None, &Chosen::Plan(plan)) => self.estimated(plan),
            (ensemble, chosen) => {
                let ensemble = ensemble.as_ref().expect("an operator's schedules are held");
                self.simulated(chosen, ensemble, &mut progress)
            }
        }];
        let forced = Algorithm::ALL.iter().map(|&it| Policy::new(policy.strict, Some(it)));
        let mut plans = Vec::from_iter(forced.map(|it| select(collective, topology, bytes, &it)));
        plans.extend(self.plan_without_domains().filter(|plan| !plans.contains(plan)));
        for plan in plans {
            if !matches!(self.chosen, Chosen::Plan(chosen) if chosen == plan) {
                let is_small = topology.ranks() <= MAX_EXHAUSTIVE_RANKS;
                let ensemble =
                    is_small.then(|| Ensemble::of_plan(plan, collective, topology, &mut |_| {}));
                candidates.push(match ensemble.flatten() {
                    Some(ensemble) => self.simulated(plan, &ensemble, &mut |_| {}),
                    None => self.estimated(plan),
                });
            }
        }
        candidates[1..].sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        candidates
    }

    /// If the cluster has domains, the name of the plan that a communicator would run, which does
    /// not know of them.
    pub fn without_domains(&self) -> Option<String> {
        self.plan_without_domains().map(|plan| plan.to_string())
    }

    fn plan_without_domains(&self) -> Option<Plan> {
        let Self { collective, ref topology, bytes, ref policy, .. } = *self;
        (topology.has_domains() && matches!(self.chosen, Chosen::Plan(_)))
            .then(|| select(collective, &topology.clone().with_domains(|_| 0), bytes, policy))
    }

    fn simulated(&self, name: impl ToString, all: &Ensemble, progress: Progress<'_>) -> Candidate {
        let Prediction { seconds, network_bytes } =
            simulate(all, &self.topology, self.bytes, &self.links, progress);
        let network_bytes = Some(network_bytes.round() as u64);
        Candidate { name: name.to_string(), seconds, is_simulated: true, network_bytes }
    }

    fn estimated(&self, plan: Plan) -> Candidate {
        let seconds = estimate(plan, self.collective, &self.topology, self.bytes, &self.links);
        Candidate { name: plan.to_string(), seconds, is_simulated: false, network_bytes: None }
    }

    /// Checks that the chosen plan brings every input where it belongs exactly once, in place or
    /// not, and cannot deadlock even on links that hold nothing.
    pub fn verify(&self, mut progress: impl FnMut(f64)) -> Result<Evidence> {
        if let Chosen::Operator { evidence, .. } = self.chosen {
            return Ok(evidence);
        }
        examine(self.ensemble()?, self.topology.ranks(), &mut progress).map_err(|fault| {
            Error::new(ErrorKind::Mismatch, format!("{} is wrong: {fault}", self.chosen))
        })
    }

    /// An SVG image of the chosen plan, for up to 32 ranks.
    pub fn svg(&self) -> Result<String> {
        let Self { collective, topology, chosen, .. } = self;
        if topology.ranks() > MAX_DRAWN_RANKS {
            let message =
                format!("{topology} are too many to draw; take at most {MAX_DRAWN_RANKS} ranks");
            return Err(Error::invalid(message));
        }
        Ok(draw(self.ensemble()?, topology, &format!("{collective}: {chosen}, {topology}")))
    }

    fn ensemble(&self) -> Result<&Ensemble> {
        self.ensemble.as_ref().ok_or_else(|| too_long_to_hold(&self.chosen, &self.topology))
    }
}

fn examine(
    ensemble: &Ensemble,
    ranks: usize,
    progress: Progress<'_>,
) -> Result<Evidence, Counterexample> {
    if ranks <= MAX_EXHAUSTIVE_RANKS {
        prove(ensemble).map(|_| Evidence::Proof)
    } else {
        verify_streaming(ensemble, progress).map(|()| Evidence::Hashes)
    }
}
