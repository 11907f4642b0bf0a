//! Which pairs of addresses lead to each rank on another server.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::sys::interface::{Interface, routed_source};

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

/// Where a rank listens besides its main address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Spare {
    pub ip: IpAddr,
    /// Unless it is the main address's, as it mostly is. So a server's ranks have equal spares.
    pub port: Option<u16>,
    /// Whether it is a rank table's `backup_device_ip`.
    pub is_backup: bool,
}

/// Every rank's spare addresses.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Spares {
    /// Each distinct list once.
    pub lists: Vec<Vec<Spare>>,
    pub list_of_rank: Vec<u32>,
}

impl Spares {
    pub fn of(&self, rank: usize) -> &[Spare] {
        let list = self.list_of_rank.get(rank).and_then(|&list| self.lists.get(list as usize));
        list.map_or(&[], |list| &list[..list.len().min(MAX_PATHS - 1)])
    }

    pub fn backup(&self, rank: usize) -> Option<IpAddr> {
        self.of(rank).iter().find(|spare| spare.is_backup).map(|spare| spare.ip)
    }
}

/// An address that this rank may dial from.
pub(crate) struct Source {
    pub interface: Interface,
    pub speed: Option<u32>,
}

/// This rank's end of its paths.
#[derive(Default)]
pub(crate) struct Sources {
    /// In the order in which the rank listens at them.
    pub allowed: Vec<Source>,
    /// Whether the user has chosen them, so that the kernel must not take another.
    pub are_chosen: bool,
    /// All this server's addresses, allowed or not.
    pub own: Vec<IpAddr>,
}

/// The default one reaches nobody.
#[derive(Default)]
pub(crate) struct Paths {
    rank: usize,
    /// By rank. Both are empty if there is one server.
    mains: Vec<SocketAddr>,
    is_remote: Vec<bool>,
    spares: Spares,
    sources: Sources,
    /// The ranks that have been told to leave their main address.
    on_backup: BTreeSet<usize>,
}

/// A path, and the source that it is expected to use even if that is left to the kernel.
type Choice<'a> = (Path, Option<&'a Source>);

impl Paths {
    /// Given every rank's main address and server.
    pub fn new(
        rank: usize,
        (mains, spares): (Vec<SocketAddr>, Spares),
        servers: &[u32],
        sources: Sources,
    ) -> Self {
        let is_remote = servers.iter().map(|&server| server != servers[rank]).collect();
        Self { rank, mains, is_remote, spares, sources, ..Self::default() }
    }

    #[inline]
    pub fn is_remote(&self, rank: usize) -> bool {
        self.is_remote.get(rank) == Some(&true)
    }

    /// Where a rank of a job on several servers listens first.
    pub fn main(&self, rank: usize) -> SocketAddr {
        self.mains[rank]
    }

    /// From 1 to [`MAX_PATHS`] for a remote peer. The first leads to its main address, and the
    /// others may lead nowhere.
    pub fn to(&self, peer: usize) -> Vec<Path> {
        self.choose(peer, routed_source).into_iter().map(|(path, _)| path).collect()
    }

    /// Whether a path is to carry nothing for as long as another works.
    pub fn is_standby(&self, peer: usize, path: &Path) -> bool {
        let remote = path.remote.ip();
        let local = path.local.or_else(|| Some(self.in_subnet(remote, false, &[])?.interface.ip));
        let ends = [(self.rank, local.unwrap_or(self.main(self.rank).ip())), (peer, remote)];
        // A rank that has moved is reached there, even if that takes the other's backup address.
        let has_moved = |rank| self.on_backup.contains(&rank);
        ends.into_iter().any(|(rank, ip)| match self.spares.backup(rank) {
            Some(backup) if has_moved(rank) => ip != backup,
            None if has_moved(rank) => ip == self.main(rank).ip(),
            backup => backup == Some(ip) && !has_moved(self.rank) && !has_moved(peer),
        })
    }

    /// Moves a rank's traffic to its backup address, or without one to its other spare addresses,
    /// or moves it back. Tells whether it has any; if not, nothing changes.
    pub fn use_backup(&mut self, rank: usize, is_used: bool) -> bool {
        let has_spares = !self.spares.of(rank).is_empty();
        match is_used && has_spares {
            true => self.on_backup.insert(rank),
            false => self.on_backup.remove(&rank),
        };
        has_spares
    }

    /// A line for each path, such as `eth1 198.51.100.1 -> 198.51.100.2, 1000 Mbit/s, standby`.
    pub fn describe(&self, peer: usize) -> Vec<String> {
        self.choose(peer, routed_source).iter().map(|it| self.describe_one(peer, it)).collect()
    }

    fn describe_one(&self, peer: usize, (path, source): &Choice<'_>) -> String {
        let from = source.map(|Source { interface: it, .. }| format!("{} {}", it.name, it.ip));
        let speed = path.speed.map(|speed| format!(", {speed} Mbit/s")).unwrap_or_default();
        let standby = if self.is_standby(peer, path) { ", standby" } else { "" };
        let (from, to) = (from.as_deref().unwrap_or("any interface"), path.remote.ip());
        format!("{from} -> {to}{speed}{standby}")
    }

    /// `route` gives the address that the kernel would dial from.
    fn choose(&self, peer: usize, route: impl Fn(SocketAddr) -> Option<IpAddr>) -> Vec<Choice<'_>> {
        if !self.is_remote(peer) {
            return Vec::new();
        }
        let (main, Sources { allowed, are_chosen, own }) = (self.main(peer), &self.sources);
        let is_own = |ip: IpAddr| ip.is_loopback() || own.contains(&ip);
        let source_at = |ip| allowed.iter().find(|it| Some(it.interface.ip) == ip);
        let choice = |remote, source: Option<_>, is_bound: bool| {
            let local = source.filter(|_| is_bound).map(|it: &Source| it.interface.ip);
            (Path { local, remote, speed: source.and_then(|it| it.speed) }, source)
        };
        if is_own(main.ip()) {
            return vec![choice(main, None, false)];
        }
        let routed = |remote| source_at(route(remote));
        let fallback = |ip: Option<IpAddr>, remote: SocketAddr| {
            source_at(ip.filter(|ip| ip.is_ipv4() == remote.is_ipv4()))
        };
        let own_main = Some(self.main(self.rank).ip());
        let spares = self.spares.of(peer).iter().filter(|spare| !is_own(spare.ip));
        let at = |spare: &Spare| SocketAddr::new(spare.ip, spare.port.unwrap_or(main.port()));

        let source = self.in_subnet(main.ip(), false, &[]).or_else(|| routed(main));
        let source = source.or_else(|| fallback(own_main, main));
        let shares_subnet = source
            .is_some_and(|it| spares.clone().any(|spare| it.interface.has_in_subnet(spare.ip)));
        let mut chosen = vec![choice(main, source, *are_chosen || shares_subnet)];
        // Neighbours first, since a default route would claim an interface for any address.
        let mut distant = Vec::new();
        for spare in spares {
            match self.in_subnet(spare.ip, spare.is_backup, &chosen) {
                Some(source) => chosen.push(choice(at(spare), Some(source), true)),
                None => distant.push((at(spare), spare.is_backup)),
            }
        }
        for (remote, is_backup) in distant {
            let source = routed(remote);
            if is_backup {
                let source = source.or_else(|| fallback(self.spares.backup(self.rank), remote));
                let source = source.or_else(|| fallback(own_main, remote));
                chosen.push(choice(remote, source, true));
            } else if source.is_some_and(|source| uses(&chosen, source) == 0) {
                chosen.push(choice(remote, source, true));
            }
        }
        chosen
    }

    /// The source in the narrowest subnet that has `remote`. Of several, a backup address pairs with
    /// a backup address, and then the first is taken of those that the `chosen` use least.
    fn in_subnet(&self, remote: IpAddr, is_backup: bool, chosen: &[Choice<'_>]) -> Option<&Source> {
        let backup = self.spares.backup(self.rank);
        let near = self.sources.allowed.iter().filter(|it| it.interface.has_in_subnet(remote));
        near.min_by_key(|source| {
            let is_unlike = (Some(source.interface.ip) == backup) != is_backup;
            (Reverse(source.interface.prefix), is_unlike, uses(chosen, source))
        })
    }
}

/// How many of the `chosen` leave by the interface of this `source`.
fn uses(chosen: &[Choice<'_>], source: &Source) -> usize {
    let sources = chosen.iter().filter_map(|(_, source)| *source);
    sources.filter(|it| it.interface.device() == source.interface.device()).count()
}
