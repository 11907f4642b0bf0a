//! Admitting newcomers.
//!
//! Members and newcomers make a new endpoint, and the members must all take it or all leave it:
//!
//! 1. The keeper starts a root, and sends it to the members and to those on its list.
//! 2. All join there and make a barrier, each within a short limit.
//! 3. The members vote on the old communicator, which no newcomer can hold up.
//! 4. All make a second barrier, which confirms that every member has seen the vote pass.
//!
//! If a member is lost during the vote, the others may still end on different communicators. Each
//! then keeps both endpoints open, so that it does not seem to have exited, and a shrink of either
//! needs a quorum of the old members. So only one can go on.

use std::thread;
use std::time::{Duration, Instant};

use hcomm::bootstrap::{Handle, JobAddress, MAX_RANKS, RankInfo, Refusal, Ticket};
use hcomm::kernel::Reduction;
use hcomm::log::{self, Level};
use serde::{Deserialize, Serialize};

use super::Communicator;
use super::joining::{JoinRequest, terms_of};
use crate::api::grouping::{Kind, admit};
use crate::api::{RootInfo, Stream};
use crate::base::{Config, Error, ErrorKind, Result, Settings};
use crate::call::Position;

/// How long the bootstrap or a barrier waits for a newcomer, and how much longer for each rank.
const TIMEOUT: Duration = Duration::from_secs(5);
const TIMEOUT_PER_RANK: Duration = Duration::from_millis(1);

/// How much longer a bootstrap waits, for its root to say who is missing.
const GRACE: Duration = Duration::from_secs(1);

/// How long a member whose vote has failed waits to hear that another's has passed.
const DOUBT: Duration = Duration::from_secs(1);

/// What the keeper tells the members.
#[derive(Serialize, Deserialize)]
struct Plan {
    /// Masked, since links may be in clear.
    root_info: Vec<u8>,
    /// Their ranks, in ascending order.
    newcomers: Vec<usize>,
    timeout: Duration,
}

/// The longest that the vote can come after another rank's first barrier.
pub(super) fn longest_wait(timeout: Duration) -> Duration {
    // A call that has run out of time asks its peers for 2 s more.
    timeout.saturating_add(GRACE + Duration::from_secs(2)).saturating_mul(2)
}

impl Communicator {
    /// How many processes wait to be admitted by [`grow`](Self::grow). It does not block.
    ///
    /// Members hear of one at slightly different times. So they must agree before they act on this,
    /// such as by adding it to a sum that they make anyway.
    pub fn waiting(&self) -> usize {
        self.member.check_maker().map_or(0, |()| self.member.waiting())
    }

    /// Admits all who wait, and returns the communicator of the members and those
    /// [`newcomers`](Self::newcomers). It is a collective that blocks. Go on with its result, and
    /// drop this communicator.
    ///
    /// Ranks are in the order of their first numbers. So once every lost rank has been replaced, all
    /// have those numbers again. A replacement waits until a [`shrink`](Self::shrink) has left out
    /// the rank with its number.
    ///
    /// All get `None` if nobody waits, which costs one small AllReduce. They also get `None` if a
    /// newcomer dies or freezes, usually within 5 s, and this communicator stays usable. An error
    /// means that it has failed, as in any collective.
    ///
    /// ```
    /// let mut world = hccl::Communicator::join(&hccl::Config::new())?;
    /// let mut state = [0.0_f32; 4];
    /// if let Some(grown) = world.grow()? {
    ///     world = grown;
    ///     let old = (0..world.size()).find(|rank| !world.newcomers().contains(rank));
    ///     world.broadcast(&mut state, old.unwrap())?;
    /// }
    /// # Ok::<(), hccl::Error>(())
    /// ```
    pub fn grow(&self) -> Result<Option<Self>> {
        self.check_blocking("growing")?;
        let elastic = self.member.elastic();
        elastic.prune();
        let is_keeper = elastic.keeper == self.rank();
        let mut count = [elastic.with_list(|list| list.count() as u32).unwrap_or(0)];
        self.all_reduce(&mut count, Reduction::Max)?;
        if count == [0] {
            return Ok(None);
        }
        let settings = self.member.with_state(|state, group| Ok(state.settings(group)))?;
        let plan = is_keeper.then(|| self.plan(&settings).unwrap_or_else(|it| self.report(it)));
        let Some(plan) = self.share(plan.flatten())? else { return Ok(None) };
        let vote_timeout = settings.timeout.length.saturating_add(longest_wait(plan.timeout));
        let grown = self.meet(&plan, settings).map(Some).unwrap_or_else(|it| self.report(it));

        // The barrier takes up the differences in how long that took.
        let mut all_met = [u8::from(grown.is_some())];
        let vote = self.barrier_within(vote_timeout);
        let vote = vote.and_then(|()| self.all_reduce(&mut all_met, Reduction::Min));
        let (grown, ranks) = match (vote, grown) {
            (Ok(()), Some(grown)) if all_met == [1] => grown,
            (Err(_), Some(grown)) if grown.0.hears_commit(plan.timeout) => grown,
            (Err(error), Some((grown, _))) => {
                grown.member.abort("has lost a member while admitting newcomers");
                self.member.keep_open(&grown.member);
                return Err(error);
            }
            (vote, _) => return vote.map(|()| None),
        };
        grown.member.runtime.lock().state.announce_commit();
        let is_confirmed = grown.barrier_within(plan.timeout).is_ok();
        if !is_confirmed {
            let elders = (0..ranks.len()).filter(|&rank| !ranks[rank].is_new).collect();
            grown.member.runtime.lock().state.require_quorum_of(grown.member.group, elders);
        }
        self.member.retire(is_confirmed);
        grown.member.succeed(elastic.successor(ranks));
        Ok(Some(grown))
    }

    /// The ranks that were admitted by the [`grow`](Self::grow) that made this communicator, in
    /// ascending order. Any other communicator has none.
    pub fn newcomers(&self) -> Vec<usize> {
        let ranks = self.member.check_maker().map_or(&[][..], |()| &self.member.elastic().ranks);
        (0..ranks.len()).filter(|&rank| ranks[rank].is_new).collect()
    }

    /// A root info with which any number of processes can [ask to be admitted](Self::join_invited).
    /// It is a collective that blocks, and all members get the same.
    ///
    /// It also serves the communicators that this one shrinks or grows into, for as long as the same
    /// member keeps the list of those who wait. Make a new one after a shrink, and after a growth
    /// that a launcher's rank has joined.
    pub fn invite(&self) -> Result<RootInfo> {
        self.check_blocking("inviting")?;
        if !self.member.config.operators.is_empty() {
            let message = "its operators are for this number of ranks; invite to one without";
            return Err(Error::new(ErrorKind::Unsupported, message).met_by(self.rank(), "inviting"));
        }
        let elastic = self.member.elastic();
        let mut bytes = [0; RootInfo::LEN];
        if elastic.keeper == self.rank() {
            match self.member.invite() {
                Ok(()) => {
                    let list = elastic.with_list(|it| it.handle().clone());
                    bytes = list.map_or(bytes, |it| self.mask(&it));
                }
                Err(it) => self.member.runtime.lock().state.fail_locally(self.member.group, &it),
            }
        }
        self.broadcast(&mut bytes, elastic.keeper)?;
        RootInfo::from_bytes(&self.unmask(&bytes)?)
    }

    /// A root info that only the members can use.
    fn mask(&self, handle: &Handle) -> [u8; RootInfo::LEN] {
        self.member.runtime.lock().state.mask(handle).to_bytes()
    }

    fn unmask(&self, bytes: &[u8]) -> Result<[u8; RootInfo::LEN]> {
        Ok(self.mask(&RootInfo::from_bytes(bytes)?.0))
    }

    fn check_blocking(&self, activity: &str) -> Result<()> {
        let checked = self.member.check_maker().and_then(|()| admit(Kind::Management, true));
        checked.map_err(|error| error.met_by(self.rank(), activity))
    }

    /// Starts the root, and sends the newcomers there. They may all have left meanwhile.
    fn plan(&self, settings: &Settings) -> Result<Option<Plan>> {
        let elastic = self.member.elastic();
        let timeout = TIMEOUT + TIMEOUT_PER_RANK * self.size() as u32;
        let timeout = timeout.min(settings.connect_timeout.length);
        let is_public = elastic.is_public() || self.servers().contains(&1);
        let network = (is_public && !settings.only_shm).then_some(&settings.network);
        let root =
            Handle::start_root(timeout, network, &settings.token).map_err(Error::from_hcomm)?;
        let newcomers = elastic.with_list(|list| list.call(&elastic.ranks, &root, timeout));
        let plan = |newcomers| Plan { root_info: self.mask(&root).into(), newcomers, timeout };
        Ok(newcomers.filter(|it| !it.is_empty()).map(plan))
    }

    /// Gives every member the keeper's `plan`.
    fn share(&self, plan: Option<Plan>) -> Result<Option<Plan>> {
        let keeper = self.member.elastic().keeper;
        let mut bytes = postcard::to_stdvec(&plan).unwrap_or_default();
        let mut len = [bytes.len() as u32];
        self.broadcast(&mut len, keeper)?;
        bytes.resize((len[0] as usize).min(4 * MAX_RANKS), 0);
        self.broadcast(&mut bytes, keeper)?;
        Ok(postcard::from_bytes(&bytes).unwrap_or_default())
    }

    fn meet(&self, plan: &Plan, settings: Settings) -> Result<(Self, Vec<RankInfo>)> {
        let (elastic, Plan { root_info, newcomers, timeout }) = (self.member.elastic(), plan);
        let rank = newcomers.iter().fold(self.rank(), |rank, &new| rank + usize::from(new <= rank));
        let ranks = self.size() + newcomers.len();
        let root_info = self.unmask(root_info)?.into();
        let ticket = Ticket { root_info, rank, ranks, timeout: *timeout };
        let own = elastic.ranks[self.rank()];
        let own = RankInfo { is_new: false, seniority: own.seniority.saturating_add(1), ..own };
        Self::use_ticket(&ticket, own, elastic.address.as_deref(), (&self.member.config, settings))
    }

    /// Joins the bootstrap of a growth, and makes the first barrier.
    pub(super) fn use_ticket(
        ticket: &Ticket,
        own: RankInfo,
        address: Option<&JobAddress>,
        (config, settings): (&Config, Settings),
    ) -> Result<(Self, Vec<RankInfo>)> {
        let position = Position { rank: ticket.rank, ranks: ticket.ranks.min(MAX_RANKS) };
        position.check("the rank given to a newcomer", ticket.rank)?;
        let handle = RootInfo::from_bytes(&ticket.root_info)?.0.with_token(&settings.token);
        let mut terms = terms_of(position, &settings);
        (terms.timeout, terms.grace, terms.elastic) = (ticket.timeout, GRACE, Some(own));
        terms.limit = Some(ticket.timeout.saturating_add(GRACE));
        address.inspect(|address| address.describe(&mut terms));
        let request = JoinRequest { handle, terms, config: config.clone(), settings: Ok(settings) };
        let endpoint = request.connect()?.map_err(|error| match *error {
            hcomm::Error::Bootstrap(Refusal::Stale) => {
                Error::new(ErrorKind::PeerLost, "the members have given up admitting newcomers")
            }
            _ => Error::from_hcomm(error),
        })?;
        let ranks = endpoint.elastic().to_vec();
        let grown = Self::of(request.open(Ok(endpoint))?);
        let seniority = ranks.iter().map(|it| it.seniority).collect();
        grown.member.runtime.lock().state.set_seniority(grown.member.group, seniority);
        grown.barrier_within(ticket.timeout)?;
        Ok((grown, ranks))
    }

    pub(super) fn barrier_within(&self, timeout: Duration) -> Result<()> {
        let stream = Stream::new();
        stream.state.queue.set_timeout(Some(timeout));
        self.barrier_on(&stream).and_then(|()| stream.synchronize())
    }

    fn hears_commit(&self, timeout: Duration) -> bool {
        // Members that are not in doubt may be shrinking already, with a short connect timeout.
        let end = Instant::now() + DOUBT.min(timeout / 4);
        while !self.member.runtime.lock().state.has_heard_commit() {
            if Instant::now() >= end {
                return false;
            }
            thread::sleep(Duration::from_millis(1));
        }
        true
    }

    /// Says why nobody is admitted, which no caller is told.
    fn report<T>(&self, error: Error) -> Option<T> {
        let level = match self.member.elastic().keeper == self.rank() {
            true => Level::Error,
            false => Level::Warning,
        };
        if log::enabled(level) {
            let error = error.with_note("the members go on without the newcomers");
            log::write(level, error.met_by(self.rank(), "growing"));
        }
        None
    }
}

#[test]
fn plans_are_as_recorded() {
    test_golden::postcard::<Option<Plan>>("growth-plan");
}
