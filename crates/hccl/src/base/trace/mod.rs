//! Recording a process's calls, as events on its run's timeline.

mod file;

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, io, process};

use hcomm::log;
use hcomm::sys::machine;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::error::{Error, ErrorKind, Result};
use super::sync::{Lock, PerProcess};

const FLUSH_BYTES: usize = 1 << 20;
const FLUSH_EVERY: Duration = Duration::from_secs(1);

/// How long a flush waits for the file's lock, and how long the last one does.
const LOCK_WAIT: Duration = Duration::from_millis(500);
const LAST_LOCK_WAIT: Duration = Duration::from_secs(10);
/// How much is kept for the next flush, while the file stays locked.
const MAX_KEPT_BYTES: usize = 64 << 20;

/// A call with more transfers and waits than this shows the rest as one transfer.
const MAX_PHASES: usize = 1024;

static RECORDING: AtomicBool = AtomicBool::new(false);
static SINK: PerProcess<Lock<Option<Sink>>> = PerProcess::new(Lock::default);

/// With the process's number in the timeline.
static RUN: PerProcess<OnceLock<(Run, u32)>> = PerProcess::new(OnceLock::new);

/// The processes that share a timeline.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Run {
    pub id: u64,
    /// How many nanoseconds the timeline is ahead of this process's clock.
    pub offset: i64,
}

/// The one that this process belongs to, once it is known.
pub(crate) fn run() -> Option<Run> {
    RUN.get().map(|&(run, _)| run)
}

/// Makes this process, which has this `rank`, part of a run. The first stands.
pub(crate) fn enter(run: Run, rank: usize) {
    // Process ids repeat between servers, and ranks when one is replaced. Viewers sort by this.
    RUN.get_or_init(|| (run, (rank as u32 + 1) * 128 + process::id() % 128));
}

/// Until it has joined others, a process is a run of its own.
fn run_and_number() -> (Run, u32) {
    static ALONE: PerProcess<u64> =
        PerProcess::new(|| RandomState::new().hash_one((process::id(), machine::now())));
    RUN.get().copied().unwrap_or_else(|| (Run { id: *ALONE, offset: 0 }, process::id()))
}

impl Run {
    fn microseconds(self, time: Duration) -> f64 {
        (time.as_nanos() as i64).saturating_add(self.offset) as f64 / 1e3
    }
}

/// Records this process's calls from now on, into `folder`, which is made if need be.
pub(crate) fn start(folder: &Path) -> Result<()> {
    static FLUSHES_AT_EXIT: AtomicBool = AtomicBool::new(false);
    extern "C" fn at_exit() {
        // A logger may need thread-local values, which are gone by now.
        SINK.lock().as_mut().map_or(Ok(()), |sink| sink.flush(true)).unwrap_or_else(log::print);
    }
    stop()?;
    let made = fs::create_dir_all(folder).and_then(|()| std::path::absolute(folder));
    let folder = made.map_err(|error| unwritable(folder, &error))?;
    file::check(&folder, LOCK_WAIT)
        .map_err(|error| unwritable(&folder.join(file::NAME), &error))?;
    *SINK.lock() = Some(Sink { folder, ..Sink::default() });
    RECORDING.store(true, Relaxed);
    // Not a `Once`, which a fork could leave running for ever.
    if !FLUSHES_AT_EXIT.swap(true, Relaxed) {
        hcomm::sys::process::at_exit(at_exit);
    }
    Ok(())
}

/// Writes out what has been recorded, and stops.
pub fn stop() -> Result<()> {
    RECORDING.store(false, Relaxed);
    SINK.lock().take().map_or(Ok(()), |mut sink| sink.flush(true))
}

/// Marks this moment in the timeline, if one is being recorded.
pub fn mark(name: &str) {
    if let Some(sink) = &mut *SINK.lock() {
        sink.marks.push((name.to_owned(), machine::now()));
    }
}

/// Only for a process's first communicator, so that a later one does not undo [`stop`].
pub(crate) fn start_if_asked() -> Result<()> {
    static HAS_STARTED: PerProcess<Lock<bool>> = PerProcess::new(Lock::default);
    let mut has_started = HAS_STARTED.lock();
    let folder = std::env::var_os("HCCL_TRACE").filter(|folder| !folder.is_empty());
    if let Some(folder) = folder.filter(|_| !*has_started && SINK.lock().is_none()) {
        start(folder.as_ref())?;
        *has_started = true;
    }
    Ok(())
}

#[inline]
pub(crate) fn is_recording() -> bool {
    RECORDING.load(Relaxed)
}

pub(crate) fn flush() {
    if let Some(sink) = &mut *SINK.lock() {
        sink.flush_or_complain();
    }
}

/// A row of the timeline, on which calls never overlap.
pub(crate) struct Track {
    number: u32,
    name: String,
}

impl Track {
    pub fn new(name: String) -> Self {
        static TRACKS: AtomicU32 = AtomicU32::new(0);
        Self { number: TRACKS.fetch_add(1, Relaxed), name }
    }
}

/// One call as it runs.
pub(crate) struct Span {
    track: Track,
    name: String,
    details: Value,
    start: Duration,
    /// Each phase's end, and the rank that it waited for unless it was a transfer.
    phases: Vec<(Duration, Option<usize>)>,
    awaited: Option<usize>,
}

impl Span {
    pub fn new(track: Track, name: String, details: Value) -> Self {
        Self { track, name, details, start: machine::now(), phases: Vec::new(), awaited: None }
    }

    /// Notes an attempt that began at `since`, and whom the call now waits for.
    pub fn note_attempt(&mut self, since: Duration, moved: bool, awaited: Option<usize>) {
        self.extend(since, self.awaited);
        self.extend(machine::now(), awaited.filter(|_| !moved));
        self.awaited = awaited;
    }

    /// Notes that the call has been moving data until now.
    #[cold]
    pub fn note_transfer(&mut self) {
        self.extend(machine::now(), None);
    }

    fn extend(&mut self, until: Duration, awaited: Option<usize>) {
        let awaited = awaited.filter(|_| self.phases.len() < MAX_PHASES);
        match self.phases.last_mut() {
            Some((end, last)) if *last == awaited => *end = until,
            _ => self.phases.push((until, awaited)),
        }
    }

    /// Records the call, and gives its track back.
    pub fn finish(mut self, failure: Option<&Error>) -> Track {
        let mut sink = SINK.lock();
        let Some(sink) = sink.as_mut() else { return self.track };
        let (run, pid) = run_and_number();
        // Viewers expect thread ids to differ between processes.
        let tid = u64::from(pid) * 1000 + u64::from(self.track.number);
        if sink.named.insert(tid) {
            let args = json!({"name": self.track.name});
            sink.add(
                &json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": args}),
            );
        }
        let mut slice = |category, name: &str, from: Duration, to: Duration, args: &Value| {
            sink.add(&json!({
                "ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid,
                "ts": run.microseconds(from), "dur": (to - from).as_nanos() as f64 / 1e3,
                "args": args,
            }));
        };
        if let Some(error) = failure {
            self.details["error"] = error.to_string().into();
        }
        let (mut from, end) = (self.start, machine::now());
        slice("call", &self.name, from, end, &self.details);
        for &(to, awaited) in &self.phases {
            match awaited {
                Some(rank) => slice(
                    "wait",
                    &format!("wait for rank {rank}"),
                    from,
                    to,
                    &json!({"rank": rank}),
                ),
                None => slice("transfer", "transfer", from, to, &json!({})),
            }
            from = to;
        }
        if failure.is_some() || sink.events.len() > FLUSH_BYTES || end > sink.flushed + FLUSH_EVERY
        {
            sink.flush_or_complain();
        }
        self.track
    }
}

#[derive(Default)]
struct Sink {
    folder: PathBuf,
    /// Each after a comma.
    events: String,
    /// They may be made before the clock is aligned.
    marks: Vec<(String, Duration)>,
    flushed: Duration,
    named: BTreeSet<u64>,
    /// The run whose file has this process's name.
    introduced: Option<u64>,
    /// Whether the last flush found the file locked. The next then does not wait.
    was_locked: bool,
}

impl Sink {
    fn add(&mut self, event: &Value) {
        self.events += &format!(",\n{event}");
    }

    fn flush(&mut self, is_last: bool) -> Result<()> {
        let (run, pid) = run_and_number();
        for (name, time) in std::mem::take(&mut self.marks) {
            let ts = run.microseconds(time);
            self.add(&json!({"ph": "i", "s": "p", "name": name, "pid": pid, "ts": ts}));
        }
        let events = std::mem::take(&mut self.events);
        self.flushed = machine::now();
        let is_introduced = self.introduced == Some(run.id);
        // A launcher that only looks for a job must not take the file from that job's ranks.
        if events.is_empty() && (is_introduced || RUN.get().is_none()) {
            return Ok(());
        }
        let name = format!("host {}, process {}", machine::host_name(), process::id());
        let args = json!({"name": name, "run": format!("{:016x}", run.id)});
        let introduction = json!({"ph": "M", "name": "process_name", "pid": pid, "args": args});
        let wait = match (is_last, self.was_locked) {
            (true, _) => LAST_LOCK_WAIT,
            (false, false) => LOCK_WAIT,
            (false, true) => Duration::ZERO,
        };
        let added =
            file::append(&self.folder, run.id, (&introduction, is_introduced), &events, wait);
        self.was_locked = added.as_ref().is_err_and(file::is_locked);
        if !self.was_locked {
            self.introduced = Some(run.id);
        } else if !is_last && events.len() <= MAX_KEPT_BYTES {
            self.events = events;
            return Ok(());
        }
        added.map_err(|error| unwritable(&self.folder.join(file::NAME), &error))
    }

    /// A trace that cannot be written is no reason to fail a call.
    fn flush_or_complain(&mut self) {
        if let Err(error) = self.flush(false) {
            RECORDING.store(false, Relaxed);
            log::write(log::Level::Error, error);
        }
    }
}

fn unwritable(path: &Path, error: &io::Error) -> Error {
    let message = format!("cannot write a trace to {path:?}: {error}; choose another folder");
    Error::new(ErrorKind::System, message)
}
