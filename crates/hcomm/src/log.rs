//! Lines for people to read, as the `ASCEND_*` variables ask for them.

use std::fmt::Display;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

use crate::sys::process;

/// The values of `ASCEND_GLOBAL_LOG_LEVEL`. 4 silences all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Level {
    Debug,
    Info,
    Warning,
    Error,
}

/// The least level that is wanted, and whether lines go to standard output.
static LEAST: AtomicU8 = AtomicU8::new(UNREAD);
static USES_STDOUT: AtomicBool = AtomicBool::new(false);
const UNREAD: u8 = u8::MAX;

/// Takes up the variables' present values. A user's thread calls this for each communicator, so
/// that the library's own threads never read the environment while a program may be changing it.
pub fn read_variables() {
    let number = |name| std::env::var(name).ok()?.trim().parse::<u8>().ok();
    USES_STDOUT.store(number("ASCEND_SLOG_PRINT_TO_STDOUT") == Some(1), Relaxed);
    let chosen = number("ASCEND_GLOBAL_LOG_LEVEL").filter(|&number| number <= 4);
    LEAST.store(chosen.unwrap_or(Level::Error as u8), Relaxed);
}

/// Whether lines of this level are wanted.
pub fn enabled(level: Level) -> bool {
    if LEAST.load(Relaxed) == UNREAD {
        read_variables();
    }
    level as u8 >= LEAST.load(Relaxed)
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
    process::print(&line, USES_STDOUT.load(Relaxed));
}
