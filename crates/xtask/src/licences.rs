//! The licences of the crates that the built files contain.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, cmd};

/// Each crate's name and terms, and the licence files that it ships.
pub fn of_dependencies(shell: &Shell) -> Result<String> {
    let edges = ["--edges=normal,no-proc-macro", "--prefix=none", "--no-dedupe"];
    let linked = cmd!(shell, "cargo tree --locked {edges...}").read()?;
    let metadata = cmd!(shell, "cargo metadata --locked --format-version=1").read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;

    let mut text = String::new();
    for package in metadata["packages"].as_array().context("Cargo listed no packages")? {
        let field = |name: &str| package[name].as_str().unwrap_or_default();
        let title = format!("{} v{}", field("name"), field("version"));
        // Those of this workspace have their folder after the title.
        if linked.lines().any(|line| line == title) {
            writeln!(text, "==== {title}: {} ====\n", field("license"))?;
            let folder = Path::new(field("manifest_path")).with_file_name("");
            for file in shell.read_dir(folder)?.iter().filter(|file| is_licence(file)) {
                writeln!(text, "{}", shell.read_file(file)?)?;
            }
        }
    }
    Ok(text)
}

fn is_licence(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_uppercase();
    path.is_file() && ["LICENSE", "COPY", "NOTICE"].iter().any(|start| name.starts_with(start))
}
