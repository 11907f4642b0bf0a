//! Joining a job that may be running already.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use hcomm::bootstrap::{
    self, Handle, JobAddress, Launch, MAX_RANKS, RankInfo, Refusal, Terms, Ticket,
};

use super::Communicator;
use super::growing::longest_wait;
use super::joining::{JoinRequest, Manner, terms_of};
use crate::api::RootInfo;
use crate::api::grouping::{Kind, admit};
use crate::base::{Config, Error, ErrorKind, Result, Settings, trace};
use crate::call::Position;
use crate::sched::Elastic;

/// Each growth that fails costs the members a wait, and this process may be the cause.
const MOST_FAILURES: u32 = 5;

/// Before looking for the job again.
const PAUSE: Duration = Duration::from_millis(2);

impl Communicator {
    /// As [`from_env_with_config`](Self::from_env_with_config), for a job whose ranks may be started
    /// again, or later. All its ranks call this, and a launcher's job has one such communicator.
    ///
    /// If the job is running already, it waits until the members [`grow`](Self::grow), and returns
    /// the communicator in which it is one of the [`newcomers`](Self::newcomers). The connect timeout
    /// limits the search for the members, but not that wait.
    pub fn join(config: &Config) -> Result<Self> {
        let launch = Launch::from_env().map_err(|refusal| Error::from_hcomm(refusal.into()))?;
        let Some(launch) = launch else { return Self::from_env_with_config(config) };
        let number = u32::try_from(launch.rank).ok();
        let own = RankInfo { number, has_address: true, ..RankInfo::default() };
        let mut newcomer = Newcomer::new(config, own);
        loop {
            let position = Position { rank: launch.rank, ranks: launch.ranks };
            let find_root = |terms: &mut Terms, token: &str| {
                let address = match &mut newcomer.address {
                    Some(address) => address,
                    none => none.insert(Arc::new(launch.elastic_address(token)?)),
                };
                newcomer.own.is_at_root = address.is_here;
                terms.elastic = Some(newcomer.own);
                address.handle(terms)
            };
            let request = JoinRequest::new(position, config, Manner::Blocking, find_root)?;
            let outcome =
                newcomer.try_job(&request).map_err(|it| it.met_by(launch.rank, "joining"));
            match outcome? {
                Some(world) => return Ok(world),
                None => thread::sleep(PAUSE),
            }
        }
    }

    /// Waits until the members that made an [`invitation`](Self::invite) [`grow`](Self::grow), and
    /// returns the communicator in which this process is one of the [`newcomers`](Self::newcomers).
    ///
    /// With a `number`, it takes the place in the order of the rank that first had that, once that
    /// rank has been left out. Without one it comes last.
    pub fn join_invited(
        invitation: &RootInfo,
        number: Option<usize>,
        config: &Config,
    ) -> Result<Self> {
        if let Some(number @ MAX_RANKS..) = number {
            return Err(Error::invalid(format!(
                "the rank is {number}; it must be below {MAX_RANKS}"
            )));
        }
        admit(Kind::Management, true)?;
        let settings = config.settle()?;
        trace::start_if_asked()?;
        let own = RankInfo { number: number.map(|it| it as u32), ..RankInfo::default() };
        let mut newcomer = Newcomer::new(config, own);
        loop {
            let ticket = newcomer.apply(&invitation.0, &settings).map_err(Error::from_hcomm)?;
            match newcomer.try_ticket(ticket, &settings)? {
                Some(world) => return Ok(world),
                None => thread::sleep(PAUSE),
            }
        }
    }
}

/// Its methods give `None` if it is to start over.
struct Newcomer<'a> {
    config: &'a Config,
    own: RankInfo,
    address: Option<Arc<JobAddress>>,
    failures: u32,
    /// When it began, or was last on a waiting list.
    last_seen: Instant,
}

impl<'a> Newcomer<'a> {
    fn new(config: &'a Config, own: RankInfo) -> Self {
        Self { config, own, address: None, failures: 0, last_seen: Instant::now() }
    }

    /// Takes part in the job's first bootstrap, unless that is over.
    fn try_job(&mut self, request: &JoinRequest) -> Result<Option<Communicator>> {
        let (endpoint, settings) = (request.connect()?, request.settings.clone()?);
        let error = match endpoint {
            Ok(endpoint) => {
                let ranks = endpoint.elastic().to_vec();
                let member = request.open(Ok(endpoint))?;
                member.succeed(Elastic::new(ranks, self.address.clone()));
                return Ok(Some(Communicator::of(member)));
            }
            Err(error) => match &*error {
                hcomm::Error::Bootstrap(Refusal::Running { list }) => {
                    let list =
                        request.handle.unmask(list).map_err(|it| Error::from_hcomm(it.into()))?;
                    match self.apply(&list, &settings) {
                        Ok(ticket) => return self.try_ticket(ticket, &settings),
                        Err(error) => error,
                    }
                }
                _ => error,
            },
        };
        // A rank that has gone may be started again, and a list that has gone has a successor.
        let has_gone = matches!(*error, hcomm::Error::Bootstrap(Refusal::Left(_) | Refusal::Stale));
        match has_gone && self.last_seen.elapsed() < settings.connect_timeout.length {
            true => Ok(None),
            false => request.open(Err(error)).map(|_| None),
        }
    }

    fn apply(&mut self, list: &Handle, settings: &Settings) -> hcomm::Result<Option<Ticket>> {
        let terms = terms_of(Position { rank: 0, ranks: 1 }, settings);
        let terms = Terms { elastic: Some(self.own), ..terms };
        let ticket = bootstrap::apply(&list.with_token(&settings.token), &terms)?;
        self.last_seen = Instant::now();
        Ok(ticket)
    }

    fn try_ticket(
        &mut self,
        ticket: Option<Ticket>,
        settings: &Settings,
    ) -> Result<Option<Communicator>> {
        let Some(ticket) = ticket else { return Ok(None) };
        let (own, address) = (RankInfo { is_new: true, ..self.own }, self.address.as_deref());
        let met = Communicator::use_ticket(&ticket, own, address, (self.config, settings.clone()));
        let confirmed = met.and_then(|(world, ranks)| {
            world.barrier_within(longest_wait(ticket.timeout))?;
            world.member.succeed(Elastic::new(ranks, self.address.clone()));
            Ok(world)
        });
        (self.failures, self.last_seen) = (self.failures + 1, Instant::now());
        match confirmed {
            Err(error) if self.failures < MOST_FAILURES && may_pass(error.kind()) => Ok(None),
            outcome => outcome.map(Some),
        }
    }
}

/// Whether another rank may be the cause.
fn may_pass(kind: ErrorKind) -> bool {
    use ErrorKind::{Aborted, PeerLost, RetryFailed, Timeout};
    matches!(kind, PeerLost | Timeout | Aborted | RetryFailed)
}
