//! Choosing the ports, and a GID and a partition for each, from what the kernel lists. This needs
//! no library.

use std::cmp::Reverse;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

use super::Settings;
use super::ffi::{IBV_NODE_RNIC, IBV_NODE_UNSPECIFIED, IBV_NODE_USNIC, IBV_NODE_USNIC_UDP};
use crate::sys::rdma::{attribute, entries};

pub(super) const MOST_PORTS: usize = 16;

/// The bit of a partition key that a limited member lacks.
pub(super) const FULL_MEMBER: u16 = 0x8000;

/// An active port, with one of its GIDs.
#[derive(Clone, Debug)]
pub(super) struct Port {
    pub device: String,
    pub number: u8,
    pub gid_index: u8,
    pub gid: Ipv6Addr,
    pub fabric: Fabric,
    pub partition: Partition,
    /// In Mbit/s.
    pub speed: Option<u32>,
}

/// An entry of a port's table of partition keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Partition {
    pub index: u16,
    pub key: u16,
}

/// From worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fabric {
    RoceV1,
    RoceV2,
    InfiniBand,
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, number, gid_index, gid, .. } = self;
        write!(f, "{device} port {number}, GID {gid_index} ({gid})")
    }
}

/// The ports for a rank whose TCP address is `ip`, in the order of their names, or why there is none.
pub(super) fn choose(
    root: &Path,
    settings: &Settings,
    ip: Option<IpAddr>,
) -> Result<Vec<Port>, String> {
    let devices: Vec<String> = entries(root);
    if devices.is_empty() {
        return Err("this machine has no RDMA device".into());
    }
    let merit = |port: &Port| {
        let address = port.gid.to_canonical();
        let is_our_family = ip.is_none_or(|ip| ip.is_ipv4() == address.is_ipv4());
        (port.fabric, !port.gid.is_unicast_link_local(), is_our_family, ip == Some(address))
    };
    let (mut ports, mut reasons, mut has_candidate) = (Vec::new(), Vec::new(), false);
    for device in &devices {
        let mut numbers: Vec<u8> = entries(&root.join(device).join("ports"));
        numbers.retain(|&number| settings.admits(device, number));
        if let Some(kind) = unsupported_kind(&root.join(device)).filter(|_| !numbers.is_empty()) {
            reasons.push(format!("{device} is {kind}"));
            continue;
        }
        has_candidate |= !numbers.is_empty();
        for number in numbers {
            let gids = gids(root, device, number, settings).into_iter();
            ports.extend(gids.min_by_key(|port| Reverse(merit(port))));
        }
    }
    ports.truncate(MOST_PORTS);
    if has_candidate || reasons.is_empty() {
        reasons.push(format!(
            "no RDMA port is active, has a usable GID and partition key, and fits HCCL_RDMA_DEVICE, \
             HCCL_RDMA_GID_INDEX and HCCL_RDMA_PKEY_INDEX (the devices are {}); see `ibv_devinfo -v`",
            devices.join(", ")
        ));
    }
    (!ports.is_empty()).then_some(ports).ok_or_else(|| reasons.join("; "))
}

/// What a device is, if it is neither RoCE nor InfiniBand.
fn unsupported_kind(device: &Path) -> Option<&'static str> {
    match attribute(&device.join("node_type"))?.split(':').next()?.parse().ok()? {
        IBV_NODE_RNIC => Some("an iWARP device, which needs rdma_cm, and that is not supported"),
        IBV_NODE_USNIC | IBV_NODE_USNIC_UDP => {
            Some("a usNIC device, which has no reliable connections, and so is not supported")
        }
        IBV_NODE_UNSPECIFIED => Some(
            "an EFA device or the like, which has no reliable connections, and so is not supported",
        ),
        _ => None,
    }
}

/// Vacant entries, and those of other network namespaces, are zero or cannot be read.
fn gids(root: &Path, device: &str, number: u8, settings: &Settings) -> Vec<Port> {
    let folder = root.join(format!("{device}/ports/{number}"));
    let read = |name: &str| attribute(&folder.join(name));
    let is_active = read("state").is_some_and(|state| state.ends_with(" ACTIVE"));
    let Some(partition) = is_active.then(|| partition(&folder, settings)).flatten() else {
        return Vec::new();
    };
    let is_infiniband = read("link_layer").as_deref() == Some("InfiniBand");
    let gigabits = read("rate").and_then(|rate| rate.split(' ').next()?.parse::<f64>().ok());
    let speed = gigabits.map(|it| (it * 1e3) as u32).filter(|&it| it > 0);
    let entry = |gid_index: u8| {
        let gid: Ipv6Addr = read(&format!("gids/{gid_index}"))?.parse().ok()?;
        let fabric = match is_infiniband {
            _ if gid.is_unspecified() => return None,
            true => Fabric::InfiniBand,
            false => match &*read(&format!("gid_attrs/types/{gid_index}"))? {
                "RoCE v2" => Fabric::RoceV2,
                _ => settings.gid_index.map(|_| Fabric::RoceV1)?,
            },
        };
        Some(Port { device: device.into(), number, gid_index, gid, fabric, partition, speed })
    };
    // A queue pair takes the index in one byte.
    settings.gid_index.map_or(0..=u8::MAX, |index| index..=index).filter_map(entry).collect()
}

/// The first partition of which the port is a full member, or else the first. On a shared fabric,
/// entry 0 is often a limited membership that reaches only the subnet's manager.
fn partition(port: &Path, settings: &Settings) -> Option<Partition> {
    let indices = settings.pkey_index.map_or_else(|| entries(&port.join("pkeys")), |it| vec![it]);
    let table = indices.into_iter().filter_map(|index| {
        let text = attribute(&port.join(format!("pkeys/{index}")))?;
        let key = u16::from_str_radix(text.strip_prefix("0x")?, 16).ok()?;
        (key & !FULL_MEMBER != 0).then_some(Partition { index, key })
    });
    table.clone().find(|it| it.key & FULL_MEMBER != 0).or_else(|| table.clone().next())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn write(root: &Path, name: &str, text: &str) {
        fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
        fs::write(root.join(name), format!("{text}\n")).unwrap();
    }

    fn add_port(root: &Path, port: &str, [state, layer]: [&str; 2], gids: &[(&str, &str)]) {
        let write = |name: &str, text: &str| write(&root.join(port), name, text);
        write("state", state);
        write("link_layer", layer);
        write("pkeys/0", "0xffff");
        write("rate", "2.5 Gb/sec (1X SDR)");
        for (index, (gid, kind)) in gids.iter().enumerate() {
            write(&format!("gids/{index}"), gid);
            if !kind.is_empty() {
                write(&format!("gid_attrs/types/{index}"), kind);
            }
        }
    }

    const INFINIBAND: [&str; 2] = ["4: ACTIVE", "InfiniBand"];

    #[test]
    fn each_active_port_has_its_routable_v2_entry_nearest_to_the_ranks_address() {
        let folder = tempfile::tempdir().unwrap();
        let (root, any) = (folder.path(), Settings::default());
        let chosen = |settings: &Settings, ip: &str| {
            let name = |it: Port| format!("{}:{}:{}", it.device, it.number, it.gid_index);
            let ports = choose(root, settings, ip.parse().ok())?;
            Ok::<_, String>(Vec::from_iter(ports.into_iter().map(name)).join(" "))
        };
        assert!(chosen(&any, "").unwrap_err().contains("no RDMA device"));
        add_port(root, "a/ports/1", ["1: DOWN", "Ethernet"], &[("::ffff:192.0.2.1", "RoCE v2")]);
        assert!(chosen(&any, "").unwrap_err().contains("the devices are a"));

        let active = ["4: ACTIVE", "Ethernet"];
        let table = [
            ("fe80::1", "RoCE v2"),
            ("::", "RoCE v2"),
            ("::ffff:192.0.2.1", ""),
            ("::ffff:192.0.2.1", "IB/RoCE v1"),
            ("2001:db8::1", "RoCE v2"),
            ("0000:0000:0000:0000:0000:ffff:c000:0201", "RoCE v2"),
            ("::ffff:192.0.2.2", "RoCE v2"),
        ];
        add_port(root, "b/ports/1", active, &table);
        add_port(root, "b/ports/2", active, &[("::ffff:198.51.100.1", "RoCE v2")]);
        assert_eq!(chosen(&any, "127.0.0.1").unwrap(), "b:1:5 b:2:0");
        assert_eq!(chosen(&any, "2001:db8::7").unwrap(), "b:1:4 b:2:0");
        assert_eq!(chosen(&any, "192.0.2.2").unwrap(), "b:1:6 b:2:0");
        assert_eq!(chosen(&Settings { gid_index: Some(3), ..any.clone() }, "").unwrap(), "b:1:3");
        assert!(chosen(&Settings { gid_index: Some(1), ..any.clone() }, "").is_err());

        add_port(root, "c/ports/1", INFINIBAND, &[("fe80::2", "")]);
        assert_eq!(chosen(&any, "192.0.2.1").unwrap(), "b:1:5 b:2:0 c:1:0");
        assert_eq!(choose(root, &any, None).unwrap()[0].speed, Some(2500));
        let named = Settings { devices: vec![("c".into(), None), ("b".into(), Some(2))], ..any };
        assert_eq!(chosen(&named, "192.0.2.1").unwrap(), "b:2:0 c:1:0");
    }

    #[test]
    fn a_full_membership_is_preferred_to_a_limited_one() {
        let folder = tempfile::tempdir().unwrap();
        add_port(folder.path(), "a/ports/1", INFINIBAND, &[("fe80::2", "")]);
        let chosen = |keys: [&str; 3], pkey_index| {
            for (index, key) in keys.iter().enumerate() {
                write(folder.path(), &format!("a/ports/1/pkeys/{index}"), key);
            }
            let ports = choose(folder.path(), &Settings { pkey_index, ..Default::default() }, None);
            ports.ok().map(|ports| (ports[0].partition.index, ports[0].partition.key))
        };
        assert_eq!(chosen(["0x7fff", "0x8000", "0x8003"], None), Some((2, 0x8003)));
        assert_eq!(chosen(["0x0000", "0x0003", "0x0004"], None), Some((1, 3)));
        assert_eq!(chosen(["0xffff", "0x0003", "0x0000"], Some(1)), Some((1, 3)));
        assert_eq!(chosen(["0xffff", "0x0003", "0x0000"], Some(2)), None);
    }

    #[test]
    fn efa_and_iwarp_are_called_what_they_are() {
        let folder = tempfile::tempdir().unwrap();
        let (root, any) = (folder.path(), Settings::default());
        for (device, kind) in [("efa_0", "7: unspecified"), ("siw0", "4: RNIC")] {
            add_port(root, &format!("{device}/ports/1"), INFINIBAND, &[("fe80::2", "")]);
            write(root, &format!("{device}/node_type"), kind);
        }
        let why = choose(root, &any, None).unwrap_err();
        assert!(why.contains("efa_0 is an EFA") && why.contains("siw0 is an iWARP"), "{why}");
        assert!(!why.contains("GID"), "{why}");
        add_port(root, "z/ports/1", INFINIBAND, &[("fe80::3", "")]);
        write(root, "z/node_type", "1: CA");
        assert_eq!(choose(root, &any, None).unwrap().len(), 1);
    }
}
