//! Saying that a test is skipped. It then passes, so CI could lose whole suites unseen.

use std::fmt::Display;
use std::io::{self, Write};
use std::{env, thread};

/// For lack of what `cargo xtask test` installs, or a privilege. With `CI` set, that is a failure.
#[track_caller]
pub fn skip(why: impl Display) {
    assert!(env::var_os("CI").is_none(), "with CI set, a test may not skip: {why}");
    skip_on_this_machine(why);
}

/// For what nothing can install: a GPU, an instruction set, memory, or a feature of the kernel.
pub fn skip_on_this_machine(why: impl Display) {
    let note = format!("skipped {}: {why}\n", thread::current().name().unwrap_or_default());
    // Not `eprintln!`, which the test runner hides when a test passes.
    io::stderr().write_all(note.as_bytes()).unwrap();
}
