//! Running the fuzz tests under libFuzzer.

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

const CRATES: [&str; 2] = ["hcomm", "hccl"];

const COVERAGE: [&str; 5] = [
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=3",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
];

/// Gives each test whose name has `filter` in it so many `seconds`.
pub fn run(shell: &Shell, seconds: u32, filter: &str) -> Result<()> {
    let library = format!("libclang_rt.fuzzer_no_main-{}.a", std::env::consts::ARCH);
    let found = cmd!(shell, "find /usr/lib -name {library}").ignore_status().read()?;
    let library = found.lines().max().context("found no libFuzzer; install libclang-rt-dev")?;
    let driver = "-Wl,-u,LLVMFuzzerRunDriver,--export-dynamic-symbol=LLVMFuzzerRunDriver";
    let linking = format!("-Clink-args={driver} {library} -lstdc++ -lm -lc");
    let _flags = shell.push_env("FUZZ_FLAGS", format!("-max_total_time={seconds} -timeout=20"));
    let mut count = 0;
    for package in CRATES {
        let build = cmd!(shell, "cargo rustc --locked -p {package} --lib --profile test");
        let output = build.args(["--message-format=json-render-diagnostics", "--", &linking]);
        let output = output.args(COVERAGE).read()?;
        let (_, rest) = output.rsplit_once(r#""executable":""#).context("Cargo built no test")?;
        let program = rest.split('"').next().unwrap_or_default();
        let listing = cmd!(shell, "{program} --list fuzz").read()?;
        let tests = listing.lines().filter_map(|line| line.strip_suffix(": test"));
        for test in tests.filter(|test| test.contains(filter)) {
            let _folder = shell.push_dir(shell.create_dir(format!("target/fuzz/{test}"))?);
            cmd!(shell, "{program} --exact {test} --nocapture")
                .run()
                .with_context(|| format!("the case is in target/fuzz/{test}"))?;
            count += 1;
        }
    }
    ensure!(count > 0, "no fuzz test matches {filter}");
    Ok(())
}
