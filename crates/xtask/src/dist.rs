//! A wheel and an SDK archive for machines that have no Rust, and an old C library.

use std::env::consts::ARCH;
use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};
use xtask::sdk;

use crate::licences;
use crate::python::Environment;

/// Both need no glibc newer than 2 and this. Zig's linker brings that release's symbols.
const GLIBC_MINOR: u32 = 28;

/// `pyproject.toml` puts it in the wheel.
const LICENCES: &str = "LICENSE-THIRD-PARTY";

pub fn build(shell: &Shell) -> Result<()> {
    let python = Environment::prepare(shell)?;
    python.install("dist")?;
    let folder = xtask::target(shell).join("dist");
    shell.remove_path(&folder)?;
    shell.write_file(LICENCES, licences::of_dependencies(shell)?)?;
    // Line tables would make up most of the size, and name this machine's folders.
    let _debug = shell.push_env("CARGO_PROFILE_RELEASE_DEBUG", "0");
    // So would the places of panics in other crates.
    let remap = format!("--remap-path-prefix={}=cargo", shell.var("CARGO_HOME")?);
    let _flags = shell.push_env("CARGO_ENCODED_RUSTFLAGS", remap);

    let tag = format!("manylinux_2_{GLIBC_MINOR}");
    let maturin = python.program("maturin").args(["build", "--release", "--zig"]);
    maturin.args(["--compatibility", &tag, "--out"]).arg(&folder).run()?;
    archive_sdk(shell, &folder)?;
    shell.read_dir(&folder)?.iter().for_each(|file| println!("{}", file.display()));
    Ok(())
}

fn archive_sdk(shell: &Shell, folder: &Path) -> Result<()> {
    let (triple, packages) = (format!("{ARCH}-unknown-linux-gnu"), sdk::PACKAGES);
    let versioned = format!("{triple}.2.{GLIBC_MINOR}");
    cmd!(shell, "cargo zigbuild --locked --release --target {versioned} {packages...}").run()?;

    let name = format!("hccl-rs-{}-{ARCH}-linux", env!("CARGO_PKG_VERSION"));
    let sdk = folder.join(&name);
    sdk::lay_out(shell, &xtask::target(shell).join(triple).join("release"), &sdk)?;
    shell.copy_file(LICENCES, &sdk)?;
    for file in ["bin/hccl", "lib64/libhccl.so"].map(|file| sdk.join(file)) {
        let newest = newest_glibc(&cmd!(shell, "readelf --version-info {file}").read()?);
        let is_old_enough = newest.is_some_and(|minor| minor <= GLIBC_MINOR);
        ensure!(is_old_enough, "{} needs the minor version {newest:?} of glibc", file.display());
    }
    let options = ["--owner=0", "--group=0", "--sort=name", "--remove-files"];
    Ok(cmd!(shell, "tar -czf {sdk}.tar.gz -C {folder} {options...} {name}").run()?)
}

fn newest_glibc(versions: &str) -> Option<u32> {
    let minor = |word: &str| word.strip_prefix("GLIBC_2.")?.split('.').next()?.parse().ok();
    versions.split_whitespace().filter_map(minor).max()
}

#[test]
fn versions_are_compared_as_numbers() {
    assert_eq!(
        newest_glibc("Name: GLIBC_2.3.4 Name: GLIBC_2.34 Name: GLIBC_2.9 GCC_4.2"),
        Some(34)
    );
}
