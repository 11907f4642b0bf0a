//! A graph's replays, from being queued to their end.
//!
//! A replay counts as one call in each series that the graph's calls would be part of: the
//! collectives of a communicator, or the sends to or the receives from one of its ranks. It takes
//! those numbers as it is queued, and its steps derive their keys from them. So it may be queued
//! before it is compiled, and its steps may run in any order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use hcomm::Envelope;
use smallvec::SmallVec;

use super::agreement::{self, Agreement, Ends};
use super::carrier::{Carrier, Seat};
use super::node::{Call, Node, Work};
use super::order::order;
use super::outline::{Outline, Route};
use super::program::Program;
use super::recorder::Recording;
use crate::call::{Pattern, Step};
use crate::engine::{Effort, Engine, GroupId, Progress, agreement_lane};
use crate::error::{Error, Result};
use crate::storage::{ClaimList, Room};
use crate::stream::{Queue, QueuedTask};
use crate::sync::{Lock, Maker, check_maker};

pub(super) struct Shared {
    /// It is locked after a stream's queue, and before buffers and engines.
    runner: Lock<Runner>,
    pub maker: Maker,
    pub nodes: Vec<Node>,
    seats: Vec<Seat>,
    buffers: ClaimList,
    /// Those of its largest node.
    bytes: usize,
    /// The seat and route of each series, in the order of the seats, and what stands for a replay in it.
    lines: Vec<(usize, Route)>,
    markers: Vec<Call>,
}

struct Runner {
    /// Before the stage, whose memory its flights use.
    carrier: Carrier,
    stage: Stage,
    /// The envelopes of each queued replay on each line, and those of the running one.
    reserved: VecDeque<Envelope>,
    current: Vec<Envelope>,
    is_running: bool,
    last: Option<QueuedTask>,
    room: Room,
}

enum Stage {
    Captured,
    Agreeing(Box<Agreement>),
    Compiled(Program),
    Refused(Error),
}

/// One replay in a stream's queue.
pub(crate) struct Replay {
    graph: Arc<Shared>,
    timeout: Option<Duration>,
    has_started: bool,
}

impl Shared {
    pub fn new(Recording { nodes, seats, uses }: Recording) -> Self {
        let (mut lines, mut markers, mut bytes) = (Vec::new(), Vec::<Call>::new(), 0_usize);
        for node in &nodes {
            let (seat, call) = match &node.work {
                Work::Call(seat, call) => (*seat, call),
                Work::Script(_, script) => {
                    bytes = script.steps.iter().map(Step::bytes).fold(bytes, usize::max);
                    continue;
                }
                Work::Write(write) => {
                    bytes = bytes.max(write.left);
                    continue;
                }
            };
            bytes = bytes.max(call.bytes(seats[seat].position()));
            let line = (seat, Route::of(call.pattern));
            // The lowest lane is the same on all ranks, in whatever order they use theirs.
            match lines.iter().position(|&known| known == line) {
                Some(index) => markers[index].lane = markers[index].lane.min(call.lane),
                None => {
                    let place = lines.partition_point(|&(its, _): &(usize, _)| its <= seat);
                    lines.insert(place, line);
                    markers.insert(place, Call::marker(call.pattern, call.lane));
                }
            }
        }
        let runner = Runner {
            carrier: Carrier::new(&seats),
            stage: Stage::Captured,
            reserved: VecDeque::new(),
            current: Vec::new(),
            is_running: false,
            last: None,
            room: Room::default(),
        };
        let (runner, buffers) = (Lock::new(runner), ClaimList::new(uses));
        Self { runner, maker: Maker::default(), nodes, seats, buffers, bytes, lines, markers }
    }

    pub fn steps(&self) -> Option<usize> {
        match &self.maker.is_this_process().then(|| self.runner.lock())?.stage {
            Stage::Compiled(program) => Some(program.len()),
            _ => None,
        }
    }

    /// Readies the agreement of the first replay, which has just been given the `reserved` envelopes.
    #[cold]
    fn propose(&self, reserved: &VecDeque<Envelope>, engines: &[&Engine]) -> Box<Agreement> {
        let outline = Outline::of(&self.nodes, &self.seats);
        let links = agreement::links(&outline).into_iter().map(|ends @ (seat, peer): Ends| {
            let Some(to) = peer else {
                let line = self.lines.iter().take_while(|&&it| it != (seat, Route::Everyone));
                return (ends, reserved[line.count()]);
            };
            // Both number it alike, whichever of them sends in the graph.
            let lines = self.lines.iter().zip(&self.markers);
            let theirs = lines.filter(|((its, route), _)| (*its, route.peer()) == ends);
            let lowest = theirs.map(|(_, marker)| marker.lane).min().unwrap_or(0);
            let marker = Call::marker(Pattern::Send { to }, agreement_lane(lowest));
            (ends, engines[seat].lock().reserve(self.seats[seat].group, &marker.request()))
        });
        Box::new(Agreement::new(outline, &self.seats, links))
    }
}

impl Replay {
    pub(super) fn queue(graph: &Arc<Shared>, queue: &Arc<Queue>) -> Result<()> {
        check_maker(graph.maker, "graph")?;
        queue.capturing.refuse("a replay")?;
        // Once the replay is queued, dropping a communicator waits for it.
        let mut handles = SmallVec::<[_; 16]>::new();
        for seat in &graph.seats {
            handles.push(seat.communicator()?);
        }
        let engines: SmallVec<[_; 16]> = handles.iter().map(|it| &**it.engine()).collect();
        let seats = || graph.seats.iter().zip(&engines);

        let mut tasks = queue.open()?;
        let mut guard = graph.runner.lock();
        let runner = &mut *guard;
        for (seat, engine) in seats() {
            let health = engine.lock().health(seat.group);
            health.map_err(|error| error.met_by(seat.seating.rank, "replaying a graph"))?;
        }
        let ticket = graph.buffers.claim(&mut runner.room, queue, |conflicts| {
            let is_elsewhere = |last: &&QueuedTask| !Arc::ptr_eq(&last.queue, queue);
            runner.last.iter().filter(is_elsewhere).for_each(|last| tasks.follow(last));
            conflicts.for_each(|place| tasks.take_over(place));
            tasks.next_ticket()
        })?;
        match &mut runner.last {
            Some(last) if Arc::ptr_eq(&last.queue, queue) => last.ticket = ticket,
            last => *last = Some(QueuedTask { queue: queue.clone(), ticket }),
        }
        let mut lines = graph.lines.iter().zip(&graph.markers).peekable();
        for (index, (seat, engine)) in seats().enumerate() {
            let mut state = engine.lock();
            state.note_stream(seat.group, queue, ticket);
            while let Some((_, marker)) = lines.next_if(|((its, _), _)| *its == index) {
                runner.reserved.push_back(state.reserve(seat.group, &marker.request()));
            }
        }
        if let Stage::Captured = runner.stage {
            runner.stage = Stage::Agreeing(graph.propose(&runner.reserved, &engines));
        }
        drop(guard);
        let replay = Self { graph: graph.clone(), timeout: tasks.timeout(), has_started: false };
        tasks.push_replay(replay, graph.bytes);
        Ok(())
    }

    #[inline]
    pub fn poll(&mut self, effort: Effort) -> Progress<Result<()>> {
        let graph = &*self.graph;
        let mut runner = graph.runner.lock();
        if !self.has_started {
            // The replay before this one may have been cancelled while an earlier one still runs.
            if runner.is_running {
                return Progress::Stuck { oversubscribed: true };
            }
            runner.start(graph.lines.len(), self.timeout);
            self.has_started = true;
        }
        let Runner { carrier, stage, current, .. } = &mut *runner;
        let progress = match stage {
            Stage::Compiled(program) => program.poll(carrier, current, effort),
            Stage::Refused(error) => Progress::Done(Err(error.clone())),
            Stage::Captured | Stage::Agreeing(_) => runner.compile(graph, effort),
        };
        runner.is_running = !matches!(progress, Progress::Done(_));
        progress
    }

    /// Ends it now, which fails its communicators. They say `how` this rank caused that.
    #[cold]
    pub fn cancel(self, how: &str) {
        let mut runner = self.graph.runner.lock();
        let abort = |engine: &Engine, group| engine.lock().abort(group, how);
        if self.has_started {
            runner.carrier.ground(abort);
            runner.is_running = false;
        } else {
            runner.carrier.fail_all(abort);
        }
    }

    /// Lets go of a group that has failed and is being closed.
    #[cold]
    pub fn forget(&self, engine: &Engine, group: GroupId) {
        self.graph.runner.lock().carrier.forget(engine, group);
    }
}

impl Runner {
    #[inline]
    fn start(&mut self, lines: usize, timeout: Option<Duration>) {
        self.current.clear();
        self.current.extend(self.reserved.drain(..lines));
        self.carrier.timeout = timeout;
        if let Stage::Compiled(program) = &mut self.stage {
            program.rewind(false);
        }
    }

    #[cold]
    fn compile(&mut self, graph: &Shared, effort: Effort) -> Progress<Result<()>> {
        let Stage::Agreeing(agreement) = &mut self.stage else { return Progress::Done(Ok(())) };
        let outlines = match agreement.poll(&mut self.carrier, effort).map(Progress::finished) {
            Ok(Err(unfinished)) => return unfinished,
            Ok(Ok(outlines)) => Ok(outlines),
            Err(error) => Err(error),
        };
        let program = outlines.and_then(|(outlines, own)| {
            let parts = (&graph.nodes[..], &graph.seats[..], &graph.lines[..]);
            Program::new(parts, &order(&outlines, own)?, &mut self.carrier)
        });
        self.stage = match program {
            Ok(mut program) => {
                program.rewind(true);
                Stage::Compiled(program)
            }
            Err(error) => {
                self.carrier.ground(|engine, group| engine.lock().fail(group, error.clone()));
                Stage::Refused(error)
            }
        };
        Progress::Moved
    }
}
