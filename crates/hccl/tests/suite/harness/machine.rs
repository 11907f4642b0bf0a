//! What the kernel says about this machine and this process.

use std::fmt::Display;
use std::fs;
use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::job::is_rank_process;

/// Prints a line even when the test passes.
#[expect(clippy::explicit_write, reason = "the test runner would capture `eprintln!`")]
pub fn show(line: impl Display) {
    if !is_rank_process() {
        writeln!(io::stderr(), "\n    {line}").unwrap();
    }
}

/// The turn to use this much memory, or `None` if the test must be skipped.
pub fn reserve(bytes: usize) -> Option<MutexGuard<'static, ()>> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let limit = fs::read_to_string("/sys/fs/cgroup/memory.max").ok();
    let limit = limit.and_then(|text| text.trim().parse().ok()).unwrap_or(usize::MAX);
    let (needed, available) = (bytes + (2 << 30), size("/proc/meminfo", "MemAvailable").min(limit));
    // A rank must not think again once its peers have taken their share.
    if needed <= available || is_rank_process() {
        return Some(turn);
    }
    test_skip::skip_on_this_machine(format!(
        "needs {} MiB of memory, but has {}",
        needed >> 20,
        available >> 20
    ));
    None
}

/// This process's private memory, its part of shared memory, and its page tables. Code is left out.
pub fn footprint() -> usize {
    let part = |field| size("/proc/self/smaps_rollup", field);
    part("Pss_Anon") + part("Pss_Shmem") + size("/proc/self/status", "VmPTE")
}

/// The processor time of all this process's threads.
pub fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a live local.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// A field that `file` gives in kB, in bytes.
pub fn size(file: &str, field: &str) -> usize {
    let text = fs::read_to_string(file).unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    value.unwrap().trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

/// Lowers or restores this process's soft limit, and returns the one before.
pub fn limit(resource: libc::__rlimit_resource_t, value: u64) -> u64 {
    let mut limits = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls are given a live `rlimit`.
    unsafe {
        assert_eq!(libc::getrlimit(resource, &mut limits), 0);
        assert_eq!(libc::setrlimit(resource, &libc::rlimit { rlim_cur: value, ..limits }), 0);
    }
    limits.rlim_cur
}
