//! What a rank hands on from each communicator to the one that it shrinks or grows into.

use std::sync::Arc;

use hcomm::bootstrap::{JobAddress, RankInfo, WaitingList};
use hcomm::log::{self, Level};

use super::member::Member;
use super::progress::ProgressThread;
use crate::base::{Error, Lock, Result};

/// How many earlier endpoints stay open for ranks whose exit is never seen, as after a loss of power.
const MOST_RETIRED: usize = 8;

/// One communicator's part in that.
pub(crate) struct Elastic {
    pub ranks: Vec<RankInfo>,
    /// The rank that has the waiting list.
    pub keeper: usize,
    /// The version of the count of waiters that is to come next, and the last count.
    waiting: Lock<(u64, usize)>,
    pub address: Option<Arc<JobAddress>>,
    shared: Arc<Lock<Shared>>,
}

#[derive(Default)]
struct Shared {
    list: Option<WaitingList>,
    /// Whether that takes ranks from other servers, though no launcher has any.
    has_invited: bool,
    retired: Vec<Retired>,
    /// Endpoints on which other members may be going on, after a growth that was cut short.
    unsettled: Vec<Arc<ProgressThread>>,
}

/// Endpoints that stay open until the `excluded` have exited. Those would take their closing for this
/// rank's exit, which does not count against a quorum, and so go on as a second job.
struct Retired {
    endpoint: Arc<ProgressThread>,
    excluded: Vec<usize>,
    _unsettled: Vec<Arc<ProgressThread>>,
}

impl Elastic {
    /// For a communicator that has no predecessor in this process.
    pub fn new(ranks: Vec<RankInfo>, address: Option<Arc<JobAddress>>) -> Self {
        Self::with(ranks, address, Arc::new(Lock::new(Shared::default())))
    }

    pub fn successor(&self, ranks: Vec<RankInfo>) -> Self {
        Self::with(ranks, self.address.clone(), self.shared.clone())
    }

    /// Only a rank on the root's server can listen at the job's address, and only one that knows the
    /// address can dial it. Beyond that the list stays where it is, so that invitations last.
    fn with(
        mut ranks: Vec<RankInfo>,
        address: Option<Arc<JobAddress>>,
        shared: Arc<Lock<Shared>>,
    ) -> Self {
        let order = |it: RankInfo| (!it.is_at_root, !it.has_address, !it.is_keeper);
        let keeper = (0..ranks.len()).min_by_key(|&rank| order(ranks[rank])).unwrap_or_default();
        ranks.iter_mut().enumerate().for_each(|(rank, it)| it.is_keeper = rank == keeper);
        Self { ranks, keeper, waiting: Lock::new((0, 0)), address, shared }
    }

    /// Gives `None` unless this rank has the list.
    pub fn with_list<T>(&self, action: impl FnOnce(&WaitingList) -> T) -> Option<T> {
        self.shared.lock().list.as_ref().map(action)
    }

    /// Whether newcomers may be on other servers.
    pub fn is_public(&self) -> bool {
        self.shared.lock().has_invited || self.address.as_ref().is_some_and(|it| it.spans_servers())
    }

    pub fn close_list(&self) {
        self.shared.lock().list = None;
    }

    /// Closes the earlier endpoints that no rank needs any longer.
    pub fn prune(&self) {
        let retired = &mut self.shared.lock().retired;
        retired.retain(|it| !it.endpoint.runtime.lock().state.have_exited(&it.excluded));
        retired.drain(..retired.len().saturating_sub(MOST_RETIRED));
    }
}

impl Member {
    /// A communicator that has not been given one is the first of its line.
    pub fn elastic(&self) -> &Elastic {
        let first = |rank| RankInfo { number: Some(rank as u32), ..RankInfo::default() };
        self.elastic
            .get_or_init(|| Elastic::new((0..self.position.ranks).map(first).collect(), None))
    }

    /// Makes this new communicator the one that newcomers wait for.
    pub fn succeed(&self, elastic: Elastic) {
        let elastic = self.elastic.get_or_init(|| elastic);
        let is_wanted = elastic.address.is_some() || elastic.with_list(|_| ()).is_some();
        if elastic.keeper != self.position.rank {
            elastic.close_list();
        } else if is_wanted
            && let Err(error) = self.keep_list()
            && log::enabled(Level::Error)
        {
            log::write(Level::Error, error.met_by(elastic.keeper, "listening for newcomers"));
        }
    }

    /// Has the keeper take ranks from any server.
    pub fn invite(&self) -> Result<()> {
        let elastic = self.elastic();
        if !elastic.is_public() {
            elastic.close_list();
        }
        elastic.shared.lock().has_invited = true;
        if elastic.with_list(|_| ()).is_some() { Ok(()) } else { self.keep_list() }
    }

    fn keep_list(&self) -> Result<()> {
        let elastic = self.elastic();
        let (settings, context) =
            self.with_state(|state, group| Ok((state.settings(group), state.context(group))))?;
        let network = (&settings.network, elastic.is_public() && !settings.only_shm);
        let list = &mut elastic.shared.lock().list;
        let list = match list {
            Some(list) => list,
            None => {
                let terms = (settings.agreed, &*settings.token);
                let opened = WaitingList::open(network, terms, elastic.address.as_deref());
                list.insert(opened.map_err(Error::from_hcomm)?)
            }
        };
        // A list that has closed since the last version has left its count behind.
        let (runtime, (mut version, stale)) = (Arc::downgrade(&self.runtime), self.read_waiting());
        let mut report = move |count| {
            if let Some(runtime) = runtime.upgrade() {
                runtime.lock().state.announce_waiting(context, version, count);
                version += 1;
            }
        };
        if stale > 0 {
            report(0);
        }
        list.serve(&elastic.ranks, elastic.keeper, report);
        Ok(())
    }

    /// How many wait, as far as this rank has heard.
    pub fn waiting(&self) -> usize {
        self.read_waiting().1
    }

    fn read_waiting(&self) -> (u64, usize) {
        let (mut known, mut engine) = (self.elastic().waiting.lock(), self.runtime.lock());
        while let Some(count) = engine.state.waiting(self.group, known.0) {
            *known = (known.0 + 1, count);
        }
        *known
    }

    /// Keeps this endpoint open while any rank that has been left out may look for this one on it.
    /// Unless the growth that replaces it `is_confirmed`, the members may too.
    pub fn retire(&self, is_confirmed: bool) {
        let excluded = self.runtime.lock().state.excluded(self.group);
        let mut shared = self.elastic().shared.lock();
        let _unsettled = shared.unsettled.extract_if(.., |_| is_confirmed).collect();
        shared.retired.push(Retired { endpoint: self.progress.clone(), excluded, _unsettled });
        drop(shared);
        if !is_confirmed {
            self.keep_open(self);
        }
        self.elastic().prune();
    }

    /// Keeps `other`'s endpoint open until the next growth that is confirmed.
    pub fn keep_open(&self, other: &Self) {
        let unsettled = &mut self.elastic().shared.lock().unsettled;
        unsettled.push(other.progress.clone());
        unsettled.drain(..unsettled.len().saturating_sub(MOST_RETIRED));
    }
}
