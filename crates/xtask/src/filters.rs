//! Checking the names by which tests are chosen, since a filter that matches nothing passes.

use anyhow::{Result, ensure};
use xshell::Cmd;

/// `tests` starts test programs, and passes further arguments on to them.
pub fn check(tests: Cmd<'_>, filters: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
    let listing = tests.arg("--list").read()?;
    for filter in filters {
        let filter = filter.as_ref();
        let mut names = listing.lines().filter_map(|line| line.strip_suffix(": test"));
        ensure!(names.any(|name| name.contains(filter)), "no test matches {filter}");
    }
    Ok(())
}

/// Runs those of the `tests` that match the `filters`, each of which must match some.
pub fn run<'a>(tests: impl Fn() -> Cmd<'a>, filters: &[impl AsRef<str>]) -> Result<()> {
    check(tests(), filters)?;
    Ok(tests().args(filters.iter().map(AsRef::as_ref)).run()?)
}
