//! `hccl status`: showing what all ranks of this user's jobs are doing.

mod table;

use std::io::{self, BufWriter, IsTerminal, Write};
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use hccl::internal::status::{self, Job, Presence, Rank, Wait};
use serde_json::{Value, json};

/// Between one answer and the next question.
const PAUSE: Duration = Duration::from_secs(1);

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Arguments {
    /// Print one JSON object for each rank, a line each
    #[arg(long)]
    json: bool,
    /// Ask again a second after each answer, until interrupted
    #[arg(long)]
    watch: bool,
}

pub fn main(&Arguments { json, watch }: &Arguments) -> Result<ExitCode> {
    let is_redrawn = watch && !json && io::stdout().is_terminal();
    let mut out = BufWriter::new(io::stdout());
    loop {
        let jobs = status::jobs();
        if is_redrawn {
            out.write_all(CLEAR_SCREEN.as_bytes())?;
        }
        if json {
            for job in &jobs {
                job.ranks.iter().try_for_each(|rank| writeln!(out, "{}", as_json(rank, job)))?;
            }
        } else if jobs.is_empty() {
            writeln!(out, "no ranks of yours are running on this machine")?;
        } else {
            out.write_all(Vec::from_iter(jobs.iter().map(table::of)).join("\n").as_bytes())?;
        }
        if watch && !json && !is_redrawn {
            writeln!(out)?;
        }
        out.flush()?;
        if !watch {
            return Ok(ExitCode::SUCCESS);
        }
        thread::sleep(PAUSE);
    }
}

fn as_json(rank: &Rank, job: &Job) -> Value {
    let wait = |wait: &Wait| {
        json!({
            "call": wait.call,
            "peer": wait.peer,
            "seconds": wait.lasting.as_secs_f64(),
            "group": wait.group,
            "group_rank": wait.in_group.map(|(own, _)| own),
            "group_peer": wait.in_group.map(|(_, peer)| peer),
            "culprit": wait.culprit,
        })
    };
    let verdict = job.verdicts.iter().find(|verdict| verdict.culprit == Some(rank.rank));
    json!({
        "job": format!("{:016x}", rank.job),
        "name": rank.name,
        "rank": rank.rank,
        "global_rank": rank.global_rank,
        "size": rank.size,
        "host": rank.host,
        "process": rank.process,
        "presence": match rank.presence {
            Presence::Answering => "answering",
            Presence::Silent => "unresponsive",
            Presence::Exited => "exited",
            Presence::NotAsked => "not asked",
        },
        "stopped": rank.is_stopped,
        "call": rank.call,
        "arguments": rank.arguments,
        "in_call": rank.is_in_call,
        "waits": rank.waits.iter().map(wait).collect::<Vec<_>>(),
        "failure": rank.failure,
        "verdict": verdict.map(|verdict| &verdict.sentence),
    })
}
