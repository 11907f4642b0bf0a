//! Where the ranks of a communicator are.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Range, RangeInclusive};

use crate::links::Links;

/// Ranks on servers, and servers in super pods. A server may have domains: sockets or core
/// complexes, whose ranks are nearer to each other than to the rest.
///
/// Pods are numbered in the order of their first ranks. So are servers, one pod after another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    /// Each server's ranks, in ascending order.
    servers: Vec<Vec<usize>>,
    /// Each pod's servers.
    pods: Vec<Range<usize>>,
    server_of: Vec<usize>,
    pod_of: Vec<usize>,
    /// Missing unless some server has several.
    domains: Option<Box<Domains>>,
    server_sizes: RangeInclusive<usize>,
    pod_sizes: RangeInclusive<usize>,
    is_regular: bool,
    has_rdma: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Domains {
    /// Each server as a cluster of its own, with its domains for servers and its lanes for ranks.
    insides: Vec<Topology>,
    /// Each rank's domain, numbered through all servers.
    domain_of: Vec<usize>,
    count: usize,
}

impl Topology {
    /// From each rank's server and pod, under any labels. A server is in the pod of its first rank.
    pub fn new(places: impl IntoIterator<Item = (u32, u32)>) -> Self {
        let mut nested: Vec<Vec<Vec<usize>>> = Vec::new();
        let (mut known_pods, mut known_servers) = (BTreeMap::new(), BTreeMap::new());
        for (rank, (server, pod)) in places.into_iter().enumerate() {
            let (pod, server) = *known_servers.entry(server).or_insert_with(|| {
                let pod = *known_pods.entry(pod).or_insert_with(|| append_empty(&mut nested));
                (pod, append_empty(&mut nested[pod]))
            });
            nested[pod][server].push(rank);
        }
        Self::from_nested(nested)
    }

    /// All ranks on one server.
    pub fn one_server(ranks: usize) -> Self {
        Self::from_nested(vec![vec![(0..ranks).collect()]])
    }

    /// Equal servers in one pod, each with adjacent ranks.
    pub fn uniform(servers: usize, ranks_per_server: usize) -> Self {
        let ranks = |server| (server * ranks_per_server..).take(ranks_per_server).collect();
        Self::from_nested(vec![(0..servers).map(ranks).collect()])
    }

    fn from_nested(nested: Vec<Vec<Vec<usize>>>) -> Self {
        let (mut servers, mut pods, mut pod_of) = (Vec::new(), Vec::new(), Vec::new());
        for (pod, members) in nested.into_iter().enumerate() {
            pods.push(servers.len()..servers.len() + members.len());
            servers.extend(members);
            pod_of.resize(servers.len(), pod);
        }
        let mut server_of = vec![0; servers.iter().map(Vec::len).sum()];
        for (server, ranks) in servers.iter().enumerate() {
            ranks.iter().for_each(|&rank| server_of[rank] = server);
        }
        let server_sizes = extremes(servers.iter().map(Vec::len));
        let pod_sizes = extremes(pods.iter().map(Range::len));
        let is_regular = server_of.is_sorted()
            && server_sizes.start() == server_sizes.end()
            && pod_sizes.start() == pod_sizes.end();
        Self {
            servers,
            pods,
            server_of,
            pod_of,
            domains: None,
            server_sizes,
            pod_sizes,
            is_regular,
            has_rdma: false,
        }
    }

    /// Says whether RDMA joins the servers. All ranks must say the same, whatever links they get.
    pub fn with_rdma(self, has_rdma: bool) -> Self {
        Self { has_rdma, ..self }
    }

    /// Says which domain of its server each rank is in, under any labels. All ranks must say the same.
    pub fn with_domains(self, label_of: impl Fn(usize) -> u32) -> Self {
        let (mut insides, mut domain_of, mut count) = (Vec::new(), vec![0; self.ranks()], 0);
        for ranks in &self.servers {
            let inside = Self::new(ranks.iter().map(|&rank| (label_of(rank), 0)));
            for (lane, &rank) in ranks.iter().enumerate() {
                domain_of[rank] = count + inside.server_of(lane);
            }
            count += inside.servers();
            insides.push(inside);
        }
        let domains = || Box::new(Domains { insides, domain_of, count });
        Self { domains: (count > self.servers()).then(domains), ..self }
    }

    /// Whether some server has several domains.
    pub fn has_domains(&self) -> bool {
        self.domains.is_some()
    }

    /// How many domains all servers have together.
    pub(crate) fn domains(&self) -> usize {
        self.domains.as_ref().map_or(self.servers(), |domains| domains.count)
    }

    pub(crate) fn domain_of(&self, rank: usize) -> usize {
        self.domains.as_ref().map_or(self.server_of[rank], |domains| domains.domain_of[rank])
    }

    /// A server of several domains as a cluster, with those for servers and its lanes for ranks.
    pub(crate) fn inside(&self, server: usize) -> Option<&Self> {
        Some(&self.domains.as_ref()?.insides[server]).filter(|inside| inside.servers() > 1)
    }

    /// The same for the largest server.
    pub(crate) fn inside_largest(&self) -> Option<&Self> {
        let insides = self.domains.as_ref()?.insides.iter();
        insides.max_by_key(|it| (it.ranks(), it.servers())).filter(|inside| inside.servers() > 1)
    }

    /// Whether all ranks are equally near.
    pub(crate) fn is_flat(&self) -> bool {
        self.servers() <= 1 && !self.has_domains()
    }

    /// The links that selection assumes.
    pub fn links(&self) -> &'static Links {
        if self.has_rdma { &Links::ASSUMED_RDMA } else { &Links::ASSUMED }
    }

    /// How many ranks there are.
    #[inline]
    pub fn ranks(&self) -> usize {
        self.server_of.len()
    }

    /// How many servers there are.
    #[inline]
    pub fn servers(&self) -> usize {
        self.servers.len()
    }

    /// How many super pods there are.
    pub fn pods(&self) -> usize {
        self.pods.len()
    }

    /// The server that `rank` is on.
    pub fn server_of(&self, rank: usize) -> usize {
        self.server_of[rank]
    }

    /// The pod that `server` is in.
    pub fn pod_of(&self, server: usize) -> usize {
        self.pod_of[server]
    }

    /// The ranks on `server`, in ascending order.
    pub(crate) fn ranks_on(&self, server: usize) -> &[usize] {
        &self.servers[server]
    }

    /// The number of `rank` among those of its server.
    pub(crate) fn lane_of(&self, rank: usize) -> usize {
        self.ranks_on(self.server_of(rank)).partition_point(|&other| other < rank)
    }

    pub(crate) fn servers_in(&self, pod: usize) -> Range<usize> {
        self.pods[pod].clone()
    }

    /// The fewest and the most ranks on a server.
    pub(crate) fn server_sizes(&self) -> RangeInclusive<usize> {
        self.server_sizes.clone()
    }

    /// The fewest and the most servers in a pod.
    pub(crate) fn pod_sizes(&self) -> RangeInclusive<usize> {
        self.pod_sizes.clone()
    }

    /// Whether pods are equal, servers are equal, and ranks fill one server after another.
    pub(crate) fn is_regular(&self) -> bool {
        self.is_regular
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = |count| if count == 1 { "" } else { "s" };
        let (ranks, servers) = (self.ranks(), self.servers());
        write!(f, "{ranks} rank{}", plural(ranks))?;
        if self.has_domains() {
            write!(f, " in {} domains", self.domains())?;
        }
        write!(f, " on {servers} server{}", plural(servers))?;
        if self.pods() > 1 {
            write!(f, " in {} super pods", self.pods())?;
        }
        if self.has_rdma && servers > 1 {
            write!(f, " with RDMA")?;
        }
        Ok(())
    }
}

fn append_empty<T>(lists: &mut Vec<Vec<T>>) -> usize {
    lists.push(Vec::new());
    lists.len() - 1
}

fn extremes(sizes: impl Iterator<Item = usize> + Clone) -> RangeInclusive<usize> {
    sizes.clone().min().unwrap_or(0)..=sizes.max().unwrap_or(0)
}
