//! Building for aarch64, and running the kernels' and shared memory's tests under `qemu-user`.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{filters, packages};

const TRIPLE: &str = "aarch64-unknown-linux-gnu";
const PACKAGES: [&str; 2] = ["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"];
/// From conda-forge. Debian 12's spends memory on every page of address space that is reserved.
const QEMU: &str = "qemu-execve-aarch64";

/// The suite's tests whose ranks are threads, on shared memory. Starting a process of another
/// architecture would need the kernel's help.
const SUITE: &[&str] = &[
    "collectives::every_small_count",
    "collectives::nobody_leaves_a_barrier",
    "lanes::a_send_that_lacks_credit",
    "short_calls::",
    "streams::a_call_does_not_start",
    "streams::a_failure_is_reported_once",
    "streams::one_thread_can_drive",
    "streams::threads_may_queue",
];

pub fn test(shell: &Shell, chosen: &[String]) -> Result<()> {
    packages::install(shell, &PACKAGES)?;
    let folder = xtask::target(shell).join("aarch64");
    let toolchain = folder.join("rust");
    // A compiler takes only the standard library that was built with it.
    if !toolchain.join("lib/rustlib").join(TRIPLE).exists() {
        // Old packages of it do not say which compiler that is.
        let library = format!("rust-std-{TRIPLE}>={}", env!("CARGO_PKG_RUST_VERSION"));
        cmd!(shell, "micromamba create -yq -p {toolchain} -c conda-forge rust {library} {QEMU}")
            .run()
            .context("this needs micromamba, to install Rust for aarch64")?;
    }
    shell.set_var("RUSTC", toolchain.join("bin/rustc"));
    shell.set_var("CARGO_TARGET_DIR", folder);
    let prefix = format!("CARGO_TARGET_{}", TRIPLE.to_uppercase().replace('-', "_"));
    shell.set_var(format!("{prefix}_LINKER"), "aarch64-linux-gnu-gcc");
    shell.set_var(
        format!("{prefix}_RUNNER"),
        format!("{} -L /usr/aarch64-linux-gnu", toolchain.join("bin").join(QEMU).display()),
    );

    cmd!(shell, "cargo build --locked --target {TRIPLE} --lib --bins --examples").run()?;
    let suite = || cmd!(shell, "cargo test --locked --target {TRIPLE} --test suite --");
    if !chosen.is_empty() {
        return filters::run(suite, chosen);
    }
    let units = || cmd!(shell, "cargo test --locked --target {TRIPLE} --lib --");
    filters::run(units, &["kernel::", "link::shm::", "memory::"])?;
    filters::run(suite, SUITE)
}
