//! This process, and what `/proc` shows of others.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::iter;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// An id may be reused during the walk, and so make a loop.
const MAX_ANCESTORS: usize = 64;

const SHELLS: [&str; 8] = ["sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"];

#[derive(Default)]
pub(crate) struct Ancestor {
    pub program: String,
    /// Empty for another user's process, or one that has written its title over them.
    pub variables: BTreeMap<String, String>,
    /// Whether it is a shell that takes its commands from a terminal.
    pub is_prompt: bool,
}

/// This process, its parent, and so on, as far as `/proc` shows them.
pub(crate) fn ancestors() -> Vec<Ancestor> {
    let line = iter::successors(read("self"), |(_, parent)| read(parent));
    line.take(MAX_ANCESTORS).map(|(ancestor, _)| ancestor).collect()
}

/// A process, and its parent's id.
fn read(id: &str) -> Option<(Ancestor, String)> {
    let (stat, environment) = (text(id, "stat"), text(id, "environ"));
    let (program, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
    let pairs = environment.split('\0').filter_map(|pair| pair.split_once('='));
    let is_prompt = SHELLS.contains(&program)
        && arguments(id).iter().skip(1).all(|word| word.starts_with('-'))
        && fs::read_link(format!("/proc/{id}/fd/0")).is_ok_and(|it| it.starts_with("/dev/pts"));
    let variables = pairs.map(|(name, value)| (name.into(), value.into())).collect();
    let parent = fields.split_whitespace().nth(1)?.into();
    Some((Ancestor { program: program.into(), variables, is_prompt }, parent))
}

/// Empty if the file cannot be read.
fn text(process: impl Display, file: &str) -> String {
    let bytes = fs::read(format!("/proc/{process}/{file}")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// A process's command line.
pub(crate) fn arguments(process: impl Display) -> Vec<String> {
    text(process, "cmdline").split_terminator('\0').map(Into::into).collect()
}

/// Whether a signal or a debugger has stopped a process. `None` if it has gone.
pub(crate) fn is_stopped(process: u32) -> Option<bool> {
    Some(text(process, "status").split_once("\nState:\t")?.1.starts_with(['t', 'T']))
}

/// The effective user.
pub(crate) fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Tells apart this machine's namespaces of one `kind`. The calling thread's, or 0 if unknown.
pub(crate) fn namespace(kind: &str) -> u64 {
    let file = |owner| fs::metadata(format!("/proc/{owner}/ns/{kind}"));
    file("thread-self").or_else(|_| file("self")).map_or(0, |file| file.ino())
}

fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

/// The ids of this user's processes.
pub(crate) fn of_this_user() -> impl Iterator<Item = u32> {
    entries("/proc".as_ref()).filter_map(|entry| {
        let process = entry.file_name().to_str()?.parse().ok()?;
        (entry.metadata().ok()?.uid() == user()).then_some(process)
    })
}

/// Paths to the segments of this `name` that a process has open.
pub(crate) fn segments_of(process: u32, name: &str) -> impl Iterator<Item = PathBuf> {
    let target = PathBuf::from(format!("/memfd:{name} (deleted)"));
    let files = entries(format!("/proc/{process}/fd").as_ref()).map(|file| file.path());
    files.filter(move |file| fs::read_link(file).is_ok_and(|link| link == target))
}

/// A copy of the first `len` bytes of one of [`segments_of`].
pub(crate) fn read_segment(path: &Path, len: usize) -> Option<Vec<u8>> {
    // By now the descriptor may be another, such as a pipe.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let mut bytes = Vec::new();
    file.metadata().ok().filter(fs::Metadata::is_file)?;
    file.take(len as u64).read_to_end(&mut bytes).ok().map(|_| bytes)
}

/// Writes to standard output or error in one piece, so that ranks' lines do not mix. Not by
/// `io::stderr`, whose lock a forked child may find held.
pub(crate) fn print(text: &str, to_stdout: bool) {
    let descriptor = if to_stdout { libc::STDOUT_FILENO } else { libc::STDERR_FILENO };
    // SAFETY: any code may write to a standard stream, and `ManuallyDrop` keeps it open.
    let mut stream = ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) });
    // There is nowhere to report a failure.
    let _ = stream.write_all(text.as_bytes());
}

/// Calls `function` when the process exits normally.
pub fn at_exit(function: extern "C" fn()) {
    // SAFETY: the function is a safe one, and the C library calls it before ours is unloaded.
    unsafe { libc::atexit(function) };
}
