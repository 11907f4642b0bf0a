//! A timeline of every call, which [Perfetto](https://ui.perfetto.dev) opens.
//!
//! `HCCL_TRACE=DIR` starts it with a process's first communicator. All ranks that name one folder
//! add to its `hccl-trace.json`. Each call is a slice on its rank's track, divided into transfers
//! and waits, and a wait names the rank that it is for: a straggler is the rank that the others
//! wait for.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use std::{io, process};

use hcomm::log;
use hcomm::sys::machine;
use serde_json::{Value, json};

use super::error::{Error, ErrorKind, Result};
use super::sync::{Lock, PerProcess};

const FILE_NAME: &str = "hccl-trace.json";
const FLUSH_BYTES: usize = 1 << 20;
const FLUSH_EVERY: Duration = Duration::from_secs(1);

/// A call with more transfers and waits than this shows the rest as one transfer.
const MAX_PHASES: usize = 1024;

static RECORDING: AtomicBool = AtomicBool::new(false);
static SINK: PerProcess<Lock<Option<Sink>>> = PerProcess::new(Lock::default);

/// Records this process's calls from now on, into `folder`, which is made if need be.
pub fn start(folder: impl AsRef<Path>) -> Result<()> {
    static FLUSHES_AT_EXIT: AtomicBool = AtomicBool::new(false);
    extern "C" fn at_exit() {
        // A logger may need thread-local values, which are gone by now.
        SINK.lock().as_mut().map_or(Ok(()), Sink::flush).unwrap_or_else(log::print);
    }
    stop()?;
    let folder = folder.as_ref();
    let path =
        fs::create_dir_all(folder).and_then(|()| std::path::absolute(folder.join(FILE_NAME)));
    let path = path.map_err(|error| unwritable(folder, &error))?;
    let mut sink = Sink { path, owner: process::id(), ..Sink::default() };
    sink.add(
        &json!({"ph": "M", "name": "process_name", "pid": sink.owner, "args": {"name": "hccl"}}),
    );
    sink.flush()?;
    *SINK.lock() = Some(sink);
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
    SINK.lock().take().map_or(Ok(()), |mut sink| sink.flush())
}

/// Marks this moment in the timeline, if one is being recorded.
pub fn mark(name: &str) {
    if let Some(sink) = &mut *SINK.lock() {
        let (pid, micros) = (sink.owner, machine::now().as_nanos() as f64 / 1e3);
        sink.add(&json!({"ph": "i", "s": "p", "name": name, "pid": pid, "ts": micros}));
    }
}

/// Only for a process's first communicator, so that a later one does not undo [`stop`].
pub(crate) fn start_if_asked() -> Result<()> {
    static HAS_STARTED: PerProcess<Lock<bool>> = PerProcess::new(Lock::default);
    let mut has_started = HAS_STARTED.lock();
    let folder = std::env::var_os("HCCL_TRACE").filter(|folder| !folder.is_empty());
    if let Some(folder) = folder.filter(|_| !*has_started && SINK.lock().is_none()) {
        start(folder)?;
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
        // Viewers expect thread ids to differ between processes.
        let (pid, tid) = (sink.owner, u64::from(sink.owner) * 1000 + u64::from(self.track.number));
        if sink.named.insert(self.track.number) {
            let args = json!({"name": self.track.name});
            sink.add(
                &json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": args}),
            );
        }
        let mut slice = |category, name: &str, from: Duration, to: Duration, args: &Value| {
            let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
            sink.add(&json!({
                "ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid,
                "ts": micros(from), "dur": micros(to - from), "args": args,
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
    path: PathBuf,
    owner: u32,
    /// Each after a comma.
    events: String,
    flushed: Duration,
    named: BTreeSet<u32>,
}

impl Sink {
    fn add(&mut self, event: &Value) {
        self.events += &format!(",\n{event}");
    }

    fn flush(&mut self) -> Result<()> {
        let events = std::mem::take(&mut self.events);
        self.flushed = machine::now();
        if events.is_empty() {
            return Ok(());
        }
        append(&self.path, &events).map_err(|error| unwritable(&self.path, &error))
    }

    /// A trace that cannot be written is no reason to fail a call.
    fn flush_or_complain(&mut self) {
        if let Err(error) = self.flush() {
            RECORDING.store(false, Relaxed);
            log::write(log::Level::Error, error);
        }
    }
}

fn append(path: &Path, events: &str) -> io::Result<()> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    while let Err(error) = file.lock() {
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    // Closing would leave it locked for as long as a child lives that was forked meanwhile.
    extend_array(&file, events).and(file.unlock())
}

/// Adds to a JSON array, which is whole again afterwards, even if the disk is full.
fn extend_array(file: &File, events: &str) -> io::Result<()> {
    const END: &str = "\n]\n";
    let len = file.metadata()?.len();
    if len == 0 {
        let written = file.write_all_at(format!("[{}{END}", &events[1..]).as_bytes(), 0);
        return written.inspect_err(|_| drop(file.set_len(0)));
    }
    let (mut ending, at) = ([0; END.len()], len.saturating_sub(END.len() as u64));
    if file.read_exact_at(&mut ending, at).is_err() || ending != END.as_bytes() {
        return Err(io::Error::other("it exists, and is not a whole trace"));
    }
    let undo = |_: &io::Error| drop(file.set_len(len).and(file.write_all_at(&ending, at)));
    file.write_all_at(format!("{events}{END}").as_bytes(), at).inspect_err(undo)
}

fn unwritable(path: &Path, error: &io::Error) -> Error {
    let message = format!("cannot write a trace to {path:?}: {error}; choose another folder");
    Error::new(ErrorKind::System, message)
}
