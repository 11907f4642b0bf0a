//! The stages of `cargo xtask test` and `cargo xtask ci`.
//!
//! Ranks spin and have short timeouts, so only one stage that starts them runs at a time. Such stages
//! also wait a lot. The stages that only compile or compute fill those gaps, at the lowest priority.

use std::thread;

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use xshell::{Shell, cmd};
use xtask::TEST_BUILD;

use crate::programs::Programs;
use crate::python::Environment;
use crate::stages::{Report, lower_priority, side_by_side};
use crate::{cuda, filters, packages, roce};

type Stage = (&'static str, fn(&Shell, &Programs) -> Result<()>);

/// Those that call Cargo come last, since it would wait for the background's lock.
const FOREGROUND: &[Stage] = &[
    ("suite", |shell, built| Ok(built.named("suite")?.command(shell).run()?)),
    ("suite-tcp", over_tcp),
    ("suite-servers", across_servers),
    ("units", other_programs),
    ("roce", soft_roce),
    ("cli", |shell, built| Ok(built.named("cli")?.command(shell).run()?)),
    ("sdk", |shell, built| Ok(built.named("sdk")?.command(shell).run()?)),
    ("doctests", |shell, _| Ok(cmd!(shell, "cargo test --workspace --locked -q --doc").run()?)),
    ("gpu", |shell, _| cuda::test_simulated(shell)),
    ("python", |shell, _| pytest(shell, &["-m", "not compiles", "-n", "3", "--dist=worksteal"])),
];

/// Nothing here may have a short deadline, since it can starve for minutes. Those that lock the main
/// target folder come first.
const BACKGROUND: &[Stage] = &[
    ("gpu-build", |shell, _| cuda::build_tests(shell)),
    ("clippy", clippy),
    ("python-builds", |shell, _| pytest(shell, &["-m", "compiles", "--quiet"])),
    ("ptx", |shell, _| cuda::check(shell)),
    ("loom", loom_models),
    ("lint-python", |shell, _| Environment::enter(shell)?.lint()),
];

/// The stages that `cargo xtask ci` adds.
const LINTS: [&str; 2] = ["clippy", "lint-python"];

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
    "shrinking::",
    "streams::",
    "timeouts::",
];

/// These are long. The first is about the kernels, the second uses TCP across servers too, and
/// processes do what the third does.
const NOT_OVER_TCP: [&str; 3] =
    ["every_type_works_with_every_reduction", "sixty_four_processes", "at_1_to_5_ranks"];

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

#[derive(clap::Args)]
pub struct Arguments {
    /// Run only these, after installing and building
    #[arg(value_parser = PossibleValuesParser::new(names()))]
    stages: Vec<String>,
}

fn names() -> impl Iterator<Item = &'static str> {
    FOREGROUND.iter().chain(BACKGROUND).map(|stage| stage.0)
}

pub fn run(Arguments { stages }: &Arguments, with_lints: bool) -> Result<()> {
    let is_chosen = |name: &str| match stages.is_empty() {
        true => with_lints || !LINTS.contains(&name),
        false => stages.iter().any(|stage| stage == name),
    };
    let report = Report::new();
    if let Some(built) = install_and_build(&report) {
        let run_each = |stages: &[Stage], prepare: fn(&Shell) -> Result<()>| {
            for (name, work) in stages.iter().filter(|stage| is_chosen(stage.0)) {
                report.stage(name, |shell| prepare(shell).and_then(|()| work(shell, &built)));
            }
        };
        side_by_side(|| run_each(FOREGROUND, for_ranks), || run_each(BACKGROUND, for_background));
    }
    report.finish()
}

fn install_and_build(report: &Report) -> Option<Programs> {
    let build = |shell: &Shell| {
        Programs::build(cmd!(shell, "cargo build --locked {TEST_BUILD...} --tests"))
    };
    let install = || {
        report.stage("install-debian", |shell| {
            packages::install_missing(shell)?;
            if roce::obstacle().is_none() { roce::guest(shell).map(drop) } else { Ok(()) }
        })?;
        report.stage("install-python", |shell| {
            Environment::prepare(shell)?;
            cuda::install_tools(shell).map(drop)
        })
    };
    let (built, installed) = side_by_side(|| report.stage("build", build), install);
    let built = installed.and(built)?;
    report.stage("install-package", |shell| Environment::enter(shell)?.install_package("dev"))?;
    Some(built)
}

fn for_ranks(shell: &Shell) -> Result<()> {
    // Much of the tests' time goes to waiting for timeouts.
    let threads = (2 * thread::available_parallelism()?.get()).to_string();
    shell.set_var("RUST_TEST_THREADS", shell.var("RUST_TEST_THREADS").unwrap_or(threads));
    Environment::enter(shell).map(drop)
}

fn for_background(shell: &Shell) -> Result<()> {
    // Its lines fall among the foreground's.
    shell.set_var("CARGO_TERM_QUIET", "true");
    lower_priority()
}

fn over_tcp(shell: &Shell, built: &Programs) -> Result<()> {
    let (suite, skips) = (built.named("suite")?, NOT_OVER_TCP.map(|name| ["--skip", name]));
    let suite = || suite.command(shell).args(skips.as_flattened()).env("HCCL_LINK", "tcp");
    filters::run(suite, OVER_TCP)
}

fn across_servers(shell: &Shell, built: &Programs) -> Result<()> {
    let suite = built.named("suite")?;
    filters::run(|| suite.command(shell).env("SUITE_SPREAD", "1"), ACROSS_SERVERS)
}

/// Every test program that has no stage of its own.
fn other_programs(shell: &Shell, built: &Programs) -> Result<()> {
    let programs = built.other_than(&["suite", "cli", "sdk"]);
    let failed = programs.filter(|program| program.command(shell).run().is_err());
    let failed = Vec::from_iter(failed.map(|program| program.name.as_str()));
    ensure!(failed.is_empty(), "tests of {} failed", failed.join(", "));
    Ok(())
}

fn soft_roce(shell: &Shell, built: &Programs) -> Result<()> {
    match roce::obstacle() {
        Some(why) if cfg!(not(target_arch = "x86_64")) || shell.var_os("CI").is_none() => {
            eprintln!("Skipped the RoCE link: {why}");
            Ok(())
        }
        _ => roce::test_sample(shell, built),
    }
}

fn pytest(shell: &Shell, arguments: &[&str]) -> Result<()> {
    Ok(Environment::enter(shell)?.program("pytest").args(arguments).run()?)
}

fn clippy(shell: &Shell, _: &Programs) -> Result<()> {
    for choice in [&["--all-targets", "--all-features"][..], &[]] {
        cmd!(shell, "cargo clippy --workspace --locked {choice...} -- -D warnings").run()?;
    }
    Ok(())
}

/// The unit tests of `hcomm::cuda` need another build of that crate too, so they share this one.
fn loom_models(shell: &Shell, _: &Programs) -> Result<()> {
    // The flag changes every crate, so sharing a folder would rebuild them all each time.
    shell.set_var("RUSTFLAGS", "--cfg loom");
    shell.set_var("CARGO_PROFILE_DEV_OPT_LEVEL", "0");
    shell.set_var("HOST_CFLAGS", "-O0");
    cuda::show_headers(shell)?;
    let folder = xtask::target(shell).join("loom");
    let units = || {
        cmd!(shell, "cargo test --locked --target-dir {folder} -p hcomm --features cuda --lib --")
    };
    filters::run(units, &["models", "cuda::"])
}

pub fn chaos(shell: &Shell, options: &[String]) -> Result<()> {
    Ok(cmd!(shell, "cargo run --quiet --locked --package chaos -- {options...}").run()?)
}
