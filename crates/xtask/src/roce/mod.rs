//! Testing the RoCE link on Soft-RoCE.

mod guest;

use std::env::consts::ARCH;

use anyhow::Result;
use xshell::{Shell, cmd};

use self::guest::{Guest, quoted};
use crate::packages;
use crate::programs::Programs;

/// The tests of the `hccl` crate's suite that always run with `HCCL_LINK=roce`.
const SAMPLE: &[&str] = &[
    "any_source::every_message_arrives_once",
    "failures::a_reader_never_gets",
    "forks::a_death_shows",
    "lanes::large_tagged_messages",
    "mismatches::different_counts",
    "point_to_point::a_message_outlives",
    "primitives::transfers::a_write_changes",
];

/// Those that `--all` runs, ...
const OVER_ROCE: &[&str] = &[
    "any_source::",
    "collectives::subsets",
    "failures::",
    "forks::",
    "graphs::a_chain",
    "graphs::misuse",
    "graphs::small_calls",
    "lanes::",
    "mismatches::a_",
    "mismatches::different_counts",
    "mismatches::one_wrong_count",
    "operators::an_operator_runs",
    "point_to_point::",
    "primitives::",
    "repeatability::all_reduce_gives",
    "shrinking::",
    "streams::",
    "timeouts::",
];

/// ... but for these.
const SKIPPED: &[&str] = &[
    // It expects shared memory within a server.
    "layers_are_servers_super_pods",
    // The rest take too long under emulation.
    "all_reduce_gives_every_rank_the_same_bits",
    "a_rank_killed_in_mid_call",
    "a_death_is_not_hidden_by_a_late_rank",
    "the_error_for_a_death_gives",
    "a_shrunk_communicator_and_a_subset",
    "threads_share_a_rank",
];

#[derive(clap::Args, Default)]
pub struct Arguments {
    /// Run the suite that TCP passes, rather than a sample. Emulation makes that slow
    #[arg(long, conflicts_with_all = ["filters", "bandwidth", "shell"])]
    all: bool,
    /// Instead of testing, measure the bandwidth beside `ib_write_bw`
    #[arg(long, conflicts_with = "filters")]
    bandwidth: bool,
    /// The Cargo profile to measure [default: release]
    #[arg(long, value_name = "NAME", requires = "bandwidth")]
    profile: Option<String>,
    /// Instead of testing, run this shell command in the guest
    #[arg(long, value_name = "COMMAND", conflicts_with_all = ["filters", "bandwidth"])]
    shell: Option<String>,
    /// Run only the suite's tests whose names contain one of these, however slow
    filters: Vec<String>,
}

/// Why this machine cannot run the guest, if it cannot.
pub fn obstacle() -> Option<&'static str> {
    let tools = ["apt-get", "busybox", "rdma", "ib_write_bw"];
    (ARCH != "x86_64" || !tools.into_iter().all(packages::is_installed))
        .then_some("Soft-RoCE needs x86-64 Debian with busybox-static, iproute2 and perftest")
}

pub fn run(shell: &Shell, arguments: &Arguments) -> Result<()> {
    let guest = guest(shell)?;
    let script = match &arguments.shell {
        Some(command) => command.clone(),
        None if arguments.bandwidth => {
            measurement(shell, arguments.profile.as_deref().unwrap_or("release"))?
        }
        None => {
            // With the whole workspace, so that features are the same and nothing is built again.
            let build = cmd!(shell, "cargo test --workspace --locked --no-run --lib --test suite");
            tests(shell, &Programs::build(build)?, arguments)?
        }
    };
    guest.run(&script)
}

/// What `run` does by default, on programs that are built already.
pub fn test_sample(shell: &Shell, built: &Programs) -> Result<()> {
    guest(shell)?.run(&tests(shell, built, &Arguments::default())?)
}

/// Fetches the guest's parts, unless they are there.
pub fn guest(shell: &Shell) -> Result<Guest<'_>> {
    obstacle().map_or(Ok(()), |why| Err(anyhow::anyhow!(why)))?;
    Guest::prepare(shell, xtask::target(shell).join("roce"))
}

fn measurement(shell: &Shell, profile: &str) -> Result<String> {
    cmd!(shell, "cargo build --locked --profile {profile} --bin=hccl").run()?;
    let program = xtask::built_with(shell, profile).join("hccl");
    Ok(format!("sh -e crates/xtask/guest/bandwidth {}", quoted(&program)))
}

fn tests(shell: &Shell, built: &Programs, arguments: &Arguments) -> Result<String> {
    let Arguments { all, filters, .. } = arguments;
    let (suite, units) = (&built.named("suite")?.path, &built.named("hcomm")?.path);
    let chosen = Vec::from_iter(filters.iter().map(|it| quoted(it.as_ref())));
    let named = filters.iter().map(String::as_str);
    let all_named = [SAMPLE, OVER_ROCE, SKIPPED].concat().into_iter().chain(named);
    crate::filters::check(shell.cmd(suite), all_named)?;
    crate::filters::check(shell.cmd(units).arg("--ignored"), ["rdma::"])?;
    let (suite, units) = (quoted(suite), quoted(units));
    if !chosen.is_empty() {
        let chosen = chosen.join(" ");
        return Ok(format!("HCCL_LINK=roce {suite} --include-ignored --test-threads 1 {chosen}"));
    }
    let skips: String = SKIPPED.iter().map(|name| format!(" --skip {name}")).collect();
    // The link's own tests read the device's counters, so they take turns.
    Ok(format!(
        "{units} --ignored --test-threads 1 rdma::
         HCCL_LINK=roce {suite} --ignored --test-threads 1 roce::
         HCCL_LINK=roce {suite} {}{skips}",
        if *all { OVER_ROCE } else { SAMPLE }.join(" ")
    ))
}
