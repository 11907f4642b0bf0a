//! One rank's connections to the others.
//!
//! Nothing here blocks. A transfer that cannot go on says whom it is waiting for, and is tried
//! again later.

mod control;
mod split;
#[cfg(all(test, not(loom)))]
mod tests;
mod transfer;

use std::sync::Arc;
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};

pub use split::{Fold, Staging};
pub use transfer::{Delivery, Loan, Operand, Outcome, Target};

use crate::bootstrap::{self, Handle, Roster, Terms};
use crate::error::{Error, Result};
use crate::kernel::CacheShare;
use crate::memory::{Heap, Segment};
use crate::roce::Usage;
use crate::secure::Unauthenticated;
use crate::shm::{Around, Lease, Outbox, ShmLink, order_wakeups};
use crate::sys::machine;
use crate::sys::poller::Poller;
use crate::sys::socket::{Listener, Socket};
use crate::tcp::Network;
use crate::{overlay, wire};

/// A link, with the sockets that set it up, wake its ends and report their going.
struct Peer {
    link: ShmLink,
    /// Each side connects to send, so two ranks that start at once need not agree on anything.
    outgoing: Option<Socket>,
    incoming: Option<Socket>,
    presence: Presence,
    is_in_use: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Presence {
    Here,
    /// A socket has closed, but what the peer sent before may not have been picked up yet.
    Leaving,
    Gone,
}

/// The right to lend memory for one communicator, until [`Endpoint::close`].
pub struct Context {
    id: u64,
    lease: Lease,
}

/// One rank's links. A communicator and all that are made from it share them.
pub struct Endpoint {
    rank: usize,
    roster: Roster,
    oversubscribed: bool,
    heap: &'static Heap,
    outbox: Outbox,
    listener: Listener,
    /// When to watch the listeners again.
    deaf_until: Option<Instant>,
    poller: Arc<Poller>,
    /// The ranks on other servers, if there are any.
    network: Option<Box<Network>>,
    /// The ranks on this server, each from the first use of its link.
    peers: Vec<Option<Box<Peer>>>,
    /// The ranks that have an entry in `peers`.
    linked: Vec<usize>,
    unauthenticated: Unauthenticated<Socket>,
    /// Contexts whose messages are dropped.
    closed: FxHashSet<u64>,
    /// The first announcement for each context.
    announcements: FxHashMap<u64, Vec<u8>>,
    /// What peers have offered and nobody has taken yet, by peer and context.
    offers: FxHashMap<(usize, u64), Segment>,
    /// The peers whose links have been used since the last flush.
    in_use: Vec<usize>,
    workspace: transfer::Workspace,
}

impl Endpoint {
    /// Meets the other ranks, and opens the control overlay. This alone blocks.
    pub fn join(handle: &Handle, terms: &Terms) -> Result<Self> {
        // What can fail comes first, so that the others are not told of a rank that never starts.
        let (listener, address) = Listener::bind_anywhere()?;
        let (heap, outbox) = (Heap::get()?, Outbox::new(terms.ranks)?);
        if terms.rdma.usage == Usage::Always
            && let Some(why) = terms.rdma.obstacle()
        {
            return Err(Error::NoRdma(why).into());
        }
        let poller = Arc::new(Poller::new()?);
        poller.watch(&listener, control::LISTENER)?;
        let (mut roster, tcp_listener) = bootstrap::join(handle, terms, address)?;
        let addresses = std::mem::take(&mut roster.network);
        let network = tcp_listener.filter(|_| addresses.len() == terms.ranks).map(|listener| {
            Network::new(
                terms.rank,
                roster.secret,
                addresses,
                listener,
                poller.clone(),
                &terms.rdma,
            )
            .map(Box::new)
        });
        let mut endpoint = Self {
            rank: terms.rank,
            oversubscribed: roster.ranks_on_machine > machine::parallelism(&roster.cores),
            roster,
            network: network.transpose()?,
            heap,
            outbox,
            listener,
            deaf_until: None,
            poller,
            peers: std::iter::repeat_with(|| None).take(terms.ranks).collect(),
            linked: Vec::new(),
            unauthenticated: Unauthenticated::new(control::FIRST_UNAUTHENTICATED, terms.ranks),
            closed: FxHashSet::default(),
            announcements: FxHashMap::default(),
            offers: FxHashMap::default(),
            in_use: Vec::new(),
            workspace: transfer::Workspace::default(),
        };
        for neighbour in overlay::neighbours(terms.rank, terms.ranks) {
            match endpoint.network_to(neighbour) {
                Some(network) => network.connect(neighbour)?,
                None => drop(endpoint.connect(neighbour)?),
            }
        }
        endpoint.flush();
        Ok(endpoint)
    }

    /// A number that these ranks share, and no other job has. It is no secret.
    pub fn job(&self) -> u64 {
        wire::hash_of(&self.roster.addresses[0])
    }

    /// Whether the ranks outnumber their cores, so that spinning only delays the awaited one.
    pub fn is_oversubscribed(&self) -> bool {
        self.oversubscribed
    }

    /// This rank's share of the machine's cache.
    pub fn cache_share(&self) -> CacheShare {
        CacheShare::among(self.roster.ranks_on_machine.max(1))
    }

    /// Each rank's server, numbered in order of first appearance.
    pub fn servers(&self) -> &[u32] {
        &self.roster.servers
    }

    /// The host name of `rank`'s server: at most 64 printable ASCII characters.
    pub fn host(&self, rank: usize) -> &str {
        self.roster.host(rank)
    }

    /// Each rank's super pod, numbered in order of first appearance.
    pub fn pods(&self) -> &[u32] {
        &self.roster.pods
    }

    /// The RDMA device, port and GID that it offers to ranks on other servers, if any.
    pub fn rdma_port(&self) -> Option<String> {
        self.network.as_ref()?.rdma_port()
    }

    /// Why the link to `rank` was [reset](crate::Notice::Reset), if it was RDMA that failed.
    pub fn rdma_fault(&self, rank: usize) -> Option<&str> {
        self.network.as_ref()?.fault(rank)
    }

    /// Where to sleep until there is something for [`service`](Self::service).
    pub fn poller(&self) -> Arc<Poller> {
        self.poller.clone()
    }

    /// Starts using a context. Messages for it may have arrived already.
    pub fn open(&mut self, id: u64) -> Result<Context> {
        Ok(Context { id, lease: self.outbox.lease()? })
    }

    /// Whether a context has been closed here.
    pub fn has_closed(&self, context: u64) -> bool {
        self.closed.contains(&context)
    }

    /// Notes that `peer` has closed a context. It may have taken messages whose acknowledgement is
    /// yet to come, and it needs no others.
    pub fn note_closed_by(&mut self, peer: usize, context: u64) {
        self.network.iter_mut().for_each(|network| network.confirm_context(peer, context));
    }

    /// Takes back all that the context has lent, and drops its messages from now on.
    pub fn close(&mut self, context: Context) {
        self.outbox.revoke(context.lease);
        self.closed.insert(context.id);
        self.offers.retain(|&(_, offered_in), _| offered_in != context.id);
        if let Some(network) = &mut self.network {
            network.close(context.id);
        }
        for index in 0..self.linked.len() {
            if let Ok(link) = self.link(self.linked[index]) {
                link.purge(context.id);
            }
        }
    }

    /// Empties every link, so that no peer waits for room.
    pub fn drain(&mut self) -> Result<()> {
        for index in 0..self.linked.len() {
            let (link, around) = &mut self.link_and_around(self.linked[index])?;
            link.drain(around)?;
        }
        self.network.as_mut().map_or(Ok(()), |network| network.drain())
    }

    /// Spins until `rank` sends something, and tells if it may have. Each look uses up one of `spins`.
    #[inline(always)]
    pub fn watch(&self, rank: usize, spins: &mut usize) -> bool {
        while let Some(left) = spins.checked_sub(1) {
            *spins = left;
            // Only an attempt shows what a socket has.
            if self.peers[rank].as_ref().is_none_or(|peer| peer.link.has_input()) {
                return true;
            }
            std::hint::spin_loop();
        }
        false
    }

    /// Wakes the peers that would sleep through what was just done. Call it after every burst of
    /// transfers.
    #[inline(always)]
    pub fn flush(&mut self) {
        if let Some(network) = &mut self.network {
            network.flush();
        }
        let mut is_ordered = false;
        while let Some(rank) = self.in_use.pop() {
            let Some(peer) = &mut self.peers[rank] else { continue };
            peer.is_in_use = false;
            if peer.link.has_news() {
                if !std::mem::replace(&mut is_ordered, true) {
                    order_wakeups();
                }
                if peer.link.must_wake() {
                    self.wake(rank);
                }
            }
        }
    }

    /// Asks the peers to end the poller's wait when they next do something. Drain and try the
    /// transfers once more before sleeping.
    pub fn announce_nap(&mut self) {
        if let Some(network) = &mut self.network {
            network.announce_nap();
        }
        for peer in self.linked.iter().filter_map(|&rank| self.peers[rank].as_ref()) {
            peer.link.announce_nap();
        }
        order_wakeups();
    }

    /// The network, if `rank` is on another server.
    #[inline(always)]
    fn network_to(&mut self, rank: usize) -> Option<&mut Network> {
        let servers = &self.roster.servers;
        let network = self.network.as_deref_mut()?;
        (servers[rank] != servers[self.rank]).then_some(network)
    }

    #[inline(always)]
    fn link(&mut self, rank: usize) -> Result<&mut ShmLink> {
        Ok(self.link_and_around(rank)?.0)
    }

    /// The link to `rank`, whose peer the next flush wakes if this gives it news.
    #[inline(always)]
    fn link_and_around(&mut self, rank: usize) -> Result<(&mut ShmLink, Around<'_>)> {
        let peer = entry(&mut self.peers, &mut self.linked, &self.outbox, rank)?;
        if !std::mem::replace(&mut peer.is_in_use, true) {
            self.in_use.push(rank);
        }
        Ok((&mut peer.link, Around { outbox: &mut self.outbox, closed: &self.closed }))
    }

    #[inline(always)]
    fn peer(&mut self, rank: usize) -> Result<&mut Peer> {
        entry(&mut self.peers, &mut self.linked, &self.outbox, rank)
    }

    /// The outcome of a transfer that needs something more from `rank`. From now on its going is
    /// noticed.
    #[inline]
    pub(crate) fn wait_for(&mut self, rank: usize) -> Result<Outcome> {
        if self.network_to(rank).is_some() || self.connect(rank)? {
            return Ok(Outcome::Waiting(rank));
        }
        match self.peer(rank)?.presence {
            Presence::Gone => Err(Error::Exited(rank).into()),
            _ => Ok(Outcome::Waiting(rank)),
        }
    }
}

/// Links are made on first use.
#[inline(always)]
fn entry<'a>(
    peers: &'a mut [Option<Box<Peer>>],
    linked: &mut Vec<usize>,
    outbox: &Outbox,
    rank: usize,
) -> Result<&'a mut Peer> {
    #[cold]
    fn new(linked: &mut Vec<usize>, outbox: &Outbox, rank: usize) -> Result<Box<Peer>> {
        let link = ShmLink::new(outbox, rank)?;
        linked.push(rank);
        Ok(Box::new(Peer {
            link,
            outgoing: None,
            incoming: None,
            presence: Presence::Here,
            is_in_use: false,
        }))
    }
    match &mut peers[rank] {
        Some(peer) => Ok(peer),
        vacant => Ok(vacant.insert(new(linked, outbox, rank)?)),
    }
}
