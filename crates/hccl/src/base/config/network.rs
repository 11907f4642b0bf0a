//! The variables that say how to use the network.

use std::fs::File;
use std::io::Read;
use std::net::IpAddr;

use hcomm::bootstrap::{Family, Network};

use super::variables::{Variables, port_ranges};
use crate::base::error::{Error, Result};

const PORTS_FROM_BASE: u16 = 16;
const MAX_ALLOW_LIST_BYTES: u64 = 16 << 20;

/// `as_given` is for the values whose case matters.
pub(super) fn read(
    variables: &Variables,
    as_given: impl Fn(&str) -> Option<String>,
) -> Result<Network> {
    let base = variables.text("HCCL_IF_BASE_PORT").and_then(|text| text.parse::<u16>().ok());
    let interfaces =
        as_given("HCCL_SOCKET_IFNAME").map(|text| text.split_whitespace().collect::<String>());
    let is_restricted = variables.number("HCCL_WHITELIST_DISABLE") == Some(0);
    Ok(Network {
        ip: variables
            .text("HCCL_IF_IP")
            .and_then(|text| text.parse().ok())
            .map(|ip: IpAddr| ip.to_canonical())
            .filter(|ip| !ip.is_unspecified()),
        interfaces: interfaces.filter(|text| !text.is_empty()),
        family: variables
            .text("HCCL_SOCKET_FAMILY")
            .map(|text| if text == "af_inet6" { Family::V6 } else { Family::V4 }),
        ports: match variables.text("HCCL_HOST_SOCKET_PORT_RANGE") {
            Some(text) => port_ranges(text).unwrap_or_default(),
            None => Vec::from_iter(base.map(|base| base..=base + (PORTS_FROM_BASE - 1))),
        },
        is_trusted: variables.number("HCCL_ENCRYPT") == Some(0),
        allowed: is_restricted.then(|| allow_list(as_given("HCCL_WHITELIST_FILE"))).transpose()?,
    })
}

fn allow_list(path: Option<String>) -> Result<Vec<IpAddr>> {
    #[derive(serde::Deserialize)]
    struct List {
        host_ip: Vec<IpAddr>,
    }
    let unset = "HCCL_WHITELIST_DISABLE is 0; set HCCL_WHITELIST_FILE to the list's path";
    let path = path.filter(|path| !path.is_empty()).ok_or_else(|| Error::invalid(unset))?;
    let mut bytes = Vec::new();
    let list = File::open(&path)
        .and_then(|file| file.take(MAX_ALLOW_LIST_BYTES).read_to_end(&mut bytes))
        .map_err(serde_json::Error::io)
        .and_then(|_| serde_json::from_str::<List>(&encoding_rs::UTF_8.decode(&bytes).0));
    list.map(|list| list.host_ip.iter().map(IpAddr::to_canonical).collect()).map_err(|error| {
        let form = r#"{"host_ip": ["192.0.2.1"]}"#;
        Error::invalid(format!(
            "HCCL_WHITELIST_FILE is {path:?}: {error}; name a file such as {form}"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn network(environment: &[(&str, &str)]) -> Result<Network> {
        let lookup = |name: &str| Some(environment.iter().find(|it| it.0 == name)?.1.to_owned());
        read(&Variables::read(lookup)?, lookup)
    }

    #[test]
    fn a_port_range_beats_the_base_port() {
        let base = ("HCCL_IF_BASE_PORT", "65520");
        let ports = |range| network(&[base, ("HCCL_HOST_SOCKET_PORT_RANGE", range)]).unwrap().ports;
        assert_eq!(ports(""), [65520..=65535]);
        assert_eq!(ports("9, 5-7"), [9..=9, 5..=7]);
        assert_eq!(ports("auto"), []);
    }

    #[test]
    fn interface_names_keep_their_case() {
        let network = network(&[("HCCL_SOCKET_IFNAME", "=enP1, ib0")]).unwrap();
        assert_eq!(network.interfaces.unwrap(), "=enP1,ib0");
    }

    #[test]
    fn an_allow_list_that_is_on_must_be_readable() {
        for path in ["", "/dev/null", "/dev/zero", "/"] {
            let error = network(&[("HCCL_WHITELIST_DISABLE", "0"), ("HCCL_WHITELIST_FILE", path)]);
            assert!(error.unwrap_err().to_string().contains("HCCL_WHITELIST_FILE"));
        }
        assert!(network(&[("HCCL_WHITELIST_FILE", "/")]).unwrap().allowed.is_none());
    }
}
