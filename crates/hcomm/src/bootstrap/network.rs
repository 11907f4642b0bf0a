//! Which of this server's addresses and ports to use.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use super::Refusal;
use crate::error::failed_to;
use crate::sys::stream::{Route, Stream, interfaces, listen_tcp};

/// How many ports a bootstrap without a root info may be at, and the first by default.
const ROOT_PORTS: usize = 16;
const DEFAULT_PORT: u16 = 60_000;

/// Interfaces of containers and virtual machines, which lead to no other server, or only through
/// another interface.
const LOCAL_BRIDGES: &[&str] = &[
    "docker", "br-", "virbr", "veth", "podman", "lxcbr", "lxdbr", "cni", "flannel", "cali",
    "cilium", "kube-", "tunl", "vxlan",
];

/// What the user has said about the network.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    /// `HCCL_IF_IP`.
    pub ip: Option<IpAddr>,
    /// `HCCL_SOCKET_IFNAME`.
    pub interfaces: Option<String>,
    /// `HCCL_SOCKET_FAMILY`.
    pub family: Option<Family>,
    /// The ports to listen on. With none, the kernel chooses where it can.
    pub ports: Vec<RangeInclusive<u16>>,
    /// The only addresses from which the root admits ranks of other servers.
    pub allowed: Option<Vec<IpAddr>>,
    /// `HCCL_ENCRYPT=0`.
    pub is_trusted: bool,
}

/// A version of IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub(super) fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

/// An interface's name, with one of its addresses.
type Interface = (String, IpAddr);

/// This server's addresses, but for those that come and go with its containers.
pub(super) fn lasting_addresses() -> BTreeSet<IpAddr> {
    interfaces().into_iter().filter(|(name, _)| !is_bridge(name)).map(|(_, ip)| ip).collect()
}

pub(super) fn is_bridge(name: &str) -> bool {
    LOCAL_BRIDGES.iter().any(|start| name.starts_with(start))
}

impl Network {
    /// Keeps those of the wanted family, if there are any.
    pub(super) fn narrow(&self, ips: &mut Vec<IpAddr>) {
        let is_wanted =
            |ip: &IpAddr| Some(Family::of(*ip)) == self.family.or(self.ip.map(Family::of));
        if ips.iter().any(is_wanted) {
            ips.retain(is_wanted);
        }
    }

    /// The addresses of the interfaces that pass the test, best first.
    fn ranked(&self, mut all: Vec<Interface>, test: impl Fn(&str) -> bool) -> Vec<IpAddr> {
        all.retain(|(name, _)| test(name));
        if all.iter().any(|(_, ip)| !ip.is_loopback()) {
            all.retain(|(_, ip)| !ip.is_loopback());
        }
        all.sort_by_key(|(name, ip)| (is_bridge(name), name.clone(), ip.is_ipv6()));
        let mut ips = all.into_iter().map(|(_, ip)| ip).collect();
        self.narrow(&mut ips);
        ips
    }

    /// The one address that the user has asked for.
    fn chosen(&self, all: impl FnOnce() -> Vec<Interface>) -> Result<Option<IpAddr>, String> {
        let (None, Some(pattern)) = (self.ip, &self.interfaces) else { return Ok(self.ip) };
        let all = all();
        let mut names: Vec<_> = all.iter().map(|(name, _)| name.clone()).collect();
        names.sort_unstable();
        names.dedup();
        let best = self.ranked(all, |name| matches(pattern, name)).first().copied();
        best.map(Some).ok_or_else(|| {
            let names = names.join(", ");
            format!("HCCL_SOCKET_IFNAME is {pattern:?}; make it match one of {names}")
        })
    }

    /// The address to dial `peer` from, unless that is left to the kernel.
    pub(super) fn source_towards(&self, peer: IpAddr) -> Option<IpAddr> {
        let fits = |ip: &IpAddr| ip.is_ipv4() == peer.is_ipv4() && !ip.is_loopback();
        self.chosen(interfaces).ok()?.filter(fits)
    }

    /// The address to give other servers, if packets between them and the root pass `proven`.
    fn advertised(
        &self,
        proven: IpAddr,
        all: impl Fn() -> Vec<Interface>,
    ) -> Result<IpAddr, String> {
        if let Some(chosen) = self.chosen(&all)? {
            return Ok(chosen);
        }
        if self.family.is_none_or(|family| family == Family::of(proven)) {
            return Ok(proven);
        }
        let owner =
            all().into_iter().find(|(_, ip)| *ip == proven).unwrap_or((String::new(), proven));
        Ok(self.ranked(all(), |name| name == owner.0).first().copied().unwrap_or(proven))
    }

    /// A rank's listener. Without a `proven` address, all ranks are on this server.
    pub(super) fn listen_for_links(
        &self,
        proven: Option<IpAddr>,
    ) -> crate::Result<(Stream, SocketAddr)> {
        let ip = proven
            .map_or(Ok(Ipv4Addr::LOCALHOST.into()), |ip| self.advertised(ip, interfaces))
            .map_err(Refusal::Network)?;
        // From the top, to leave the first ports to bootstraps.
        listen(Some(ip), self.own_ports().into_iter().rev())
    }

    /// The listener of a root info's maker, with its port and its addresses, best first.
    pub(super) fn listen_as_maker(&self) -> crate::Result<(Stream, u16, Vec<IpAddr>)> {
        let chosen = self.chosen(interfaces).map_err(Refusal::Network)?;
        let (listener, address) = listen(chosen, self.own_ports())?;
        let ips = chosen.map_or_else(|| self.ranked(interfaces(), |_| true), |ip| vec![ip]);
        Ok((listener, address.port(), ips))
    }

    /// Where a root is that cannot tell its port to anybody. `base` replaces the default.
    pub(super) fn root_ports(&self, base: Option<u16>) -> Vec<u16> {
        let default = [base.unwrap_or(DEFAULT_PORT)..=u16::MAX];
        let ranges = if self.ports.is_empty() { &default } else { &self.ports[..] };
        ranges.iter().cloned().flatten().take(ROOT_PORTS).collect()
    }

    pub(super) fn own_ports(&self) -> Vec<u16> {
        if self.ports.is_empty() { vec![0] } else { self.ports.iter().cloned().flatten().collect() }
    }
}

/// Refuses a connection from an address that is not `allowed`. A Unix socket has no `route`.
pub(super) fn check_listed(
    allowed: Option<&[IpAddr]>,
    route: Option<Route>,
) -> Result<(), Refusal> {
    match (route, allowed) {
        (Some(Route { remote, .. }), Some(allowed)) if !allowed.contains(&remote) => {
            Err(Refusal::Network(format!(
                "the root admits only listed addresses; add {remote} to its HCCL_WHITELIST_FILE"
            )))
        }
        _ => Ok(()),
    }
}

/// Listens on the first free of `ports`, at `ip` or else at every address of both families.
pub(super) fn listen(
    ip: Option<IpAddr>,
    ports: impl IntoIterator<Item = u16>,
) -> crate::Result<(Stream, SocketAddr)> {
    let mut count = 0;
    for port in ports {
        let bind = |ip| listen_tcp(SocketAddr::new(ip, port));
        let bound = match ip {
            Some(ip) => bind(ip),
            None => bind(Ipv6Addr::UNSPECIFIED.into()).or_else(|error| match error.kind() {
                ErrorKind::AddrInUse => Err(error),
                _ => bind(Ipv4Addr::UNSPECIFIED.into()),
            }),
        };
        match (bound, ip) {
            (Ok(listener), _) => return Ok(listener),
            (Err(error), Some(ip)) if error.kind() == ErrorKind::AddrNotAvailable => {
                let why =
                    format!("this server has no address {ip}; set HCCL_IF_IP to one of its own");
                return Err(Refusal::Network(why).into());
            }
            (Err(error), _)
                if matches!(error.kind(), ErrorKind::AddrInUse | ErrorKind::PermissionDenied) =>
            {
                count += 1
            }
            (Err(error), _) => {
                return Err(failed_to("listen on TCP")(error));
            }
        }
    }
    let advice = "give more or others in HCCL_HOST_SOCKET_PORT_RANGE";
    Err(Refusal::Network(format!("none of the {count} ports to listen on is free; {advice}"))
        .into())
}

/// `^` inverts the list, and `=` asks for whole names instead of their beginnings.
pub(super) fn matches(pattern: &str, name: &str) -> bool {
    let list = pattern.trim_start_matches('^');
    let mut items = list.trim_start_matches('=').split(',');
    let is_listed =
        items.any(|item| name == item || !list.starts_with('=') && name.starts_with(item));
    is_listed != pattern.starts_with('^')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    fn server() -> Vec<Interface> {
        let all = [
            ("lo", "127.0.0.1"),
            ("docker0", "172.17.0.1"),
            ("eth10", "192.0.2.10"),
            ("eth1", "2001:db8::1"),
            ("eth1", "192.0.2.1"),
        ];
        all.map(|(name, address)| (name.to_owned(), ip(address))).into()
    }

    #[test]
    fn real_interfaces_come_first_and_loopback_only_if_there_is_nothing_else() {
        let best_first = ["192.0.2.1", "2001:db8::1", "192.0.2.10", "172.17.0.1"].map(ip);
        assert_eq!(Network::default().ranked(server(), |_| true), best_first);
        assert_eq!(Network::default().ranked(server(), |name| name == "lo"), [ip("127.0.0.1")]);
    }

    #[test]
    fn the_users_choice_beats_the_proven_address() {
        let advertised = |network: Network| network.advertised(ip("192.0.2.1"), server);
        let named =
            |pattern: &str| Network { interfaces: Some(pattern.into()), ..Network::default() };
        for (network, address) in [
            (Network::default(), "192.0.2.1"),
            (Network { family: Some(Family::V6), ..Network::default() }, "2001:db8::1"),
            (Network { family: Some(Family::V6), ..named("eth10") }, "192.0.2.10"),
            (Network { ip: Some(ip("192.0.2.7")), ..named("eth") }, "192.0.2.7"),
            (named("ib,doc"), "172.17.0.1"),
            (named("^eth1"), "172.17.0.1"),
            (named("^=eth1"), "192.0.2.10"),
            (named("=lo"), "127.0.0.1"),
        ] {
            assert_eq!(advertised(network), Ok(ip(address)));
        }
        assert!(advertised(named("=eth")).unwrap_err().ends_with("docker0, eth1, eth10, lo"));
    }

    #[test]
    fn a_taken_port_is_passed_over() {
        let loopback = Some(ip("127.0.0.1"));
        let (_holder, taken) = listen(loopback, [0]).unwrap();
        assert_ne!(listen(loopback, [taken.port(), 0]).unwrap().1, taken);
        assert!(listen(loopback, [taken.port()]).unwrap_err().to_string().contains("PORT_RANGE"));
    }
}
