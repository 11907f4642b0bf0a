//! `hccl status`: showing what this user's ranks on this machine are doing.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use hccl::internal::status::{self, Rank, Wait};
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print one JSON object for each rank, a line each
    #[arg(long)]
    json: bool,
}

pub fn main(&Arguments { json }: &Arguments) -> Result<ExitCode> {
    let ranks = status::ranks();
    let text = if json {
        ranks.iter().map(|rank| format!("{}\n", as_json(rank))).collect()
    } else if ranks.is_empty() {
        "no ranks of yours are running on this machine\n".to_owned()
    } else {
        ranks.chunk_by(|a, b| a.job == b.job).map(table).collect::<Vec<_>>().join("\n")
    };
    io::stdout().write_all(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

fn as_json(rank: &Rank) -> Value {
    let wait = |wait: &Wait| json!({"call": wait.call, "peer": wait.peer, "seconds": wait.lasting.as_secs_f64()});
    json!({
        "job": format!("{:016x}", rank.job),
        "name": rank.name,
        "rank": rank.rank,
        "size": rank.size,
        "process": rank.process,
        "stopped": rank.is_stopped,
        "call": rank.call,
        "arguments": rank.arguments,
        "in_call": rank.is_in_call,
        "waits": rank.waits.iter().map(wait).collect::<Vec<_>>(),
        "failure": rank.failure,
    })
}

/// The ranks are one job's.
fn table(ranks: &[Rank]) -> String {
    let Rank { job, name, size, .. } = &ranks[0];
    let name = name.as_ref().map(|name| format!(" {name:?}")).unwrap_or_default();
    let mut text = format!("job {job:016x}{name}: {} of {size} ranks are here\n", ranks.len());
    text += " rank  process  state\n";
    for rank in ranks {
        let stopped = if rank.is_stopped { "stopped; " } else { "" };
        let state = states(rank).join("\n                ");
        text += &format!("{:>5} {:>8}  {stopped}{state}\n", rank.rank, rank.process);
    }
    if let Some(failure) = ranks.iter().find_map(|rank| rank.failure.as_ref()) {
        text += &format!("latest failure: {failure:?}\n");
    }
    text
}

fn states(rank: &Rank) -> Vec<String> {
    let waiting = |Wait { call, peer, lasting, .. }: &Wait| {
        format!("in {call}, waiting {lasting:.1?} for rank {peer}")
    };
    let arguments = rank.arguments.as_deref().unwrap_or_default();
    match &rank.call {
        _ if !rank.waits.is_empty() => rank.waits.iter().map(waiting).collect(),
        Some(call) if rank.is_in_call => vec![format!("in {call} ({arguments})")],
        Some(call) => vec![format!("in no call since {call} ({arguments})")],
        None => vec!["in no call so far".to_owned()],
    }
}
