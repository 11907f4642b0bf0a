//! What the root and the ranks tell one another, once they have shown that they hold the secret.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::place::{Place, Process};
use super::{Agreed, Member, Refusal, Terms};
use crate::link::net::paths::Spare;
use crate::secure::Name;
use crate::sys::process;
use crate::sys::socket::Address;
use crate::wire::HostName;

/// Shows a parent that the root has admitted the bearer.
pub(super) type Cookie = [u8; 16];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Message {
    /// To the root, which answers with a refusal, or with `Admitted` and then `Stay` or `Follow`.
    Register(Box<Registration>),
    /// The `root_rank` is the rank in whose process the root runs, if one is known.
    Admitted {
        cookie: Cookie,
        root_rank: Option<Member>,
    },
    /// Wait on this connection.
    Stay,
    /// Wait at this rank.
    Follow {
        parent: Member,
        contact: Contact,
    },
    /// To the parent, which answers with `Stay`.
    Attach {
        rank: usize,
        cookie: Cookie,
    },
    /// Up the tree, from a rank whose time is up. Whoever still runs answers with `Stay`.
    Probe,
    /// To the root: the parent has taken over.
    Moved,
    /// To the root, from a rank whose parent has gone.
    Return {
        rank: usize,
        lost: usize,
    },
    /// Down the tree: all are here, and need TCP. The `ip` is the one at which other servers
    /// reached the root, if there are others. Spare addresses are of use only between machines.
    Listen {
        ip: Option<IpAddr>,
        at_spares: bool,
    },
    /// Up the tree.
    Report(Report),
    /// Down the tree.
    Verdict(Verdict),
    /// To the parent: this rank and all below it have the roster.
    Done,
    /// To a root, from the keeper of a job that is running already: its waiting list's root info.
    Running {
        list: Vec<u8>,
    },
    /// To a waiting list, which answers each later `Probe`, and ends with a ticket or a refusal.
    Apply(Application),
    Ticket(Ticket),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Application {
    pub number: Option<u32>,
    pub settings: Agreed,
    pub host: HostName,
}

/// A newcomer's place in the bootstrap that admits it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Ticket {
    pub root_info: Vec<u8>,
    pub rank: usize,
    pub ranks: usize,
    /// How long the members wait.
    pub timeout: Duration,
}

/// What the ranks of an elastic job know of each.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RankInfo {
    /// Its rank in the job's first communicator, or the one that it has asked for.
    pub number: Option<u32>,
    /// How many growths it has been a member in.
    pub seniority: u32,
    /// Whether it has the launcher's variables, which an invited rank lacks.
    pub has_address: bool,
    /// Whether it is on the server at which the launcher's variables have the job.
    pub is_at_root: bool,
    /// Whether it has the waiting list.
    pub is_keeper: bool,
    /// Whether this bootstrap admits it.
    pub is_new: bool,
}

/// News for the root, which ranks pass on unread.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Report {
    Listening { rank: usize, at: Listeners },
    Lost { rank: usize },
    Fault(Refusal),
}

/// Where a rank takes its links' connections.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Listeners {
    pub main: SocketAddr,
    pub spares: Vec<Spare>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Registration {
    pub terms: Terms,
    pub address: Address,
    /// Where it listens, if it came over TCP.
    pub network: Option<SocketAddr>,
    pub place: Place,
    pub host: HostName,
    pub process: Process,
    pub cores: Vec<u16>,
}

impl Registration {
    pub fn member(&self) -> Member {
        Member { rank: self.terms.rank, host: self.host.clone() }
    }
}

/// Where somebody listens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
pub(super) enum Contact {
    #[display("on this server")]
    Unix(Address),
    #[display("at {_0}")]
    Tcp(SocketAddr),
}

/// The Unix socket of a bootstrap's root, which bootstraps share if their names start alike. Each
/// user has one of their own, so that equal jobs do not clash.
pub(super) fn unix_address(mut name: Name) -> Address {
    name[8..].copy_from_slice(&u64::from(process::user()).to_le_bytes());
    Address(name)
}

/// The Unix sockets at which an elastic job may be. A root takes only the first. The others are for
/// a keeper whose predecessor is frozen, and still holds that.
pub(super) fn job_addresses(name: Name) -> impl Iterator<Item = Address> {
    (0..3).map(move |spare| {
        let mut address = unix_address(name);
        address.0[0] ^= spare;
        address
    })
}

/// How a bootstrap ends.
pub(super) type Verdict = Result<PackedRoster, Refusal>;

/// A roster as it travels. Ranks pass it on before they unpack it.
pub(super) type PackedRoster = Arc<[u8]>;

#[test]
fn messages_are_as_recorded() {
    test_golden::postcard::<Message>("bootstrap-message");
}
