//! The part of `cargo xtask` that tests use too.

pub mod docs;
pub mod sdk;

use std::path::{Path, PathBuf};

use xshell::Shell;

/// Arguments for `cargo build` that give all crates the features that they have in the tests, so
/// that nothing is compiled twice. Asking for examples does that.
pub const TEST_BUILD: &[&str] = &["--workspace", "--lib", "--bins", "--examples"];

/// A shell in the repository's root.
pub fn shell() -> anyhow::Result<Shell> {
    let shell = Shell::new()?;
    shell.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize()?);
    Ok(shell)
}

/// The variables by which Cargo has told this program of its package. A Cargo that inherited them
/// would build `ring` again, and all that uses it, since its build script watches them.
pub fn package_variables() -> impl Iterator<Item = String> {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    names.filter(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
}

/// Cargo's target folder.
pub fn target(shell: &Shell) -> PathBuf {
    shell.current_dir().join(shell.var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// Where Cargo puts what it builds with this profile.
pub fn built_with(shell: &Shell, profile: &str) -> PathBuf {
    target(shell).join(if profile == "dev" { "debug" } else { profile })
}
