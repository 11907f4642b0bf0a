//! Lines for people to read, as the `ASCEND_*` variables ask for them.

use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;

/// The values of `ASCEND_GLOBAL_LOG_LEVEL`. 4 silences all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Level {
    Debug,
    Info,
    Warning,
    Error,
}

/// Whether lines of this level are wanted. It reads the environment, so ask ahead of a hot path.
pub fn enabled(level: Level) -> bool {
    let chosen = std::env::var("ASCEND_GLOBAL_LOG_LEVEL").ok().and_then(|n| n.trim().parse().ok());
    level as u8 >= chosen.filter(|&number| number <= 4).unwrap_or(Level::Error as u8)
}

/// Writes one line, whatever the level. Control characters in it are escaped, so it stays one.
#[cold]
pub fn write(message: impl Display) {
    let mut line = String::from("hccl: ");
    for character in message.to_string().chars() {
        match character.is_control() {
            true => line.extend(character.escape_default()),
            false => line.push(character),
        }
    }
    line.push('\n');
    let descriptor = match std::env::var("ASCEND_SLOG_PRINT_TO_STDOUT").as_deref().map(str::trim) {
        Ok("1") => libc::STDOUT_FILENO,
        _ => libc::STDERR_FILENO,
    };
    // SAFETY: it is never closed. `io::stderr` has a lock, which a forked child may find held.
    let mut stream = ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) });
    // One write, so that ranks' lines do not mix. There is nowhere to report its failure.
    let _ = stream.write_all(line.as_bytes());
}
