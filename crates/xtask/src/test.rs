//! Running the tests.

use std::panic::resume_unwind;
use std::thread;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::python::Environment;
use crate::{cuda, filters, packages, roce};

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

/// This one is long, and about the kernels.
const KERNELS_ALONE: &str = "every_type_works_with_every_reduction";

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

pub fn everything(shell: &Shell) -> Result<()> {
    let workspace = || cmd!(shell, "cargo test --workspace --locked --no-fail-fast");
    let installer = thread::spawn(install_all);
    let built = workspace().arg("--no-run").run();
    installer.join().unwrap_or_else(|panic| resume_unwind(panic))?;
    built?;

    let python = Environment::enter(shell)?;
    cuda::check(shell)?;
    // Much of the tests' time goes to waiting for timeouts.
    let threads = 2 * thread::available_parallelism()?.get();
    shell.set_var(
        "RUST_TEST_THREADS",
        shell.var("RUST_TEST_THREADS").unwrap_or(threads.to_string()),
    );
    workspace().run()?;
    other_links(shell)?;
    python.test(&["--numprocesses=2".into()])?;
    loom_models(shell)?;
    match roce::obstacle() {
        Some(why) if cfg!(not(target_arch = "x86_64")) || shell.var_os("CI").is_none() => {
            eprintln!("Skipped the RoCE link: {why}")
        }
        _ => roce::run(shell, &roce::Arguments::default())?,
    }
    Ok(())
}

fn install_all() -> Result<()> {
    let shell = xtask::shell()?;
    packages::install_missing(&shell)?;
    Environment::prepare(&shell).map(drop)
}

fn other_links(shell: &Shell) -> Result<()> {
    // With the whole workspace, so that features are the same and nothing is built again.
    let suite = || cmd!(shell, "cargo test --workspace --locked --test suite --");
    eprintln!("Over TCP:");
    filters::run(|| suite().args(["--skip", KERNELS_ALONE]).env("HCCL_LINK", "tcp"), OVER_TCP)?;
    eprintln!("Across servers:");
    filters::run(|| suite().env("SUITE_SPREAD", "1"), ACROSS_SERVERS)
}

pub fn chaos(shell: &Shell, options: &[String]) -> Result<()> {
    Ok(cmd!(shell, "cargo run --quiet --locked --package chaos -- {options...}").run()?)
}

fn loom_models(shell: &Shell) -> Result<()> {
    // The flag changes every crate, so sharing a folder would rebuild them all each time.
    let _flags = shell.push_env("RUSTFLAGS", "--cfg loom");
    let _quick = shell.push_env("CARGO_PROFILE_DEV_OPT_LEVEL", "0");
    let units = || cmd!(shell, "cargo test --locked --target-dir target/loom -p hcomm --lib --");
    filters::run(units, &["models"])
}
