//! All ranks' schedules together, for the simulator and the streaming verifier.

use std::borrow::Cow;

use crate::levels::round_robin;
use crate::plan::{Algorithm, Plan, Route};
use crate::schedule::{Collective, Round, Schedule};
use crate::topology::Topology;

/// The most rounds, sends and operands to hold, which take some hundreds of mebibytes.
const MAX_HELD: usize = 24 << 20;

/// Told now and then what fraction of a long job is done.
pub type Progress<'a> = &'a mut dyn FnMut(f64);

/// Every rank's part in one collective.
#[derive(Clone, Debug)]
pub struct Ensemble {
    pub(crate) collective: Collective,
    pub(crate) ranks: usize,
    /// For an all-to-all among neighbours, the ranks that each one receives from.
    sources: Option<Vec<Vec<usize>>>,
    parts: Parts,
}

#[derive(Clone, Debug)]
enum Parts {
    Held(Vec<Schedule>),
    /// An all-to-all's rounds grow with the square of the ranks, so they are made as they are played.
    RoundRobin {
        topology: Topology,
        rounds: usize,
    },
}

impl Ensemble {
    /// From any schedules, in rank order.
    pub fn new(collective: Collective, schedules: Vec<Schedule>) -> Self {
        Self { collective, ranks: schedules.len(), sources: None, parts: Parts::Held(schedules) }
    }

    /// From what `schedule_of` returns, once, for each rank, unless that is too long to hold.
    pub fn from_fn(
        collective: Collective,
        ranks: usize,
        schedule_of: impl Fn(usize) -> Schedule,
        progress: Progress<'_>,
    ) -> Option<Self> {
        let (mut schedules, mut room) = (Vec::new(), MAX_HELD);
        for rank in 0..ranks {
            let mut schedule = schedule_of(rank);
            schedule.rounds.shrink_to_fit();
            room = room.checked_sub(size(&schedule))?;
            schedules.push(schedule);
            progress(rank as f64 / ranks as f64);
        }
        Some(Self::new(collective, schedules))
    }

    /// Narrows an all-to-all, so that each rank must get only the blocks of its `sources`.
    pub fn among_neighbours(self, sources: Vec<Vec<usize>>) -> Self {
        assert!(self.collective == Collective::AllToAll && sources.len() == self.ranks);
        Self { sources: Some(sources), ..self }
    }

    /// The schedules of a plan, unless they are too long to hold.
    pub fn of_plan(
        plan: Plan,
        collective: Collective,
        topology: &Topology,
        progress: Progress<'_>,
    ) -> Option<Self> {
        let ranks = topology.ranks();
        let is_pairwise =
            collective == Collective::AllToAll && plan.algorithm == Algorithm::Pairwise;
        if is_pairwise || plan.route == Route::RoundRobin {
            // The ranks of one server meet as servers of one rank each would.
            let topology = match plan.route {
                Route::RoundRobin => topology.clone(),
                _ => Topology::uniform(ranks, 1),
            };
            let parts = Parts::RoundRobin { rounds: round_robin::rounds(&topology), topology };
            return Some(Self { collective, ranks, sources: None, parts });
        }
        // One rank that is neither root nor leader shows most hopeless cases at once.
        let sample = plan.schedule(collective, topology, ranks.checked_sub(1)?);
        if size(&sample) * ranks > MAX_HELD {
            return None;
        }
        Self::from_fn(collective, ranks, |rank| plan.schedule(collective, topology, rank), progress)
    }

    /// Every rank's schedule, in rank order.
    pub fn schedules(&self) -> Cow<'_, [Schedule]> {
        match &self.parts {
            Parts::Held(schedules) => Cow::Borrowed(schedules),
            Parts::RoundRobin { topology, .. } => {
                (0..self.ranks).map(|rank| round_robin::schedule(topology, rank)).collect()
            }
        }
    }

    /// For an all-to-all among neighbours, the ranks that each one receives from.
    pub fn sources(&self) -> Option<&[Vec<usize>]> {
        self.sources.as_deref()
    }

    /// The first `most` rounds of a longer round robin, all of whose rounds are alike.
    pub(crate) fn opening(&self, most: usize) -> Option<Self> {
        let Parts::RoundRobin { topology, rounds } = &self.parts else { return None };
        let parts = || Parts::RoundRobin { topology: topology.clone(), rounds: most };
        (*rounds > most).then(|| Self { parts: parts(), sources: None, ..*self })
    }

    /// How many blocks `rank` cuts the data into.
    pub(crate) fn blocks(&self, rank: usize) -> usize {
        match &self.parts {
            Parts::Held(schedules) => schedules[rank].blocks,
            Parts::RoundRobin { .. } => self.ranks,
        }
    }

    /// The rounds of all ranks together.
    pub(crate) fn rounds(&self) -> usize {
        match &self.parts {
            Parts::Held(schedules) => schedules.iter().map(|schedule| schedule.rounds.len()).sum(),
            Parts::RoundRobin { rounds, .. } => self.ranks * rounds,
        }
    }

    /// A measure of the work to play one chunk.
    pub(crate) fn size(&self) -> usize {
        match &self.parts {
            Parts::Held(schedules) => schedules.iter().map(size).sum(),
            Parts::RoundRobin { .. } => 3 * self.rounds(),
        }
    }

    pub(crate) fn round(&self, rank: usize, index: usize) -> Option<Cow<'_, Round>> {
        match &self.parts {
            Parts::Held(schedules) => schedules[rank].rounds.get(index).map(Cow::Borrowed),
            Parts::RoundRobin { topology, rounds } => {
                (index < *rounds).then(|| Cow::Owned(round_robin::round(topology, rank, index)))
            }
        }
    }
}

fn size(schedule: &Schedule) -> usize {
    schedule.rounds.iter().map(Round::size).sum()
}
