//! A trace's file: a JSON array with an event on each line, which a run's processes add to in turn.
//!
//! Its first event names its run. A new run moves an older one's file aside, to a name with that
//! run's id, where any process that is left of it goes on writing.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

pub(super) const NAME: &str = "hccl-trace.json";

const START: &str = "[";
const END: &str = "\n]\n";

/// Fails unless the folder's file can be written, and is a trace or stays locked.
pub(super) fn check(folder: &Path, wait: Duration) -> io::Result<()> {
    let checked = with_lock(&folder.join(NAME), wait, |file| match owner(file)? {
        None => replace(file, ""),
        Some(_) => Ok(()),
    });
    checked.or_else(|error| if is_locked(&error) { Ok(()) } else { Err(error) })
}

/// Whether another process kept the lock for the whole wait, so that nothing was written.
pub(super) fn is_locked(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock
}

/// Adds `events`, each of which follows a comma. The process's `introduction` names the `run`. It
/// goes before them if it has not been given yet, or the file is empty.
pub(super) fn append(
    folder: &Path,
    run: u64,
    (introduction, is_given): (&Value, bool),
    events: &str,
    wait: Duration,
) -> io::Result<()> {
    let add = |file: &File, owner: Option<u64>| match owner {
        None => replace(file, &format!("\n{introduction}{events}")),
        Some(_) if is_given => extend(file, events),
        Some(_) => extend(file, &format!(",\n{introduction}{events}")),
    };
    let (path, own) = (folder.join(NAME), aside(folder, run));
    let attempt = |file: &File| match owner(file)? {
        Some(id) if id == run => add(file, Some(id)).map(|()| true),
        _ if own.exists() => with_lock(&own, wait, |file| add(file, owner(file)?)).map(|()| true),
        Some(other) => fs::rename(&path, aside(folder, other)).map(|()| false),
        None => add(file, None).map(|()| true),
    };
    while !with_lock(&path, wait, attempt)? {}
    Ok(())
}

fn aside(folder: &Path, run: u64) -> PathBuf {
    folder.join(format!("hccl-trace.{run:016x}.json"))
}

/// Runs `action` on the file that is at `path` once it is locked, which is made if need be.
/// The `wait` is limited, since the holder may be stopped.
fn with_lock<T>(
    path: &Path,
    wait: Duration,
    action: impl FnOnce(&File) -> io::Result<T>,
) -> io::Result<T> {
    let end = Instant::now() + wait;
    loop {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        while let Err(error) = file.try_lock() {
            match error {
                TryLockError::Error(error) => return Err(error),
                _ if Instant::now() < end => thread::sleep(Duration::from_millis(1)),
                _ => {
                    let reason = "another process keeps it locked";
                    return Err(io::Error::new(io::ErrorKind::WouldBlock, reason));
                }
            }
        }
        // Closing would leave it locked for as long as a child lives that was forked meanwhile.
        let file = scopeguard::guard(file, |file| drop(file.unlock()));
        match fs::metadata(path) {
            Ok(there) if there.ino() == file.metadata()?.ino() => return action(&file),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
}

/// The run whose events it has, if it has any.
fn owner(file: &File) -> io::Result<Option<u64>> {
    let (metadata, mut head) = (file.metadata()?, [0; 1024]);
    let head = &mut head[..metadata.len().min(1024) as usize];
    file.read_exact_at(head, 0)?;
    let head = String::from_utf8_lossy(head);
    if head.is_empty() || head.strip_prefix(START) == Some(END) {
        return Ok(None);
    }
    let first = head.strip_prefix("[\n").and_then(|rest| rest.lines().next());
    let first =
        first.and_then(|line| serde_json::from_str::<Value>(line.trim_end_matches(',')).ok());
    let first = first.filter(|event| event["name"] == "process_name").ok_or_else(not_whole)?;
    let named = first["args"]["run"].as_str().and_then(|id| u64::from_str_radix(id, 16).ok());
    // Earlier versions name no run.
    Ok(Some(named.unwrap_or(metadata.mtime() as u64)))
}

/// Makes the file an array of these `events`, or leaves it empty.
fn replace(file: &File, events: &str) -> io::Result<()> {
    let written = file.write_all_at(format!("{START}{events}{END}").as_bytes(), 0);
    written.inspect_err(|_| drop(file.set_len(0)))
}

/// Adds to the array, which is whole again afterwards, even if the disk is full.
fn extend(file: &File, events: &str) -> io::Result<()> {
    let len = file.metadata()?.len();
    let (mut ending, at) = ([0; END.len()], len.saturating_sub(END.len() as u64));
    if file.read_exact_at(&mut ending, at).is_err() || ending != END.as_bytes() {
        return Err(not_whole());
    }
    let undo = |_: &io::Error| drop(file.set_len(len).and(file.write_all_at(&ending, at)));
    file.write_all_at(format!("{events}{END}").as_bytes(), at).inspect_err(undo)
}

fn not_whole() -> io::Error {
    io::Error::other("it exists, and is not a whole trace")
}
