//! Making and ending communicators.

mod collectives;
mod point_to_point;

use std::sync::Arc;
use std::{fmt, thread};

use hcomm::Endpoint;
use hcomm::rendezvous::{Invitation, Launch, MAX_RANKS, Terms};

pub use point_to_point::Transfer;

use crate::call::{Position, Request};
use crate::config::{Config, Settings};
use crate::engine::{GroupId, Runtime};
use crate::error::{Error, ErrorKind, Result};
use crate::{RootInfo, Stream};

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
#[derive(Clone)]
pub struct Communicator {
    member: Arc<Member>,
    lane: u64,
}

struct Member {
    runtime: Arc<Runtime>,
    group: GroupId,
    position: Position,
    settings: Settings,
}

impl Communicator {
    /// Joins the job that `hccl run`, `torchrun`, `mpirun` or `srun` started, and waits for its
    /// other ranks. A process that no launcher started is a job of one rank.
    ///
    /// Each call makes a new communicator, so all ranks must call it equally often.
    pub fn from_env() -> Result<Self> {
        Self::from_env_with_config(&Config::new())
    }

    /// As [`from_env`](Self::from_env), with settings.
    pub fn from_env_with_config(config: &Config) -> Result<Self> {
        let settings = config.over(&Settings::from_env()?);
        let timeout = settings.connect_timeout;
        let launch = Launch::from_env().map_err(|refusal| Error::from_hcomm(refusal.into()))?;
        let (rank, ranks) = launch.as_ref().map_or((0, 1), |launch| (launch.rank, launch.ranks));
        let invitation = match launch {
            Some(launch) => launch.invitation(timeout),
            None => Invitation::host(timeout),
        };
        let joined = invitation.map_err(Error::from_hcomm);
        let joined = joined.and_then(|at| Self::join(&at, Position { rank, ranks }, settings));
        joined.map_err(|error| error.met_by(rank, "joining"))
    }

    /// Joins as number `rank` of `ranks`, and waits for the others, which pass the same `root`.
    pub fn new(root: &RootInfo, rank: usize, ranks: usize) -> Result<Self> {
        Self::with_config(root, rank, ranks, &Config::new())
    }

    /// As [`new`](Self::new), with settings.
    pub fn with_config(
        root: &RootInfo,
        rank: usize,
        ranks: usize,
        config: &Config,
    ) -> Result<Self> {
        Settings::from_env()
            .and_then(|env| Self::join(&root.0, Position { rank, ranks }, config.over(&env)))
            .map_err(|error| error.met_by(rank, "joining"))
    }

    /// Makes all `ranks` of a communicator in this process, in rank order.
    pub fn for_threads(ranks: usize, config: &Config) -> Result<Vec<Self>> {
        check_size(ranks)?;
        let root = &RootInfo::new()?;
        thread::scope(|scope| {
            let start = |rank| {
                let join = move || Self::with_config(root, rank, ranks, config);
                thread::Builder::new().spawn_scoped(scope, join).map_err(Error::no_thread)
            };
            let joining = (0..ranks).map(start).collect::<Result<Vec<_>>>()?;
            let joined = joining.into_iter().map(|thread| thread.join());
            joined
                .map(|rank| rank.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        })
    }

    fn join(invitation: &Invitation, position: Position, settings: Settings) -> Result<Self> {
        let Position { rank, ranks } = position;
        check_size(ranks)?;
        position.check("rank", rank)?;
        let terms =
            Terms { rank, ranks, settings: settings.shared(), timeout: settings.connect_timeout };
        let endpoint = Endpoint::join(invitation, &terms).map_err(Error::from_hcomm)?;
        let runtime = Arc::new(Runtime::start(endpoint, rank, ranks)?);
        let group = runtime.engine.open_world(rank, ranks, settings)?;
        Ok(Self { member: Arc::new(Member { runtime, group, position, settings }), lane: 0 })
    }

    /// A communicator of some of these ranks, numbered in the order given.
    ///
    /// Only they call this, and it does not wait. It shares this communicator's links, but fails
    /// on its own. What `config` leaves unset is as here.
    ///
    /// ```
    /// # let world = hccl::Communicator::from_env()?;
    /// let same_parity: Vec<_> = (world.rank() % 2..world.size()).step_by(2).collect();
    /// let half = world.subset(&same_parity, &hccl::Config::new())?;
    /// assert_eq!(half.rank(), world.rank() / 2);
    /// # Ok::<(), hccl::Error>(())
    /// ```
    pub fn subset(&self, ranks: &[usize], config: &Config) -> Result<Self> {
        let Member { runtime, group, position, settings } = &*self.member;
        let make = || {
            let mut listed = vec![false; position.ranks];
            for &rank in ranks {
                position.check("a member", rank)?;
                if std::mem::replace(&mut listed[rank], true) {
                    return Err(Error::invalid(format!("the members list rank {rank} twice")));
                }
            }
            let rank = ranks.iter().position(|&rank| rank == position.rank);
            let rank = rank.ok_or_else(|| Error::invalid("the members must include the caller"))?;
            let settings = config.over(settings);
            let group = runtime.engine.open_subset(*group, ranks, rank, settings)?;
            let position = Position { rank, ranks: ranks.len() };
            let member = Member { runtime: runtime.clone(), group, position, settings };
            Ok(Self { member: Arc::new(member), lane: 0 })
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

    /// This communicator, with its calls on another lane than the default, 0.
    ///
    /// A call meets only the calls on its own lane, and lanes never hold one another up. So a lane
    /// is a message tag, or the name of a collective that ranks reach in different orders.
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
        self.member.runtime.engine.abort(self.member.group, "aborted the communicator");
    }

    /// The error that has failed this communicator, on any rank, if one has.
    pub fn check(&self) -> Result<()> {
        self.member.runtime.engine.health(self.member.group)
    }

    /// Runs `requests` together: now, or in their turn on `stream`.
    #[inline(always)]
    fn submit(&self, stream: Option<&Stream>, requests: &[Request<'_>]) -> Result<()> {
        let Member { runtime, group, .. } = &*self.member;
        match stream {
            Some(stream) => stream.queue.push(&runtime.engine, *group, requests),
            None => runtime.engine.run(*group, requests),
        }
    }
}

fn check_size(ranks: usize) -> Result<()> {
    match ranks {
        0 => Err(Error::invalid("the number of ranks is 0; it must be at least 1")),
        1..=MAX_RANKS => Ok(()),
        _ => Err(Error::new(
            ErrorKind::Unsupported,
            format!("the number of ranks is {ranks}; one server holds at most {MAX_RANKS}"),
        )),
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if thread::panicking() {
            self.runtime.engine.abort(self.group, "panicked");
        }
        self.runtime.engine.close(self.group);
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Communicator");
        fields.field("rank", &self.rank()).field("size", &self.size()).field("lane", &self.lane);
        fields.finish()
    }
}
