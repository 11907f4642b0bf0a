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

/// HCCL's names for algorithms, where they are not ours.
const ALIASES: [(&str, Algorithm); 3] =
    [("fullmesh", Algorithm::Mesh), ("H-D_R", Algorithm::Rhd), ("NHR_V1", Algorithm::Nhr)];

/// Reads a value that has no blanks, in any case. An operator's own entry beats one for all
/// operators, wherever it stands. An error quotes the word at fault, and lists the accepted ones.
pub(super) fn parse(text: &str) -> Result<Policy, String> {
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
        let operators =
            OPERATORS.iter().flat_map(|&(names, it)| names.iter().map(move |&name| (name, it)));
        policy.prefer(look_up(name, "an operator", operators)?, parse_levels(levels)?);
    }
    Ok(policy)
}

fn parse_levels(text: &str) -> Result<Preference, String> {
    let mut preference = Preference::default();
    for entry in text.strip_suffix(';').unwrap_or(text).split(';') {
        let (level, name) = entry.split_once(':').unwrap_or((entry, ""));
        let levels = ["level0", "level1", "level2"].into_iter().zip(0..);
        let number = look_up(level, "a level, as in level1:ring", levels)?;
        let ours = Algorithm::ALL.iter().map(|&it| (it.to_string(), Some(it)));
        let theirs = ALIASES.map(|(name, it)| (name.to_owned(), Some(it)));
        let names = [("NA".to_owned(), None)].into_iter().chain(theirs).chain(ours);
        let role = format!("an algorithm of level{number}");
        match number {
            0 => look_up(name, &role, [("NA", ()), ("fullmesh", ())].into_iter())?,
            1 => preference.between_servers = look_up(name, &role, names)?,
            _ => preference.between_pods = look_up(name, &role, names)?,
        }
    }
    Ok(preference)
}

fn look_up<T>(
    word: &str,
    role: &str,
    accepted: impl Iterator<Item = (impl Into<String>, T)>,
) -> Result<T, String> {
    let mut others = Vec::new();
    for (name, meaning) in accepted {
        let name: String = name.into();
        if name.eq_ignore_ascii_case(word) {
            return Ok(meaning);
        }
        others.push(name);
    }
    Err(format!("{word:?} is not {role}; use one of {}", others.join(", ")))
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
    fn fullmesh_is_taken_at_every_level() {
        assert_eq!(asked("level0:fullmesh;level1:fullmesh", AllReduce), [Some(Mesh), None]);
        assert_eq!(
            asked("AlltoAll=level0:FullMesh;level2:FULLMESH;", AllToAll),
            [None, Some(Mesh)]
        );
    }

    #[test]
    fn a_refusal_quotes_the_word_at_fault_and_lists_the_accepted_ones() {
        for (text, word, accepted) in [
            ("ring", "ring", "level0, level1, level2"),
            ("allreduce=", "", "level0, level1, level2"),
            ("level0:NA;level1:Tree", "Tree", "NA, fullmesh, H-D_R, NHR_V1, mesh, ring"),
            ("level0:ring", "ring", "NA, fullmesh"),
            ("level1", "", "NA, fullmesh"),
            ("level3:ring", "level3", "level2"),
            ("/level1:nb", "", "level0"),
            ("all_reduce=level1:nb", "all_reduce", "allreduce, allgather"),
            ("=level1:nb", "", "alltoallvc"),
        ] {
            let message = parse(text).unwrap_err();
            let quote = format!("{word:?} is not");
            assert!(message.starts_with(&quote) && message.contains(accepted), "{message}");
        }
    }
}
