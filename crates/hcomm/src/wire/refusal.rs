//! The ways in which a bootstrap fails.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{HostName, PROTOCOL};

/// How many ranks a message names.
pub(crate) const SHOWN: usize = 16;

/// A rank, with the name of its server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[display("rank {rank} on {host}")]
#[allow(missing_docs)]
pub struct Member {
    pub rank: usize,
    pub host: HostName,
}

/// Why the bootstrap failed. Each message says what to do next.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[allow(missing_docs)]
pub enum Refusal {
    #[error(
        "the root speaks protocol {theirs} and this rank {PROTOCOL}; \
         use the same version of hccl on every rank"
    )]
    Protocol { theirs: u16 },
    #[error("the root info is empty or damaged; pass on all its bytes, unchanged")]
    Damaged,
    #[error(
        "nobody answers at the root info's address: it is used up or expired, or its maker has \
         exited; make a new one for each communicator"
    )]
    Stale,
    #[error("{0}")]
    Launcher(String),
    #[error("{0}")]
    Table(String),
    #[error("{0}")]
    Unsupported(String),
    #[error("the root failed: {0}")]
    Root(String),
    #[error(
        "another rank 0 of this user has the same launcher variables or rank table; \
         give each job its own port or server_id"
    )]
    Taken,
    #[error(
        "rank {rank} joined twice, from {} and from {}; give every rank its own number",
        hosts.0, hosts.1
    )]
    Duplicate { rank: usize, hosts: (HostName, HostName) },
    #[error(
        "{name} is {} on rank {} but {} on rank {}; use the same on every rank",
        values.0, ranks.0, values.1, ranks.1
    )]
    Disagreement { name: String, ranks: (usize, usize), values: (String, String) },
    #[error("{0} went away before all had joined; see its own output")]
    Left(Member),
    #[error(
        "{} joined and then stopped answering; check for a stopped process or a cut network",
        .0.iter().map(Member::to_string).collect::<Vec<_>>().join(", ")
    )]
    Unresponsive(Vec<Member>),
    #[error(
        "{} did not join within {timeout:?}; check that all ranks start{}",
        name_ranks(ranks),
        turned_away.as_ref().map_or_else(String::new, |who| format!("; the root turned away {who}"))
    )]
    Missing { ranks: Vec<usize>, timeout: Duration, turned_away: Option<String> },
    #[error("the root did not answer within {timeout:?}; check that its process is running")]
    Silent { timeout: Duration },
    #[error("the root has not started within {timeout:?}, or cannot be reached: {details}")]
    NoRoot { timeout: Duration, details: String },
    #[error(
        "rank {} cannot reach rank {} {details}; check that it is running and that no firewall \
         is between them, or choose another network with HCCL_SOCKET_IFNAME",
        ranks.0, ranks.1
    )]
    Unreachable { ranks: (usize, usize), details: String },
    #[error("{member} cannot start: {reason}")]
    Failed { member: Member, reason: String },
    #[error("{0}")]
    Network(String),
    /// With the root info of its waiting list.
    #[error("the job is running already; wait until its members admit this rank")]
    Running { list: Vec<u8> },
}

pub(crate) fn name_ranks(ranks: &[usize]) -> String {
    let shown: Vec<_> = ranks.iter().take(SHOWN).map(usize::to_string).collect();
    match ranks.len() {
        1 => format!("rank {}", shown[0]),
        ..=SHOWN => format!("ranks {}", shown.join(", ")),
        all => format!("ranks {} and {} more", shown.join(", "), all - SHOWN),
    }
}

#[test]
fn refusals_are_as_recorded() {
    test_golden::postcard::<Refusal>("refusal");
}
