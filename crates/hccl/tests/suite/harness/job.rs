//! Starting ranks, waiting for them, and cleaning up.
//!
//! A rank's process is this binary running the same test. It skips the test's earlier jobs, runs
//! the body of its own, and exits.

use std::cell::Cell;
use std::fs::{self, File};
use std::process::{self, Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use test_servers::Servers;

use super::board::Board;
use super::{Random, Rank};

/// Only a hang takes this long.
pub(super) const DEADLINE: Duration = Duration::from_secs(150);

/// Holds the job's number within its test, the rank, and the board's path.
const ROLE: &str = "SUITE_ROLE";

/// If set, every job of processes is dealt to servers at random.
const SPREAD: &str = "SUITE_SPREAD";

pub(super) fn is_rank_process() -> bool {
    env::var_os(ROLE).is_some()
}

#[derive(Clone, Copy)]
pub struct Job {
    size: usize,
    processes: bool,
    lost: Option<usize>,
    /// Each rank's server.
    layout: Option<&'static [usize]>,
    prepare: fn(&Servers),
}

impl Job {
    pub fn threads(size: usize) -> Self {
        Self { size, processes: false, lost: None, layout: None, prepare: |_| {} }
    }

    pub fn processes(size: usize) -> Self {
        Self { processes: true, ..Self::threads(size) }
    }

    /// A process for each entry, on the server of that number. A machine that cannot make servers
    /// skips the job, which then has no reports.
    pub fn on_servers(layout: &'static [usize]) -> Self {
        Self { layout: Some(layout), ..Self::processes(layout.len()) }
    }

    /// Changes the servers before the ranks start.
    pub fn after(self, prepare: fn(&Servers)) -> Self {
        Self { prepare, ..self }
    }

    /// Lets one rank be killed, exit or hang. It still must not panic.
    pub fn losing(self, rank: usize) -> Self {
        Self { lost: Some(rank), ..self }
    }

    /// Runs `body` on every rank, and returns their [reports](Rank::report). Look at those only
    /// after the test's last job.
    pub fn run(self, body: impl Fn(&Rank) + Send + Sync + 'static) -> Vec<String> {
        thread_local!(static JOBS: Cell<usize> = const { Cell::new(0) });
        let number = JOBS.replace(JOBS.get() + 1);
        match env::var(ROLE) {
            Ok(role) => self.play(&role, number, &body),
            Err(_) => self.supervise(number, Arc::new(body)),
        }
    }

    fn play(self, role: &str, number: usize, body: &dyn Fn(&Rank)) -> Vec<String> {
        let [job, index, board] = role.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!() };
        if job != number.to_string() {
            return Vec::new();
        }
        // SAFETY: the call touches no memory. It ends this rank even if the test is killed.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        let rank = Rank::new(index.parse().unwrap(), self.size, Board(board.into()));
        body(&rank);
        rank.reach("end");
        process::exit(0)
    }

    fn layout(self, number: usize) -> Option<Vec<usize>> {
        let deal = || {
            let (mut random, servers) = (Random::new(&[self.size, number]), self.size.isqrt() + 1);
            // No server stays empty.
            let order = random.permutation(self.size).into_iter();
            order.map(|turn| if turn < servers { turn } else { random.below(servers) }).collect()
        };
        let is_spread = self.processes && env::var_os(SPREAD).is_some();
        self.layout.map(Vec::from).or_else(|| is_spread.then(deal))
    }

    fn supervise(self, number: usize, body: Arc<dyn Fn(&Rank) + Send + Sync>) -> Vec<String> {
        let mut homes = None;
        if let Some(layout) = self.layout(number) {
            let Some(servers) = Servers::for_test(layout.iter().max().unwrap() + 1) else {
                return Vec::new();
            };
            (self.prepare)(&servers);
            homes = Some((servers, layout));
        }
        let test = thread::current().name().unwrap().to_owned();
        let path = env::temp_dir().join(format!("hccl-{}-{test}-{number}", process::id()));
        fs::create_dir(&path).unwrap();
        let mut running = Running { board: Board(path), children: Vec::new() };
        let mut threads = Vec::new();
        for index in 0..self.size {
            if self.processes {
                let mut command = running.command(&test, number, index);
                if let Some((servers, layout)) = &homes {
                    servers.place(layout[index], &mut command);
                }
                running.children.push(command.spawn().unwrap());
                continue;
            }
            let (rank, body) = (Rank::new(index, self.size, running.board.clone()), body.clone());
            let thread = thread::Builder::new().name(format!("{test}, rank {index}"));
            let run = move || {
                body(&rank);
                rank.reach("end");
            };
            threads.push(thread.spawn(run).unwrap());
        }

        let (start, mut left) = (Instant::now(), Vec::from_iter(0..self.size));
        while left.iter().any(|&index| Some(index) != self.lost) {
            assert!(start.elapsed() < DEADLINE, "job {number}: ranks {left:?} hang");
            thread::sleep(Duration::from_millis(5));
            left.retain(|&index| {
                let is_over = match threads.get(index) {
                    Some(thread) => thread.is_finished(),
                    None => has_exited(&running.children[index]),
                };
                let is_excused = || Some(index) == self.lost && !running.has_panicked(index);
                let failed = is_over && running.note("end", index).is_none() && !is_excused();
                assert!(!failed, "job {number}: rank {index} of {} failed", self.size);
                !is_over
            });
        }
        (0..self.size).filter_map(|index| running.note("report", index)).collect()
    }
}

/// Leaves the child unreaped, so that its id stays its own while peers may signal it.
fn has_exited(child: &Child) -> bool {
    let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: zeroes are a valid `siginfo_t`, and the kernel leaves them if the child still runs.
    unsafe {
        let mut info = std::mem::zeroed();
        assert_eq!(libc::waitid(libc::P_PID, child.id(), &mut info, flags), 0);
        info.si_pid() != 0
    }
}

/// What a job must not leave behind.
struct Running {
    board: Board,
    children: Vec<Child>,
}

impl Running {
    fn command(&self, test: &str, number: usize, index: usize) -> Command {
        let log = File::create(self.board.0.join(format!("log-{index}"))).unwrap();
        // Not `current_exe`, whose file a rebuild may have replaced.
        let mut command = Command::new("/proc/self/exe");
        command
            .args([test, "--exact", "--nocapture", "--include-ignored"])
            .env(ROLE, format!("{number} {index} {}", self.board.0.display()))
            .env("HOME", &self.board.0)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log);
        command
    }

    fn note(&self, name: &str, index: usize) -> Option<String> {
        Some(String::from_utf8_lossy(&self.board.read(&format!("{name}-{index}"))?).into_owned())
    }

    fn has_panicked(&self, index: usize) -> bool {
        self.note("log", index).is_some_and(|log| log.contains("panicked"))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // All at once, so that the logs do not fill with the deaths of the first.
        self.children.iter_mut().for_each(|child| drop(child.kill()));
        for index in 0..self.children.len() {
            let (status, log) = (self.children[index].wait(), self.note("log", index));
            if thread::panicking() {
                eprintln!("rank {index}: {status:?}\n{}", log.unwrap_or_default());
            }
        }
        let _ = fs::remove_dir_all(&self.board.0);
    }
}
