//! The test programs that Cargo builds. Starting one directly needs no lock on the target folder.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Cmd, Shell, cmd};

pub struct Program {
    /// Its Cargo target: `suite`, say, or `hcomm` for that crate's unit tests.
    pub name: String,
    pub path: PathBuf,
    package: PathBuf,
}

impl Program {
    /// Starts it as `cargo test` would.
    pub fn command<'a>(&self, shell: &'a Shell) -> Cmd<'a> {
        let Self { path, package, .. } = self;
        cmd!(shell, "env -C {package} {path}").env("CARGO_MANIFEST_DIR", package)
    }
}

pub struct Programs(Vec<Program>);

impl Programs {
    /// Runs `cargo`, and collects the test programs that it has built.
    pub fn build(cargo: Cmd<'_>) -> Result<Self> {
        let messages = cargo.arg("--message-format=json-render-diagnostics").read()?;
        let messages = messages.lines().filter_map(|line| serde_json::from_str(line).ok());
        let program = |message: Value| {
            Some(Program {
                name: message["target"]["name"].as_str()?.into(),
                path: message["executable"].as_str()?.into(),
                package: Path::new(message["manifest_path"].as_str()?).parent()?.into(),
            })
        };
        let tests = messages.filter(|message: &Value| message["profile"]["test"] == true);
        let mut programs = Vec::from_iter(tests.filter_map(program));
        programs.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(Self(programs))
    }

    pub fn named(&self, name: &str) -> Result<&Program> {
        let program = self.0.iter().find(|program| program.name == name);
        program.with_context(|| format!("Cargo built no test called {name}"))
    }

    pub fn other_than(&self, names: &[&str]) -> impl Iterator<Item = &Program> {
        self.0.iter().filter(|program| !names.contains(&program.name.as_str()))
    }
}
