//! What this process and its ancestors were started with.

use std::collections::BTreeMap;
use std::{fs, iter};

/// An id may be reused during the walk, and so make a loop.
const MAX_ANCESTORS: usize = 64;

const SHELLS: [&str; 8] = ["sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"];

#[derive(Default)]
pub(in crate::bootstrap) struct Ancestor {
    pub program: String,
    /// Empty for another user's process, or one that has written its title over them.
    pub variables: BTreeMap<String, String>,
    /// Whether it is a shell that takes its commands from a terminal.
    pub is_prompt: bool,
}

/// This process, its parent, and so on, as far as `/proc` shows them.
pub(super) fn ancestors() -> Vec<Ancestor> {
    let line = iter::successors(read("self"), |(_, parent)| read(parent));
    line.take(MAX_ANCESTORS).map(|(ancestor, _)| ancestor).collect()
}

/// A process, and its parent's id.
fn read(id: &str) -> Option<(Ancestor, String)> {
    let text = |file| {
        let bytes = fs::read(format!("/proc/{id}/{file}")).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    };
    let (stat, environment) = (text("stat"), text("environ"));
    let (program, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
    let pairs = environment.split('\0').filter_map(|pair| pair.split_once('='));
    let is_prompt = SHELLS.contains(&program)
        && text("cmdline").split_terminator('\0').skip(1).all(|word| word.starts_with('-'))
        && fs::read_link(format!("/proc/{id}/fd/0")).is_ok_and(|it| it.starts_with("/dev/pts"));
    let variables = pairs.map(|(name, value)| (name.into(), value.into())).collect();
    let parent = fields.split_whitespace().nth(1)?.into();
    Some((Ancestor { program: program.into(), variables, is_prompt }, parent))
}
