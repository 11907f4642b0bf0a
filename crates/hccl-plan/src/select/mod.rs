//! Chooses a plan from what all ranks of a call share.

mod candidates;
mod cost;
mod float8;
mod load;
mod one_server;
mod policy;
#[cfg(test)]
mod tests;

use candidates::{between_domains, candidates};
pub use cost::estimate;
pub use float8::float8_reason;
pub(crate) use one_server::MESH_MAX_RANKS;
pub use policy::{Policy, Preference};

use crate::plan::Plan;
use crate::schedule::Collective;
use crate::topology::Topology;

/// Sizes between two powers of two get the same plan. Zero has a class of its own.
const SIZE_CLASSES: usize = usize::BITS as usize + 1;

/// The plan for a call whose blocks add up to `bytes`. The ranks of an `AllToAll` need not agree on
/// that: the plans that they may get work together, and do no arithmetic.
pub fn select(collective: Collective, topology: &Topology, bytes: usize, policy: &Policy) -> Plan {
    if topology.is_flat() {
        return one_server::select(collective, topology.ranks(), bytes, policy);
    }
    ranking(collective, topology, bytes, policy)[0].0
}

/// Why [`select`] chooses as it does, in words for a log.
pub fn reason(
    collective: Collective,
    topology: &Topology,
    bytes: usize,
    policy: &Policy,
) -> String {
    if policy.strict && collective.reduces() {
        return "strict mode needs one fold in rank order".into();
    }
    if policy.algorithm.is_some() {
        return "the algorithm is forced".into();
    }
    if topology.is_flat() {
        return format!("it is the rule for this size and {topology}");
    }
    if topology.servers() > 1 && policy.preference(collective) != Preference::default() {
        return "HCCL_ALGO asks for it".into();
    }
    let ranking = ranking(collective, topology, bytes, policy);
    let (best, seconds) = ranking[0];
    let mut reason = format!("the cost model gives it {:.0} us for {topology}", seconds * 1e6);
    if let Some((next, seconds)) = ranking.iter().find(|(plan, _)| plan.algorithm != best.algorithm)
    {
        reason += &format!(", and {next} {:.0} us", seconds * 1e6);
    }
    reason
}

/// The candidates and their seconds, the cheapest first. A tie goes to the earlier candidate.
fn ranking(
    collective: Collective,
    topology: &Topology,
    bytes: usize,
    policy: &Policy,
) -> Vec<(Plan, f64)> {
    let bytes = bytes.checked_ilog2().map_or(0, |log| 1 << log);
    let plans = if topology.servers() > 1 {
        candidates(collective, topology, policy)
    } else {
        let rule = one_server::select(collective, topology.ranks(), bytes, policy);
        [vec![rule], between_domains(collective, topology, policy)].concat()
    };
    let priced = |plan| (plan, estimate(plan, collective, topology, bytes, topology.links()));
    let mut ranking: Vec<_> = plans.into_iter().map(priced).collect();
    ranking.sort_by(|(_, a), (_, b)| a.total_cmp(b));
    ranking
}

/// [`select`] for one communicator, at the cost of a look-up.
#[derive(Clone, Debug)]
pub struct Selector {
    topology: Topology,
    policy: Policy,
    /// By collective and size class, filled on first use. Ranks that are equally near need none.
    choices: Vec<[Option<Plan>; SIZE_CLASSES]>,
    /// Likewise for 8-bit floats, and empty until they are used.
    float8_choices: Vec<[Option<Plan>; SIZE_CLASSES]>,
}

impl Selector {
    /// A selector that has chosen nothing yet.
    pub fn new(topology: Topology, policy: Policy) -> Self {
        let kinds = if topology.is_flat() { 0 } else { Collective::KINDS };
        Self {
            topology,
            policy,
            choices: vec![[None; SIZE_CLASSES]; kinds],
            float8_choices: Vec::new(),
        }
    }

    /// The same as [`select`].
    #[inline(always)]
    pub fn select(&mut self, collective: Collective, bytes: usize) -> Plan {
        if self.choices.is_empty() {
            return one_server::select(collective, self.topology.ranks(), bytes, &self.policy);
        }
        self.look_up(collective, bytes)
    }

    #[inline(never)]
    fn look_up(&mut self, collective: Collective, bytes: usize) -> Plan {
        *self.choices[collective.kind()][bytes.leading_zeros() as usize]
            .get_or_insert_with(|| select(collective, &self.topology, bytes, &self.policy))
    }

    /// The plan for a sum or a product of 8-bit floats. Unless it [is one fold](Plan::is_one_fold),
    /// it is meant for their `f32`s.
    pub fn select_float8(&mut self, collective: Collective, bytes: usize) -> Plan {
        let select = || float8::select(collective, &self.topology, bytes, &self.policy);
        if self.choices.is_empty() {
            return select();
        }
        self.float8_choices.resize(Collective::KINDS, [None; SIZE_CLASSES]);
        *self.float8_choices[collective.kind()][bytes.leading_zeros() as usize]
            .get_or_insert_with(select)
    }

    /// Where the ranks are.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }
}
