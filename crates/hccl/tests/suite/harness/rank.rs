//! What a test body can do besides using the library.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, process, thread};

use hccl::{Communicator, Config, RootInfo};

use super::board::Board;
use super::eventually;
use super::job::is_rank_process;

/// Only for a rank that is a process, while it has no communicator or stream.
pub fn set_variable(name: &str, value: impl ToString) {
    assert!(is_rank_process(), "tests that are threads share one environment");
    // SAFETY: the process's only other thread is the test runner's, which just waits.
    unsafe { std::env::set_var(name, value.to_string()) };
}

/// One rank of a [`Job`](super::Job).
pub struct Rank {
    pub index: usize,
    pub size: usize,
    board: Board,
    /// Numbers the notes of the calls that all ranks make.
    steps: AtomicUsize,
}

impl Rank {
    pub(super) fn new(index: usize, size: usize, board: Board) -> Self {
        board.post(&format!("process-{index}"), process::id().to_string().as_bytes());
        Self { index, size, board, steps: AtomicUsize::new(0) }
    }

    /// A new communicator of all ranks.
    pub fn join(&self) -> Communicator {
        self.join_with(&Config::new())
    }

    pub fn join_with(&self, config: &Config) -> Communicator {
        Communicator::with_config(&self.root_info(), self.index, self.size, config).unwrap()
    }

    /// A new root info, which rank 0 makes.
    pub fn root_info(&self) -> RootInfo {
        let note = self.next_step();
        if self.index == 0 {
            self.board.post(&note, &RootInfo::new().unwrap().to_bytes());
        }
        RootInfo::from_bytes(&self.board.wait_for(&note)).unwrap()
    }

    /// A name that no other running job has.
    pub fn job_name(&self) -> String {
        self.board.0.display().to_string()
    }

    /// A path that is the same on all ranks, and is removed with the job.
    pub fn path(&self, name: &str) -> PathBuf {
        self.board.0.join(name)
    }

    /// What this rank, which must be a process, has written to standard error.
    pub fn log(&self) -> String {
        fs::read_to_string(self.path(&format!("log-{}", self.index))).unwrap()
    }

    /// Waits until its [log](Self::log) has a line with all these words.
    #[track_caller]
    pub fn wait_for_line(&self, words: &[&str]) {
        let has_words = |line: &str| words.iter().all(|word| line.contains(word));
        eventually(&format!("a line with {words:?}"), || self.log().lines().any(has_words));
    }

    /// Tells the others that this rank has got to `event`.
    pub fn reach(&self, event: &str) {
        self.board.post(&format!("{event}-{}", self.index), &[]);
    }

    pub fn wait_until(&self, peer: usize, event: &str) {
        self.board.wait_for(&format!("{event}-{peer}"));
    }

    /// A barrier that does not touch the library.
    pub fn meet(&self) {
        let event = self.next_step();
        self.reach(&event);
        (0..self.size).for_each(|peer| self.wait_until(peer, &event));
    }

    /// Has one rank do something, between two [meetings](Self::meet).
    pub fn alone<T>(&self, index: usize, action: impl FnOnce() -> T) -> Option<T> {
        self.meet();
        let outcome = (self.index == index).then(action);
        self.meet();
        outcome
    }

    /// Sets what [`Job::run`](super::Job::run) returns for this rank.
    pub fn report(&self, value: impl Display) {
        self.board.post(&format!("report-{}", self.index), value.to_string().as_bytes());
    }

    /// Does nothing more, until the job ends this process.
    pub fn hang(&self) -> ! {
        loop {
            thread::park();
        }
    }

    pub fn kill(&self, peer: usize) {
        self.signal(peer, libc::SIGKILL);
    }

    pub fn stop(&self, peer: usize) {
        self.signal(peer, libc::SIGSTOP);
        eventually("the rank to stop", || self.is_all_in_state(peer, 'T'));
    }

    pub fn resume(&self, peer: usize) {
        self.signal(peer, libc::SIGCONT);
    }

    /// Waits for the end of the rank that the job is [losing](super::Job::losing).
    pub fn outlive(&self, peer: usize) {
        eventually("the rank to end", || self.is_all_in_state(peer, 'Z'));
    }

    fn signal(&self, peer: usize, signal: i32) {
        let target = self.process_of(peer);
        assert_ne!(target, process::id() as i32, "only another process can be signalled");
        // SAFETY: the call touches no memory. The job reaps no rank early, so the id is the peer's.
        assert_eq!(unsafe { libc::kill(target, signal) }, 0);
    }

    fn is_all_in_state(&self, peer: usize, state: char) -> bool {
        let mut threads = fs::read_dir(format!("/proc/{}/task", self.process_of(peer))).unwrap();
        threads.all(|thread| {
            let status = thread.and_then(|thread| fs::read_to_string(thread.path().join("status")));
            status.is_ok_and(|status| status.contains(&format!("State:\t{state}")))
        })
    }

    fn process_of(&self, peer: usize) -> i32 {
        String::from_utf8(self.board.wait_for(&format!("process-{peer}"))).unwrap().parse().unwrap()
    }

    fn next_step(&self) -> String {
        format!("step-{}", self.steps.fetch_add(1, Ordering::Relaxed))
    }
}
