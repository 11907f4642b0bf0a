//! Lays out the folder that C programs build against. Nothing in it depends on where it lies.

use std::env::consts::ARCH;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Cmd, Shell, cmd};

/// Cargo's arguments for the crates that it holds.
pub const PACKAGES: &[&str] = &["-p", "hccl-capi", "-p", "hccl-cli"];

/// They are one library, so that they share their streams and memory.
const OTHER_NAMES: [&str; 4] =
    ["libhcomm.so", "libascendcl.so", "libacl_rt.so", "libmsprofiler.so"];

/// `hccl` stands in for the HCCL Performance Tester's program of the name that it is started by.
const TESTER_PROGRAMS: [&str; 11] = [
    "all_gather_test",
    "all_gatherv_test",
    "all_reduce_test",
    "alltoall_test",
    "alltoallv_test",
    "alltoallvc_test",
    "broadcast_test",
    "reduce_scatter_test",
    "reduce_scatterv_test",
    "reduce_test",
    "scatter_test",
];

/// Files of `crates/xtask/sdk`, which keep their paths and get their `@VERSION@` filled in.
const TEMPLATES: [&str; 4] = [
    "set_env.sh",
    "lib64/pkgconfig/hccl.pc",
    "share/cmake/hccl/hccl-config.cmake",
    "share/cmake/hccl/hccl-config-version.cmake",
];

/// Builds with this Cargo profile, replaces `folder` of Cargo's target folder, and returns its path.
pub fn build(profile: &str, folder: impl AsRef<Path>) -> Result<PathBuf> {
    let shell = crate::shell()?;
    let choice = if profile == "dev" { crate::TEST_BUILD } else { PACKAGES };
    let build = cmd!(shell, "cargo build --locked --profile {profile} {choice...}");
    crate::package_variables().fold(build, Cmd::env_remove).run()?;
    let sdk = crate::target(&shell).join(folder);
    lay_out(&shell, &crate::built_with(&shell, profile), &sdk).map(|()| sdk)
}

/// Replaces the folder `sdk`, from one in which Cargo has `built` the [`PACKAGES`].
pub fn lay_out(shell: &Shell, built: &Path, sdk: &Path) -> Result<()> {
    shell.remove_path(sdk)?;
    copy_files(shell, built, sdk)?;
    link_other_names(shell, sdk)
}

fn copy_files(shell: &Shell, built: &Path, sdk: &Path) -> Result<()> {
    let (bin, lib) = (shell.create_dir(sdk.join("bin"))?, shell.create_dir(sdk.join("lib64"))?);
    shell.copy_file(built.join("hccl"), bin)?;
    shell.copy_file(built.join("libhccl_capi.so"), lib.join("libhccl.so"))?;
    cmd!(shell, "cp -R crates/hccl-capi/include LICENSE {sdk}").quiet().run()?;
    for path in TEMPLATES {
        let text = shell.read_file(Path::new("crates/xtask/sdk").join(path))?;
        shell.write_file(sdk.join(path), text.replace("@VERSION@", env!("CARGO_PKG_VERSION")))?;
    }
    Ok(())
}

fn link_other_names(shell: &Shell, sdk: &Path) -> Result<()> {
    for name in OTHER_NAMES {
        symlink("libhccl.so", sdk.join("lib64").join(name))?;
    }
    let tester = shell.create_dir(sdk.join("tools/hccl_test/bin"))?;
    for name in TESTER_PROGRAMS {
        symlink("../../../bin/hccl", tester.join(name))?;
    }
    // Some build scripts look below the name of the architecture.
    let platform = shell.create_dir(sdk.join(format!("{ARCH}-linux")))?;
    for name in ["include", "lib64"] {
        symlink(Path::new("..").join(name), platform.join(name))?;
    }
    Ok(())
}
