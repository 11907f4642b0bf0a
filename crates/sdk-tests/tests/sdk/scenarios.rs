//! The C program of `c/scenarios`, run once for each of its tests.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use test_servers::Servers;

use crate::support::{Run, command, compiler, files, source, workshop};

include!(concat!(env!("OUT_DIR"), "/scenarios.rs"));

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = workshop("scenarios");
    let mut gcc = compiler("gcc", "-std=c11 -D_GNU_SOURCE -g -pthread");
    gcc.args(["harness", "scenarios"].iter().flat_map(|folder| files(&source(folder), "c")));
    gcc.arg("-I").arg(manuals_examples());
    gcc.args(["-lhccl", "-lascendcl", "-o"]).arg(&program).succeeds();
    program
});

/// A folder with a file for each paragraph of the manual's C, which `manual.c` includes.
fn manuals_examples() -> PathBuf {
    let folder = workshop("manual");
    fs::create_dir(&folder).unwrap();
    for page in ["compatibility", "custom-operators", "graphs"] {
        let blocks = xtask::docs::examples(&format!("docs/{page}.md"), "c").unwrap();
        for (index, code) in blocks.iter().flat_map(|block| block.split("\n\n")).enumerate() {
            fs::write(folder.join(format!("{page}-{index}.inc")), code).unwrap();
        }
    }
    folder
}

/// The command that runs one `TEST` or `SCENARIO`.
pub fn scenario(name: &str) -> Command {
    let mut scenario = command(&*PROGRAM, name);
    // Freed blocks in a thread's cache would count as in use, and so as a leak.
    scenario.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
    scenario
}

fn passes(name: &str) {
    let folder = tempfile::tempdir().unwrap();
    judge(scenario(name).current_dir(&folder));
}

fn passes_on_servers(name: &str) {
    // As many as a scenario can have ranks.
    const SERVERS: usize = 4;
    let Some(servers) = Servers::for_test(SERVERS) else { return };
    judge_on(&servers, SERVERS, name);
}

fn judge_on(servers: &Servers, count: usize, name: &str) {
    let homes = (0..count).map(|it| (format!("SERVER_{it}"), servers.resident(it).to_string()));
    judge(servers.place(0, scenario(name).envs(homes)));
}

#[test]
fn traffic_moves_to_a_tables_backup_addresses_and_back() {
    let Some(servers) = Servers::for_test(2) else { return };
    servers.add_second_network();
    judge_on(&servers, 2, "backup_addresses");
}

/// The test repeats on standard output the message of each failure that it expects. The library
/// must have printed each of them once, and nothing else.
fn judge(scenario: &mut Command) {
    let output = scenario.succeeds();
    let mut printed: Vec<_> = output.stderr.lines().collect();
    let mut expected: Vec<_> = output.stdout.lines().collect();
    // One message may end with another.
    expected.sort_by_key(|message| std::cmp::Reverse(message.len()));
    for message in expected {
        let line = printed.iter().position(|line| line.ends_with(message));
        printed.remove(line.unwrap_or_else(|| panic!("{message:?} was not printed: {output}")));
    }
    assert!(printed.is_empty(), "no failed call accounts for {printed:?}: {output}");
}
