//! Choosing a device, a port and a GID, from what the kernel lists. This needs no library.

use std::cmp::Reverse;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

use super::Settings;
use crate::sys::rdma::{attribute, entries};

/// An active port, with one of its GIDs.
#[derive(Clone, Debug)]
pub(super) struct Port {
    pub device: String,
    pub number: u8,
    pub gid_index: u8,
    pub gid: Ipv6Addr,
    pub fabric: Fabric,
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

/// The ports for a rank whose TCP address is `ip`, the best first, or why there is none.
pub(super) fn choose(
    root: &Path,
    settings: &Settings,
    ip: Option<IpAddr>,
) -> Result<Vec<Port>, String> {
    let devices: Vec<String> = entries(root);
    if devices.is_empty() {
        return Err("this machine has no RDMA device".into());
    }
    let mut ports = Vec::new();
    for device in devices.iter().filter(|&it| admits(&settings.device, it)) {
        let numbers = entries(&root.join(device).join("ports"));
        for number in numbers.into_iter().filter(|it| admits(&settings.port, it)) {
            ports.extend(gids(root, device, number, settings));
        }
    }
    let merit = |port: &Port| {
        let address = port.gid.to_canonical();
        let is_our_family = ip.is_none_or(|ip| ip.is_ipv4() == address.is_ipv4());
        (port.fabric, !port.gid.is_unicast_link_local(), is_our_family, ip == Some(address))
    };
    ports.sort_by_key(|port| Reverse(merit(port)));
    (!ports.is_empty()).then_some(ports).ok_or_else(|| {
        format!(
            "no RDMA port is active, has a usable GID and fits HCCL_RDMA_DEVICE and \
             HCCL_RDMA_GID_INDEX (the devices are {}); see `ibv_devinfo -v`",
            devices.join(", ")
        )
    })
}

fn admits<T: PartialEq>(setting: &Option<T>, value: &T) -> bool {
    setting.as_ref().is_none_or(|wanted| wanted == value)
}

/// Vacant entries, and those of other network namespaces, are zero or cannot be read.
fn gids(root: &Path, device: &str, number: u8, settings: &Settings) -> Vec<Port> {
    let folder = root.join(format!("{device}/ports/{number}"));
    let read = |name: &str| attribute(&folder.join(name));
    if !read("state").is_some_and(|state| state.ends_with(" ACTIVE")) {
        return Vec::new();
    }
    let is_infiniband = read("link_layer").as_deref() == Some("InfiniBand");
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
        Some(Port { device: device.into(), number, gid_index, gid, fabric })
    };
    // A queue pair takes the index in one byte.
    (0..=u8::MAX).filter(|it| admits(&settings.gid_index, it)).filter_map(entry).collect()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn add_port(root: &Path, port: &str, [state, layer]: [&str; 2], gids: &[(&str, &str)]) {
        let write = |name: &str, text: &str| {
            let path = root.join(port).join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        write("state", state);
        write("link_layer", layer);
        for (index, (gid, kind)) in gids.iter().enumerate() {
            write(&format!("gids/{index}"), gid);
            if !kind.is_empty() {
                write(&format!("gid_attrs/types/{index}"), kind);
            }
        }
    }

    #[test]
    fn the_choice_is_an_active_routable_v2_entry_nearest_to_the_ranks_address() {
        let folder = tempfile::tempdir().unwrap();
        let (root, any) = (folder.path(), Settings::default());
        let chosen = |settings: &Settings, ip: &str| {
            let port = choose(root, settings, ip.parse().ok())?.remove(0);
            Ok::<_, String>(format!("{}:{}:{}", port.device, port.number, port.gid_index))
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
        ];
        add_port(root, "b/ports/1", active, &table);
        add_port(root, "b/ports/2", active, &[("::ffff:198.51.100.1", "RoCE v2")]);
        assert_eq!(chosen(&any, "127.0.0.1").unwrap(), "b:1:5");
        assert_eq!(chosen(&any, "2001:db8::7").unwrap(), "b:1:4");
        assert_eq!(chosen(&any, "198.51.100.1").unwrap(), "b:2:0");
        assert_eq!(chosen(&Settings { gid_index: Some(3), ..any.clone() }, "").unwrap(), "b:1:3");
        assert!(chosen(&Settings { gid_index: Some(1), ..any.clone() }, "").is_err());

        add_port(root, "c/ports/1", ["4: ACTIVE", "InfiniBand"], &[("fe80::2", "")]);
        assert_eq!(chosen(&any, "192.0.2.1").unwrap(), "c:1:0");
        assert_eq!(choose(root, &any, None).unwrap()[1].device, "b");
        let named = Settings { device: Some("b".into()), port: Some(2), ..any };
        assert_eq!(chosen(&named, "192.0.2.1").unwrap(), "b:2:0");
    }
}
