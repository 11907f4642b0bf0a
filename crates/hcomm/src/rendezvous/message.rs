//! What the host and the ranks tell one another, once they have shown that they hold the secret.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::place::{HostName, Place, Process};
use super::{Refusal, Terms};
use crate::socket::Address;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Message {
    /// To the host, which answers with `Stay`, `Follow` or a refusal.
    Apply(Box<Application>),
    /// Wait on this line.
    Stay,
    /// Wait at this rank.
    Follow { parent: usize, door: Door },
    /// To the parent, which answers with `Stay`.
    Attach { rank: usize },
    /// To the host: the parent has taken over.
    Moved,
    /// To the host, from a rank whose parent has gone.
    Return { rank: usize, lost: usize },
    /// Down the tree: all are here, and need TCP. The address is the one at which other servers
    /// reached the host, if there are others.
    Listen(Option<IpAddr>),
    /// Up the tree.
    Report(Report),
    /// Down the tree.
    Verdict(Result<PackedRoster, Refusal>),
    /// To the parent: this rank and all below it have the roster.
    Done,
}

/// News for the host, which ranks pass on unread.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Report {
    Listening { rank: usize, at: SocketAddr },
    Lost { rank: usize },
    Fault(Refusal),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Application {
    pub terms: Terms,
    pub address: Address,
    /// Where it listens, if it came over TCP.
    pub network: Option<SocketAddr>,
    /// Why it cannot take part after all.
    pub failure: Option<String>,
    pub place: Place,
    pub host: HostName,
    pub process: Process,
    pub cores: Vec<u16>,
}

/// Where somebody listens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Door {
    Near(Address),
    Far(SocketAddr),
}

impl fmt::Display for Door {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Near(_) => f.write_str("on this server"),
            Self::Far(address) => write!(f, "at {address}"),
        }
    }
}

/// A roster as it travels. Ranks pass it on before they unpack it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<u8>", into = "Vec<u8>")]
pub(super) struct PackedRoster(pub Arc<[u8]>);

impl From<Vec<u8>> for PackedRoster {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes.into())
    }
}

impl From<PackedRoster> for Vec<u8> {
    fn from(roster: PackedRoster) -> Self {
        roster.0.to_vec()
    }
}
