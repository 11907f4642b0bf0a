//! Watching ranks until all succeed, one fails or a signal comes.

use std::collections::HashMap;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{fmt, mem, ptr, thread};

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions, WaitStatus};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::{emulate_default_handler, signal_name};

use super::spawn::Spawner;
use super::{Arguments, descendants};
use crate::say;

/// How long ranks get to print their own errors before they are asked to end.
const TIME_TO_EXPLAIN: Duration = Duration::from_secs(1);
/// How long they then get before they are killed.
const TIME_TO_CLEAN_UP: Duration = Duration::from_secs(3);
/// A process stuck in the kernel cannot die, and is not worth waiting for.
const TIME_TO_DIE: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct Job {
    signals: Signals,
    running: HashMap<Pid, usize>,
    failures: Vec<Failure>,
    /// How often each rank has been started again.
    restarts: HashMap<usize, usize>,
    has_success: bool,
    has_children: bool,
}

impl Job {
    pub fn new() -> Result<Self> {
        // The orphans of a dead rank then stay among this process's descendants.
        process::set_child_subreaper(Some(process::getpid())).context("cannot adopt orphans")?;
        let hangup = (!started_by_nohup()).then_some(SIGHUP);
        let signals = Signals::new([SIGCHLD, SIGINT, SIGTERM].into_iter().chain(hangup))?;
        let (running, failures, restarts) = Default::default();
        Ok(Self { signals, running, failures, restarts, has_success: false, has_children: false })
    }

    pub fn start(&mut self, spawner: &Spawner<'_>) -> Result<()> {
        for rank in 0..spawner.ranks() {
            self.running.insert(spawner.spawn(rank, 0)?, rank);
        }
        Ok(())
    }

    pub fn supervise(&mut self, spawner: &Spawner<'_>, arguments: &Arguments) -> Result<ExitCode> {
        let keeps_going = arguments.keep_going || arguments.restart > 0;
        while !self.running.is_empty() {
            if let Some(signal) = self.signals.wait().find(|&signal| signal != SIGCHLD) {
                return self.interrupt(signal);
            }
            let told = self.failures.len();
            self.reap()?;
            if keeps_going {
                for failure in self.failures.split_off(told) {
                    self.go_on_after(failure, spawner, arguments.restart)?;
                }
            }
            if let Some(&failure) = self.failures.first().filter(|_| !keeps_going) {
                say(format_args!("{failure}; ending the job"));
                self.let_ranks_explain()?;
                self.end()?;
                return Ok(failure.exit_code());
            }
        }
        if !self.failures.is_empty() || !self.restarts.is_empty() {
            // What a killed rank had started has nobody else to end it.
            self.end()?;
        }
        // Outliving killed ranks is success, unlike giving up.
        let counts = |failure: &&Failure| failure.status.exited() || !self.has_success;
        Ok(self.failures.iter().find(counts).map_or(ExitCode::SUCCESS, |it| it.exit_code()))
    }

    /// Once a rank has succeeded the job is ending, and a replacement would find nobody to join.
    fn go_on_after(&mut self, failure: Failure, spawner: &Spawner<'_>, most: usize) -> Result<()> {
        let count = self.restarts.get(&failure.rank).map_or(1, |count| count + 1);
        if count > most || self.has_success {
            say(format_args!("{failure}; the other ranks go on"));
            self.failures.push(failure);
        } else {
            say(format_args!("{failure}; starting it again ({count} of {most})"));
            self.restarts.insert(failure.rank, count);
            self.running.insert(spawner.spawn(failure.rank, count)?, failure.rank);
        }
        Ok(())
    }

    fn interrupt(&mut self, signal: i32) -> Result<ExitCode> {
        say(format_args!("got {}; ending the job", name_of(signal)));
        // Ctrl-C has reached the ranks too, which may be acting on it.
        if signal == SIGINT {
            self.let_ranks_explain()?;
        }
        self.end()?;
        // A shell stops its script only if the command died of the signal.
        emulate_default_handler(signal)?;
        Ok(ExitCode::FAILURE)
    }

    fn let_ranks_explain(&mut self) -> Result<()> {
        self.reap_until(TIME_TO_EXPLAIN, |job| job.running.is_empty())
    }

    /// Ends the ranks and everything that they started.
    pub fn end(&mut self) -> Result<()> {
        self.signal_all(Signal::TERM);
        self.reap_until(TIME_TO_CLEAN_UP, |job| !job.has_children)?;
        // Again and again, since a process may fork between being listed and being killed.
        self.reap_until(TIME_TO_DIE, |job| {
            job.signal_all(Signal::KILL);
            !job.has_children
        })
    }

    fn signal_all(&self, signal: Signal) {
        let others = descendants::list().into_iter().filter(|pid| !self.running.contains_key(pid));
        for pid in self.running.keys().copied().chain(others) {
            // It may have ended already.
            let _ = process::kill_process(pid, signal);
        }
    }

    fn reap_until(&mut self, limit: Duration, is_done: impl Fn(&Self) -> bool) -> Result<()> {
        let start = Instant::now();
        loop {
            self.reap()?;
            if is_done(self) || start.elapsed() > limit {
                return Ok(());
            }
            thread::sleep(POLL_INTERVAL);
        }
    }

    fn reap(&mut self) -> Result<()> {
        self.has_children = loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => match self.running.remove(&pid) {
                    Some(_) if status.exit_status() == Some(0) => self.has_success = true,
                    Some(rank) => self.failures.push(Failure { rank, status }),
                    None => {}
                },
                Ok(None) => break true,
                Err(Errno::CHILD) => break false,
                Err(error) => return Err(error).context("cannot wait for the ranks"),
            }
        };
        Ok(())
    }
}

#[derive(Clone, Copy)]
struct Failure {
    rank: usize,
    status: WaitStatus,
}

impl Failure {
    /// The status as a shell gives it.
    fn exit_code(self) -> ExitCode {
        let code = self.status.terminating_signal().map(|signal| 128 + signal);
        ExitCode::from(code.or(self.status.exit_status()).unwrap_or(1) as u8)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, status } = self;
        match status.terminating_signal() {
            Some(signal) => write!(f, "rank {rank} was killed by {}", name_of(signal)),
            None => {
                write!(f, "rank {rank} exited with status {}", status.exit_status().unwrap_or(1))
            }
        }
    }
}

fn name_of(signal: i32) -> String {
    signal_name(signal).map_or_else(|| format!("signal {signal}"), str::to_owned)
}

fn started_by_nohup() -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(SIGHUP, ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
