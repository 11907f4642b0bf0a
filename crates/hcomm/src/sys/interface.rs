//! This server's network interfaces, and the kernel's routes from them.

use std::net::{IpAddr, SocketAddr};

use if_addrs::IfAddr;
use socket2::{Domain, Socket, Type};

/// One address of an interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Interface {
    /// An alias has a label after a colon.
    pub name: String,
    pub index: Option<u32>,
    pub ip: IpAddr,
    /// The length of its subnet's prefix.
    pub prefix: u8,
}

impl Interface {
    /// IPv6's link-local addresses are left out, since they mean nothing without an interface.
    pub fn all() -> Vec<Self> {
        let all = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
        let describe = |if_addrs::Interface { name, addr, index }| match addr {
            IfAddr::V4(it) => Some(Self { name, index, ip: it.ip.into(), prefix: it.prefixlen }),
            IfAddr::V6(it) if it.ip.is_unicast_link_local() => None,
            IfAddr::V6(it) => Some(Self { name, index, ip: it.ip.into(), prefix: it.prefixlen }),
        };
        all.filter_map(describe).collect()
    }

    /// Its name without an alias's label.
    pub fn device(&self) -> &str {
        self.name.split_once(':').map_or(&self.name, |(device, _)| device)
    }

    pub fn has_in_subnet(&self, ip: IpAddr) -> bool {
        let common_bits = match (self.ip, ip) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        common_bits >= self.prefix.into()
    }

    /// What it claims, in Mbit/s. This reads `/sys`.
    pub fn speed(&self) -> Option<u32> {
        let number = |file| {
            let text = std::fs::read_to_string(format!("/sys/class/net/{}/{file}", self.device()));
            // An unknown speed reads as -1, or cannot be read.
            text.ok()?.trim().parse().ok().filter(|&it: &u32| it > 0)
        };
        // `/sys` shows the network namespace of whoever mounted it.
        number("ifindex").filter(|&index| Some(index) == self.index).and_then(|_| number("speed"))
    }

    /// From `eth0 192.0.2.1/24`.
    #[cfg(test)]
    pub fn parse(text: &str) -> Self {
        let [name, ip, prefix] = Vec::from_iter(text.split([' ', '/']))[..] else {
            panic!("{text}")
        };
        let (ip, prefix) = (ip.parse().unwrap(), prefix.parse().unwrap());
        Self { name: name.into(), index: None, ip, prefix }
    }
}

/// The address that the kernel would dial `peer` from, if it has a route. Nothing is sent.
pub(crate) fn routed_source(peer: SocketAddr) -> Option<IpAddr> {
    let socket = Socket::new(Domain::for_address(peer), Type::DGRAM, None).ok()?;
    socket.connect(&peer.into()).ok()?;
    Some(socket.local_addr().ok()?.as_socket()?.ip())
}
