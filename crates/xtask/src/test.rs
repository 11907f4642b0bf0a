//! Running the tests.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

/// The tests of the `hccl` crate's suite whose outcome depends on the link.
const OVER_TCP: &[&str] = &[
    "any_source::",
    "collectives::",
    "containers::signals",
    "failures::",
    "forks::",
    "graphs::random",
    "graphs::misuse",
    "lanes::",
    "mismatches::",
    "operators::",
    "point_to_point::",
    "repeatability::",
    "shrinking::",
    "streams::",
    "timeouts::",
];

/// Those that also run with both links at once. Only processes can be dealt to servers.
const ACROSS_SERVERS: &[&str] = &[
    "collectives::processes_match",
    "collectives::sixty_four_processes",
    "collectives::buffers_that_outgrow",
    "collectives::subsets",
    "containers::",
    "failures::",
    "operators::whatever_is_proven",
    "forks::",
    "shrinking::",
    "timeouts::",
    "warnings::a_late_rank",
    "warnings::a_stopped_rank",
    "warnings::the_warning_and",
];

pub fn workspace(shell: &Shell) -> Result<()> {
    Ok(cmd!(shell, "cargo test --workspace --locked --no-fail-fast").run()?)
}

pub fn other_links(shell: &Shell) -> Result<()> {
    // With the whole workspace, so that features are the same and nothing is built again.
    let suite = || cmd!(shell, "cargo test --workspace --locked --test suite --");
    let listing = suite().arg("--list").read()?;
    for filter in OVER_TCP.iter().chain(ACROSS_SERVERS) {
        ensure!(listing.lines().any(|line| line.starts_with(filter)), "no test matches {filter}");
    }
    eprintln!("Over TCP:");
    suite().args(OVER_TCP).env("HCCL_LINK", "tcp").run()?;
    eprintln!("Across servers:");
    Ok(suite().args(ACROSS_SERVERS).env("SUITE_SPREAD", "1").run()?)
}

pub fn chaos(shell: &Shell, options: &[String]) -> Result<()> {
    Ok(cmd!(shell, "cargo run --quiet --locked --package chaos -- {options...}").run()?)
}

pub fn loom_models(shell: &Shell) -> Result<()> {
    // The flag changes every crate, so sharing a folder would rebuild them all each time.
    let _flags = shell.push_env("RUSTFLAGS", "--cfg loom");
    let test = || cmd!(shell, "cargo test --locked --target-dir target/loom -p hcomm --lib models");
    // A filter that matches nothing passes.
    let listing = test().args(["--", "--list"]).read()?;
    ensure!(
        listing.lines().any(|line| line.ends_with(": test")),
        "found no loom models; they are hcomm's `models` modules, built with `--cfg loom`"
    );
    Ok(test().run()?)
}
