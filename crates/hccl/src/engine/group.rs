//! What an engine knows about one communicator.

use std::time::Duration;

use hccl_plan::{Buffer, Collective, Plan, Round, Schedule, Selector, Topology, reason};
use hcomm::log::Level;
use hcomm::wire::{hash_of, hash_words};
use hcomm::{Context, Envelope, Key};
use rustc_hash::{FxHashMap, FxHashSet};

use super::fast_path::LastCall;
use super::lower::{Placement, Program, lower};
use super::resources::Resources;
use super::series::{Series, SeriesTable};
use super::streams::Streams;
use crate::call::lane::{PAIRWISE, is_graph_lane};
use crate::call::{Pattern, Position, Request, Signature};
use crate::config::Settings;
use crate::error::Error;
use crate::schedule::REASON;
use crate::trace::Track;

/// How many calls a rank remembers, to compare with those that peers ask about.
const HISTORY: usize = 64;
const HISTORY_FOR_DIAGNOSIS: usize = 2048;

/// Where a call's schedule comes from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Choice {
    Plan(Collective, Plan),
    /// By its index in the settings.
    Operator(usize),
    Send {
        to: usize,
    },
    Recv {
        from: usize,
    },
    RecvAny,
}

type ProgramKey = (Choice, Placement);

/// Where a communicator comes from, if it has been shrunk.
#[derive(Clone)]
pub(super) struct Lineage {
    /// The context of the first that was not.
    pub id: u64,
    /// The endpoints that have been left out since.
    pub excluded: Vec<usize>,
}

pub(super) struct Group {
    pub id: u64,
    pub position: Position,
    /// Each rank's endpoint.
    pub members: Vec<usize>,
    /// Whether they are all on this server.
    pub is_local: bool,
    pub settings: Settings,
    /// The right to send, until the first failure takes its place.
    pub health: Result<Context, Error>,
    pub programs: Vec<Program>,
    /// Endpoints that have closed this communicator, but live on for others.
    pub closed_by: FxHashSet<usize>,
    /// The ranks that an error has given up on.
    pub lost: FxHashSet<usize>,
    pub lineage: Lineage,
    pub is_shrinking: bool,
    pub is_closed: bool,
    pub streams: Streams,
    /// When each endpoint was last asked after a transfer that nobody waits for.
    pub prompted: FxHashMap<usize, Duration>,
    pub idle_tracks: Vec<Track>,
    pub resources: Resources,
    pub last_call: LastCall,
    selector: Selector,
    /// How many communicators have been made from each list of ranks.
    children: FxHashMap<Vec<usize>, u64>,
    program_of: FxHashMap<ProgramKey, usize>,
    last_program: Option<(ProgramKey, usize)>,
    series: SeriesTable,
    pub settings_digest: u64,
    /// A ring, whose length is a power of two.
    history: Box<[Envelope]>,
    pub numbered: usize,
    started: usize,
}

impl Group {
    pub fn new(
        id: u64,
        context: Context,
        rank: usize,
        members: Vec<usize>,
        topology: Topology,
        settings: Settings,
    ) -> Self {
        let diagnoses = settings.diagnostics.logs_history_on_failure;
        let remembered = if diagnoses { HISTORY_FOR_DIAGNOSIS } else { HISTORY };
        Self {
            id,
            position: Position { rank, ranks: members.len() },
            members,
            is_local: topology.servers() <= 1,
            health: Ok(context),
            programs: Vec::new(),
            closed_by: FxHashSet::default(),
            lost: FxHashSet::default(),
            lineage: Lineage { id, excluded: Vec::new() },
            is_shrinking: false,
            is_closed: false,
            streams: Streams::default(),
            prompted: FxHashMap::default(),
            idle_tracks: Vec::new(),
            resources: Resources::default(),
            selector: Selector::new(topology, settings.policy),
            last_call: None,
            last_program: None,
            children: FxHashMap::default(),
            program_of: FxHashMap::default(),
            series: SeriesTable::default(),
            settings_digest: hash_of(&settings.agreed),
            history: vec![Envelope::default(); remembered].into(),
            numbered: 0,
            started: 0,
            settings,
        }
    }

    /// The context and the endpoints of a new communicator of these ranks. Its members arrive at
    /// the same context without talking, since each counts the uses of the same list.
    pub fn child(&mut self, ranks: &[usize]) -> (u64, Vec<usize>) {
        let uses = self.children.entry(ranks.to_vec()).or_default();
        *uses += 1;
        let members = ranks.iter().map(|&rank| self.members[rank]).collect();
        (hash_of(&("subset", self.id, *uses, ranks)), members)
    }

    /// The index of the request's program, which is made on first use.
    #[inline(always)]
    pub fn program_for(&mut self, request: &Request<'_>) -> usize {
        let choice = match request.pattern {
            Pattern::Collective(kind) => {
                let (operators, op) = (&self.settings.operators, request.signature.op);
                match operators.iter().position(|part| part.serves(kind, op)) {
                    Some(index) => Choice::Operator(index),
                    None => {
                        let bytes = request.bytes_to_choose_by(self.position.ranks);
                        Choice::Plan(kind, self.selector.select(kind, bytes))
                    }
                }
            }
            Pattern::Send { to } => Choice::Send { to },
            Pattern::Recv { from } => Choice::Recv { from },
            Pattern::RecvAny => Choice::RecvAny,
        };
        let placement = match request.signature.mean() {
            Some(_) => Placement::Widened,
            None if request.in_place => Placement::InPlace,
            None => Placement::Apart,
        };
        let key = (choice, placement);
        match &self.last_program {
            Some((last, index)) if *last == key => *index,
            _ => self.find_program(key, request),
        }
    }

    #[inline(never)]
    fn find_program(&mut self, key: ProgramKey, request: &Request<'_>) -> usize {
        let known = self.program_of.get(&key).copied();
        let index = known.unwrap_or_else(|| self.add_program(key, request));
        self.last_program = Some((key, index));
        index
    }

    #[cold]
    fn add_program(&mut self, key: ProgramKey, request: &Request<'_>) -> usize {
        let (choice, placement) = key;
        let (rank, topology) = (self.position.rank, self.selector.topology());
        let single = |round| Schedule::new(1, [round]);
        let schedule = match choice {
            Choice::Plan(kind, plan) => plan.schedule(kind, topology, rank),
            Choice::Operator(index) => self.settings.operators[index].schedule().clone(),
            Choice::Send { to } => single(Round::new().send(to, Buffer::Input.block(0))),
            Choice::Recv { from } => single(Round::new().recv(from, Buffer::Output.block(0))),
            // It only gives the call its shape. The search replaces it.
            Choice::RecvAny => single(Round::new().recv(rank, Buffer::Output.block(0))),
        };
        let program = lower(&schedule, &self.members, placement);
        let (op, diagnostics) = (request.signature.op, self.settings.diagnostics);
        let bytes = request.bytes_to_choose_by(self.position.ranks);
        if diagnostics.logs_algorithms
            && let Some((plan, why)) = self.explain(choice, bytes)
        {
            let (blocks, rounds) = (schedule.blocks, schedule.rounds.len());
            self.log(
                Level::Info,
                format_args!(
                    "{op} of {bytes} bytes uses {plan}: {blocks} blocks, {rounds} rounds; {why}"
                ),
            );
        }
        if diagnostics.logs_tasks {
            self.log(Level::Debug, format_args!("{op} runs {:?}", program.stages));
        }
        self.programs.push(program);
        self.program_of.insert(key, self.programs.len() - 1);
        self.programs.len() - 1
    }

    /// The name of a collective's plan, and the reason for it.
    fn explain(&self, choice: Choice, bytes: usize) -> Option<(String, String)> {
        let Settings { policy, operators, .. } = &self.settings;
        match choice {
            Choice::Plan(kind, plan) => {
                Some((plan.to_string(), reason(kind, self.selector.topology(), bytes, policy)))
            }
            Choice::Operator(index) => Some((operators[index].name().into(), REASON.into())),
            Choice::Send { .. } | Choice::Recv { .. } | Choice::RecvAny => None,
        }
    }

    /// Gives the request its place in its series. It must run from here on, or the group fail.
    #[inline(always)]
    pub fn number(&mut self, request: &Request<'_>) -> Envelope {
        self.numbered += 1;
        self.renumber(request)
    }

    /// As [`number`](Self::number), for a call that has had a place in another series, or for a
    /// replay, whose steps are counted as they begin.
    #[inline(always)]
    pub fn renumber(&mut self, request: &Request<'_>) -> Envelope {
        let series = self.series.get_mut(request.lane, request.pattern);
        let envelope = envelope(self.id, self.settings_digest, request, *series);
        series.calls = series.calls.wrapping_add(1);
        if let Pattern::Collective(_) = request.pattern {
            series.digest = hash_words(envelope.fingerprint) as u32;
        }
        envelope
    }

    /// The envelope that a request would get if it were numbered now.
    pub fn foresee(&self, request: &Request<'_>) -> Envelope {
        let series = self.series.get(request.lane, request.pattern);
        envelope(self.id, self.settings_digest, request, series)
    }

    #[inline(always)]
    pub fn note_start(&mut self, call: &Envelope) {
        self.history[self.started & (self.history.len() - 1)] = *call;
        self.started += 1;
    }

    pub fn has_queued_calls(&self) -> bool {
        self.numbered > self.started
    }

    /// Whether this rank has not started the collective call with this key, as far as it can tell.
    pub fn has_yet_to_start(&self, key: Key) -> bool {
        let Key { lane, sequence, .. } = key;
        if is_graph_lane(lane) {
            return false;
        }
        let series = self.series.get(lane, Pattern::Collective(Collective::Barrier));
        // The numbers wrap.
        let is_issued = sequence.wrapping_sub(series.calls) & !PAIRWISE >= PAIRWISE / 2;
        let is_recent = |sequence| self.recent_calls().any(|it| it.key == Key { sequence, ..key });
        let is_on_record =
            self.started <= self.history.len() || is_recent(sequence.wrapping_sub(1));
        !is_issued || self.has_queued_calls() && is_on_record && !is_recent(sequence)
    }

    /// The latest calls, the oldest first.
    pub fn recent_calls(&self) -> impl DoubleEndedIterator<Item = &Envelope> {
        let room = self.history.len();
        (self.started.saturating_sub(room)..self.started)
            .map(move |call| &self.history[call % room])
    }

    /// This rank's collective with the same number as `theirs`, if it is a different one.
    pub fn conflicting_call(&self, theirs: &Envelope) -> Option<&Envelope> {
        let ours = self.recent_calls().find(|ours| ours.key == theirs.key)?;
        let by_pair = Signature::from_fingerprint(ours.fingerprint)?.op.counts_by_pair();
        let shared = usize::from(by_pair)..;
        let differs = ours.fingerprint[shared.clone()] != theirs.fingerprint[shared];
        (differs && ours.key.sequence & PAIRWISE == 0).then_some(ours)
    }

    pub fn rank_of(&self, endpoint: usize) -> Option<usize> {
        self.members.iter().position(|&member| member == endpoint)
    }
}

/// That of a `series`' next call, in the communicator with this `context` and digest of `settings`.
#[inline(always)]
fn envelope(context: u64, settings: u64, request: &Request<'_>, series: Series) -> Envelope {
    let kind = if let Pattern::Collective(_) = request.pattern { 0 } else { PAIRWISE };
    let hash = hash_words([settings ^ u64::from(series.digest), request.shared_counts]);
    let key =
        Key { context, lane: request.lane, sequence: series.calls & !PAIRWISE | kind, step: 0 };
    Envelope { key, fingerprint: request.signature.fingerprint(hash as u32) }
}

/// Where `members` are, given each endpoint's server and super pod.
pub(super) fn topology_of(members: &[usize], servers: &[u32], pods: &[u32]) -> Topology {
    Topology::new(members.iter().map(|&at| (servers[at], pods[at])))
}
