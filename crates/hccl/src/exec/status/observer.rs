//! Asking jobs for the state of all their ranks.

use std::cmp::Reverse;
use std::thread;
use std::time::{Duration, Instant};

use hcomm::{Contact, Observation};

use super::answer::Directory;
use super::{Job, Presence, Rank, Verdict, Wait, page};
use crate::health::report::{Activity, Awaited, Report, Suspect};
use crate::health::survey::DEADLINE;
use crate::health::{Blame, Cause};

/// Every job of this user that has a rank on this machine. All are asked at once, and a job with
/// silent ranks takes 1.5 s.
pub fn jobs() -> Vec<Job> {
    let found = page::found_within(Duration::MAX);
    let deadline = Instant::now() + DEADLINE;
    thread::scope(|scope| {
        let start =
            |here| (here, thread::Builder::new().spawn_scoped(scope, move || ask(here, deadline)));
        let asking = Vec::from_iter(found.chunk_by(|a, b| a.0.job == b.0.job).map(start));
        let end = |(here, thread): (_, std::io::Result<thread::ScopedJoinHandle<'_, _>>)| {
            thread.ok().and_then(|it| it.join().ok()?).unwrap_or_else(|| as_seen(here))
        };
        asking.into_iter().map(end).collect()
    })
}

/// What one job's pages on this machine hold.
type Pages = [(Rank, Option<Contact>)];

fn as_seen(here: &Pages) -> Job {
    Job {
        ranks: here.iter().map(|(rank, _)| rank.clone()).collect(),
        verdicts: Vec::new(),
        is_in_reach: here.iter().flat_map(|(_, contact)| contact).any(Contact::is_in_reach),
    }
}

fn ask(here: &Pages, deadline: Instant) -> Option<Job> {
    let contacts = here.iter().filter_map(|(rank, it)| Some((it.as_ref()?, !rank.is_stopped)));
    let mut observation = Observation::begin(&Vec::from_iter(contacts), deadline)?;
    let (mut ranks, mut blames) = (listed(observation.receive()?, here)?, Vec::new());
    let is_awaited = |rank: &Rank| rank.presence == Presence::Silent && !rank.is_stopped;
    let mut awaited = ranks.iter().filter(|rank| is_awaited(rank)).count();
    while awaited > 0 {
        let Some(report) = observation.receive::<Report>() else {
            // A rank that has hung up, as at the end of its job, says nothing about the others.
            if Instant::now() < deadline {
                return None;
            }
            break;
        };
        for (activity, rows) in report.rows {
            for row in rows {
                let rank = ranks.get_mut(row.endpoint)?;
                awaited -= usize::from(is_awaited(rank));
                fill_in(rank, activity.clone(), row.waits);
            }
        }
        for endpoint in report.gone {
            let rank = ranks.get_mut(endpoint)?;
            awaited -= usize::from(is_awaited(rank));
            rank.presence = Presence::Exited;
        }
        blames.extend(report.blames);
    }
    Some(Job { verdicts: verdicts(blames, &ranks), ranks, is_in_reach: true })
}

/// All ranks, as if none answered.
fn listed(directory: Directory, here: &Pages) -> Option<Vec<Rank>> {
    let Rank { job, name, size, .. } = &here[0].0;
    let rank = |rank| {
        let seen = here.binary_search_by_key(&rank, |(it, _)| it.rank).ok().map(|at| &here[at].0);
        let process = *directory.processes.get(rank)?;
        let unseen = || Rank {
            job: *job,
            name: name.clone(),
            rank,
            size: *size,
            process,
            ..Rank::default()
        };
        Some(Rank {
            global_rank: directory.global_ranks.get(rank).copied().unwrap_or(rank),
            host: directory.hosts.get(*directory.servers.get(rank)? as usize)?.clone(),
            presence: Presence::Silent,
            ..seen.cloned().unwrap_or_else(unseen)
        })
    };
    (0..*size).map(rank).collect()
}

fn fill_in(rank: &mut Rank, activity: Activity, awaited: Vec<Awaited>) {
    let Activity { call, arguments, is_in_call, waits, failure } = activity;
    let wait = |((call, group), Awaited { peer, milliseconds, in_group, culprit })| Wait {
        call,
        peer,
        lasting: Duration::from_millis(milliseconds),
        group,
        in_group,
        culprit,
    };
    rank.waits = waits.into_iter().zip(awaited).map(wait).collect();
    (rank.call, rank.arguments, rank.is_in_call) = (call, arguments, is_in_call);
    (rank.failure, rank.presence) = (failure, Presence::Answering);
    (rank.is_known, rank.is_stopped) = (true, false);
}

/// A waiter takes a while to tell a silent rank from a slow one. The survey has settled that.
fn verdicts(mut blames: Vec<(Suspect, Duration, Blame)>, ranks: &[Rank]) -> Vec<Verdict> {
    let (job, mut verdicts, mut origins) = (ranks[0].job, Vec::new(), Vec::new());
    blames.sort_by_key(|(_, waited, _)| Reverse(*waited));
    for ((origin, _), waited, mut blame) in blames {
        let culprit = ranks.get(origin.endpoint).filter(|_| origin.job == job);
        match (culprit.map(|it| (it.presence, &it.call)), &blame.cause) {
            _ if origins.contains(&origin) => continue,
            (Some((Presence::Exited, _)), _)
            | (Some((Presence::Answering, _)), Cause::Silent { .. }) => continue,
            (
                Some((Presence::Silent, seen)),
                Cause::Late { last_call } | Cause::Silent { last_call, .. },
            ) => {
                let last_call = seen.clone().or(last_call.clone());
                blame.cause = Cause::Silent { lasting: waited, last_call };
            }
            _ => {}
        }
        let name = |at: usize| format!("rank {}", ranks.get(at).map_or(at, |it| it.global_rank));
        let sentence = blame.describe_stall(job, name, waited);
        verdicts.push(Verdict { sentence, culprit: culprit.map(|it| it.rank) });
        origins.push(origin);
    }
    verdicts
}
