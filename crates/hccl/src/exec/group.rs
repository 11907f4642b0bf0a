//! What an engine knows about one communicator.

use std::time::Duration;

use hccl_plan::chunking::{SMALLEST_PIECE, piece_bytes};
use hccl_plan::{Collective, CompressedPlan, Plan, Selector, Topology, float8_reason, reason};
use hcomm::kernel::Compression;
use hcomm::log::Level;
use hcomm::rma::Channels;
use hcomm::wire::hash_of;
use hcomm::{Context, Endpoint, Envelope, Key};
use rustc_hash::{FxHashMap, FxHashSet};

use super::program::{Placement, Program, compress, lower, transfer};
use super::series::SeriesTable;
use super::short::ShortCalls;
use super::windows::Windows;
use crate::DataType;
use crate::base::{Buffer, Error, Part, Result, Settings, trace};
use crate::call::lane::{PAIRWISE, is_graph_lane};
use crate::call::{Pattern, Position, Request, Signature};

/// How many calls a rank remembers, to compare with those that peers ask about.
const HISTORY: usize = 64;
const HISTORY_FOR_DIAGNOSIS: usize = 2048;

/// Where a call's schedule comes from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Choice {
    Plan(Collective, Plan),
    Compressed(CompressedPlan),
    /// By its index in the settings.
    Operator(usize),
    Transfer(Pattern),
}

type ProgramKey = (Choice, Placement);

/// The calls that a rank has started last.
pub(super) struct History {
    /// A ring, whose length is a power of two.
    calls: Box<[Envelope]>,
    started: usize,
}

impl History {
    #[inline(always)]
    pub fn note_start(&mut self, call: Envelope) -> &Envelope {
        let place = &mut self.calls[self.started & (self.calls.len() - 1)];
        (*place, self.started) = (call, self.started + 1);
        place
    }

    pub fn latest(&self) -> &Envelope {
        &self.calls[self.started.wrapping_sub(1) & (self.calls.len() - 1)]
    }
}

/// What a communicator keeps for custom operators.
#[derive(Default)]
pub(super) struct Resources {
    pub channels: Option<Box<Channels>>,
    /// A peer that one of the threads is waiting for.
    pub awaited: Option<usize>,
    pub steps_begun: u32,
    /// Steps may share buffers that nothing else orders, so no other transfer runs meanwhile.
    pub has_unlocked_step: bool,
    /// The last signal that a channel to each endpoint has been given.
    pub signals: FxHashMap<usize, u32>,
    pub contexts: FxHashMap<String, Buffer<u8>>,
}

/// Where a communicator comes from, if it has been shrunk.
#[derive(Clone)]
pub(super) struct Lineage {
    /// The context of the first that was not.
    pub id: u64,
    /// The endpoints that have been left out since.
    pub excluded: Vec<usize>,
}

pub(super) struct Group {
    /// Its context, which changes when it is resumed.
    pub id: u64,
    /// Its first context.
    pub origin: u64,
    pub resumes: u64,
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
    /// Those of them that have only suspended it.
    pub suspended_by: FxHashSet<usize>,
    /// The ranks that an error has given up on.
    pub lost: FxHashSet<usize>,
    pub lineage: Lineage,
    pub accepts_shorter_sends: bool,
    pub is_shrinking: bool,
    pub is_closed: bool,
    /// How many of its jobs are touching their memory without the lock.
    pub unlocked_jobs: usize,
    /// When each endpoint was last asked after a transfer that nobody waits for.
    pub prompted: FxHashMap<usize, Duration>,
    pub idle_tracks: Vec<trace::Track>,
    pub resources: Resources,
    pub windows: Windows,
    pub short_calls: ShortCalls,
    selector: Selector,
    /// The one in the settings, if there are several servers.
    compression: Option<Compression>,
    /// How many communicators have been made from each list of ranks.
    children: FxHashMap<Vec<usize>, u64>,
    program_of: FxHashMap<ProgramKey, usize>,
    last_program: Option<(ProgramKey, usize)>,
    pub series: SeriesTable,
    pub settings_digest: u64,
    pub history: History,
    pub numbered: usize,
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
            origin: id,
            resumes: 0,
            position: Position { rank, ranks: members.len() },
            members,
            is_local: topology.servers() <= 1,
            health: Ok(context),
            programs: Vec::new(),
            closed_by: FxHashSet::default(),
            suspended_by: FxHashSet::default(),
            lost: FxHashSet::default(),
            lineage: Lineage { id, excluded: Vec::new() },
            accepts_shorter_sends: false,
            is_shrinking: false,
            is_closed: false,
            unlocked_jobs: 0,
            prompted: FxHashMap::default(),
            idle_tracks: Vec::new(),
            resources: Resources::default(),
            windows: Windows::default(),
            compression: settings.compression.filter(|_| topology.servers() > 1),
            selector: Selector::new(topology, settings.policy),
            short_calls: ShortCalls::default(),
            last_program: None,
            children: FxHashMap::default(),
            program_of: FxHashMap::default(),
            series: SeriesTable::default(),
            settings_digest: hash_of(&settings.agreed),
            history: History { calls: vec![Envelope::default(); remembered].into(), started: 0 },
            numbered: 0,
            settings,
        }
    }

    /// The context that it gets when it is next resumed. All ranks arrive at it without talking.
    pub fn next_context(&self) -> u64 {
        hash_of(&("resumed", self.origin, self.resumes + 1))
    }

    /// Goes on in a new `context`, and numbers its calls from the start.
    pub fn restart(&mut self, context: Context) {
        (self.id, self.resumes) = (context.id(), self.resumes + 1);
        (self.health, self.series) = (Ok(context), SeriesTable::default());
        (self.closed_by, self.suspended_by, self.lost) = Default::default();
        (self.numbered, self.resources.awaited) = (self.history.started, None);
        self.resources.channels.iter_mut().for_each(|channels| channels.restart(self.id));
    }

    /// The context and the endpoints of a new communicator of these ranks. Its members arrive at
    /// the same context without talking, since each counts the uses of the same list.
    pub fn child(&mut self, ranks: &[usize]) -> (u64, Vec<usize>) {
        let uses = self.children.entry(ranks.to_vec()).or_default();
        *uses += 1;
        let members = ranks.iter().map(|&rank| self.members[rank]).collect();
        (hash_of(&("subset", self.origin, *uses, ranks)), members)
    }

    /// The most of a block that one chunk has.
    #[inline(always)]
    pub fn piece_length(&self, pattern: Pattern, longest_block: usize) -> usize {
        if longest_block <= SMALLEST_PIECE {
            return longest_block;
        }
        let collective = if let Pattern::Collective(it) = pattern { Some(it) } else { None };
        let (ranks, buffer) = (self.position.ranks, self.settings.buffer_bytes);
        piece_bytes(collective, ranks, longest_block, buffer).min(longest_block)
    }

    /// The index of the request's program, which is made on first use.
    #[inline(always)]
    pub fn program_for(&mut self, request: &Request<'_>) -> usize {
        let is_float8 = rounds_float8(request);
        let choice = match request.pattern {
            Pattern::Collective(kind) => {
                let by_pair = request.signature.op.counts_by_pair();
                match self.settings.operators.iter().position(|it| it.serves(kind, by_pair)) {
                    Some(index) => Choice::Operator(index),
                    None if self.compression.is_some() && request.is_compressible() => {
                        self.choose_compressed(kind, request.shared_bytes)
                    }
                    None => {
                        let bytes = request.bytes_to_choose_by(self.position.ranks);
                        let plan = match is_float8 {
                            true => self.selector.select_float8(kind, bytes),
                            false => self.selector.select(kind, bytes),
                        };
                        Choice::Plan(kind, plan)
                    }
                }
            }
            transfer => Choice::Transfer(transfer),
        };
        let is_widened = match choice {
            Choice::Plan(_, plan) if is_float8 => !plan.is_one_fold(),
            _ => {
                is_float8
                    || request.signature.reduction.is_some()
                        && request.signature.reducer().is_none()
            }
        };
        let placement = match is_widened {
            true => Placement::Widened,
            false if request.in_place => Placement::InPlace,
            false => Placement::Apart,
        };
        let key = (choice, placement);
        match &self.last_program {
            Some((last, index)) if *last == key => *index,
            _ => self.find_program(key, request),
        }
    }

    #[inline(never)]
    fn choose_compressed(&self, kind: Collective, bytes: usize) -> Choice {
        let (topology, buffer) = (self.selector.topology(), self.settings.buffer_bytes);
        Choice::Compressed(CompressedPlan::new(kind, topology, bytes, buffer))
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
        let schedule = match choice {
            Choice::Plan(kind, plan) => plan.schedule(kind, topology, rank),
            Choice::Compressed(plan) => plan.schedule(topology, rank),
            Choice::Operator(index) => self.settings.operators[index].schedule.clone(),
            Choice::Transfer(pattern) => transfer(pattern, rank),
        };
        let mut program = lower(&schedule, &self.members, placement);
        // Their receivers only copy, and each rank waits for all others anyway. A send or a broadcast
        // can end before its receivers have begun, which a pull would prevent.
        if let Choice::Plan(Collective::AllGather | Collective::AllToAll, _) = choice {
            program.allow_pulls();
        }
        if let (Choice::Compressed(_), Some(compression)) = (choice, self.compression) {
            let is_mate = |&other: &usize| topology.server_of(other) == topology.server_of(rank);
            let mates = (0..self.members.len()).filter(is_mate).map(|mate| self.members[mate]);
            let mates = FxHashSet::from_iter(mates);
            program = compress(program, compression, |endpoint| !mates.contains(&endpoint));
        }
        let (op, diagnostics) = (request.signature.op, self.settings.diagnostics);
        let bytes = request.bytes_to_choose_by(self.position.ranks);
        if diagnostics.logs_algorithms
            && let Some((plan, why)) = self.explain(choice, bytes, rounds_float8(request))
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
    fn explain(&self, choice: Choice, bytes: usize, is_float8: bool) -> Option<(String, String)> {
        let Settings { policy, operators, .. } = &self.settings;
        match choice {
            Choice::Plan(kind, plan) => {
                let reason = if is_float8 { float8_reason } else { reason };
                Some((plan.to_string(), reason(kind, self.selector.topology(), bytes, policy)))
            }
            Choice::Compressed(_) => {
                let plan = format!("mesh in {} between servers", self.compression?);
                Some((plan, "HCCL_COMPRESS asks for it".into()))
            }
            Choice::Operator(index) => Some((operators[index].name.clone(), Part::REASON.into())),
            Choice::Transfer(_) => None,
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
        self.series.number((self.id, self.settings_digest), &request.summary())
    }

    /// The envelope that a request would get if it were numbered now.
    pub fn foresee(&self, request: &Request<'_>) -> Envelope {
        self.series.foresee((self.id, self.settings_digest), &request.summary())
    }

    pub fn has_queued_calls(&self) -> bool {
        self.numbered > self.history.started
    }

    /// Whether this rank has not started the collective call with this key, as far as it can tell.
    pub fn has_yet_to_start(&self, key: Key) -> bool {
        let Key { lane, sequence, .. } = key;
        if is_graph_lane(lane) {
            return false;
        }
        let series = self.series.get(lane, Pattern::Collective(Collective::Barrier).code());
        // The numbers wrap.
        let is_issued = sequence.wrapping_sub(series.calls) & !PAIRWISE >= PAIRWISE / 2;
        let is_recent = |sequence| self.recent_calls().any(|it| it.key == Key { sequence, ..key });
        let is_on_record =
            self.history.started <= self.history.calls.len() || is_recent(sequence.wrapping_sub(1));
        !is_issued || self.has_queued_calls() && is_on_record && !is_recent(sequence)
    }

    /// The latest calls, the oldest first.
    pub fn recent_calls(&self) -> impl DoubleEndedIterator<Item = &Envelope> {
        let History { calls, started } = &self.history;
        (started.saturating_sub(calls.len())..*started).map(|call| &calls[call % calls.len()])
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

/// Whether it is a reduction of 8-bit floats whose partial results would be rounded.
#[inline(always)]
fn rounds_float8(request: &Request<'_>) -> bool {
    matches!(request.signature.data_type, DataType::F8E4M3 | DataType::F8E5M2)
        && request.signature.widening().is_some()
}

/// Where `members` are, and what joins them.
pub(super) fn topology_of(members: &[usize], endpoint: &Endpoint) -> Topology {
    let (servers, pods) = (endpoint.servers(), endpoint.pods());
    Topology::new(members.iter().map(|&at| (servers[at], pods[at]))).with_rdma(endpoint.has_rdma())
}
