//! Communicators, their subsets and lanes, and their end.

mod backups;
mod collectives;
mod growing;
mod joining;
mod point_to_point;
mod rejoining;
mod shrinking;

use std::sync::Arc;

pub use joining::Joining;
pub use point_to_point::Transfer;

use super::data::Target;
use super::grouping::{Kind, admit};
use crate::base::{Config, Error, Result};
use crate::call::{Position, Request};
use crate::exec::State;
use crate::sched::Member;

/// One rank's handle to a fixed set of ranks, numbered from 0.
///
/// All ranks make the same collective calls in the same order, on each [lane](Self::lane). Clones
/// are the same rank, and may be used from any thread. Dropping the last one waits for its queued
/// calls.
///
/// ```
/// use hccl::{Communicator, Config};
///
/// let ranks = Communicator::for_threads(3, &Config::new())?.into_iter().map(|world| {
///     std::thread::spawn(move || {
///         let mut all = [0_u64; 3];
///         world.all_gather((&[10 * world.rank() as u64], &mut all)).map(|()| all)
///     })
/// });
/// for rank in ranks.collect::<Vec<_>>() {
///     assert_eq!(rank.join().unwrap()?, [0, 10, 20]);
/// }
/// # Ok::<(), hccl::Error>(())
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("Communicator {{ rank: {}, size: {}, lane: {lane} }}", self.rank(), self.size())]
pub struct Communicator {
    pub(crate) member: Arc<Member>,
    lane: u64,
}

impl Communicator {
    fn of(member: Member) -> Self {
        Self { member: Arc::new(member), lane: 0 }
    }

    /// A communicator of some of these ranks, numbered in the order given.
    ///
    /// Only they call this, and it does not wait. It shares this communicator's links, but fails
    /// on its own. What `config` leaves unset is as here, but for the name and the values to
    /// [agree on](Config::agree_on).
    ///
    /// ```
    /// # let world = hccl::Communicator::from_env()?;
    /// let same_parity: Vec<_> = (world.rank() % 2..world.size()).step_by(2).collect();
    /// let half = world.subset(&same_parity, &hccl::Config::new())?;
    /// assert_eq!(half.rank(), world.rank() / 2);
    /// # Ok::<(), hccl::Error>(())
    /// ```
    pub fn subset(&self, ranks: &[usize], config: &Config) -> Result<Self> {
        let Member { runtime, group, position, config: inherited, .. } = &*self.member;
        let make = || {
            self.member.check_maker()?;
            let mut listed = vec![false; position.ranks];
            for &rank in ranks {
                position.check("a member", rank)?;
                if std::mem::replace(&mut listed[rank], true) {
                    return Err(Error::invalid(format!("the members list rank {rank} twice")));
                }
            }
            let rank = ranks.iter().position(|&rank| rank == position.rank);
            let rank = rank.ok_or_else(|| Error::invalid("the members must include the caller"))?;
            let config = config.over(inherited);
            let settings = config.settle()?;
            admit(Kind::Management, false)?;
            let group = runtime.lock().state.open_subset(*group, ranks, rank, settings)?;
            Ok(Self::of(self.member.sibling(group, Position { rank, ranks: ranks.len() }, config)))
        };
        make().map_err(|error: Error| error.met_by(position.rank, "making a subset"))
    }

    /// This rank's number.
    #[inline]
    pub fn rank(&self) -> usize {
        self.member.position.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.member.position.ranks
    }

    /// Each rank's server, numbered from 0 in order of first appearance.
    ///
    /// Ranks of one server use shared memory, and all other pairs the network. So with
    /// `HCCL_LINK=tcp` or `roce`, each rank counts as a server. A forked child gets an empty list.
    pub fn servers(&self) -> Vec<usize> {
        self.member.with_state(|state, group| Ok(state.servers(group))).unwrap_or_default()
    }

    /// This communicator, with its calls on another lane than the default, 0.
    ///
    /// A call meets only the calls on its own lane, and lanes never hold one another up. So a lane
    /// is a message tag, or the name of a collective that ranks reach in different orders. The
    /// library keeps for itself the lanes whose top three bytes are `0x9e3779` or `0xc2b2ae`, and
    /// refuses a call on one.
    ///
    /// ```
    /// # let world = hccl::Communicator::from_env()?;
    /// let me = world.rank();
    /// world.lane(1).send(&[1_u8], me)?;
    /// world.lane(2).send(&[2_u8], me)?;
    /// let mut got = [0_u8];
    /// world.lane(2).recv(&mut got, me)?;
    /// assert_eq!(got, [2]);
    /// # Ok::<(), hccl::Error>(())
    /// ```
    #[must_use]
    pub fn lane(&self, lane: u64) -> Self {
        Self { member: self.member.clone(), lane }
    }

    /// Fails this communicator on every rank, so that its calls end at once with an error.
    pub fn abort(&self) {
        if self.member.check_maker().is_ok() {
            self.member.abort("aborted the communicator");
        }
    }

    /// Ends this rank's use of the communicator, for all clones, without waiting for anything. If
    /// queued calls are unfinished, that is an [`abort`](Self::abort). Its links close with the
    /// last clone.
    pub fn close(&self) -> Result<()> {
        self.check_closable().map(|()| self.member.close())
    }

    /// The error that has failed this communicator, on any rank, if one has.
    pub fn check(&self) -> Result<()> {
        self.member.with_state(State::health)
    }

    pub(crate) fn check_closable(&self) -> Result<()> {
        self.member.check_maker()?;
        admit(Kind::Management, false).map_err(|error| error.met_by(self.rank(), "closing"))
    }

    pub(crate) fn is_same_rank(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.member, &other.member)
    }

    /// Runs `requests` together: now, or in their turn on a stream.
    #[inline(always)]
    fn submit(&self, target: Option<Target<'_>>, requests: &[Request<'_>]) -> Result<()> {
        match target {
            Some(Target::Host(stream)) => stream.enqueue(&self.member, requests),
            #[cfg(feature = "cuda")]
            Some(Target::Gpu(stream)) => super::grouping::submit_on_gpu(self, stream, requests),
            None => self.member.run(requests),
        }
    }

    #[inline(always)]
    fn submit_one(&self, target: Option<Target<'_>>, request: &Request<'_>) -> Result<()> {
        match target {
            Some(_) => self.submit(target, &[*request]),
            None => self.member.run_one(request),
        }
    }
}
