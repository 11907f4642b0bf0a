//! The manual's examples, for the tests that run them.

use anyhow::{Result, ensure};

/// The code blocks in this `language` on a page, such as `docs/graphs.md`.
pub fn examples(page: &str, language: &str) -> Result<Vec<String>> {
    let (text, label) = (crate::shell()?.read_file(page)?, format!("{language}\n"));
    let fenced = text.split("\n```").skip(1).step_by(2);
    let blocks = Vec::from_iter(fenced.filter_map(|it| it.strip_prefix(&label)).map(String::from));
    ensure!(!blocks.is_empty(), "{page} has no example in {language}");
    Ok(blocks)
}
