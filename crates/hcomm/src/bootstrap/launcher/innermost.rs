//! Which launcher started this process. Launchers start one another, and variables are inherited.

use std::cell::LazyCell;

use super::known::{
    HCCL_RUN, HINTS, LAUNCHERS, Launcher, SRUN, TABLE, TORCHRUN, Variables, torchruns_id,
};
use crate::bootstrap::Refusal;
use crate::sys::process::Ancestor;

/// The launcher whose variables were set nearest to this process.
pub(super) fn innermost(
    variable: Variables<'_>,
    ancestors: impl FnOnce() -> Vec<Ancestor>,
) -> Result<Option<&'static Launcher>, Refusal> {
    let ancestors = LazyCell::new(ancestors);
    // How many generations have had these values. One in between may not show its own.
    let age = |names: &[&str]| {
        let values = Vec::from_iter(names.iter().map(|&name| (name, variable(name))));
        let has_them = |it: &Ancestor| {
            values.iter().all(|(name, value)| it.variables.get(*name) == value.as_ref())
        };
        ancestors.iter().rposition(has_them).map_or(0, |index| index + 1)
    };
    let age_of = |it: &Launcher| {
        let mut names = [&[it.rank, it.ranks], it.job].concat();
        names.retain(|name| !name.starts_with('-'));
        age(&names)
    };
    let is_set = |it: &Launcher| {
        variable(it.rank).is_some()
            && variable(it.ranks).is_some_and(|value| *it != TABLE || !value.is_empty())
    };
    let mut found = Vec::from_iter(LAUNCHERS.into_iter().filter(|it| is_set(it)));
    let mut hints = hints(variable, &found);
    let is_copy = |ours, theirs| variable(ours) == variable(theirs);
    if is_copy(HCCL_RUN.rank, TORCHRUN.rank)
        && is_copy(HCCL_RUN.ranks, TORCHRUN.ranks)
        && torchruns_id(variable).is_none()
    {
        // `hccl run` sets both pairs.
        found.retain(|&it| *it != TORCHRUN);
    }
    if is_set(&SRUN) && variable("SLURM_PTY_PORT").is_some() {
        // Only the first task has the terminal, so what is typed there runs in no other.
        let step = age_of(&SRUN);
        if ancestors[..step].iter().any(|it| it.is_prompt) {
            found.retain(|it| age_of(it) < step);
            hints.retain(|hint| age(&[hint.name]) < step);
        }
    }
    // Programs copy a table's variables into PyTorch's, and only the table has the addresses.
    if is_set(&TABLE) && is_set(&TORCHRUN) && torchruns_id(variable).is_none() {
        let is_same =
            TABLE.place(variable).is_ok_and(|table| TORCHRUN.place(variable) == Ok(table));
        found.retain(|&it| *it != TORCHRUN || !is_same);
    }
    if found.len() > 1 {
        let youngest = found.iter().map(|it| age_of(it)).min().unwrap_or(0);
        found.retain(|it| age_of(it) == youngest);
        found = break_tie(found, &ancestors[youngest..], variable)?;
    }
    let launcher = found.first().copied();
    if launcher.is_none() && variable(TABLE.ranks).is_some_and(|path| !path.is_empty()) {
        return Ok(Some(&TABLE));
    }
    if hints.is_empty() {
        return Ok(launcher);
    }
    let is_alone = launcher.map_or(Ok((0, 1)), |it| it.place(variable))?.1 == 1;
    hints.retain(|hint| match (age(&[hint.name]), launcher.map(|it| (it, age_of(it)))) {
        // Open MPI's `MPI_Init` sets `PMIX_RANK` in a process that no launcher started.
        (0, _) if hint.value == 0 => false,
        (_, None) => true,
        (age, Some((_, theirs))) if age < theirs => is_alone || hint.is_a_launchers,
        (age, Some((_, theirs))) => {
            let is_its = |it: &&Launcher| is_set(it) && !by_script(it) && age_of(it) == age;
            age == theirs && is_alone && (hint.value > 0 || !LAUNCHERS.iter().any(is_its))
        }
    });
    if hints.is_empty() { Ok(launcher) } else { Err(unreadable(&hints)) }
}

/// Whether a script may have set its variables, just before `exec`, which leaves no ancestor.
fn by_script(launcher: &Launcher) -> bool {
    [&TABLE, &TORCHRUN].contains(&launcher)
}

/// Narrows down launchers whose variables appeared together, as when a daemon hands a task the
/// whole environment of `srun`. The `elders` are the ancestors from before that.
fn break_tie(
    mut tied: Vec<&'static Launcher>,
    elders: &[Ancestor],
    variable: Variables<'_>,
) -> Result<Vec<&'static Launcher>, Refusal> {
    if tied.contains(&&HCCL_RUN) {
        tied.retain(|&it| *it != TABLE);
    }
    let parent = elders.iter().find_map(|elder| {
        let is_its = |it: &&Launcher| it.parents.iter().any(|name| elder.program.starts_with(name));
        tied.iter().copied().find(is_its)
    });
    tied.retain(|&it| parent.is_none_or(|parent| it == parent || by_script(it)));
    if tied.len() == 1 {
        return Ok(tied);
    }
    let claims = tied.iter().map(|&it| Ok((it, it.place(variable)?)));
    let mut claims = claims.collect::<Result<Vec<_>, Refusal>>()?;
    // With firm evidence of a job, a job of one is somebody's default.
    let is_a_job = |&(_, (_, ranks)): &(_, (usize, usize))| ranks > 1;
    if (parent.is_some() || tied.contains(&&TABLE)) && claims.iter().any(is_a_job) {
        claims.retain(is_a_job);
    }
    if claims.iter().all(|claim| claim.1 == claims[0].1) {
        return Ok(claims.into_iter().map(|claim| claim.0).collect());
    }
    let show = |name| format!("{name}={}", variable(name).unwrap_or_default());
    let pairs = claims.iter().map(|(it, _)| format!("{} {}", show(it.rank), show(it.ranks)));
    Err(Refusal::Launcher(format!(
        "the launchers' variables disagree, and nothing shows which were set last: {}; \
         unset those that are not meant for this program",
        Vec::from_iter(pairs).join(", but ")
    )))
}

struct Hint {
    name: &'static str,
    value: usize,
    /// No script sets it.
    is_a_launchers: bool,
}

/// The hints that are set, and belong to none of the launchers that were `found`.
fn hints(variable: Variables<'_>, found: &[&Launcher]) -> Vec<Hint> {
    let read = |(name, least)| {
        let value = variable(name)?.trim().parse().ok().filter(|&value| value >= least)?;
        let is_explained = found
            .iter()
            .any(|it| [it.rank, it.ranks].contains(&name) || *it == &TABLE && name == "RANK_SIZE");
        (!is_explained).then_some(Hint { name, value, is_a_launchers: least == 0 })
    };
    HINTS.into_iter().filter_map(read).collect()
}

fn unreadable(hints: &[Hint]) -> Refusal {
    let values = Vec::from_iter(hints.iter().map(|it| format!("{} is {}", it.name, it.value)));
    Refusal::Launcher(format!(
        "{}, but nothing says where the other ranks are; start them with `hccl run`, torchrun, \
         srun or mpirun (without -pmi-port), or set RANK and WORLD_SIZE, or RANK_ID and \
         RANK_TABLE_FILE; to run alone, unset what is named first",
        values.join(" and ")
    ))
}
