//! The syntax of every `HCCL_*` variable that this library knows. Other names are ignored.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use super::{preferences, rdma};
use crate::base::error::{Error, Result};

enum Syntax {
    Number(RangeInclusive<u64>),
    /// In any case.
    OneOf(&'static [&'static str]),
    /// A test of the value in lower case and without blanks, and what to tell the user.
    Form(fn(&str) -> bool, &'static str),
    /// A parser of the value without blanks, which says what is wrong.
    Parsed(fn(&str) -> Result<(), String>),
}
use Syntax::*;

const SWITCH: Syntax = OneOf(&["0", "1"]);
const TRUTH: Syntax = OneOf(&["TRUE", "FALSE"]);
const PORTS: Syntax =
    Form(is_port_list, "auto, or ports and ranges a-b in 1 to 65535 that do not overlap");
const MODES: &[&str] =
    &["HOST", "HOST_TS", "AI_CPU", "AICPU_TS", "AIV", "AIV_ONLY", "CCU_MS", "CCU_SCHED"];

/// Each variable, the `HcclCommConfig` field that beats it, and its syntax.
const VARIABLES: &[(&str, Option<&str>, Syntax)] = &[
    ("HCCL_CONNECT_TIMEOUT", None, Number(1..=7200)),
    ("HCCL_EXEC_TIMEOUT", Some("hcclExecTimeOut"), Number(0..=i32::MAX as u64)),
    ("HCCL_STALL_WARNING", None, Number(0..=i32::MAX as u64)),
    ("HCCL_BUFFSIZE", Some("hcclBufferSize"), Number(1..=u32::MAX as u64)),
    ("HCCL_DETERMINISTIC", Some("hcclDeterministic"), OneOf(&["false", "true", "strict"])),
    ("HCCL_OP_EXPANSION_MODE", Some("hcclOpExpansionMode"), OneOf(MODES)),
    ("HCCL_ALGO", Some("hcclAlgo"), Parsed(|text| preferences::parse(text).map(drop))),
    ("HCCL_COMPRESS", None, OneOf(&["none", "bf16", "int8"])),
    ("HCCL_LINK", None, OneOf(&["shm", "tcp", "roce"])),
    (
        "HCCL_LINK_TIMEOUT",
        None,
        Form(
            |text| text == "0" || is_in(text, 4..=i32::MAX as u64),
            "a whole number of seconds from 4 to 2147483647, or to 0 for no limit",
        ),
    ),
    ("HCCL_ENCRYPT", None, SWITCH),
    #[cfg(feature = "cuda")]
    ("HCCL_CUDA_MAP_BUFFERS", None, SWITCH),
    ("HCCL_IF_IP", None, Form(|text| text.parse::<IpAddr>().is_ok(), "one IPv4 or IPv6 address")),
    (
        "HCCL_SOCKET_IFNAME",
        None,
        Form(is_interface_list, "names joined by commas, after ^, = or ^= or nothing"),
    ),
    ("HCCL_SOCKET_FAMILY", None, OneOf(&["AF_INET", "AF_INET6"])),
    ("HCCL_IF_BASE_PORT", None, Number(1024..=65520)),
    ("HCCL_HOST_SOCKET_PORT_RANGE", None, PORTS),
    ("HCCL_NPU_SOCKET_PORT_RANGE", None, PORTS),
    ("HCCL_WHITELIST_DISABLE", None, SWITCH),
    ("HCCL_INTRA_PCIE_ENABLE", None, SWITCH),
    ("HCCL_INTRA_ROCE_ENABLE", None, SWITCH),
    ("HCCL_INTER_HCCS_DISABLE", None, TRUTH),
    ("HCCL_LOGIC_SUPERPOD_ID", None, Form(|text| text.len() < 128, "fewer than 128 characters")),
    (
        "HCCL_RDMA_TC",
        Some("hcclRdmaTrafficClass"),
        Form(
            |text| text.parse::<u8>().is_ok_and(|class| class % 4 == 0),
            "a multiple of 4 from 0 to 252",
        ),
    ),
    (
        "HCCL_RDMA_DEVICE",
        None,
        Form(
            |text| rdma::devices(text).is_some(),
            "a list of devices, each with or without a port, such as mlx5_0,mlx5_1:2",
        ),
    ),
    ("HCCL_RDMA_GID_INDEX", None, Number(0..=255)),
    ("HCCL_RDMA_PKEY_INDEX", None, Number(0..=65535)),
    ("HCCL_RDMA_MTU", None, OneOf(&["256", "512", "1024", "2048", "4096"])),
    ("HCCL_RDMA_SL", Some("hcclRdmaServiceLevel"), Number(0..=7)),
    ("HCCL_RDMA_TIMEOUT", None, Number(5..=24)),
    ("HCCL_RDMA_RETRY_CNT", None, Number(1..=7)),
    ("HCCL_RDMA_QPS_PER_CONNECTION", None, Number(1..=32)),
    ("HCCL_MULTI_QP_THRESHOLD", None, Number(1..=8192)),
    ("HCCL_RDMA_PCIE_DIRECT_POST_NOSTRICT", None, TRUTH),
    (
        "HCCL_OP_RETRY_ENABLE",
        Some("hcclRetryEnable"),
        Form(is_retry_switches, "L0, L1 or L2, each with :0 or :1, joined by commas"),
    ),
    (
        "HCCL_OP_RETRY_PARAMS",
        Some("hcclRetryParams"),
        Form(is_retry_tuning, "MaxCnt:1 to 10, HoldTime:0 to 60000, IntervalTime:0 to 60000"),
    ),
    ("HCCL_ENTRY_LOG_ENABLE", None, SWITCH),
    ("HCCL_DIAGNOSE_ENABLE", None, SWITCH),
    (
        "HCCL_DEBUG_CONFIG",
        None,
        Form(is_topic_list, "some of alg, task and resource, joined by commas, after ^ or nothing"),
    ),
    (
        "HCCL_DFS_CONFIG",
        None,
        Form(
            is_fault_tuning,
            "key:value pairs, with connection_fault_detection_time 0 or 20 to 7200, and cluster_heartbeat and stuck_detection on or off",
        ),
    ),
];

/// The known variables that are set, each checked, in lower case and without blanks.
pub(super) struct Variables(BTreeMap<&'static str, String>);

impl Variables {
    pub fn read(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let mut values = BTreeMap::new();
        for (name, _, syntax) in VARIABLES {
            let given = lookup(name).unwrap_or_default();
            let value = match syntax {
                Form(..) | Parsed(_) => given.split_whitespace().collect::<String>().to_lowercase(),
                _ => given.trim().to_lowercase(),
            };
            if value.is_empty() {
                continue;
            }
            let set_to =
                |is_good: bool, range: &str| (!is_good).then(|| format!("set it to {range}"));
            let advice = match syntax {
                Number(range) => set_to(
                    is_in(&value, range.clone()),
                    &format!("a whole number from {} to {}", range.start(), range.end()),
                ),
                OneOf(words) => set_to(
                    words.iter().any(|word| word.eq_ignore_ascii_case(&value)),
                    &words.join(" or "),
                ),
                Form(test, form) => set_to(test(&value), form),
                Parsed(parse) => parse(&given.split_whitespace().collect::<String>()).err(),
            };
            if let Some(advice) = advice {
                return Err(Error::invalid(format!("{} is {given:?}; {advice}", title(name))));
            }
            values.insert(*name, value);
        }
        Ok(Self(values))
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn number(&self, name: &str) -> Option<u64> {
        self.text(name)?.parse().ok()
    }

    /// One value of a variable that holds `key:value` pairs.
    pub fn entry(&self, name: &str, key: &str) -> Option<&str> {
        self.text(name)?.split(',').find_map(|pair| pair.strip_prefix(key)?.strip_prefix(':'))
    }
}

/// A variable as messages name it, with its config field.
pub(super) fn title(name: &str) -> String {
    match VARIABLES.iter().find(|variable| variable.0 == name).and_then(|variable| variable.1) {
        Some(field) => format!("{name} ({field})"),
        None => name.to_owned(),
    }
}

fn is_in(text: &str, range: RangeInclusive<u64>) -> bool {
    text.parse().is_ok_and(|number| range.contains(&number))
}

fn all_pairs(text: &str, separator: char, is_good: impl Fn(&str, &str) -> bool) -> bool {
    let mut pairs = text.split_terminator(separator).map(|pair| pair.split_once(':'));
    pairs.all(|pair| pair.is_some_and(|(key, value)| is_good(key, value)))
}

fn is_interface_list(text: &str) -> bool {
    let names = text.strip_prefix('^').unwrap_or(text);
    let mut names = names.strip_prefix('=').unwrap_or(names).split(',');
    names.all(|name| !name.is_empty() && !name.contains(['^', '=']))
}

fn is_port_list(text: &str) -> bool {
    text == "auto"
        || port_ranges(text).is_some_and(|mut ranges| {
            ranges.sort_unstable_by_key(|range| *range.start());
            ranges.is_sorted_by(|lower, higher| lower.end() < higher.start())
        })
}

pub(super) fn port_ranges(text: &str) -> Option<Vec<RangeInclusive<u16>>> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let (first, last) = (first.parse::<u16>().ok()?, last.parse::<u16>().ok()?);
        (1..=last).contains(&first).then_some(first..=last)
    };
    text.split(',').map(range).collect()
}

fn is_retry_switches(text: &str) -> bool {
    all_pairs(text, ',', |level, switch| {
        matches!(level, "l0" | "l1" | "l2") && is_in(switch, 0..=1)
    })
}

fn is_retry_tuning(text: &str) -> bool {
    all_pairs(text, ',', |key, value| match key {
        "maxcnt" => is_in(value, 1..=10),
        "holdtime" | "intervaltime" => is_in(value, 0..=60000),
        _ => false,
    })
}

fn is_topic_list(text: &str) -> bool {
    let mut topics = text.strip_prefix('^').unwrap_or(text).split(',');
    topics.all(|topic| matches!(topic, "alg" | "task" | "resource" | "aiv_ops_exc"))
}

fn is_fault_tuning(text: &str) -> bool {
    all_pairs(text, ',', |key, value| match key {
        "connection_fault_detection_time" => value == "0" || is_in(value, 20..=7200),
        "cluster_heartbeat" | "stuck_detection" => matches!(value, "on" | "off"),
        // HCCL has more keys than it documents.
        _ => true,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variable: &str, value: &str) -> Result<Variables> {
        Variables::read(|name| (name == variable).then(|| value.to_owned()))
    }

    #[test]
    fn values_are_taken_as_people_write_them_and_bad_ones_name_their_variable() {
        for (name, good, bad) in [
            ("HCCL_DETERMINISTIC", " Strict\r", "2"),
            ("HCCL_EXEC_TIMEOUT", "0", "-1"),
            ("HCCL_EXEC_TIMEOUT", "", "1 0"),
            ("HCCL_CONNECT_TIMEOUT", "1", "7201"),
            ("HCCL_BUFFSIZE", "200", "0"),
            ("HCCL_LINK", "RoCE", "udp"),
            ("HCCL_LINK_TIMEOUT", "0", "3"),
            ("HCCL_LINK_TIMEOUT", "4", "1m"),
            ("HCCL_ENCRYPT", "1", "yes"),
            ("HCCL_RDMA_DEVICE", "mlx5_0:2,mlx5_1", "mlx5_0:0"),
            ("HCCL_RDMA_MTU", "1024", "1500"),
            ("HCCL_ALGO", "level0:NA; level1:H-D_R;", "level0:ring"),
            (
                "HCCL_ALGO",
                "allgather=level0:NA;level1:NB/alltoall=level1:pairwise",
                "gather=level1:NB",
            ),
            ("HCCL_IF_IP", "2001:db8::1", "eth0"),
            ("HCCL_SOCKET_IFNAME", "^=eth0,enp0", "eth0,^lo"),
            ("HCCL_HOST_SOCKET_PORT_RANGE", "61000,61010-61020", "61000-61010,61010"),
            ("HCCL_NPU_SOCKET_PORT_RANGE", "AUTO", "0-5"),
            ("HCCL_RDMA_TC", "132", "133"),
            ("HCCL_OP_RETRY_ENABLE", "L0:0, L1:0, L2:0", "L3:1"),
            ("HCCL_OP_RETRY_PARAMS", "MaxCnt:1,HoldTime:5000", "MaxCnt:11"),
            ("HCCL_DEBUG_CONFIG", "^ALG,task", "all"),
            ("HCCL_DFS_CONFIG", "stuck_detection:off, another_key:1", "cluster_heartbeat:0"),
        ] {
            assert!(read(name, good).is_ok(), "{name}={good}");
            let message = read(name, bad).err().unwrap().to_string();
            assert!(message.starts_with(name) && message.contains(bad), "{message}");
        }
    }
}
