//! How ranks find one another: each joins a host, which sends all of them the roster.

mod host;
mod invitation;
mod launcher;
mod meeting;
mod table;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

pub use invitation::{INVITATION_BYTES, Invitation};
pub use launcher::Launch;
pub use table::Table;

use crate::error::{Result, failed_to};
use crate::machine;
use crate::poller::Poller;
use crate::socket::{Address, Attempt, Socket};

/// Changes with every change to what ranks send one another, here or on a link.
const PROTOCOL: u16 = 1;

/// The most ranks on one server. Their roster must fit one packet.
pub const MAX_RANKS: usize = 4096;
const MAX_PACKET: usize = 128 << 10;

const RETRY: Duration = Duration::from_millis(2);

pub(crate) type Secret = [u8; 32];

/// What a rank joins as.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Terms {
    /// Below `ranks`.
    pub rank: usize,
    /// From 1 to [`MAX_RANKS`].
    pub ranks: usize,
    /// What all ranks must agree on.
    pub settings: Agreed,
    /// How long it waits for the others.
    pub timeout: Duration,
    /// How much longer it waits for the host, which knows who is missing.
    pub grace: Duration,
    /// Whether every pair uses TCP, as if each rank had a server of its own.
    pub only_tcp: bool,
}

/// Settings by name, which must be the same on every rank.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Agreed(pub BTreeMap<String, String>);

impl Agreed {
    /// The first difference, if these two `ranks` have these settings and the `other`'s.
    pub fn compare(&self, other: &Self, ranks: (usize, usize)) -> Result<(), Refusal> {
        let mut names = self.0.keys().chain(other.0.keys());
        let Some(name) = names.find(|&name| self.0.get(name) != other.0.get(name)) else {
            return Ok(());
        };
        let value = |side: &Self| side.0.get(name).cloned().unwrap_or_else(|| "unset".into());
        Err(Refusal::Disagreement {
            name: name.clone(),
            ranks,
            values: (value(self), value(other)),
        })
    }
}

#[derive(Serialize, Deserialize)]
struct Application {
    secret: Secret,
    terms: Terms,
    address: Address,
    network: Option<SocketAddr>,
    process: u32,
    cores: Vec<u16>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Roster {
    /// Shows that a connection comes from one of these ranks.
    pub secret: Secret,
    pub addresses: Vec<Address>,
    /// Each rank's server, numbered in order of first appearance. Those of one share memory.
    pub servers: Vec<u32>,
    /// Where each rank takes TCP connections. Empty if there is one server.
    pub network: Vec<SocketAddr>,
    /// The cores that any rank may run on.
    pub cores: Vec<u16>,
}

/// Why the ranks did not meet. Each message says what to do next.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[allow(missing_docs)]
pub enum Refusal {
    // First, so that every version reads it.
    #[error(
        "the root speaks protocol {theirs} and this rank {PROTOCOL}; \
         use the same version of hccl on every rank"
    )]
    Protocol { theirs: u16 },
    #[error("the root info is empty or damaged; pass on all its bytes, unchanged")]
    Damaged,
    #[error(
        "nobody answers at the root info's address: it is used up, expired, or from another \
         server or user, or its maker has exited; make a new one for each communicator"
    )]
    Stale,
    #[error("{0}")]
    Launcher(String),
    #[error("{0}")]
    Table(String),
    #[error("{0}")]
    Unsupported(String),
    #[error("the root failed: {0}")]
    Host(String),
    #[error(
        "another rank 0 of this user has the same launcher variables or rank table; \
         give each job its own port or server_id"
    )]
    Taken,
    #[error("rank {rank} joined twice; give every rank its own number")]
    Duplicate { rank: usize },
    #[error(
        "{name} is {} on rank {} but {} on rank {}; use the same on every rank",
        values.0, ranks.0, values.1, ranks.1
    )]
    Disagreement { name: String, ranks: (usize, usize), values: (String, String) },
    #[error("rank {rank} went away before all had joined; see its own output")]
    Left { rank: usize },
    #[error(
        "{} did not join within {timeout:?}; check that all ranks start, \
         or raise HCCL_CONNECT_TIMEOUT",
        name_ranks(ranks)
    )]
    Missing { ranks: Vec<usize>, timeout: Duration },
    #[error("the root did not answer within {timeout:?}; check that its process is running")]
    Silent { timeout: Duration },
}

fn name_ranks(ranks: &[usize]) -> String {
    const SHOWN: usize = 16;
    let shown: Vec<_> = ranks.iter().take(SHOWN).map(usize::to_string).collect();
    match ranks.len() {
        1 => format!("rank {}", shown[0]),
        ..=SHOWN => format!("ranks {}", shown.join(", ")),
        all => format!("ranks {} and {} more", shown.join(", "), all - SHOWN),
    }
}

/// Applies to the host, and waits for its verdict.
pub(crate) fn join(
    invitation: &Invitation,
    terms: &Terms,
    address: Address,
) -> Result<(Roster, Option<TcpListener>)> {
    let (start, timeout) = (Instant::now(), terms.timeout);
    let listener = terms.only_tcp.then(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).transpose();
    let listener = listener.map_err(failed_to("listen for peers"))?;
    let application = Application {
        network: listener.as_ref().and_then(|listener| listener.local_addr().ok()),
        secret: invitation.secret,
        terms: terms.clone(),
        address,
        process: std::process::id(),
        cores: machine::allowed_cores(),
    };
    let socket = loop {
        match Socket::connect(invitation.address)? {
            Attempt::Done(socket) => break socket,
            Attempt::Closed if !invitation.host_may_be_late => return Err(Refusal::Stale.into()),
            _ if start.elapsed() < timeout => thread::sleep(RETRY.max(start.elapsed() / 50)),
            Attempt::Closed => return Err(Refusal::Missing { ranks: vec![0], timeout }.into()),
            Attempt::Busy => return Err(Refusal::Silent { timeout }.into()),
        }
    };
    socket.send(&(PROTOCOL, postcard::to_stdvec(&application).unwrap_or_default()), &[])?;

    let (poller, mut buffer) = (Poller::new()?, vec![0; MAX_PACKET]);
    poller.watch(&socket, 0)?;
    let (start, patience) = (Instant::now(), timeout.saturating_add(terms.grace));
    loop {
        match socket.receive::<Result<Roster, Refusal>>(&mut buffer)? {
            Attempt::Done((Ok(roster), _)) if roster.addresses.len() == terms.ranks => {
                return Ok((roster, listener));
            }
            Attempt::Done((Err(refusal), _)) => return Err(refusal.into()),
            Attempt::Busy => match patience.checked_sub(start.elapsed()) {
                Some(left) => drop(poller.wait(Some(left))),
                None => return Err(Refusal::Silent { timeout }.into()),
            },
            _ if invitation.host_may_be_late => return Err(Refusal::Left { rank: 0 }.into()),
            _ => return Err(Refusal::Stale.into()),
        }
    }
}
