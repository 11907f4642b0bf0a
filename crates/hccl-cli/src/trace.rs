//! `hccl trace`: merging the parts of one run's trace. Their clocks are aligned already.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, Lines, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

#[derive(clap::Args)]
pub struct Arguments {
    /// Folders that HCCL_TRACE named, or their files
    #[arg(value_name = "PART", required = true)]
    parts: Vec<PathBuf>,
    /// The file to write
    #[arg(short, long, value_name = "FILE", default_value = "merged-trace.json")]
    output: PathBuf,
}

/// A trace has an event on each line. The first is its first process's name, with the run.
struct Part {
    path: PathBuf,
    first: Value,
}

pub fn main(Arguments { parts, output }: &Arguments) -> Result<ExitCode> {
    let mut distinct = Vec::<Part>::new();
    for path in parts {
        let path = if path.is_dir() { path.join("hccl-trace.json") } else { path.clone() };
        let is_output =
            fs::canonicalize(output).is_ok_and(|it| fs::canonicalize(&path).ok() == Some(it));
        ensure!(!is_output, "{path:?} is one of the parts; name another file with --output");
        let Some(first) = Events::of(&path)?.next()? else { continue };
        if let Some(other) =
            distinct.first().filter(|it| it.first["args"]["run"] != first["args"]["run"])
        {
            bail!("{:?} and {path:?} are from different runs; give the parts of one", other.path);
        }
        ensure!(
            first["args"]["run"].is_string(),
            "{path:?} names no run, so its clock may not be aligned; record it with this version"
        );
        // Servers that share a folder each have the same part.
        if distinct.iter().all(|part| part.first != first) {
            distinct.push(Part { path, first });
        }
    }
    // So that a bad part leaves no half of a trace, and spoils no earlier one.
    let mut partial = output.clone().into_os_string();
    partial.push(format!(".{}.partial", std::process::id()));
    let merged =
        merge(&distinct, partial.as_ref()).and_then(|()| Ok(fs::rename(&partial, output)?));
    merged
        .inspect_err(|_| drop(fs::remove_file(&partial)))
        .context(format!("cannot write {output:?}"))?;
    Ok(ExitCode::SUCCESS)
}

fn merge(parts: &[Part], output: &Path) -> Result<()> {
    let (mut out, mut comma) = (BufWriter::new(File::create_new(output)?), "");
    out.write_all(b"[")?;
    for part in parts {
        let mut events = Events::of(&part.path)?;
        while let Some(event) = events.next()? {
            write!(out, "{}\n{event}", std::mem::replace(&mut comma, ","))?;
        }
    }
    out.write_all(b"\n]\n")?;
    Ok(out.flush()?)
}

struct Events<'a>(&'a Path, Lines<BufReader<File>>);

impl<'a> Events<'a> {
    fn of(path: &'a Path) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot read {path:?}"))?;
        let mut events = Self(path, BufReader::new(file).lines());
        ensure!(events.line()? == "[", events.damaged());
        Ok(events)
    }

    fn next(&mut self) -> Result<Option<Value>> {
        match self.line()?.trim_end_matches(',') {
            "]" => Ok(None),
            line => serde_json::from_str(line).map(Some).with_context(|| self.damaged()),
        }
    }

    fn line(&mut self) -> Result<String> {
        self.1.next().with_context(|| self.damaged())?.with_context(|| self.damaged())
    }

    fn damaged(&self) -> String {
        format!("{:?} is not a whole trace; copy it again once its ranks have ended", self.0)
    }
}
