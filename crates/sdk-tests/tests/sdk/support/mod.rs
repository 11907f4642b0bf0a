//! What the tests share.

mod process;
mod sdk;

use std::fs;
use std::path::{Path, PathBuf};

pub use process::Run;
pub use sdk::{STRICT, command, compiler, sdk, workshop};

/// A path below this crate's `c/`.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("c").join(path)
}

/// The files of `folder` that have this extension, in order.
pub fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> =
        paths.filter(|path| path.extension() == Some(extension.as_ref())).collect();
    assert!(!files.is_empty(), "{folder:?} has no .{extension} file");
    files.sort();
    files
}

/// Whether the shell command `probe` fails, in which case the calling test is said to be skipped.
pub fn lacks(probe: &str) -> bool {
    let lacks = !command("sh", "-c").arg(probe).run().status.success();
    if lacks {
        test_skip::skip(format_args!("`{probe}` fails; `cargo xtask test` installs it"));
    }
    lacks
}
