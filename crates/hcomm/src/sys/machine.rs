//! What this machine offers. It may tune how a rank works, but never which algorithm it runs.

use std::thread;
use std::time::Duration;

use rustix::rand::{GetRandomFlags, getrandom};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

use crate::error::{Result, failed_to};
use crate::wire::HostName;

/// The cores that the calling thread may run on.
pub(crate) fn allowed_cores() -> Vec<u16> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).map(|core| core as u16).collect()
}

/// How many of `cores` can be busy at once, given the cgroup's quota.
pub(crate) fn parallelism(cores: &[u16]) -> usize {
    let mut set = CpuSet::new();
    for core in cores.iter().map(|&core| core.into()).filter(|&core| core < CpuSet::MAX_CPU) {
        set.set(core);
    }
    // The standard library applies the quota to the caller's own affinity, so ask from a thread
    // that has the affinity in question.
    let ask = move || {
        sched_setaffinity(None, &set).ok()?;
        thread::available_parallelism().ok()
    };
    let answer = thread::Builder::new().spawn(ask).ok().and_then(|asker| asker.join().ok()?);
    answer.map_or(cores.len(), usize::from)
}

/// The sizes of a core's caches in bytes, from the nearest to the furthest.
pub(crate) fn caches() -> Vec<usize> {
    let kibibytes = |index| {
        let path = format!("/sys/devices/system/cpu/cpu0/cache/index{index}/size");
        std::fs::read_to_string(path).ok()?.trim().strip_suffix('K')?.parse::<usize>().ok()
    };
    (0..).map_while(kibibytes).map(|size| size << 10).collect()
}

/// The time on a clock that all this machine's processes share.
#[inline]
pub fn now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()
}

/// What messages call this server.
pub fn host_name() -> HostName {
    rustix::system::uname().nodename().to_string_lossy().into_owned().into()
}

/// Names one boot of one kernel.
pub(crate) fn boot_id() -> Vec<u8> {
    std::fs::read("/proc/sys/kernel/random/boot_id")
        .unwrap_or_else(|_| rustix::system::uname().nodename().to_bytes().into())
}

/// Bytes that nobody can guess.
pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    // Requests of up to 256 bytes are never cut short.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes[..], GetRandomFlags::empty()))
        .map_err(failed_to("get random bytes"))?;
    Ok(bytes)
}
