//! Finding every process that the ranks started.
//!
//! A process group would be simpler, but it would take the ranks off the terminal, and a child can
//! leave it.

use std::collections::HashMap;
use std::fs;

use rustix::process::{Pid, getpid};

/// This process's children, their children, and so on.
pub fn list() -> Vec<Pid> {
    let mut children = HashMap::<Pid, Vec<Pid>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let stat = fs::read(entry.path().join("stat")).unwrap_or_default();
        if let Some((process, parent)) = process_and_parent(&String::from_utf8_lossy(&stat)) {
            children.entry(parent).or_default().push(process);
        }
    }
    let mut found = children.remove(&getpid()).unwrap_or_default();
    let mut visited = 0;
    while let Some(parent) = found.get(visited) {
        found.extend(children.remove(parent).unwrap_or_default());
        visited += 1;
    }
    found
}

/// Reads `PID (NAME) STATE PARENT ...`, where the name may hold anything.
fn process_and_parent(stat: &str) -> Option<(Pid, Pid)> {
    let pid = |text: &str| Pid::from_raw(text.parse().ok()?);
    let parent = stat.rsplit_once(") ")?.1.split(' ').nth(1)?;
    Some((pid(stat.split_once(" (")?.0)?, pid(parent)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_a_parent() {
        let (process, parent) = process_and_parent("12 (a) S 1 (b) R 34 56 78").unwrap();
        assert_eq!((process.as_raw_pid(), parent.as_raw_pid()), (12, 34));
    }
}
