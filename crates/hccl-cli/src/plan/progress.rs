//! Tells how far a long job has come. A short one says nothing.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use crate::say;

const QUIET_START: Duration = Duration::from_secs(1);
const ON_TERMINAL: Duration = Duration::from_millis(200);
const IN_LOG: Duration = Duration::from_secs(5);
const CLEAR_LINE: &str = "\r\x1b[K";

pub struct Progress {
    doing: &'static str,
    due: Instant,
    has_open_line: bool,
}

impl Progress {
    /// Runs `job`, which is given a function to call with the fraction that it has done.
    pub fn of<T>(doing: &'static str, job: impl FnOnce(&mut dyn FnMut(f64)) -> T) -> T {
        let mut progress = Self { doing, due: Instant::now() + QUIET_START, has_open_line: false };
        let outcome = job(&mut |done| progress.show(done));
        if progress.has_open_line {
            rewrite_line("");
        }
        outcome
    }

    fn show(&mut self, done: f64) {
        let now = Instant::now();
        if now < self.due {
            return;
        }
        let line = format!("{}: {:.0}%", self.doing, done * 100.0);
        if io::stderr().is_terminal() {
            rewrite_line(&line);
            (self.due, self.has_open_line) = (now + ON_TERMINAL, true);
        } else {
            say(line);
            self.due = now + IN_LOG;
        }
    }
}

fn rewrite_line(text: &str) {
    // The result matters more than a report that cannot be written.
    let _ = write!(io::stderr(), "{CLEAR_LINE}{text}");
}
