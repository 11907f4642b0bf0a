//! Joining the other ranks.

use std::thread::JoinHandle;

use hcomm::Endpoint;
use hcomm::bootstrap::{self, Handle, KeyUse, Launch, MAX_RANKS, Refusal, Terms};

use super::Communicator;
use crate::api::grouping::{Kind, admit};
use crate::api::rank_table::RankTable;
use crate::api::root_info::RootInfo;
use crate::base::{Config, Error, ErrorKind, Maker, Result, Settings, check_maker, spawn, trace};
use crate::call::Position;
use crate::sched::Member;

impl Communicator {
    /// Joins the job that `hccl run`, `torchrun`, `mpirun` or `srun` started, or that
    /// `RANK_TABLE_FILE` and `RANK_ID` describe, and waits for its other ranks. The innermost
    /// launcher wins. A process whose variables show no job is a job of one rank.
    ///
    /// Each call makes a new communicator, so all ranks must call it equally often.
    pub fn from_env() -> Result<Self> {
        Self::from_env_with_config(&Config::new())
    }

    /// As [`from_env`](Self::from_env), with settings.
    pub fn from_env_with_config(config: &Config) -> Result<Self> {
        let launch = Launch::from_env().map_err(|refusal| Error::from_hcomm(refusal.into()))?;
        let (rank, ranks) = launch.as_ref().map_or((0, 1), |launch| (launch.rank, launch.ranks));
        let find_root = |terms: &mut Terms, token: &str| match launch {
            Some(launch) => launch.handle(terms, token),
            None => Handle::start_root(terms.timeout, None, ""),
        };
        JoinRequest::new(Position { rank, ranks }, config, Manner::Blocking, find_root)?.join()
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
        JoinRequest::at_root(root, Position { rank, ranks }, config, Manner::Blocking)?.join()
    }

    /// Joins as number `rank` of `table`, and waits for the others, which pass an equal table.
    ///
    /// Each call makes a new communicator, so all ranks must call it equally often.
    pub fn from_rank_table(table: &RankTable, rank: usize, config: &Config) -> Result<Self> {
        JoinRequest::in_table(table, rank, config, Manner::Blocking)?.join()
    }

    /// Makes all `ranks` of a communicator in this process, in rank order.
    pub fn for_threads(ranks: usize, config: &Config) -> Result<Vec<Self>> {
        check_size(ranks)?;
        let Settings { connect_timeout, token, .. } = config.settle()?;
        let handle = Handle::start_root(connect_timeout.length, None, &token);
        let root = RootInfo(handle.map_err(Error::from_hcomm)?);
        let joining = (0..ranks).map(|rank| Joining::start(&root, rank, ranks, config));
        joining.collect::<Result<Vec<_>>>()?.into_iter().map(Joining::wait).collect()
    }
}

/// A rank that is joining in the background, so that one thread can start several.
///
/// ```
/// use hccl::{Config, Joining, RootInfo};
///
/// let root = RootInfo::new()?;
/// let first = Joining::start(&root, 0, 2, &Config::new())?;
/// let second = Joining::start(&root, 1, 2, &Config::new())?;
/// assert_eq!((first.wait()?.rank(), second.wait()?.rank()), (0, 1));
/// # Ok::<(), hccl::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Joining(JoinHandle<Result<Communicator>>, Maker);

impl Joining {
    /// Starts [`Communicator::with_config`].
    pub fn start(root: &RootInfo, rank: usize, ranks: usize, config: &Config) -> Result<Self> {
        JoinRequest::at_root(root, Position { rank, ranks }, config, Manner::Background)?.start()
    }

    /// Starts [`Communicator::from_rank_table`].
    pub fn from_rank_table(table: &RankTable, rank: usize, config: &Config) -> Result<Self> {
        JoinRequest::in_table(table, rank, config, Manner::Background)?.start()
    }

    /// Waits for the other ranks. A bad setting shows here, once they have been told of it.
    pub fn wait(self) -> Result<Communicator> {
        if let Err(error) = check_maker(self.1, "joining rank") {
            std::mem::forget(self);
            return Err(error);
        }
        self.0.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

#[derive(PartialEq)]
pub(super) enum Manner {
    Blocking,
    Background,
}

/// A rank whose own arguments are sound.
pub(super) struct JoinRequest {
    pub handle: Handle,
    pub terms: Terms,
    pub config: Config,
    /// Or why it cannot start, which the others are to be told.
    pub settings: Result<Settings>,
}

impl JoinRequest {
    pub fn new(
        position: Position,
        config: &Config,
        manner: Manner,
        find_root: impl FnOnce(&mut Terms, &str) -> hcomm::Result<Handle>,
    ) -> Result<Self> {
        let Position { rank, ranks } = position;
        let prepare = || {
            check_size(ranks)?;
            position.check("rank", rank)?;
            admit(Kind::Management, manner == Manner::Blocking)?;
            let outcome = config.settle().and_then(|it| trace::start_if_asked().map(|()| it));
            let first_error = |error| outcome.clone().err().unwrap_or(error);
            let settings =
                outcome.clone().or_else(|_| config.settle_leniently()).map_err(first_error)?;
            let mut terms = terms_of(position, &settings);
            let handle = find_root(&mut terms, &settings.token)
                .map_err(Error::from_hcomm)
                .map_err(first_error)?;
            Ok(Self { handle, terms, config: config.clone(), settings: outcome })
        };
        prepare().map_err(|error: Error| error.met_by(rank, "joining"))
    }

    fn at_root(
        root: &RootInfo,
        position: Position,
        config: &Config,
        manner: Manner,
    ) -> Result<Self> {
        Self::new(position, config, manner, |_, token| Ok(root.0.with_token(token)))
    }

    fn in_table(table: &RankTable, rank: usize, config: &Config, manner: Manner) -> Result<Self> {
        let find_root =
            |terms: &mut Terms, token: &str| Launch::in_table(&table.0, rank).handle(terms, token);
        Self::new(Position { rank, ranks: table.ranks() }, config, manner, find_root)
    }

    fn join(self) -> Result<Communicator> {
        let rank = self.terms.rank;
        let join = || self.open(self.connect()?).map(Communicator::of);
        join().map_err(|error| error.met_by(rank, "joining"))
    }

    /// Runs the bootstrap. The outer error is this rank's own, of which the others have been told.
    pub fn connect(&self) -> Result<hcomm::Result<Endpoint>> {
        let withdraw = |reason: String| bootstrap::withdraw(&self.handle, &self.terms, &reason);
        self.settings.as_ref().inspect_err(|it| withdraw(it.to_string())).map_err(Error::clone)?;
        Ok(Endpoint::join(&self.handle, &self.terms).inspect_err(|error| {
            if !matches!(**error, hcomm::Error::Bootstrap(_)) {
                withdraw(error.to_string());
            }
        }))
    }

    /// The first communicator of the endpoint that [`connect`](Self::connect) gave.
    pub fn open(&self, endpoint: hcomm::Result<Endpoint>) -> Result<Member> {
        let (Terms { rank, ranks, .. }, settings) = (&self.terms, self.settings.clone()?);
        let endpoint = endpoint.map_err(|error| {
            let refusal = if let hcomm::Error::Bootstrap(it) = &*error { Some(it) } else { None };
            let is_missing = matches!(refusal, Some(Refusal::Missing { .. }));
            let absent = match refusal {
                Some(Refusal::Missing { ranks, .. }) => ranks.clone(),
                Some(Refusal::NoRoot { .. }) => vec![0],
                Some(Refusal::Unreachable { ranks, .. }) => vec![ranks.1],
                _ => Vec::new(),
            };
            let (mut error, limit) = (Error::from_hcomm(error), settings.connect_timeout.name);
            if let Some(note) = self.terms.whereabouts.as_ref().and_then(|it| it.note(&absent)) {
                error = error.with_note(note);
            }
            match (is_missing, &self.terms.key) {
                (false, _) => error,
                (true, KeyUse::Missing(why)) => {
                    error.with_note(format_args!("other servers are not admitted, since {why}"))
                }
                (true, _) => error.with_note(format_args!("to wait longer, raise {limit}")),
            }
        })?;
        Member::start(
            endpoint,
            Position { rank: *rank, ranks: *ranks },
            self.config.clone(),
            settings,
        )
    }

    fn start(self) -> Result<Joining> {
        spawn("hccl-join", || self.join()).map(|thread| Joining(thread, Maker::default()))
    }
}

pub(super) fn terms_of(Position { rank, ranks }: Position, settings: &Settings) -> Terms {
    Terms {
        rank,
        ranks,
        settings: settings.agreed.clone(),
        timeout: settings.connect_timeout.length,
        grace: settings.grace,
        only_tcp: settings.only_tcp,
        only_shm: settings.only_shm,
        pod: settings.super_pod.clone(),
        has_rdma: ranks > 1 && settings.rdma.is_usable(),
        network: settings.network.clone(),
        rdma: settings.rdma.clone(),
        healing: settings.healing,
        ..Terms::default()
    }
}

fn check_size(ranks: usize) -> Result<()> {
    match ranks {
        0 => Err(Error::invalid("the number of ranks is 0; it must be at least 1")),
        1..=MAX_RANKS => Ok(()),
        _ => Err(Error::new(
            ErrorKind::Unsupported,
            format!("the number of ranks is {ranks}; a job holds at most {MAX_RANKS}"),
        )),
    }
}
