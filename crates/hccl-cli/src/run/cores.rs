//! Which core each rank gets.

use std::collections::HashMap;
use std::num::NonZero;
use std::{fs, thread};

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity};

/// How many this process may keep busy.
pub fn count() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

/// The processors that this process may use, in the order in which ranks take them.
pub fn allowed() -> Result<Vec<usize>> {
    let mask = sched_getaffinity(None).context("cannot list the cores; run without --bind")?;
    let processors = (0..CpuSet::MAX_CPU).filter(|&processor| mask.is_set(processor));
    Ok(distinct_cores_first(processors, |processor| {
        let siblings = format!("/sys/devices/system/cpu/cpu{processor}/topology/thread_siblings");
        fs::read_to_string(siblings).unwrap_or_else(|_| format!("only {processor}"))
    }))
}

/// Hardware threads of one core share its execution units, so second threads come last.
fn distinct_cores_first(
    processors: impl Iterator<Item = usize>,
    core_of: impl Fn(usize) -> String,
) -> Vec<usize> {
    let mut threads_seen = HashMap::<String, usize>::new();
    let number_thread = |processor| {
        let thread = threads_seen.entry(core_of(processor)).or_default();
        *thread += 1;
        (*thread, processor)
    };
    let mut numbered: Vec<_> = processors.map(number_thread).collect();
    numbered.sort_unstable();
    numbered.into_iter().map(|(_, processor)| processor).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn second_threads_come_last() {
        let neighbours_share = |processor: usize| (processor / 2).to_string();
        assert_eq!(distinct_cores_first(0..6, neighbours_share), [0, 2, 4, 1, 3, 5]);
        assert_eq!(distinct_cores_first(1..5, neighbours_share), [1, 2, 4, 3]);
    }
}
