//! `examples/rust`, built outside the workspace and started by `hccl run`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rustix::process::{Pid, Signal, kill_process};

use crate::process::{Finished, HCCL, Running, command, wait_until};

/// Builds the package in a folder of its own, and returns where the programs are. With the
/// workspace's versions, profile and target folder, most dependencies are built already.
static PROGRAMS: LazyLock<PathBuf> = LazyLock::new(|| {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize().unwrap();
    let (package, temporary) = (root.join("examples/rust"), Path::new(env!("CARGO_TARGET_TMPDIR")));
    let (copy, target) = (temporary.join("rust-examples"), temporary.parent().unwrap());
    let _ = fs::remove_dir_all(&copy);
    fs::create_dir_all(&copy).unwrap();
    std::os::unix::fs::symlink(package.join("src"), copy.join("src")).unwrap();
    fs::copy(root.join("Cargo.lock"), copy.join("Cargo.lock")).unwrap();
    let manifest = fs::read_to_string(package.join("Cargo.toml")).unwrap();
    let manifest = manifest.replace("../..", root.to_str().unwrap());
    let manual = "\n[[bin]]\nname = 'manual'\npath = 'manual.rs'\n";
    fs::write(copy.join("Cargo.toml"), manifest + manual + UNOPTIMISED).unwrap();
    fs::write(copy.join("manual.rs"), manuals_examples()).unwrap();

    // Not `Running`, whose deadline a build on a busy machine could pass.
    let mut build = command(env!("CARGO"), "build --offline --target-dir");
    build.arg(target).arg("--config").arg(root.join("Cargo.toml"));
    // The file would beat this variable, which the workspace was built with.
    if std::env::var("CARGO_PROFILE_DEV_DEBUG").is_ok_and(|it| it == "0") {
        build.args(["--config", "profile.dev.debug=0"]);
    }
    xtask::package_variables().for_each(|name| _ = build.env_remove(name));
    let built = build.env("CARGO_INCREMENTAL", "0").current_dir(copy).output().unwrap();
    let said = String::from_utf8_lossy(&built.stderr);
    assert!(built.status.success() && !said.contains("warning"), "{said}");
    target.join("debug")
});

/// Cargo builds the workspace's own crates again for another workspace, so that is made quick.
const UNOPTIMISED: &str = r#"
[profile.dev.package]
hccl = { opt-level = 0, debug = false }
hccl-plan = { opt-level = 0, debug = false }
hcomm = { opt-level = 0, debug = false }
"#;

/// The manual's Rust as one program, with the variables that it takes for granted.
fn manuals_examples() -> String {
    let [readme, operators, graphs] = ["README.md", "docs/custom-operators.md", "docs/graphs.md"]
        .map(|page| xtask::docs::examples(page, "rust").unwrap().join("\n"));
    format!(
        r#"fn main() -> Result<(), Box<dyn std::error::Error>> {{
            std::env::set_current_dir(std::env::args().nth(1).unwrap())?;
            {readme}
            let (stream, gradients) = (hccl::Stream::new(), [hccl::Buffer::from_slice(&gradients)?]);
            {graphs}
            {operators}
            println!("{{}} {{all:?}}", gradients[0].read()?[0]);
            Ok(())
        }}"#
    )
}

fn run(example: &str, ranks: usize, link: &str, arguments: &[&Path]) -> Finished {
    let mut run = command(HCCL, &format!("run -n {ranks}"));
    run.arg(PROGRAMS.join(example)).args(arguments).env("HCCL_LINK", link);
    Running::start(&mut run).finish().exited_with(0)
}

/// A program in `src/bin` that checks itself, and prints `rank N WORDS`, needs no other test.
fn every_rank_says(example: &str, words: &str) {
    for (ranks, link) in [(1, "shm"), (4, "shm"), (3, "tcp")] {
        let expected = (0..ranks).map(|rank| format!("rank {rank} {words}"));
        assert_eq!(run(example, ranks, link, &[]).sorted_lines(), Vec::from_iter(expected));
    }
}

#[test]
fn the_manuals_examples_run() {
    let folder = tempfile::tempdir().unwrap();
    let run = run("manual", 2, "shm", &[folder.path()]);
    assert_eq!(run.stdout.matches("4 [0, 1]\n").count(), 2, "{}", run.stdout);
    assert!(folder.path().join("backwards.svg").exists());
}

#[test]
fn the_halo_exchange_matches_a_serial_program() {
    every_rank_says("halo", "agrees with the whole plate after 50 steps");
}

#[test]
fn the_compressed_all_reduce_keeps_to_its_bound() {
    every_rank_says("bf16_all_reduce", "has every mean to within 0.8%");
}

#[test]
fn the_ring_is_simulated_drawn_and_timed() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("ring.svg");
    let run = run("ring", 2, "shm", &[&file]);
    assert!(run.stdout.starts_with("simulated on 4 x 2 ranks: my ring"), "{}", run.stdout);
    assert_eq!(run.stdout.matches("measured for").count(), 2, "{}", run.stdout);
    assert_eq!(fs::read_to_string(file).unwrap().matches("marker-end").count(), 8 * 14);
}

#[test]
fn replays_are_timed_beside_their_calls() {
    let run = run("replay", 2, "shm", &[Path::new("1")]);
    assert_eq!(run.stdout.matches("us, replayed").count(), 8, "{}", run.stdout);
}

/// `keep_summing`, whose output can be read while it runs.
struct Summing(tempfile::NamedTempFile);

impl Summing {
    fn start(options: &str, link: &str, steps: &str) -> (Self, Running) {
        let log = tempfile::NamedTempFile::new().unwrap();
        let mut run = command(HCCL, &format!("run {options} sh -c"));
        run.arg(format!(r#"exec "$0" {steps} >> "$1""#));
        run.arg(PROGRAMS.join("keep_summing")).arg(log.path()).env("HCCL_LINK", link);
        (Self(log), Running::start(&mut run))
    }

    /// Waits for the `nth` line with this `start`, counted from 0.
    fn rest_of_line(&self, start: &str, nth: usize) -> String {
        let find = || {
            let text = fs::read_to_string(&self.0).unwrap();
            text.lines().filter_map(|line| line.strip_prefix(start)).nth(nth).map(str::to_owned)
        };
        wait_until(start, || find().is_some());
        find().unwrap()
    }

    fn kill(&self, ranks: &[usize]) {
        for rank in ranks {
            let process = self.rest_of_line(&format!("rank {rank} is process "), 0);
            kill_process(Pid::from_raw(process.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
        }
    }
}

#[test]
fn summing_goes_on_while_ranks_are_killed() {
    for link in ["shm", "tcp"] {
        let (summing, job) = Summing::start("-n 5 --keep-going", link, "");
        // Two at once, so that the second death meets the shrink.
        for (left, victims) in [(5, &[0][..]), (4, &[3, 1]), (2, &[4])] {
            summing.rest_of_line(&format!("{left} ranks go on"), 0);
            summing.kill(victims);
        }
        job.finish().exited_with(0).said("rank 0 has exited").said("rank 4 was killed");
        assert_eq!(summing.rest_of_line("the last rank ", 0), "stops");
    }
}

#[test]
fn summing_with_replacements_ends_with_the_total_of_an_undisturbed_run() {
    let (summing, job) = Summing::start("-n 4 --restart 1", "shm", "400");
    for (round, victims) in [&[0][..], &[3, 1], &[]].into_iter().enumerate() {
        summing.rest_of_line("4 ranks go on", round);
        summing.kill(victims);
    }
    job.finish().exited_with(0).said("rank 0 was killed by SIGKILL; starting it again");
    let total: u64 = (0..400).flat_map(|step| (0..64).map(move |part| step + part)).sum();
    assert_eq!(summing.rest_of_line("the total of 400 steps is ", 0), total.to_string());
}
