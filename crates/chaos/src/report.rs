//! What ranks tell the supervisor and one another, through files in the job's folder.

use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{fs, thread};

use hccl::{Error, ErrorKind};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Posted by the victim, with the time of the fault.
pub const STRUCK: &str = "struck";
/// Posted by the victim, when it has done all that it will to the network.
pub const OVER: &str = "over";
/// Posted by the victim, with the id of the child that outlives it.
pub const CHILD: &str = "child";
pub const ROOT_INFO: &str = "root-info";

#[derive(Debug, Serialize, Deserialize)]
pub enum Ending {
    Finished,
    Wrong {
        step: usize,
        index: usize,
    },
    Failed {
        error: Failure,
        at: SystemTime,
        lost: Vec<usize>,
        regrouped: Option<Result<usize, Failure>>,
    },
}

/// What an error shows its caller.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: ErrorKind,
    pub ranks: Vec<usize>,
    pub message: String,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { kind: error.kind(), ranks: error.ranks().to_vec(), message: error.to_string() }
    }
}

pub fn ending_of(rank: usize) -> String {
    format!("ending-{rank}")
}

pub fn post(folder: &Path, name: &str, value: &impl Serialize) {
    // Renamed into place, so that nobody reads half of it.
    let draft = folder.join(format!("{name}.{}", std::process::id()));
    fs::write(&draft, serde_json::to_vec(value).unwrap()).unwrap();
    fs::rename(draft, folder.join(name)).unwrap();
}

pub fn read<T: DeserializeOwned>(folder: &Path, name: &str) -> Option<T> {
    Some(serde_json::from_slice(&fs::read(folder.join(name)).ok()?).unwrap())
}

/// The supervisor ends a rank that waits too long.
pub fn wait_for<T>(mut look: impl FnMut() -> Option<T>) -> T {
    loop {
        match look() {
            Some(found) => return found,
            None => thread::sleep(Duration::from_millis(5)),
        }
    }
}

pub fn log_of(folder: &Path, rank: usize) -> String {
    fs::read_to_string(folder.join(format!("log-{rank}"))).unwrap_or_default()
}

pub fn warnings(folder: &Path, ranks: impl Iterator<Item = usize>) -> Vec<String> {
    let logs: String = ranks.map(|rank| log_of(folder, rank)).collect();
    logs.lines().filter(|line| line.contains("stall warning")).map(str::to_owned).collect()
}
