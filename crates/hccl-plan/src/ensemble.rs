//! All ranks' schedules together, for the simulator and the streaming verifier.

use std::borrow::Cow;

use crate::algorithms::{Seat, pairwise};
use crate::plan::{Algorithm, Plan};
use crate::schedule::{Collective, Round, Schedule};
use crate::topology::Topology;

/// The most rounds, sends and operands to hold, which take about a gibibyte.
const MAX_HELD: usize = 12 << 20;

/// Told now and then what fraction of a long job is done.
pub type Progress<'a> = &'a mut dyn FnMut(f64);

/// Every rank's part in one collective.
#[derive(Clone, Debug)]
pub struct Ensemble {
    pub(crate) collective: Collective,
    pub(crate) ranks: usize,
    parts: Parts,
}

#[derive(Clone, Debug)]
enum Parts {
    Held(Vec<Schedule>),
    /// An all-to-all's rounds grow with the square of the ranks, so they are made as they are played.
    RoundRobin {
        rounds: usize,
    },
}

impl Ensemble {
    /// From any schedules, in rank order.
    pub fn new(collective: Collective, schedules: Vec<Schedule>) -> Self {
        Self { collective, ranks: schedules.len(), parts: Parts::Held(schedules) }
    }

    /// The schedules of a plan, unless they are too long to hold.
    pub fn of_plan(
        plan: Plan,
        collective: Collective,
        topology: &Topology,
        progress: Progress<'_>,
    ) -> Option<Self> {
        let ranks = topology.ranks();
        if collective == Collective::AllToAll && plan.algorithm() == Algorithm::Pairwise {
            return Some(Self { collective, ranks, parts: Parts::RoundRobin { rounds: ranks } });
        }
        // One rank that is neither root nor leader shows most hopeless cases at once.
        let sample = plan.schedule(collective, topology, ranks.checked_sub(1)?);
        let mut room = (size(&sample) * ranks <= MAX_HELD).then_some(MAX_HELD)?;
        let mut schedules = Vec::with_capacity(ranks);
        for rank in 0..ranks {
            let mut schedule = plan.schedule(collective, topology, rank);
            schedule.rounds.shrink_to_fit();
            room = room.checked_sub(size(&schedule))?;
            schedules.push(schedule);
            progress(rank as f64 / ranks as f64);
        }
        Some(Self::new(collective, schedules))
    }

    /// The first `most` rounds of a longer round robin, all of whose rounds are alike.
    pub(crate) fn opening(&self, most: usize) -> Option<Self> {
        let is_longer = matches!(self.parts, Parts::RoundRobin { rounds } if rounds > most);
        is_longer.then_some(Self { parts: Parts::RoundRobin { rounds: most }, ..*self })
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
            Parts::RoundRobin { rounds } => self.ranks * rounds,
        }
    }

    /// A measure of the work to play one pass.
    pub(crate) fn size(&self) -> usize {
        match &self.parts {
            Parts::Held(schedules) => schedules.iter().map(size).sum(),
            Parts::RoundRobin { .. } => 3 * self.rounds(),
        }
    }

    pub(crate) fn round(&self, rank: usize, index: usize) -> Option<Cow<'_, Round>> {
        match &self.parts {
            Parts::Held(schedules) => schedules[rank].rounds.get(index).map(Cow::Borrowed),
            Parts::RoundRobin { rounds } => (index < *rounds)
                .then(|| Cow::Owned(pairwise::meeting(Seat { rank, ranks: self.ranks }, index))),
        }
    }
}

fn size(schedule: &Schedule) -> usize {
    let operands =
        |round: &Round| round.folds.iter().map(|fold| fold.operands.len()).sum::<usize>();
    schedule.rounds.iter().map(|round| 1 + round.sends.len() + operands(round)).sum()
}
