//! Lays out the folder that C programs build against.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

/// They are one library, so that they share their streams and memory.
const OTHER_NAMES: [&str; 4] =
    ["libhcomm.so", "libascendcl.so", "libacl_rt.so", "libmsprofiler.so"];

/// Builds with this Cargo profile, and returns the folder.
pub fn build(profile: &str) -> Result<PathBuf> {
    let shell = Shell::new()?;
    shell.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize()?);
    cmd!(shell, "cargo build --locked --profile {profile} -p hccl-capi -p hccl-cli").run()?;

    let target =
        shell.current_dir().join(shell.var_os("CARGO_TARGET_DIR").unwrap_or("target".into()));
    let built = target.join(if profile == "dev" { "debug" } else { profile });
    let sdk = target.join("sdk");
    shell.remove_path(&sdk)?;
    let (bin, lib) = (shell.create_dir(sdk.join("bin"))?, shell.create_dir(sdk.join("lib64"))?);

    cmd!(shell, "cp -R crates/hccl-capi/include {sdk}").quiet().run()?;
    shell.copy_file(built.join("hccl"), bin)?;
    shell.copy_file(built.join("libhccl_capi.so"), lib.join("libhccl.so"))?;
    for name in OTHER_NAMES {
        symlink("libhccl.so", lib.join(name))?;
    }
    Ok(sdk)
}
