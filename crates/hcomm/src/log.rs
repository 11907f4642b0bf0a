//! Lines for people to read, as the `ASCEND_*` variables ask for them.

use std::fmt::Display;
use std::io::{Write, stderr, stdout};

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
    // One write, so that ranks' lines do not mix. There is nowhere to report its failure.
    let _ = match std::env::var("ASCEND_SLOG_PRINT_TO_STDOUT").as_deref().map(str::trim) {
        Ok("1") => stdout().write_all(line.as_bytes()),
        _ => stderr().write_all(line.as_bytes()),
    };
}
