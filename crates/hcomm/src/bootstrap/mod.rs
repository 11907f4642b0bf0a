//! How ranks find one another: each registers with a root, and the roster comes back down a tree.
//!
//! The root keeps the first few peers, and sends each later one to wait at an earlier one. So
//! nobody holds many sockets, yet somebody sees every death at once. Those on the root's server and
//! those on others form a tree each, which keeps a job on one server off the network.
//!
//! `root` and `peer` are state machines without sockets or clocks, and `sockets` runs them.
//! `listener` is the thread that runs a process's roots. `elastic` brings newcomers to a bootstrap
//! with the members of a running job.

mod elastic;
#[cfg(test)]
mod fuzz;
mod handle;
mod io;
mod launcher;
mod listener;
mod message;
mod network;
mod node_list;
mod peer;
mod pending;
mod place;
mod registry;
mod root;
mod root_server;
mod roster;
mod search;
#[cfg(test)]
mod simulation;
mod sockets;
mod spares;
mod table;

use std::collections::BTreeMap;
use std::net::{IpAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use elastic::{JobAddress, WaitingList, apply};
pub use handle::{HANDLE_BYTES, Handle};
pub use launcher::{Launch, RUN_ID_PREFIX};
pub use message::{RankInfo, Ticket};
pub use network::{Family, Network};
pub(crate) use roster::Roster;
pub use table::{Table, Whereabouts};

use self::message::{PackedRoster, Registration};
use self::peer::Peer;
use self::place::{Place, Process};
use self::sockets::Sockets;
use crate::error::Result;
use crate::sys::machine;
use crate::sys::socket::Address;
use crate::wire::PROTOCOL;
pub use crate::wire::{Member, Refusal};

/// The most ranks in a job.
pub const MAX_RANKS: usize = 32_768;

/// How many ranks wait at one rank, or in each tree at the root.
const FANOUT: usize = 32;

/// How long a step may take that needs only an answer from ranks that are known to be waiting.
const ANSWER_TIME: Duration = Duration::from_secs(10);

/// How many characters of a rank's own error the others get.
const MAX_REASON: usize = 2000;

/// What a rank joins as.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Terms {
    /// Below `ranks`.
    pub rank: usize,
    /// From 1 to [`MAX_RANKS`].
    pub ranks: usize,
    /// What all ranks must agree on.
    pub settings: Agreed,
    /// How long it waits for the others.
    pub timeout: Duration,
    /// How much longer it waits for the root, which knows who is missing. Also how long it tries to
    /// let the others know of a failure.
    pub grace: Duration,
    /// Whether every pair uses the network, as if each rank had a server of its own.
    pub only_tcp: bool,
    /// Whether a second server is an error.
    pub only_shm: bool,
    /// The name of its super pod.
    pub pod: Option<String>,
    /// Whether it has an RDMA port, and may use it.
    pub has_rdma: bool,
    /// How it may use the network.
    #[serde(skip)]
    pub network: Network,
    /// Its rank table's `backup_device_ip`, which may be no address of this server.
    #[serde(skip)]
    pub backup: Option<IpAddr>,
    /// Where its rank table puts each rank.
    #[serde(skip)]
    pub whereabouts: Option<Arc<Whereabouts>>,
    /// How it may use RDMA.
    #[serde(skip)]
    pub rdma: crate::roce::Settings,
    /// What it does when a connection breaks.
    #[serde(skip)]
    pub healing: crate::Healing,
    /// What has become of the user's key.
    #[serde(skip)]
    pub key: KeyUse,
    /// Set on all ranks of an elastic job, and on no others.
    pub elastic: Option<RankInfo>,
    /// When it gives up, however far the bootstrap has got.
    #[serde(skip)]
    pub limit: Option<Duration>,
    /// Why it cannot take part after all.
    pub failure: Option<String>,
    /// Whether the root has heard from it.
    #[serde(skip)]
    pub has_registered: Arc<AtomicBool>,
}

/// Whether a job's secret comes from the user's key.
#[derive(Clone, Debug, Default)]
pub enum KeyUse {
    /// It has another, or needs none.
    #[default]
    Unneeded,
    /// It does, from this file.
    File(PathBuf),
    /// It should, but cannot for this reason. So no other server is admitted.
    Missing(String),
}

impl Terms {
    fn time_to_search(&self) -> Duration {
        if self.failure.is_some() { self.timeout.min(self.grace) } else { self.timeout }
    }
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

/// Applies to the root, and waits for its verdict. A rank of a job on several servers gets
/// listeners, which do not block: at its main address, and then at its spare ones.
pub(crate) fn join(
    handle: &Handle,
    terms: &Terms,
    address: Address,
) -> Result<(Roster, Vec<TcpListener>)> {
    let mut sockets = Sockets::new(handle.key, terms.network.clone());
    if terms.ranks > FANOUT {
        sockets.listen_unix(address)?;
    }
    let packed = run_peer(handle, terms, address, &mut sockets)?;
    let roster = Roster::unpack(&packed, &handle.key, terms)?;
    roster.check_allow_list(terms)?;
    let listeners = sockets.link_listener.into_iter().chain(sockets.spare_listeners);
    let listeners = listeners.filter(|_| !roster.network.is_empty()).map(Into::into).collect();
    Ok((roster, listeners))
}

/// Fails the bootstrap for every rank with this `reason`, unless this one has already registered.
/// It takes one descriptor, and at most about twice the `terms`' grace.
pub fn withdraw(handle: &Handle, terms: &Terms, reason: &str) {
    if terms.ranks > 1 && !terms.has_registered.load(Ordering::Relaxed) {
        let failure = Some(reason.chars().take(MAX_REASON).collect());
        let terms = Terms { failure, settings: Agreed::default(), pod: None, ..terms.clone() };
        let mut sockets = Sockets::new(handle.key, terms.network.clone());
        // The caller has the better error. If nobody hears it, this rank counts as missing.
        let _ = run_peer(handle, &terms, Address([0; 16]), &mut sockets);
    }
}

fn run_peer(
    handle: &Handle,
    terms: &Terms,
    address: Address,
    sockets: &mut Sockets,
) -> Result<PackedRoster> {
    let place = Place::here();
    let search = handle.search(place, terms, sockets)?;
    let registration = Registration {
        terms: terms.clone(),
        address,
        network: None,
        place,
        host: machine::host_name(),
        process: Process::this(),
        cores: machine::allowed_cores(),
    };
    let mut peer = Peer::new(registration, search);
    let outcome = sockets.run(&mut peer);
    terms.has_registered.store(peer.has_registered(), Ordering::Relaxed);
    outcome.inspect_err(|error| peer.fail(error.to_string(), sockets))?;
    peer.into_verdict().map_err(|refusal| match refusal {
        Refusal::Failed { member, reason } if member.rank == terms.rank => {
            Refusal::Network(reason).into()
        }
        _ => refusal.into(),
    })
}
