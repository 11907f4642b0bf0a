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

use super::agreement::{Agreement, Ends, links};
use super::in_flight::{InFlight, MemberRef};
use super::node::{Node, Work};
use super::order::order;
use super::outline::{Outline, Route};
use super::program::Program;
use super::recorder::Recording;
use crate::DataType;
use crate::base::{
    ClaimList, Effort, Error, Lock, Maker, Point, Progress, Result, Room, check_maker,
};
use crate::call::{Op, Pattern, Request, Signature, Step};
use crate::exec::{GroupId, Stop, agreement_lane};
use crate::sched::{After, Member, Queue, Replay, ReplayRun, Runtime, Task};

pub(super) struct Shared {
    /// It is locked after a stream's queue, and before buffers and runtimes.
    runner: Lock<Runner>,
    pub maker: Maker,
    pub nodes: Vec<Node>,
    members: Vec<MemberRef>,
    buffers: ClaimList,
    /// Those of its largest node.
    bytes: usize,
    /// The member and route of each series, in the order of the members, and the pattern and lane of its marker.
    lines: Vec<(usize, Route)>,
    markers: Vec<(Pattern, u64)>,
}

struct Runner {
    /// Before the stage, whose memory its tasks use.
    in_flight: InFlight,
    stage: Stage,
    /// The envelopes of each queued replay on each line, and those of the running one.
    reserved: VecDeque<Envelope>,
    current: Vec<Envelope>,
    is_running: bool,
    /// How many replays are not over.
    queued: usize,
    /// How often its communicators had been resumed when the stage was last `Captured`.
    resumes: u64,
    last: Option<Point<Queue>>,
    room: Room,
}

enum Stage {
    Captured,
    Agreeing(Box<Agreement>),
    Compiled(Program),
    Refused(Error),
}

impl Shared {
    pub fn new(Recording { nodes, members, uses }: Recording) -> Self {
        let (mut lines, mut markers, mut bytes) = (Vec::new(), Vec::<(_, u64)>::new(), 0_usize);
        for node in &nodes {
            let (member, call) = match &node.work {
                Work::Call(member, call) => (*member, call),
                Work::Script(_, script) => {
                    bytes = script.steps.iter().map(Step::bytes).fold(bytes, usize::max);
                    continue;
                }
                Work::Write(write) => {
                    bytes = bytes.max(write.left);
                    continue;
                }
            };
            bytes = bytes.max(call.bytes(members[member].position()));
            let line = (member, Route::of(call.head.pattern));
            // The lowest lane is the same on all ranks, in whatever order they use theirs.
            match lines.iter().position(|&known| known == line) {
                Some(index) => markers[index].1 = markers[index].1.min(call.head.lane),
                None => {
                    let place = lines.partition_point(|&(its, _): &(usize, _)| its <= member);
                    lines.insert(place, line);
                    markers.insert(place, (call.head.pattern, call.head.lane));
                }
            }
        }
        let runner = Runner {
            in_flight: InFlight::new(&members),
            stage: Stage::Captured,
            reserved: VecDeque::new(),
            current: Vec::new(),
            is_running: false,
            queued: 0,
            resumes: 0,
            last: None,
            room: Room::default(),
        };
        let (runner, buffers) = (Lock::new(runner), ClaimList::new(uses));
        Self { runner, maker: Maker::default(), nodes, members, buffers, bytes, lines, markers }
    }

    pub fn steps(&self) -> Option<usize> {
        match &self.maker.is_this_process().then(|| self.runner.lock())?.stage {
            Stage::Compiled(program) => Some(program.len()),
            _ => None,
        }
    }

    /// Readies the agreement of the first replay, which has just been given the `reserved` envelopes.
    #[cold]
    fn propose(&self, reserved: &VecDeque<Envelope>, handles: &[Arc<Member>]) -> Box<Agreement> {
        let outline = Outline::of(&self.nodes, &self.members);
        let links = links(&outline).into_iter().map(|ends @ (member, peer): Ends| {
            let Some(to) = peer else {
                let line = self.lines.iter().take_while(|&&it| it != (member, Route::Everyone));
                return (ends, reserved[line.count()]);
            };
            // Both number it alike, whichever of them sends in the graph.
            let lines = self.lines.iter().zip(&self.markers);
            let theirs = lines.filter(|((its, route), _)| (*its, route.peer()) == ends);
            let lowest = theirs.map(|(_, marker)| marker.1).min().unwrap_or(0);
            (
                ends,
                handles[member].runtime.lock().state.reserve(
                    handles[member].group,
                    &marker(Pattern::Send { to }, agreement_lane(lowest)),
                ),
            )
        });
        Box::new(Agreement::new(outline, &self.members, links))
    }

    pub fn queue_replay(self: &Arc<Self>, queue: &Arc<Queue>) -> Result<()> {
        check_maker(self.maker, "graph")?;
        // Once the replay is queued, dropping a communicator waits for it.
        let mut handles = SmallVec::<[_; 16]>::new();
        for member in &self.members {
            handles.push(member.upgrade()?);
        }
        let mut open = queue.open()?;
        let mut guard = self.runner.lock();
        let runner = &mut *guard;
        let mut resumes = 0;
        for member in &handles {
            resumes += member
                .with_state(|state, group| state.health(group).map(|()| state.resumes(group)))
                .map_err(|error| error.met_by(member.position.rank, "replaying a graph"))?;
        }
        // A suspension may have cut the agreement short on some ranks, so all make it again.
        if resumes != runner.resumes && runner.queued == 0 {
            runner.in_flight.clear();
            runner.reserved.clear();
            (runner.stage, runner.resumes) = (Stage::Captured, resumes);
        }
        let ticket = self.buffers.claim(&mut runner.room, queue, |conflicts| {
            let last = runner
                .last
                .iter()
                .filter(|it| !Arc::ptr_eq(&it.queue, queue) && !it.has_finished());
            last.cloned()
                .map(After::task)
                .chain(conflicts.map(After::Use))
                .for_each(|it| open.follow(it));
            open.next_ticket()
        })?;
        match &mut runner.last {
            Some(last) if Arc::ptr_eq(&last.queue, queue) => last.ticket = ticket,
            last => *last = Some(Point { queue: queue.clone(), ticket }),
        }
        let mut lines = self.lines.iter().zip(&self.markers).peekable();
        for (index, member) in handles.iter().enumerate() {
            let mut engine = member.runtime.lock();
            engine.streams(member.group).note(queue, ticket);
            while let Some((_, &(pattern, lane))) = lines.next_if(|((its, _), _)| *its == index) {
                runner
                    .reserved
                    .push_back(engine.state.reserve(member.group, &marker(pattern, lane)));
            }
        }
        if let Stage::Captured = runner.stage {
            runner.stage = Stage::Agreeing(self.propose(&runner.reserved, &handles));
        }
        runner.queued += 1;
        drop(guard);
        let run = ReplayRun { timeout: open.timeout(), has_started: false };
        open.push(Task::Replay(self.clone(), run), Vec::new(), self.bytes);
        Ok(())
    }
}

/// What stands for a whole replay in a series of calls. It is numbered, but never run.
fn marker(pattern: Pattern, lane: u64) -> Request<'static> {
    let (op, data_type) = (Op::Graph, DataType::U8);
    Request::empty(Signature { op, data_type, reduction: None, root: 0, count: 0 }, pattern, lane)
}

impl Replay for Shared {
    fn poll(&self, run: &mut ReplayRun, effort: Effort) -> Progress<Result<()>> {
        let mut runner = self.runner.lock();
        if !run.has_started {
            // The replay before this one may have been cancelled while an earlier one still runs.
            if runner.is_running {
                return Progress::Stuck { oversubscribed: true };
            }
            runner.start(self.lines.len(), run.timeout);
            run.has_started = true;
        }
        let Runner { in_flight, stage, current, .. } = &mut *runner;
        let progress = match stage {
            Stage::Compiled(program) => program.poll(in_flight, current, effort),
            Stage::Refused(error) => Progress::Done(Err(error.clone())),
            Stage::Captured | Stage::Agreeing(_) => runner.compile(self, effort),
        };
        runner.is_running = !matches!(progress, Progress::Done(_));
        runner.queued -= usize::from(!runner.is_running);
        progress
    }

    fn cancel(&self, run: &ReplayRun, stop: Stop<'_>) {
        let mut runner = self.runner.lock();
        runner.in_flight.fail_all(|state, group| state.stop(group, stop));
        runner.queued -= 1;
        if run.has_started {
            runner.in_flight.clear();
            runner.is_running = false;
        }
    }

    fn uses(&self, runtime: &Runtime, group: GroupId) -> bool {
        self.runner.lock().in_flight.uses(runtime, group)
    }

    fn forget(&self, runtime: &Runtime, group: GroupId) {
        self.runner.lock().in_flight.forget(runtime, group);
    }
}

impl Runner {
    fn start(&mut self, lines: usize, timeout: Option<Duration>) {
        self.current.clear();
        self.current.extend(self.reserved.drain(..lines));
        self.in_flight.timeout = timeout;
        if let Stage::Compiled(program) = &mut self.stage {
            program.rewind(false);
        }
    }

    #[cold]
    fn compile(&mut self, graph: &Shared, effort: Effort) -> Progress<Result<()>> {
        let Stage::Agreeing(agreement) = &mut self.stage else { return Progress::Done(Ok(())) };
        let outlines = match agreement.poll(&mut self.in_flight, effort).map(Progress::finished) {
            Ok(Err(unfinished)) => return unfinished,
            Ok(Ok(outlines)) => Ok(outlines),
            Err(error) => Err(error),
        };
        let program = outlines.and_then(|(outlines, own)| {
            let parts = (&graph.nodes[..], &graph.members[..], &graph.lines[..]);
            Program::new(parts, &order(&outlines, own)?, &mut self.in_flight)
        });
        self.stage = match program {
            Ok(mut program) => {
                program.rewind(true);
                Stage::Compiled(program)
            }
            Err(error) => {
                self.in_flight.fail_all(|state, group| state.fail(group, error.clone()));
                self.in_flight.clear();
                Stage::Refused(error)
            }
        };
        Progress::Moved
    }
}
