//! What every rank learns about the others.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::mem::take;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::message::{Listeners, PackedRoster, RankInfo, Registration};
use super::{Refusal, Terms};
use crate::link::net::paths::{Paths, Spares};
use crate::secure::{Credential, Secret};
use crate::sys::socket::Address;
use crate::wire::HostName;

/// Bounds a machine's mask, and so the roster.
const MAX_CORES: usize = 1024;

/// The fields that do not travel are worked out by each rank.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Roster {
    /// The `secret` is made from it.
    salt: Secret,
    pub addresses: Vec<Address>,
    /// Each rank's server, numbered in order of first appearance. Those of one share memory.
    pub servers: Vec<u32>,
    /// Each rank's super pod, numbered likewise. A server is in the pod of its first rank.
    pub pods: Vec<u32>,
    /// Each rank's main address. Empty if there is one server.
    pub(super) network: Vec<SocketAddr>,
    pub(super) spares: Spares,
    /// Whether every rank has RDMA.
    pub has_rdma: bool,
    /// Each rank's machine, which may hold several servers.
    machines: Vec<u32>,
    /// For each machine, a bit for each core.
    core_masks: Vec<Vec<u8>>,
    /// Each name once, and for each server the index of its first rank's.
    host_names: Vec<HostName>,
    host_of_server: Vec<u32>,
    /// Empty unless the job is elastic.
    pub elastic: Vec<RankInfo>,
    /// The id of each rank's process, in its own namespace.
    pub processes: Vec<u32>,
    /// Shows that a connection comes from one of these ranks.
    #[serde(skip)]
    pub secret: Secret,
    /// The cores that any rank on this machine may run on.
    #[serde(skip)]
    pub cores: Vec<u16>,
    /// How many ranks share those cores.
    #[serde(skip)]
    pub ranks_on_machine: usize,
}

impl Roster {
    pub fn host(&self, rank: usize) -> &str {
        self.host_name(self.servers[rank]).map_or("", HostName::as_str)
    }

    fn host_name(&self, server: u32) -> Option<&HostName> {
        self.host_names.get(*self.host_of_server.get(server as usize)? as usize)
    }

    /// Hands over the ranks' addresses. This reads `/sys`, unless there is one server.
    pub fn take_paths(&mut self, terms: &Terms) -> Paths {
        let (mains, mut spares) = (take(&mut self.network), take(&mut self.spares));
        let Some(main) = mains.get(terms.rank) else { return Paths::default() };
        if let Some(allowed) = &terms.network.allowed {
            let allowed: HashSet<_> = allowed.iter().collect();
            spares.lists.iter_mut().for_each(|list| list.retain(|it| allowed.contains(&it.ip)));
        }
        let sources = terms.network.sources(main.ip(), spares.backup(terms.rank));
        Paths::new(terms.rank, (mains, spares), &self.servers, sources)
    }

    /// The root has applied its own list, but a rank's may be stricter.
    pub(super) fn check_allow_list(&self, terms: &Terms) -> Result<(), Refusal> {
        let (Some(allowed), Some(own)) = (&terms.network.allowed, self.network.get(terms.rank))
        else {
            return Ok(());
        };
        let allowed: HashSet<_> = allowed.iter().copied().chain([own.ip()]).collect();
        let is_unlisted = |&rank: &usize| {
            self.servers[rank] != self.servers[terms.rank]
                && !allowed.contains(&self.network[rank].ip())
        };
        (0..terms.ranks).find(is_unlisted).map_or(Ok(()), |rank| {
            let (host, ip) = (self.host(rank), self.network[rank].ip());
            Err(Refusal::Network(format!(
                "rank {rank} on {host} has an unlisted address; add {ip} to HCCL_WHITELIST_FILE"
            )))
        })
    }

    /// `all` is in rank order.
    pub(super) fn pack(
        all: &[&Registration],
        network: Vec<Listeners>,
        salt: Secret,
    ) -> PackedRoster {
        let servers =
            number(all.iter().map(|it| (it.place, it.terms.only_tcp.then_some(it.terms.rank))));
        let mut pod_of_server = HashMap::new();
        let pods = all.iter().zip(&servers);
        let pods =
            number(pods.map(|(it, server)| *pod_of_server.entry(server).or_insert(&it.terms.pod)));
        // One namespace of one boot has other addresses only in a clone, which has its own cores.
        let mut clones = HashMap::<_, HashMap<_, usize>>::new();
        let machines = number(all.iter().map(|&&Registration { place, .. }| {
            let seen = clones.entry((place.machine, place.network_namespace)).or_default();
            let next = seen.len();
            (place.machine, *seen.entry(place.addresses).or_insert(next))
        }));
        let mut core_masks =
            vec![Vec::new(); machines.iter().max().map_or(0, |&last| last as usize + 1)];
        for (registration, &machine) in all.iter().zip(&machines) {
            let mask = &mut core_masks[machine as usize];
            for core in registration.cores.iter().map(|&core| usize::from(core)) {
                if core < MAX_CORES {
                    mask.resize(mask.len().max(core / 8 + 1), 0);
                    mask[core / 8] |= 1 << (core % 8);
                }
            }
        }
        let hosts = firsts(all.iter().map(|it| &it.host), &servers);
        let host_of_server = number(hosts.iter());
        let list_of_rank = number(network.iter().map(|it| &it.spares));
        let lists = firsts(network.iter().map(|it| it.spares.clone()), &list_of_rank);
        let roster = Self {
            salt,
            addresses: all.iter().map(|it| it.address).collect(),
            servers,
            pods,
            network: network.iter().map(|it| it.main).collect(),
            spares: Spares { lists, list_of_rank },
            has_rdma: all.iter().all(|it| it.terms.has_rdma),
            machines,
            core_masks,
            host_names: firsts(hosts.into_iter().cloned(), &host_of_server),
            host_of_server,
            elastic: all.iter().filter_map(|it| it.terms.elastic).collect(),
            processes: all.iter().map(|it| it.process.id).collect(),
            ..Self::default()
        };
        postcard::to_stdvec(&roster).unwrap_or_default().into()
    }

    pub(super) fn unpack(packed: &[u8], key: &Credential, terms: &Terms) -> Result<Self, Refusal> {
        let roster = || {
            let roster: Self = postcard::from_bytes(packed).ok()?;
            let Self { addresses, servers, pods, network, machines, .. } = &roster;
            let lengths = [addresses.len(), servers.len(), pods.len(), machines.len()];
            let has_one_server = servers.iter().all(|&server| server == 0);
            let is_sound = lengths == [terms.ranks; 4]
                && roster.elastic.len() == terms.elastic.map_or(0, |_| terms.ranks)
                && roster.processes.len() == terms.ranks
                && network.len() == if has_one_server { 0 } else { terms.ranks }
                && servers.iter().all(|&server| roster.host_name(server).is_some())
                && servers.iter().chain(pods).all(|&number| (number as usize) < terms.ranks);
            let machine = *machines.get(terms.rank)?;
            let mask = roster.core_masks.get(machine as usize)?;
            let cores = (0..MAX_CORES.min(8 * mask.len()))
                .filter(|core| mask[core / 8] >> (core % 8) & 1 == 1);
            is_sound.then_some(Self {
                secret: key.derive(&roster.salt),
                cores: cores.map(|core| core as u16).collect(),
                ranks_on_machine: machines.iter().filter(|&&other| other == machine).count(),
                ..roster
            })
        };
        roster().ok_or_else(|| Refusal::Root("it sent a damaged roster".into()))
    }
}

/// Gives equal items equal numbers, in order of first appearance.
fn number<T: Eq + Hash>(items: impl Iterator<Item = T>) -> Vec<u32> {
    let mut numbers = HashMap::new();
    let number = |item| {
        let next = numbers.len() as u32;
        *numbers.entry(item).or_insert(next)
    };
    items.map(number).collect()
}

/// The first item to have each of the `numbers` that [`number`] gave.
fn firsts<T>(items: impl Iterator<Item = T>, numbers: &[u32]) -> Vec<T> {
    let mut firsts = Vec::new();
    for (item, &number) in items.zip(numbers) {
        if number as usize == firsts.len() {
            firsts.push(item);
        }
    }
    firsts
}

#[test]
fn the_roster_is_as_recorded() {
    test_golden::postcard::<Roster>("roster");
}

#[test]
fn the_largest_roster_fits_a_message() {
    use super::MAX_RANKS;
    use crate::link::net::paths::{MAX_PATHS, Spare};

    let (all, network): (Vec<_>, _) = (0..MAX_RANKS)
        .map(|rank| {
            let mut it = super::simulation::registration(rank, MAX_RANKS, rank);
            (it.host, it.cores) = (format!("{rank:064}").into(), vec![MAX_CORES as u16 - 1]);
            it.terms.pod = Some(rank.to_string());
            let ip = std::net::Ipv6Addr::from_bits(rank as u128).into();
            let spares = vec![Spare { ip, port: Some(u16::MAX), is_backup: false }; MAX_PATHS - 1];
            (it, Listeners { main: SocketAddr::new(ip, u16::MAX), spares })
        })
        .unzip();
    let bytes = Roster::pack(&Vec::from_iter(&all), network, [0; 32]).len();
    assert!(bytes + 16 < crate::secure::MAX_FROM_LISTENER, "{bytes}");
}
