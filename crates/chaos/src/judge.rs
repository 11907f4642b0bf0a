//! What each rank must have been told.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use hccl::ErrorKind;

use crate::report::{self, Ending, Failure, STRUCK};
use crate::scenario::{Fault, Scenario};

/// Returns the time from the fault to the last error of a rank other than the victim.
pub fn judge(scenario: &Scenario, folder: &Path) -> Result<Option<Duration>> {
    let Scenario { size, victim, fault, .. } = scenario;
    let mut last_error = None;
    for rank in 0..*size {
        // The supervisor has waited for all that must end.
        let Some(ending) = report::read::<Ending>(folder, &report::ending_of(rank)) else {
            continue;
        };
        check_ending(scenario, rank, &ending)
            .with_context(|| format!("rank {rank} has {ending:?}"))?;
        if let Ending::Failed { at, .. } = ending {
            last_error = last_error.max(Some(at).filter(|_| rank != *victim));
        }
    }

    // A rank that is cut off, or has woken, has its own view of who is silent.
    let is_witness = |rank: &usize| rank != victim || !fault.loses_victim();
    let warnings = report::warnings(folder, (0..*size).filter(is_witness));
    let due = match fault {
        Fault::Late => Some(format!("rank {victim}, which is alive but late")),
        Fault::Freeze | Fault::Cut => Some(format!("rank {victim}, which is unresponsive")),
        Fault::Cycle(_) | Fault::Crossed { .. } => Some("cycle".to_owned()),
        _ => None,
    };
    match (&warnings[..], due) {
        ([], None) => {}
        ([only], Some(words)) if only.contains(&words) => {}
        (_, due) => bail!("the warnings should be {due:?}, but are {warnings:?}"),
    }

    let struck: Option<SystemTime> = report::read(folder, STRUCK);
    Ok(last_error.zip(struck).and_then(|(last, struck)| last.duration_since(struck).ok()))
}

fn check_ending(scenario: &Scenario, rank: usize, ending: &Ending) -> Result<()> {
    let Scenario { size, victim, fault, .. } = scenario;
    match ending {
        Ending::Wrong { .. } => bail!("a wrong result"),
        Ending::Finished => ensure!(fault.is_harmless(), "no error"),
        // Any error will do: the others may have left, and it cannot know why.
        Ending::Failed { .. } if rank == *victim && fault.loses_victim() => {}
        Ending::Failed { error, lost, regrouped, .. } => {
            check_error(scenario, rank, error)?;
            ensure!(lost.contains(victim) || !fault.loses_victim(), "the victim is not lost");
            // Half of the ranks go on only with the first, or after its exit.
            let is_outvoted =
                (*size, *victim) == (2, 0) && !matches!(fault, Fault::Kill { .. } | Fault::Exit);
            match regrouped {
                Some(outcome) if is_outvoted => {
                    let is_refused =
                        outcome.as_ref().is_err_and(|it| it.message.contains("too few"));
                    ensure!(is_refused, "the survivor was not refused for lack of a quorum");
                }
                Some(outcome) => ensure!(*outcome == Ok(size - 1), "the survivors did not regroup"),
                None => {}
            }
        }
    }
    Ok(())
}

fn check_error(scenario: &Scenario, rank: usize, error: &Failure) -> Result<()> {
    let (victim, ranks) = (scenario.victim, error.ranks.as_slice());
    let has_victim = ranks.contains(&victim);
    let (kind, blames_rightly, words): (_, _, &[&str]) = match &scenario.fault {
        Fault::None | Fault::Late => bail!("an error without a fault"),
        Fault::Outage(_) | Fault::NicFailure(..) | Fault::Resets(_) => bail!("no link has healed"),
        Fault::Kill { .. } | Fault::Exit => (ErrorKind::PeerLost, ranks == [victim], &["(host "]),
        Fault::Abort => (ErrorKind::Aborted, ranks == [victim], &[]),
        Fault::Freeze | Fault::Cut => (ErrorKind::Timeout, ranks == [victim], &["unresponsive"]),
        Fault::LastingCut => (ErrorKind::PeerLost, ranks == [victim], &["has not answered"]),
        Fault::FinalReset => (ErrorKind::PeerLost, has_victim && ranks.len() == 2, &["reset"]),
        Fault::Mismatch(_) => (ErrorKind::Mismatch, has_victim && ranks.len() == 2, &[" but "]),
        Fault::Cycle(members) => {
            let is_whole =
                ranks.len() == members.len() && members.iter().all(|it| ranks.contains(it));
            (ErrorKind::Timeout, is_whole, &["cycle"])
        }
        Fault::Crossed { .. } => (ErrorKind::Timeout, has_victim && ranks.len() >= 2, &["cycle"]),
        Fault::Absent => (ErrorKind::Timeout, ranks == [victim], &[]),
        Fault::Twice(other) => (ErrorKind::Mismatch, ranks == [*other], &[]),
        Fault::BadSetting => (error.kind, rank == victim || ranks == [victim], &["HCCL_BUFFSIZE"]),
    };
    ensure!(blames_rightly, "a wrong culprit");
    ensure!(error.kind == kind, "the kind is not {kind:?}");
    ensure!(words.iter().all(|word| error.message.contains(word)), "it lacks {words:?}");
    Ok(())
}
