//! The addresses that a rank uses besides its main one.

use std::net::{IpAddr, SocketAddr};

use super::network::{Family, Network, is_bridge, listen, matches};
use crate::link::net::paths::{MAX_PATHS, Source, Sources, Spare};
use crate::sys::interface::Interface;
use crate::sys::stream::Stream;

impl Network {
    /// Listens at the `backup` address and at one of each other usable interface, where it can.
    pub(super) fn listen_at_spares(
        &self,
        main: SocketAddr,
        backup: Option<IpAddr>,
    ) -> Vec<(Stream, Spare)> {
        let ips = self.spare_addresses(Interface::all(), main.ip(), backup).into_iter();
        let listening = ips.filter_map(|ip| self.listen_at_spare(ip, main, Some(ip) == backup));
        listening.take(MAX_PATHS - 1).collect()
    }

    fn listen_at_spare(
        &self,
        ip: IpAddr,
        main: SocketAddr,
        is_backup: bool,
    ) -> Option<(Stream, Spare)> {
        let ports = [main.port()].into_iter().chain(self.own_ports().into_iter().rev());
        let (listener, at) = listen(Some(ip), ports).ok()?;
        let port = Some(at.port()).filter(|&port| port != main.port());
        Some((listener, Spare { ip, port, is_backup }))
    }

    /// What a rank that listens at these addresses may dial from. This reads `/sys`.
    pub(super) fn sources(&self, main: IpAddr, backup: Option<IpAddr>) -> Sources {
        let all = Interface::all();
        let source = |interface: Interface| Source { speed: interface.speed(), interface };
        Sources {
            own: all.iter().map(|it| it.ip).collect(),
            allowed: self.usable(all, main, backup).into_iter().map(source).collect(),
            are_chosen: self.ip.is_some() || self.interfaces.is_some(),
        }
    }

    fn spare_addresses(
        &self,
        all: Vec<Interface>,
        main: IpAddr,
        backup: Option<IpAddr>,
    ) -> Vec<IpAddr> {
        let usable = self.usable(all, main, backup);
        let is_first_of_device =
            |it: &Interface| usable.iter().find(|other| other.device() == it.device()) == Some(it);
        let spares = usable.iter().filter(|it| is_first_of_device(it) || Some(it.ip) == backup);
        spares.map(|it| it.ip).filter(|&ip| ip != main).collect()
    }

    /// The main address, the backup, and then the others that may be used, by interface.
    fn usable(
        &self,
        mut all: Vec<Interface>,
        main: IpAddr,
        backup: Option<IpAddr>,
    ) -> Vec<Interface> {
        let device_of = |ip| Some(all.iter().find(|it| Some(it.ip) == ip)?.device().to_owned());
        let (mains, backups) = (device_of(Some(main)), device_of(backup));
        all.retain(|it| {
            let is_kept_idle = backups != mains && backups.as_deref() == Some(it.device());
            let is_listed = self.allowed.as_ref().is_none_or(|list| list.contains(&it.ip));
            let is_wanted = Some(it.ip) == backup || !is_kept_idle && self.wants(it);
            it.ip == main || is_wanted && is_listed && !it.ip.is_loopback()
        });
        all.sort_by_key(|it| {
            let is_of_other_family = it.ip.is_ipv4() != main.is_ipv4();
            (it.ip != main, Some(it.ip) != backup, it.device().to_owned(), is_of_other_family)
        });
        all
    }

    /// Whether the variables let an address be used that nobody has named.
    fn wants(&self, Interface { name, ip, .. }: &Interface) -> bool {
        let is_link_local = matches!(ip, IpAddr::V4(ip) if ip.is_link_local());
        let may_lead_out = !(name == "lo" || is_bridge(name) || is_link_local);
        let fits = self.interfaces.as_ref().map_or(may_lead_out, |pattern| {
            matches(pattern, name) && (may_lead_out || !pattern.starts_with('^'))
        });
        fits && self.ip.is_none() && self.family.is_none_or(|family| family == Family::of(*ip))
    }
}

#[test]
fn spares_are_one_address_of_each_other_interface_that_is_allowed() {
    let server = [
        "lo 127.0.0.1/8",
        "lo 203.0.113.200/32",
        "docker0 203.0.113.1/25",
        "ib0 2001:db8:2::1/64",
        "eth1 2001:db8:1::1/64",
        "eth1 198.51.100.1/24",
        "eth1:0 198.51.100.11/24",
        "eth0 192.0.2.11/24",
        "eth0 192.0.2.1/24",
        "usb0 169.254.0.2/16",
    ];
    let ip = |text: &str| text.parse::<IpAddr>().unwrap();
    let named = |pattern: &str| Network { interfaces: Some(pattern.into()), ..Network::default() };
    let (any, both) = (Network::default, "198.51.100.1 2001:db8:2::1");
    let listed = || Network { allowed: Some(vec![ip("198.51.100.11")]), ..any() };
    let fixed = || Network { ip: Some(ip("192.0.2.1")), ..named("eth") };
    for (network, backup, expected) in [
        (any(), "", both),
        (named("=eth0"), "", ""),
        (named("eth"), "", "198.51.100.1"),
        (named("^eth1"), "", "2001:db8:2::1"),
        (named("eth0,docker,usb"), "", "203.0.113.1 169.254.0.2"),
        (Network { family: Some(Family::V4), ..any() }, "", "198.51.100.1"),
        (fixed(), "", ""),
        (listed(), "", "198.51.100.11"),
        (any(), "198.51.100.11", "198.51.100.11 2001:db8:2::1"),
        (fixed(), "192.0.2.11", "192.0.2.11"),
        (listed(), "2001:db8:2::1", "198.51.100.11"),
        (any(), "198.51.100.2", both),
        (any(), "192.0.2.1", both),
        (any(), "127.0.0.1", both),
    ] {
        let all = server.map(Interface::parse).into();
        let spares = network.spare_addresses(all, ip("192.0.2.1"), backup.parse().ok());
        let expected = Vec::from_iter(expected.split_whitespace().map(ip));
        assert_eq!(spares, expected, "{network:?}, {backup}");
    }
}

#[test]
fn a_spare_takes_the_main_port_if_it_is_free() {
    use crate::sys::stream::listen_tcp;

    let (_main, main) = listen_tcp(([127, 0, 0, 1], 0).into()).unwrap();
    let ip = IpAddr::from([127, 0, 0, 77]);
    let listen = |ports| Network { ports, ..Network::default() }.listen_at_spare(ip, main, false);
    let (first, second) = (listen(vec![]).unwrap(), listen(vec![]).unwrap());
    assert_eq!(first.1.port, None);
    assert_eq!(second.1.port, second.0.local_addr().unwrap().as_socket().map(|at| at.port()));
    assert!(listen(vec![main.port()..=main.port()]).is_none());
}
