//! Running a command against a deadline, and leaving none of its processes behind.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};

/// Below the library's default timeouts, so that an error that is not prompt fails its test.
const DEADLINE: Duration = Duration::from_secs(100);
const TIME_TO_CLEAN_UP: Duration = Duration::from_secs(10);

pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    command: String,
}

impl fmt::Display for Output {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { status, stdout, stderr, command } = self;
        write!(formatter, "{command}\n{status}\n-- stdout\n{stdout}-- stderr\n{stderr}")
    }
}

pub trait Run {
    fn run(&mut self) -> Output;

    #[track_caller]
    fn succeeds(&mut self) -> Output {
        let output = self.run();
        assert!(output.status.success(), "{output}");
        output
    }

    /// Returns standard output, after checking that there was nothing else.
    #[track_caller]
    fn prints(&mut self) -> String {
        let output = self.succeeds();
        assert!(output.stderr.is_empty(), "{output}");
        output.stdout
    }
}

impl Run for Command {
    fn run(&mut self) -> Output {
        // Files, since a pipe would stay open as long as any straggler lived.
        let [stdout, stderr] = [(); 2].map(|()| {
            let file = tempfile::NamedTempFile::new().unwrap();
            File::options().read(true).append(true).open(file.path()).unwrap()
        });
        self.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        let command = format!("{self:?}");
        let mut child = self.stdin(Stdio::null()).process_group(0).spawn().expect(&command);

        let leader = Pid::from_child(&child);
        let is_in_time = ends_within(leader, DEADLINE);
        if !is_in_time {
            // Asked first, a launcher also ends the ranks that it put in other groups.
            let _ = kill_process_group(leader, Signal::TERM);
            ends_within(leader, TIME_TO_CLEAN_UP);
        }
        let _ = kill_process_group(leader, Signal::KILL);
        let status = child.wait().unwrap();
        let output = Output { status, stdout: read(stdout), stderr: read(stderr), command };
        assert!(is_in_time, "this did not end: {output}");
        output
    }
}

/// Leaves the process unreaped, so that its group's id cannot pass to a stranger.
fn ends_within(process: Pid, limit: Duration) -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let start = Instant::now();
    while waitid(WaitId::Pid(process), options).unwrap().is_none() {
        if start.elapsed() > limit {
            return false;
        }
        thread::sleep(Duration::from_millis(5));
    }
    true
}

fn read(mut file: File) -> String {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}
