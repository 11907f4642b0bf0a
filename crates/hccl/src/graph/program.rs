//! A compiled graph: one rank's steps, and how far a replay has got with them.
//!
//! Steps start as soon as those that they follow are over, within a limit on how much runs at once.
//! The earliest unfinished one is exempt from it. All ranks sort theirs by one order, so the
//! earliest step of all is running on every rank that it needs, and the limit cannot cause a
//! deadlock. A custom operator's script is outside that order, so it starts as soon as it is ready.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hcomm::Envelope;

use super::dag::Dag;
use super::fusion::Fused;
use super::in_flight::{InFlight, MemberRef};
use super::node::{Call, Node, Script, Work};
use super::order::Order;
use super::outline::Route;
use crate::base::{Effort, Error, Progress, Result};
use crate::exec::in_graph;
use crate::sched::{Task, Write};

/// The weight that may run at once while anything moves. More would crowd the cache.
const CAPACITY: usize = 256 << 10;
/// While nothing moves, further steps start, up to this many in all.
const MOST_AT_ONCE: usize = 64;
/// A transfer has this weight, since it overlaps well with any other. A collective has its bytes,
/// but at least four times this.
const LIGHT: usize = CAPACITY / MOST_AT_ONCE;

/// What even an empty step takes of a poll's budget.
const STEP_COST: usize = 1 << 10;

/// In place of a count of unfinished leaders.
const FINISHED: usize = usize::MAX;

pub(super) struct Program {
    steps: Vec<Step>,
    dag: Dag,
    digest: u32,
    run: Run,
}

struct Step {
    action: Action,
    weight: usize,
}

enum Action {
    Write(Write),
    Script(usize, Script),
    Call {
        member: usize,
        /// The index of its member and route, and how many steps have had that before it.
        line: usize,
        number: u64,
        fused: Box<Fused>,
    },
}

/// The state of one replay.
#[derive(Default)]
struct Run {
    /// For each step, how many of those that it follows are unfinished.
    waiting: Vec<usize>,
    /// Each with whether the limit applies to it, so that those without come first.
    ready: BinaryHeap<Reverse<(bool, usize)>>,
    /// For each step, whether it is not a script.
    is_limited: Vec<bool>,
    /// The first of those that is unfinished.
    earliest: usize,
    unfinished: usize,
    weight: usize,
    /// Whether the agreement has used the number that the replay has among collectives.
    is_first: bool,
    failure: Option<Error>,
}

impl Program {
    /// `lines` has each member and route of the nodes.
    pub fn new(
        (nodes, members, lines): (&[Node], &[MemberRef], &[(usize, Route)]),
        order: &Order,
        in_flight: &mut InFlight,
    ) -> Result<Self> {
        let (mut step_of, mut used) = (vec![0; nodes.len()], vec![0; lines.len()]);
        let mut steps = Vec::new();
        for (index, merged) in order.steps.iter().enumerate() {
            merged.iter().for_each(|&node| step_of[node] = index);
            let calls = merged.iter().filter_map(|&node| match &nodes[node].work {
                Work::Call(_, call) => Some(&**call),
                _ => None,
            });
            let calls: Vec<_> = calls.collect();
            steps.push(match nodes[merged[0]].work {
                Work::Write(write) => Step::write(write),
                Work::Script(member, ref script) => {
                    Step { action: Action::Script(member, script.clone()), weight: 0 }
                }
                Work::Call(member, ref call) => {
                    let (route, position) =
                        (Route::of(call.head.pattern), members[member].position());
                    if route.peer() == Some(position.rank) {
                        steps.push(Step::write(own_transfer(&calls)));
                        continue;
                    }
                    let fused = Box::new(match calls[..] {
                        [only] => Fused::alone(only),
                        _ => Fused::new(&calls, position)?,
                    });
                    let (runtime, group) = in_flight.runtime(member)?;
                    runtime.lock().state.prepare(group, &fused.call.request());
                    let line = lines.iter().take_while(|&&it| it != (member, route)).count();
                    used[line] += 1;
                    let weight = match route {
                        Route::Everyone => fused.call.bytes(position).clamp(4 * LIGHT, CAPACITY),
                        Route::To(_) | Route::From(_) => LIGHT,
                    };
                    Step {
                        action: Action::Call { member, line, number: used[line] - 1, fused },
                        weight,
                    }
                }
            });
        }
        let edges = nodes.iter().zip(&step_of).flat_map(|(node, &later)| {
            node.after.iter().map(|&earlier| step_of[earlier]).map(move |earlier| (earlier, later))
        });
        let dag = Dag::new(steps.len(), edges);
        let is_limited =
            steps.iter().map(|step| !matches!(step.action, Action::Script(..))).collect();
        let run =
            Run { ready: BinaryHeap::with_capacity(steps.len()), is_limited, ..Run::default() };
        in_flight.tasks.reserve(steps.len().min(MOST_AT_ONCE + 1));
        Ok(Self { steps, dag, digest: (order.digest >> 32) as u32, run })
    }

    pub fn len(&self) -> usize {
        self.steps.len()
    }

    pub fn rewind(&mut self, is_first: bool) {
        let run = &mut self.run;
        run.waiting.clone_from(&self.dag.leaders);
        run.ready.clear();
        let first = (0..run.waiting.len()).filter(|&it| run.waiting[it] == 0);
        run.ready.extend(first.map(|it| Reverse((run.is_limited[it], it))));
        (run.earliest, run.weight, run.is_first, run.failure) = (0, 0, is_first, None);
        run.unfinished = run.waiting.len();
        run.find_earliest();
    }

    /// `reserved` is the replay's envelope on each line. Steps after a failed one still run, since
    /// the peers of other communicators count on them.
    pub fn poll(
        &mut self,
        in_flight: &mut InFlight,
        reserved: &[Envelope],
        effort: Effort,
    ) -> Progress<Result<()>> {
        let mut budget = effort.budget();
        while budget > 0
            && let Some(&Reverse((is_limited, next))) = self.run.ready.peek()
            && (!is_limited
                || next == self.run.earliest
                || self.run.weight + self.steps[next].weight <= CAPACITY)
        {
            budget = budget.saturating_sub(self.start_next(in_flight, reserved));
        }
        let Self { steps, dag, run, .. } = self;
        let progress = in_flight.sweep(effort, |index, result| {
            if let (Action::Call { fused, .. }, Ok(())) = (&steps[index].action, &result) {
                fused.unpacks.iter().for_each(Write::run);
            }
            run.weight -= steps[index].weight;
            run.finish(index, result, dag);
        });
        if run.unfinished == 0 {
            return Progress::Done(run.failure.take().map_or(Ok(()), Err));
        }
        // Brief waits are part of a large call, and a second one would only take its cache.
        let needed = if run.weight < CAPACITY { Effort::Thorough } else { Effort::BeforeSleep };
        let may_widen = effort >= needed && in_flight.tasks.len() < MOST_AT_ONCE;
        match progress {
            _ if budget < effort.budget() => Progress::Moved,
            Progress::Stuck { .. } | Progress::Sleep(_) if may_widen && !run.ready.is_empty() => {
                self.start_next(in_flight, reserved);
                Progress::Moved
            }
            progress => progress,
        }
    }

    /// Starts the earliest step that is ready, and returns what that has cost.
    fn start_next(&mut self, in_flight: &mut InFlight, reserved: &[Envelope]) -> usize {
        let Some(Reverse((_, index))) = self.run.ready.pop() else { return 0 };
        let Step { action, weight } = &self.steps[index];
        let copied = match action {
            Action::Write(write) if write.left <= Effort::Glance.budget() => {
                write.run();
                self.run.finish(index, Ok(()), &self.dag);
                return write.left.max(1);
            }
            Action::Write(write) => {
                in_flight.tasks.push((index, Task::Write(*write)));
                0
            }
            Action::Script(member, Script { steps, output_bytes }) => {
                in_flight
                    .launch_job(index, *member, |it, id| it.begin_steps(id, steps, *output_bytes));
                0
            }
            &Action::Call { member, line, number, ref fused } => {
                let is_taken =
                    self.run.is_first && Route::of(fused.call.head.pattern).peer().is_none();
                // One step has the replay's own key, to meet whatever else a peer does in its place.
                let mut mark = match number {
                    0 if !is_taken => reserved[line],
                    _ => in_graph(reserved[line], number),
                };
                mark.fingerprint[1] ^= u64::from(self.digest) << 32;
                fused.packs.iter().for_each(Write::run);
                in_flight.launch(index, member, &[fused.call.request()], mark);
                if fused.packs.is_empty() { 0 } else { *weight }
            }
        };
        self.run.weight += weight;
        copied + STEP_COST
    }
}

impl Run {
    fn finish(&mut self, step: usize, result: Result<()>, dag: &Dag) {
        if let Err(error) = result {
            self.failure.get_or_insert(error);
        }
        (self.waiting[step], self.unfinished) = (FINISHED, self.unfinished - 1);
        self.find_earliest();
        for &follower in &dag.followers[step] {
            self.waiting[follower] -= 1;
            if self.waiting[follower] == 0 {
                self.ready.push(Reverse((self.is_limited[follower], follower)));
            }
        }
    }

    fn find_earliest(&mut self) {
        while let Some(&waiting) = self.waiting.get(self.earliest)
            && (waiting == FINISHED || !self.is_limited[self.earliest])
        {
            self.earliest += 1;
        }
    }
}

impl Step {
    fn write(write: Write) -> Self {
        Self { action: Action::Write(write), weight: write.left.min(CAPACITY) }
    }
}

/// The copy that a send to this very rank and its receive amount to.
fn own_transfer(halves: &[&Call]) -> Write {
    let is_send = |call: &Call| matches!(Route::of(call.head.pattern), Route::To(_));
    let (send, receive) = if is_send(halves[0]) { (0, 1) } else { (1, 0) };
    let ((from, sent), (into, room)) =
        (halves[send].input.block(0), halves[receive].output.block(0));
    Write::copy(from, into, sent.min(room))
}
