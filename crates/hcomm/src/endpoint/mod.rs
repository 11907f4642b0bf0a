//! One rank's connections to the others.
//!
//! Nothing here blocks. A transfer that cannot go on says whom it is waiting for, and is tried
//! again later.

mod control;
mod exchange;
mod observation;
mod observers;
mod paths;
mod remote;
mod split;
#[cfg(all(test, not(loom)))]
mod tests;
mod transfer;

use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;

pub use exchange::{Exchange, Place, Reached, Term};
pub use observation::Observation;
pub use observers::Contact;
pub use split::{Fold, Staging};
pub use transfer::{Delivery, Loan, Operand, Outcome, Target};

use crate::bootstrap::{self, Handle, RankInfo, Roster, Terms};
use crate::error::{Error, Result};
use crate::kernel::CacheShare;
use crate::link::net::rail::rdma::{Adapter, Usage};
use crate::link::net::{NetLink, Network};
use crate::link::shm::{Lease, Local, Presence, ShmLink, order_wakeups};
use crate::memory::Segment;
use crate::sys::machine;
use crate::sys::poller::Poller;
use crate::{log, overlay, wire};

/// The way to one peer.
enum Link<S = Box<ShmLink>, N = Box<NetLink>> {
    Shm(S),
    Net(N),
}

/// A link, with what it shares with the others of its kind.
type InUse<'a> = Link<(&'a mut ShmLink, &'a mut Local), (&'a mut NetLink, &'a mut Network)>;

/// The right to lend memory for one communicator, until [`Endpoint::close`].
pub struct Context {
    id: u64,
    lease: Lease,
}

impl Context {
    /// The number in its messages' keys.
    pub fn id(&self) -> u64 {
        self.id
    }
}

/// One rank's links. A communicator and all that are made from it share them.
pub struct Endpoint {
    /// By rank, each from its first use.
    links: Vec<Option<Link>>,
    /// The ranks that have one.
    linked: Vec<usize>,
    local: Local,
    network: Network,
    roster: Roster,
    oversubscribed: bool,
    cache_share: CacheShare,
    poller: Arc<Poller>,
    /// Set while the listeners are not watched.
    listen_again_at: Option<Instant>,
    /// The first announcement for each context.
    announcements: FxHashMap<u64, Vec<u8>>,
    /// What peers have offered and nobody has taken yet, by peer and context.
    offers: FxHashMap<(usize, u64), Segment>,
    observers: observers::Observers,
    workspace: transfer::Workspace,
}

impl Endpoint {
    /// Meets the other ranks, and opens the control overlay. This alone blocks, and this alone
    /// reads the environment, `/proc` and `/sys`.
    pub fn join(handle: &Handle, terms: &Terms) -> Result<Self> {
        let Terms { rank, ranks, .. } = *terms;
        // The first question reads the variables.
        log::enabled(log::Level::Error);
        // What can fail comes first, so that the others are not told of a rank that never starts.
        let poller = Arc::new(Poller::new()?);
        let (mut local, address) = Local::new(rank, ranks, poller.clone())?;
        if terms.rdma.usage == Usage::Always
            && let Some(why) = terms.rdma.obstacle()
        {
            return Err(Error::NoRdma(why).into());
        }
        let (mut roster, listeners) = bootstrap::join(handle, terms, address)?;
        (local.secret, local.addresses) = (roster.secret, std::mem::take(&mut roster.addresses));
        let mut network = Network::new(rank, ranks, roster.secret, poller.clone());
        if !listeners.is_empty() {
            let paths = roster.take_paths(terms);
            network.adapter =
                Adapter::open_if_able(&terms.rdma, (rank, paths.main(rank).ip()), &poller)?;
            (network.healing, network.pods) = (terms.healing, roster.pods.clone());
            network.encrypts = !terms.network.is_trusted;
            network.open(listeners, paths)?;
        }
        let oversubscribed = roster.ranks_on_machine > machine::parallelism(&roster.cores);
        let cache_share = CacheShare::among(roster.ranks_on_machine.max(1));
        if let Some(own) = cache_share.own().filter(|_| !oversubscribed) {
            local.outbox.rotate(own)?;
        }
        let mut endpoint = Self {
            links: std::iter::repeat_with(|| None).take(ranks).collect(),
            linked: Vec::new(),
            local,
            network,
            oversubscribed,
            cache_share,
            roster,
            poller,
            listen_again_at: None,
            announcements: FxHashMap::default(),
            offers: FxHashMap::default(),
            observers: observers::Observers::new(),
            workspace: transfer::Workspace::default(),
        };
        endpoint.listen()?;
        overlay::neighbours(rank, ranks).try_for_each(|it| endpoint.link(it).and_then(connect))?;
        endpoint.flush();
        Ok(endpoint)
    }

    /// A number that these ranks share, and no other job has. It is no secret.
    pub fn job(&self) -> u64 {
        wire::hash_of(&self.local.addresses[0])
    }

    /// Whether the ranks outnumber their cores, so that spinning only delays the awaited one.
    #[inline]
    pub fn is_oversubscribed(&self) -> bool {
        self.oversubscribed
    }

    /// This rank's share of the machine's cache.
    pub fn cache_share(&self) -> CacheShare {
        self.cache_share
    }

    /// Each rank's server, numbered in order of first appearance.
    pub fn servers(&self) -> &[u32] {
        &self.roster.servers
    }

    /// The host name of `rank`'s server: at most 64 printable ASCII characters.
    pub fn host(&self, rank: usize) -> &str {
        self.roster.host(rank)
    }

    /// The id of each rank's process, in its own namespace.
    pub fn processes(&self) -> &[u32] {
        &self.roster.processes
    }

    /// Each rank's super pod, numbered in order of first appearance.
    pub fn pods(&self) -> &[u32] {
        &self.roster.pods
    }

    /// What may be sent in clear to these ranks in place of `handle`. Masking it again undoes that.
    pub fn mask(&self, handle: &Handle) -> Handle {
        handle.masked(&self.roster.secret)
    }

    /// What is known of each rank, if the job is elastic.
    pub fn elastic(&self) -> &[RankInfo] {
        &self.roster.elastic
    }

    /// Whether every rank had an RDMA port when it joined. All ranks get the same answer, for good.
    pub fn has_rdma(&self) -> bool {
        self.roster.has_rdma
    }

    /// The RDMA devices, ports and GIDs that it offers to ranks on other servers, if any.
    pub fn rdma_port(&self) -> Option<String> {
        self.network.adapter.as_ref().ok().map(|adapter| adapter.ports())
    }

    /// Where to sleep until there is something for [`service`](Self::service).
    pub fn poller(&self) -> Arc<Poller> {
        self.poller.clone()
    }

    /// Starts using a context. Messages for it may have arrived already.
    pub fn open(&mut self, id: u64) -> Result<Context> {
        Ok(Context { id, lease: self.local.outbox.lease()? })
    }

    /// Whether a context has been closed here.
    pub fn has_closed(&self, context: u64) -> bool {
        self.local.closed.contains(&context)
    }

    /// Takes back all that the context has lent, and drops its messages from now on.
    pub fn close(&mut self, Context { id, lease }: Context) {
        self.local.outbox.revoke(lease);
        self.local.closed.insert(id);
        self.network.shared.closed.extend(self.network.listeners.first().map(|_| id));
        self.offers.retain(|&(_, offered_in), _| offered_in != id);
        self.for_each_link(|link| match link {
            Link::Shm((link, _)) => link.purge(id),
            Link::Net((link, network)) => link.purge(id, network),
        });
    }

    /// Empties every link, so that no peer waits for room.
    pub fn drain(&mut self) -> Result<()> {
        self.try_each_link(|link| match link {
            Link::Shm((link, local)) => link.drain(local),
            Link::Net((link, network)) => link.drain(network),
        })
    }

    /// Spins until `rank` sends something, and tells if it may have. Each look uses up one of
    /// `spins`.
    #[inline(always)]
    pub fn watch(&self, rank: usize, spins: &mut usize) -> bool {
        while let Some(left) = spins.checked_sub(1) {
            *spins = left;
            match &self.links[rank] {
                Some(Link::Shm(link)) if !link.has_input() => std::hint::spin_loop(),
                // Only an attempt shows what a socket has.
                _ => return true,
            }
        }
        false
    }

    /// Wakes the peers that would sleep through what was just done. Call it after every burst of
    /// transfers.
    #[inline(always)]
    pub fn flush(&mut self) {
        if self.network.is_in_use {
            self.flush_remote();
        }
        let mut is_ordered = false;
        while let Some(rank) = self.local.listed.pop() {
            let Some(Link::Shm(link)) = &mut self.links[rank] else { continue };
            link.is_listed = false;
            if link.has_news() {
                if !std::mem::replace(&mut is_ordered, true) {
                    order_wakeups();
                }
                link.flush(&self.local);
            }
        }
    }

    /// Asks the peers to end the poller's wait when they next do something. Drain and try the
    /// transfers once more before sleeping.
    pub fn announce_nap(&mut self) {
        self.network.has_sleeper = true;
        self.for_each_link(|link| match link {
            Link::Shm((link, _)) => link.announce_nap(),
            Link::Net((link, network)) => link.watch_or_report(network),
        });
        order_wakeups();
    }

    /// The outcome of a transfer that needs something more from `rank`. From now on its exit is
    /// noticed.
    #[inline]
    pub(crate) fn wait_for(&mut self, rank: usize) -> Result<Outcome> {
        if let Link::Shm((link, local)) = self.link(rank)?
            && !link.sockets.connect(local)?
            && link.sockets.presence == Presence::Exited
        {
            return Err(Error::Exited(rank).into());
        }
        Ok(Outcome::Waiting(rank))
    }

    /// Whether the link to `rank` is by the network.
    #[inline]
    pub fn is_remote(&self, rank: usize) -> bool {
        self.network.paths.is_remote(rank)
    }

    /// The link to `rank`, which is made on first use. The next flush sees to what its use leaves.
    #[inline(always)]
    fn link(&mut self, rank: usize) -> Result<InUse<'_>> {
        #[cold]
        fn new(
            rank: usize,
            linked: &mut Vec<usize>,
            shared: (&Local, &mut Network),
        ) -> Result<Link> {
            let link = match shared.1.paths.is_remote(rank) {
                true => Link::Net(Box::new(NetLink::dial(rank, shared.1)?)),
                false => Link::Shm(Box::new(ShmLink::new(rank, shared.0)?)),
            };
            linked.push(rank);
            Ok(link)
        }
        let Self { links, linked, local, network, .. } = self;
        let link = match &mut links[rank] {
            Some(link) => link,
            vacant => vacant.insert(new(rank, linked, (local, network))?),
        };
        Ok(match link {
            Link::Shm(link) => {
                link.list(local);
                Link::Shm((link, local))
            }
            Link::Net(link) => {
                network.list(link);
                Link::Net((link, network))
            }
        })
    }

    fn for_each_link(&mut self, mut action: impl FnMut(InUse<'_>)) {
        for index in 0..self.linked.len() {
            // Only making a link can fail.
            let _ = self.link(self.linked[index]).map(&mut action);
        }
    }

    /// Gives the first error. That must not skip the other links, which may not be reported again.
    fn try_each_link(&mut self, mut action: impl FnMut(InUse<'_>) -> Result<()>) -> Result<()> {
        let mut error = None;
        self.for_each_link(|link| error = error.take().or(action(link).err()));
        error.map_or(Ok(()), Err)
    }
}

/// A link between servers is dialled when it is made.
fn connect(link: InUse<'_>) -> Result<()> {
    match link {
        Link::Shm((link, local)) => link.sockets.connect(local).map(drop),
        Link::Net(_) => Ok(()),
    }
}
