//! One folder that probes, tests and times the `cuda` feature on a machine with no build tools.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::licences;
use crate::programs::Programs;
use crate::stages::side_by_side;

const SOURCES: &str = "crates/gpu-tests/kit";
const MOST_MEBIBYTES: u64 = 60;

/// The examples of `gpu-tests`, as Cargo names their files and as the kit does.
const BUILT: [(&str, &str); 3] = [
    ("libkit_capi.so", "lib/libhccl.so"),
    ("libkit_py.so", "python/hccl/_native.abi3.so"),
    ("kit_cli", "bin/hccl"),
];

/// Replaces `target/gpu-kit`.
pub fn build(shell: &Shell, profile: &str) -> Result<PathBuf> {
    let (built, kit) = (compile(shell, profile)?, xtask::target(shell).join("gpu-kit"));
    // Any test compiles the simulated driver.
    built.named("gpu")?.command(shell).args(["--quiet", "devices::there_is_a_gpu"]).run()?;
    lay_out(shell, (profile, &built), &kit)?;
    shell.copy_file("LICENSE", &kit)?;
    shell.write_file(kit.join("LICENSE-THIRD-PARTY"), licences::of_dependencies(shell)?)?;
    let usage = cmd!(shell, "du --summarize --apparent-size --block-size=1M {kit}").read()?;
    let mebibytes: u64 = usage.split_whitespace().next().context("du said nothing")?.parse()?;
    // Code that is not optimised is several times as long.
    let fits = mebibytes < MOST_MEBIBYTES || profile == "dev";
    ensure!(fits, "the kit has {mebibytes} MiB; keep it under {MOST_MEBIBYTES}");
    Ok(kit)
}

/// Runs the kit's tests of the C interface and of PyTorch. The other tests have just run.
pub fn test_simulated(shell: &Shell) -> Result<()> {
    let kit = xtask::target(shell).join("tmp/gpu-kit");
    lay_out(shell, ("dev", &compile(shell, "dev")?), &kit)?;
    let run = |shell: Shell, steps: &[&str]| {
        let report = kit.join(steps[0]).with_extension("txt");
        cmd!(shell, "{kit}/run --simulated --report {report} {steps...}").run()
    };
    let (one, other) = (shell.clone(), shell.clone());
    let (c, pytorch) =
        side_by_side(|| run(one, &["c"]), || run(other, &["pytorch", "--only", "many queues"]));
    Ok(c.and(pytorch)?)
}

pub fn compile(shell: &Shell, profile: &str) -> Result<Programs> {
    let targets = "--test gpu --example kit_capi --example kit_py --example kit_cli".split(' ');
    let cargo = cmd!(shell, "cargo build --workspace --locked --features cuda {targets...}");
    // As the feature's tests are built.
    Programs::build(cargo.args(["--profile", profile]).env("CARGO_PROFILE_DEV_OPT_LEVEL", "0"))
}

fn lay_out(shell: &Shell, (profile, built): (&str, &Programs), kit: &Path) -> Result<()> {
    shell.remove_path(kit)?;
    for folder in ["bin", "examples", "lib", "python", "scripts", "simulated"] {
        shell.create_dir(kit.join(folder))?;
    }
    let packages = ["python/hccl", "python/_hccl_autoload"];
    let modules = cmd!(shell, "find {packages...} -name *.py").read()?;
    cmd!(shell, "cp --parents -t {kit}").args(modules.lines()).quiet().run()?;
    let examples = xtask::built_with(shell, profile).join("examples");
    let tests = (built.named("gpu")?.path.clone(), "bin/gpu-tests");
    for (from, into) in BUILT.map(|(from, into)| (examples.join(from), into)).iter().chain([&tests])
    {
        cmd!(shell, "strip --strip-unneeded -o {kit}/{into} {from}").quiet().run()?;
    }
    let driver = xtask::target(shell).join("tmp/simulated-driver/libcuda.so.1");
    shell.copy_file(driver, kit.join("simulated"))?;
    shell.copy_file(Path::new(SOURCES).join("run"), kit)?;
    let data = ["crates/hcomm/src/cuda/kernels.ptx", "examples/c/rank_table.json"];
    for file in files(shell, SOURCES, "py")?.into_iter().chain(data.map(PathBuf::from)) {
        shell.copy_file(file, kit.join("scripts"))?;
    }
    let commit = cmd!(shell, "git describe --always --dirty").ignore_stderr().read();
    let (version, commit) = (env!("CARGO_PKG_VERSION"), commit.unwrap_or("unknown".into()));
    let title = format!("hccl-rs {version}, commit {commit}, profile {profile}");
    shell.write_file(kit.join("VERSION"), title)?;
    compile_c(shell, kit)?;
    // Another user may run it, and the simulated driver was made as a private file.
    Ok(cmd!(shell, "chmod --recursive a+rX {kit}").quiet().run()?)
}

fn compile_c(shell: &Shell, kit: &Path) -> Result<()> {
    let gcc = |program: &Path, sources: &[PathBuf]| {
        let flags = ["-std=gnu11", "-D_GNU_SOURCE", "-pthread", "-Wall", "-Wextra", "-Werror"];
        let gcc =
            cmd!(shell, "gcc {flags...} -Icrates/hccl-capi/include {sources...} -o {program}");
        gcc.arg("-L").arg(kit.join("lib")).arg("-lhccl").quiet().run()
    };
    for example in files(shell, "examples/c", "c")? {
        gcc(&kit.join("examples").join(example.file_stem().unwrap_or_default()), &[example])?;
    }
    let harness = |name: &str| Path::new("crates/sdk-tests/c/harness").join(name);
    let own = |name: &str| Path::new(SOURCES).join(name);
    let mut scenarios = files(shell, harness(""), "c")?;
    scenarios.push(own("scenarios.c"));
    gcc(&kit.join("bin/scenarios"), &scenarios)?;
    let threads = [own("threads.c"), harness("ranks.c"), harness("checks.c")];
    Ok(gcc(&kit.join("bin/threads"), &threads)?)
}

fn files(shell: &Shell, folder: impl AsRef<Path>, extension: &str) -> Result<Vec<PathBuf>> {
    let mut files = shell.read_dir(folder)?;
    files.retain(|file| file.extension() == Some(extension.as_ref()));
    Ok(files)
}
