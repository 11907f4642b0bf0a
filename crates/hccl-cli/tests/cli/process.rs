//! Processes that have a deadline and never outlive their test.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::Value;

pub const HCCL: &str = env!("CARGO_BIN_EXE_hccl");
const DEADLINE: Duration = Duration::from_secs(120);
const TIME_TO_CLEAN_UP: Duration = Duration::from_secs(10);

/// `program`, with arguments that are split at spaces.
pub fn command(program: impl Into<PathBuf>, words: &str) -> Command {
    let mut command = Command::new(program.into());
    command.args(words.split_whitespace()).stdin(Stdio::null());
    command
}

pub fn hccl(words: &str) -> Finished {
    Running::start(&mut command(HCCL, words)).finish()
}

/// Finds a program, or says that the calling test is skipped.
pub fn installed(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(["/usr/sbin".into()]);
    let found = folders.map(|folder| folder.join(program)).find(|file| file.is_file());
    if found.is_none() {
        test_skip::skip(format_args!("no {program}; `cargo xtask test` installs it"));
    }
    found
}

#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    assert!(comes_true(DEADLINE, condition), "gave up waiting until {what}");
}

fn comes_true(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > limit {
            return false;
        }
        thread::sleep(Duration::from_millis(5));
    }
    true
}

pub struct Running {
    child: Child,
    description: String,
    /// Files, since a pipe would stay open as long as any straggler lived.
    stdout: File,
    stderr: File,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let (stdout, stderr) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
        command.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        let child = command.process_group(0).spawn().unwrap();
        Self { child, description: format!("{command:?}"), stdout, stderr }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub fn finish(mut self) -> Finished {
        assert!(comes_true(DEADLINE, || self.has_ended()), "{} did not end", self.description);
        let (stdout, stderr) = (read(&self.stdout), read(&self.stderr));
        let (status, description) = (self.child.wait().unwrap(), self.description.clone());
        Finished { status, stdout, stderr, description }
    }

    fn has_ended(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Asked first, a launcher also ends the ranks that it put in other groups.
        for signal in [Signal::TERM, Signal::KILL] {
            if !self.has_ended() {
                let _ = kill_process_group(Pid::from_child(&self.child), signal);
                comes_true(TIME_TO_CLEAN_UP, || self.has_ended());
            }
        }
        if thread::panicking() {
            eprintln!("{}\n{}{}", self.description, read(&self.stdout), read(&self.stderr));
        }
    }
}

fn read(mut file: &File) -> String {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    description: String,
}

impl Finished {
    #[track_caller]
    pub fn exited_with(self, code: i32) -> Self {
        let Self { status, stdout, stderr, description } = &self;
        assert_eq!(status.code(), Some(code), "{description}: {status}\n{stdout}{stderr}");
        self
    }

    #[track_caller]
    pub fn said(self, words: &str) -> Self {
        assert!(
            self.stderr.contains(words),
            "{}: no {words:?} in\n{}",
            self.description,
            self.stderr
        );
        self
    }

    pub fn json_rows(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    }

    /// Checks that `hccl test --json` passed, and returns its rows.
    #[track_caller]
    pub fn passed_on(self, ranks: usize) -> Vec<Value> {
        let rows = self.exited_with(0).json_rows();
        assert!(!rows.is_empty());
        assert!(
            rows.iter().all(|row| row["check"] == "success" && row["ranks"] == ranks),
            "{rows:?}"
        );
        rows
    }

    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }
}
