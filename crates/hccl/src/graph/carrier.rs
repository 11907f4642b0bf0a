//! The steps of a replay that are under way, and the communicators that they run on.

use std::sync::{Arc, Weak};
use std::time::Duration;

use hcomm::Envelope;

use super::node::Script;
use super::outline::Seating;
use crate::Communicator;
use crate::call::{Position, Request};
use crate::communicator::WeakCommunicator;
use crate::engine::{Effort, Engine, GroupId, Job, Nap, Progress, State};
use crate::error::{Error, Result};
use crate::stream::{Task, Write};

/// A sleeper hears of one engine only, and not of what one flight took from a socket for another.
/// So with several flights, it looks again this often.
const LONGEST_SHARED_NAP: Duration = Duration::from_millis(10);

/// One of a graph's communicators. Its group stays open while a replay is queued, unless it fails.
#[derive(Clone)]
pub(crate) struct Seat {
    pub handle: WeakCommunicator,
    pub engine: Weak<Engine>,
    pub group: GroupId,
    pub seating: Seating,
    pub spans_servers: bool,
}

impl Seat {
    pub fn position(&self) -> Position {
        Position { rank: self.seating.rank, ranks: self.seating.ranks }
    }

    pub fn belongs_to(&self, communicator: &Communicator) -> bool {
        self.handle.is_same_rank(communicator)
    }

    pub fn communicator(&self) -> Result<Communicator> {
        self.handle.upgrade().ok_or_else(|| self.gone())
    }

    #[cold]
    fn gone(&self) -> Error {
        let message = "one of its communicators is gone; capture it again with one that is not";
        Error::invalid(message).met_by(self.seating.rank, "replaying a graph")
    }
}

pub(super) struct Carrier {
    /// The oldest first.
    flights: Vec<Flight>,
    /// Each with the error that it had when it was closed under a replay.
    seats: Vec<(Seat, Option<Error>)>,
    /// What replaces the communicators' timeouts.
    pub timeout: Option<Duration>,
}

struct Flight {
    tag: usize,
    load: Load,
}

enum Load {
    Job(Arc<Engine>, Option<Box<Job>>),
    Write(Write),
    Over(Result<()>),
}

impl Carrier {
    pub fn new(seats: &[Seat]) -> Self {
        let seats = seats.iter().map(|seat| (seat.clone(), None)).collect();
        Self { flights: Vec::new(), seats, timeout: None }
    }

    pub fn reserve(&mut self, flights: usize) {
        self.flights.reserve(flights);
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.flights.len()
    }

    #[inline]
    pub fn engine(&self, seat: usize) -> Result<(Arc<Engine>, GroupId)> {
        match &self.seats[seat] {
            (_, Some(error)) => Err(error.clone()),
            (seat, None) => Ok((seat.engine.upgrade().ok_or_else(|| seat.gone())?, seat.group)),
        }
    }

    /// Starts `requests` as one job. Their memory must last until [`sweep`](Self::sweep) reports
    /// its end, with `tag`.
    #[inline]
    pub fn launch(&mut self, tag: usize, seat: usize, requests: &[Request<'_>], mark: Envelope) {
        self.launch_job(tag, seat, |state, group| state.begin_in_graph(group, requests, mark));
    }

    pub fn launch_script(&mut self, tag: usize, seat: usize, script: &Script) {
        let Script { steps, output_bytes } = script;
        self.launch_job(tag, seat, |state, group| state.begin_steps(group, steps, *output_bytes));
    }

    #[inline]
    fn launch_job(
        &mut self,
        tag: usize,
        seat: usize,
        begin: impl FnOnce(&mut State, GroupId) -> Result<Box<Job>>,
    ) {
        let load = self.engine(seat).and_then(|(engine, group)| {
            let mut job = begin(&mut engine.lock(), group)?;
            job.timeout = self.timeout;
            Ok(Load::Job(engine, Some(job)))
        });
        self.flights.push(Flight { tag, load: load.unwrap_or_else(|it| Load::Over(Err(it))) });
    }

    pub fn launch_write(&mut self, tag: usize, write: Write) {
        self.flights.push(Flight { tag, load: Load::Write(write) });
    }

    /// Polls every flight, and gives `land` those that are over. The answer is never `Done`.
    #[inline]
    pub fn sweep<T>(
        &mut self,
        effort: Effort,
        mut land: impl FnMut(usize, Result<()>),
    ) -> Progress<T> {
        let is_alone = self.flights.len() == 1;
        let (mut has_moved, mut oversubscribed, mut nap) = (false, false, None::<Nap>);
        self.flights.retain_mut(|Flight { tag, load }| {
            match if is_alone { load.poll(effort) } else { load.poll_among_others(effort) } {
                Progress::Done(result) => {
                    land(*tag, result);
                    has_moved = true;
                    return false;
                }
                Progress::Moved => has_moved = true,
                Progress::Stuck { oversubscribed: theirs } => oversubscribed |= theirs,
                Progress::Sleep(theirs) => nap = nap.take().or(Some(theirs)),
            }
            true
        });
        match nap {
            _ if has_moved => Progress::Moved,
            Some(nap) if is_alone => Progress::Sleep(nap),
            Some(nap) => {
                Progress::Sleep(Nap { longest: nap.longest.min(LONGEST_SHARED_NAP), ..nap })
            }
            None => Progress::Stuck { oversubscribed },
        }
    }

    /// Fails every communicator as `fail` does, and drops all flights.
    #[cold]
    pub fn ground(&mut self, fail: impl Fn(&Engine, GroupId)) {
        self.fail_all(fail);
        // A job of a failed group ends at its next poll.
        for mut flight in self.flights.drain(..).filter(|it| matches!(it.load, Load::Job(..))) {
            flight.load.poll(Effort::Glance);
        }
    }

    #[cold]
    pub fn fail_all(&self, fail: impl Fn(&Engine, GroupId)) {
        let open = (0..self.seats.len()).filter_map(|seat| self.engine(seat).ok());
        open.for_each(|(engine, group)| fail(&engine, group));
    }

    /// Lets go of a group that has failed and is being closed. Its steps fail from now on.
    #[cold]
    pub fn forget(&mut self, engine: &Engine, group: GroupId) {
        for (seat, lost) in &mut self.seats {
            if std::ptr::eq(seat.engine.as_ptr(), engine) && seat.group == group && lost.is_none() {
                *lost = engine.lock().health(group).err();
            }
        }
        for Flight { load, .. } in &mut self.flights {
            if let Load::Job(owner, Some(job)) = load
                && std::ptr::eq(&**owner, engine)
                && job.group == group
                && let Progress::Done(result) = load.poll(Effort::Glance)
            {
                *load = Load::Over(result);
            }
        }
    }
}

impl Load {
    #[inline]
    fn poll(&mut self, effort: Effort) -> Progress<Result<()>> {
        match self {
            Self::Job(engine, job) => engine.lock().poll(job, effort),
            Self::Write(write) => write.poll(effort),
            Self::Over(result) => Progress::Done(result.clone()),
        }
    }

    /// Without spinning for this one's peer while another could move.
    fn poll_among_others(&mut self, effort: Effort) -> Progress<Result<()>> {
        match self.poll(if effort == Effort::Quick { Effort::Glance } else { effort }) {
            // A glance says so too of a slice that is beyond its budget.
            Progress::Moved if effort == Effort::Quick && self.is_large() => self.poll(effort),
            progress => progress,
        }
    }

    fn is_large(&self) -> bool {
        matches!(self, Self::Job(_, Some(job)) if job.bytes > Effort::Glance.budget())
    }
}
