//! Lines for people to read. The variables choose which there are, and the program's logger gets
//! them through the `log` facade. One that it does not take is printed, so that none is lost.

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

/// Logs one line, whatever the variables' level. Control characters in it are escaped, so it stays
/// one. The program's logger runs on the calling thread.
#[cold]
pub fn write(level: Level, message: impl Display) {
    let mut line = String::new();
    for character in message.to_string().chars() {
        match character.is_control() {
            true => line.extend(character.escape_default()),
            false => line.push(character),
        }
    }
    let level = match level {
        Level::Debug => ::log::Level::Debug,
        Level::Info => ::log::Level::Info,
        Level::Warning => ::log::Level::Warn,
        Level::Error => ::log::Level::Error,
    };
    match !USES_STDOUT.load(Relaxed) && ::log::log_enabled!(target: "hccl", level) {
        true => ::log::log!(target: "hccl", level, "{line}"),
        false => print(line),
    }
}

/// Prints one line, past any logger. It takes no lock, so a fork's handler may call it.
pub fn print(line: impl Display) {
    process::print(&format!("hccl: {line}\n"), USES_STDOUT.load(Relaxed));
}
