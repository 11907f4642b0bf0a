//! What an engine knows about one communicator.

use std::fmt;
use std::hash::BuildHasher;
use std::sync::{Arc, Weak};

use hccl_plan::{Buffer, Plan, Round, Schedule, select};
use hcomm::{Context, Envelope, Fingerprint, Key};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use sha2::{Digest, Sha256};

use super::lower::{Program, lower};
use super::{Queue, Ticket};
use crate::call::{Op, Pattern, Position, Request, Signature};
use crate::config::Settings;
use crate::error::{Error, ErrorKind};

/// Set in the sequence numbers of sends and receives, which are counted apart from collectives.
const PAIRWISE: u32 = 1 << 31;

/// How many calls a rank remembers, to compare with those that peers ask about.
const HISTORY: usize = 64;

/// A series of calls that both sides number alike.
#[derive(Clone, Copy, Default)]
struct Series {
    calls: u32,
    /// A hash of all its fingerprints, so that a mismatch that slipped by shows in the next call.
    digest: u32,
}

pub(super) struct Group {
    pub id: u64,
    pub position: Position,
    /// Each rank's endpoint.
    pub members: Vec<usize>,
    pub settings: Settings,
    /// The right to send, until the first failure takes its place.
    pub health: Result<Context, Error>,
    pub programs: Vec<Program>,
    /// Endpoints that have closed this communicator, but live on for others.
    pub closed_by: FxHashSet<usize>,
    /// The streams that have had its calls, and the last ticket of each.
    pub streams: Vec<(Weak<Queue>, Ticket)>,
    /// How many communicators have been made from each list of ranks.
    children: FxHashMap<Vec<usize>, u64>,
    program_of: FxHashMap<(Pattern, Option<Plan>, bool), usize>,
    /// By lane, and for sends and receives by direction and peer.
    series: FxHashMap<(u64, Option<Pattern>), Series>,
    settings_digest: u64,
    history: Box<[Option<Envelope>; HISTORY]>,
    started: usize,
}

impl Group {
    pub fn new(
        id: u64,
        context: Context,
        rank: usize,
        members: Vec<usize>,
        settings: Settings,
    ) -> Self {
        Self {
            id,
            position: Position { rank, ranks: members.len() },
            members,
            settings,
            health: Ok(context),
            programs: Vec::new(),
            closed_by: FxHashSet::default(),
            streams: Vec::new(),
            children: FxHashMap::default(),
            program_of: FxHashMap::default(),
            series: FxHashMap::default(),
            settings_digest: FxBuildHasher.hash_one(settings.shared()),
            history: Box::new([None; HISTORY]),
            started: 0,
        }
    }

    /// The context and the endpoints of a new communicator of these ranks. Its members arrive at
    /// the same context without talking, since each counts the uses of the same list.
    pub fn child(&mut self, ranks: &[usize]) -> (u64, Vec<usize>) {
        let uses = self.children.entry(ranks.to_vec()).or_default();
        *uses += 1;
        let hash = Sha256::digest(format!("{} {uses} {ranks:?}", self.id));
        let members = ranks.iter().map(|&rank| self.members[rank]).collect();
        (u64::from_le_bytes(std::array::from_fn(|index| hash[index])), members)
    }

    /// The index of the request's program, which is made on first use.
    #[inline]
    pub fn program_for(&mut self, request: &Request<'_>) -> usize {
        let (ranks, policy) = (self.position.ranks, self.settings.policy);
        let plan = match request.pattern {
            Pattern::Collective(kind) => Some(select(kind, ranks, request.shared_bytes, policy)),
            _ => None,
        };
        let key = (request.pattern, plan, request.in_place);
        match self.program_of.get(&key) {
            Some(&index) => index,
            None => self.add_program(key),
        }
    }

    #[cold]
    fn add_program(&mut self, key: (Pattern, Option<Plan>, bool)) -> usize {
        let (pattern, plan, in_place) = key;
        let Position { rank, ranks } = self.position;
        let single = |round| Schedule { blocks: 1, rounds: vec![round] };
        let schedule = match (pattern, plan) {
            (Pattern::Collective(kind), Some(plan)) => plan.schedule(kind, ranks, rank),
            (Pattern::Collective(_), None) => unreachable!("every collective gets a plan"),
            (Pattern::Send { to }, _) => single(Round::new().send(to, Buffer::Input.block(0))),
            (Pattern::Recv { from }, _) => single(Round::new().recv(from, Buffer::Output.block(0))),
        };
        self.programs.push(lower(&schedule, &self.members, in_place));
        self.program_of.insert(key, self.programs.len() - 1);
        self.programs.len() - 1
    }

    /// Gives the request its place in its series. It must run from here on, or the group fail.
    #[inline]
    pub fn number(&mut self, request: &Request<'_>) -> Envelope {
        let pair = Some(request.pattern).filter(|p| !matches!(p, Pattern::Collective(_)));
        let series = self.series.entry((request.lane, pair)).or_default();
        let sequence = series.calls & !PAIRWISE | if pair.is_some() { PAIRWISE } else { 0 };
        let hash =
            FxBuildHasher.hash_one((self.settings_digest, request.shared_counts, series.digest));
        let fingerprint = request.signature.fingerprint(hash as u32);
        *series = Series {
            calls: series.calls.wrapping_add(1),
            digest: FxBuildHasher.hash_one((fingerprint[0], fingerprint[1])) as u32,
        };
        let key = Key { context: self.id, lane: request.lane, sequence, step: 0 };
        Envelope { key, fingerprint }
    }

    #[inline]
    pub fn note_stream(&mut self, queue: &Arc<Queue>, ticket: Ticket) {
        match self.streams.iter_mut().find(|(known, _)| known.as_ptr() == Arc::as_ptr(queue)) {
            Some((_, last)) => *last = ticket,
            None => {
                self.streams.retain(|(known, _)| known.strong_count() > 0);
                self.streams.push((Arc::downgrade(queue), ticket));
            }
        }
    }

    #[inline]
    pub fn note_start(&mut self, call: &Envelope) {
        self.history[self.started % HISTORY] = Some(*call);
        self.started += 1;
    }

    pub fn last_call(&self) -> Option<&Envelope> {
        self.history[self.started.checked_sub(1)? % HISTORY].as_ref()
    }

    /// The error, if this rank's collective with the same number as `theirs` is a different one.
    pub fn compare_with_history(&self, peer: usize, theirs: &Envelope) -> Option<Error> {
        let ours = self.history.iter().flatten().find(|ours| ours.key == theirs.key)?;
        let by_pair = Signature::from_fingerprint(ours.fingerprint)?.op.counts_by_pair();
        let shared = usize::from(by_pair)..;
        let differs = ours.fingerprint[shared.clone()] != theirs.fingerprint[shared];
        (differs && ours.key.sequence & PAIRWISE == 0)
            .then(|| self.mismatch(ours, peer, theirs.fingerprint))
    }

    /// The error for a call that the endpoint `peer` makes differently.
    pub fn mismatch(&self, ours: &Envelope, peer: usize, theirs: Fingerprint) -> Error {
        let (us, them) = (self.position.rank, self.name(peer));
        let signatures =
            Signature::from_fingerprint(ours.fingerprint).zip(Signature::from_fingerprint(theirs));
        let call = CallName(ours, None);
        let message = match signatures.and_then(|(ours, theirs)| ours.difference(&theirs)) {
            Some((name, here, there)) => format!(
                "in {call}, {name} is {here} on rank {us} but {there} on {them}; \
                 make the same calls in the same order on both"
            ),
            None => format!(
                "in {call}, rank {us} and {them} differ in their counts, their config or an \
                 earlier call; make the same calls in the same order on both"
            ),
        };
        Error::new(ErrorKind::Mismatch, message).blaming([us].into_iter().chain(self.rank_of(peer)))
    }

    pub fn rank_of(&self, endpoint: usize) -> Option<usize> {
        self.members.iter().position(|&member| member == endpoint)
    }

    /// An endpoint, as this communicator's user knows it.
    pub fn name(&self, endpoint: usize) -> String {
        match self.rank_of(endpoint) {
            Some(rank) => format!("rank {rank}"),
            None => format!("rank {endpoint} of the first communicator"),
        }
    }
}

/// A call as messages name it, such as "AllReduce #3" or "Recv #0 from rank 1 on lane 7".
pub(super) struct CallName<'a>(pub &'a Envelope, pub Option<Pattern>);

impl fmt::Display for CallName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Key { lane, sequence, .. } = self.0.key;
        let number = sequence & !PAIRWISE;
        match (self.1, Signature::from_fingerprint(self.0.fingerprint).map(|call| call.op)) {
            (Some(Pattern::Send { to }), _) => write!(f, "Send #{number} to rank {to}")?,
            (Some(Pattern::Recv { from }), _) => write!(f, "Recv #{number} from rank {from}")?,
            (_, Some(Op::SendRecv)) => write!(f, "Send/Recv #{number}")?,
            (_, Some(op)) => write!(f, "{op} #{number}")?,
            (_, None) => write!(f, "call #{number}")?,
        }
        if lane != 0 { write!(f, " on lane {lane}") } else { Ok(()) }
    }
}
