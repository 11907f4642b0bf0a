//! The meaning of `HCCL_ALGO`.

use hccl_plan::Collective::{self, *};
use hccl_plan::{Algorithm, Policy, Preference};

/// The uneven forms share their schedules with the even ones, and so their preferences.
const OPERATORS: &[(&[&str], Collective)] = &[
    (&["allreduce"], AllReduce),
    (&["allgather", "allgatherv"], AllGather),
    (&["reducescatter", "reducescatterv"], ReduceScatter),
    (&["broadcast"], Broadcast { root: 0 }),
    (&["reduce"], Reduce { root: 0 }),
    (&["scatter"], Scatter { root: 0 }),
    (&["alltoall", "alltoallv", "alltoallvc"], AllToAll),
    (&[], Gather { root: 0 }),
];

/// Reads a value that is in lower case and has no blanks. An operator's own entry beats one for
/// all operators, wherever it stands.
pub(super) fn parse(text: &str) -> Option<Policy> {
    let mut policy = Policy::default();
    let entries = text.split_terminator('/');
    for levels in entries.clone().filter(|entry| !entry.contains('=')) {
        let preference = parse_levels(levels)?;
        // As in HCCL, naming Pairwise for all operators leaves all but the all-to-alls adaptive.
        let only_all_to_all = preference.between_servers == Some(Algorithm::Pairwise);
        for &(_, collective) in OPERATORS {
            if collective == AllToAll || !only_all_to_all {
                policy.prefer(collective, preference);
            }
        }
    }
    for (name, levels) in entries.filter_map(|entry| entry.split_once('=')) {
        let &(_, collective) = OPERATORS.iter().find(|(names, _)| names.contains(&name))?;
        policy.prefer(collective, parse_levels(levels)?);
    }
    Some(policy)
}

fn parse_levels(text: &str) -> Option<Preference> {
    let mut preference = Preference::default();
    for level in text.split_terminator(';') {
        match level.split_once(':')? {
            ("level0", "na" | "fullmesh") | ("level1" | "level2", "na") => {}
            ("level1", name) => preference.between_servers = Some(algorithm(name)?),
            ("level2", name) => preference.between_pods = Some(algorithm(name)?),
            _ => return None,
        }
    }
    (!text.is_empty()).then_some(preference)
}

/// By HCCL's name or by ours.
fn algorithm(name: &str) -> Option<Algorithm> {
    match name {
        "h-d_r" => Some(Algorithm::Rhd),
        "nhr_v1" => Some(Algorithm::Nhr),
        _ => Algorithm::ALL.iter().copied().find(|algorithm| algorithm.to_string() == name),
    }
}

#[cfg(test)]
mod tests {
    use hccl_plan::Algorithm::*;

    use super::*;

    fn asked(text: &str, collective: Collective) -> [Option<Algorithm>; 2] {
        let preference = parse(text).unwrap().preference(collective);
        [preference.between_servers, preference.between_pods]
    }

    #[test]
    fn an_operator_beats_the_entry_for_all() {
        let text = "reduce=level0:na;level1:nb/level0:na;level1:h-d_r;level2:ring";
        assert_eq!(asked(text, Reduce { root: 3 }), [Some(Nb), None]);
        assert_eq!(asked(text, AllReduce), [Some(Rhd), Some(Ring)]);
    }

    #[test]
    fn operators_left_out_stay_adaptive() {
        assert_eq!(asked("allgatherv=level1:nhr_v1", AllGather), [Some(Nhr), None]);
        assert_eq!(asked("allgatherv=level1:nhr_v1", AllReduce), [None, None]);
        assert_eq!(asked("level1:pairwise", AllToAll), [Some(Pairwise), None]);
        assert_eq!(asked("level1:pairwise", AllReduce), [None, None]);
    }

    #[test]
    fn malformed_values_are_refused() {
        for text in ["ring", "allreduce=", "level1:tree", "level3:ring", "/level1:nb", "=level1:nb"]
        {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
