//! Running the tests.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

pub fn workspace(shell: &Shell) -> Result<()> {
    Ok(cmd!(shell, "cargo test --workspace --locked").run()?)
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
