//! What the ranks of a job with churn have done, and whether only one job was ever at work.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::time::UNIX_EPOCH;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// Posted by a rank, with what it has found wrong.
pub const WRONG: &str = "wrong";

/// A step that a rank has finished. It starts and ends with calls that need every rank, so all were
/// at work in that communicator at some time in between.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Record {
    pub communicator: u64,
    pub size: usize,
    pub start: u64,
    pub end: u64,
}

/// In microseconds.
pub fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_micros() as u64
}

pub fn records_of(rank: usize) -> String {
    format!("records-{rank}")
}

fn read(folder: &Path, rank: usize) -> Vec<Record> {
    let text = fs::read_to_string(folder.join(records_of(rank))).unwrap_or_default();
    text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

/// Whether all `size` ranks have made some steps together `since` then.
pub fn is_whole(folder: &Path, size: usize, since: u64) -> bool {
    let counts = |it: &&Record| it.size == size && it.start > since;
    (0..size).all(|rank| read(folder, rank).iter().filter(counts).count() >= 3)
}

pub fn check_one_at_a_time(folder: &Path, size: usize) -> Result<()> {
    // For each communicator, a time by which it was at work, and one after which it still was.
    let mut spans = HashMap::new();
    let records = Vec::from_iter((0..size).flat_map(|rank| read(folder, rank)));
    for &Record { communicator, start, end, .. } in &records {
        let (first, last) = spans.entry(communicator).or_insert((end, start));
        (*first, *last) = (end.min(*first), start.max(*last));
    }
    for (communicator, (first, last)) in spans {
        let is_within =
            |it: &&Record| it.communicator != communicator && first < it.start && it.end < last;
        let rival = records.iter().find(is_within);
        ensure!(rival.is_none(), "two live halves: {rival:?} between {first} and {last}");
    }
    Ok(())
}

#[test]
fn only_steps_that_interleave_are_two_halves() {
    let judge = |steps: &[(u64, u64, u64)]| {
        let folder = tempfile::tempdir().unwrap();
        let line = |&(communicator, start, end)| {
            serde_json::to_string(&Record { communicator, size: 1, start, end }).unwrap() + "\n"
        };
        let lines = String::from_iter(steps.iter().map(line));
        fs::write(folder.path().join(records_of(0)), lines).unwrap();
        check_one_at_a_time(folder.path(), 1).is_ok()
    };
    // A rank may sleep through the end of its step.
    assert!(judge(&[(1, 0, 1), (1, 2, 9), (2, 3, 4), (2, 10, 11)]));
    assert!(!judge(&[(1, 0, 1), (2, 3, 4), (1, 5, 6)]));
}
