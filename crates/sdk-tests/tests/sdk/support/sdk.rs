//! The SDK under test, and commands that see it.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// The warnings that the headers, the examples and the tests' programs must not raise.
pub const STRICT: &str = "-Wall -Wextra -Werror";

struct Workshop {
    folder: PathBuf,
    sdk: PathBuf,
    /// Test processes that run at once take turns with the folder.
    _lock: File,
}

static WORKSHOP: LazyLock<Workshop> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("sdk-tests");
    let lock = File::create(folder.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    if folder.exists() {
        fs::remove_dir_all(&folder).unwrap();
    }
    // Every test uses an SDK that has been moved since it was made.
    let sdk = folder.join("moved");
    fs::rename(xtask::sdk::build("dev", folder.join("made")).unwrap(), &sdk).unwrap();
    Workshop { folder, sdk: sdk.canonicalize().unwrap(), _lock: lock }
});

pub fn sdk() -> &'static Path {
    &WORKSHOP.sdk
}

/// A place for what a test builds.
pub fn workshop(name: &str) -> PathBuf {
    WORKSHOP.folder.join(name)
}

/// `program`, with arguments that are split at spaces. It finds the SDK's libraries, and none of
/// the user's settings for them.
pub fn command(program: impl AsRef<OsStr>, words: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        if ["HCCL_", "ASCEND_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.args(words.split_whitespace()).env("LD_LIBRARY_PATH", sdk().join("lib64"));
    command
}

/// A strict compiler that finds the SDK's headers and libraries.
pub fn compiler(program: &str, flags: &str) -> Command {
    let mut compiler = command(program, &format!("{STRICT} {flags}"));
    compiler.arg("-I").arg(sdk().join("include")).arg("-L").arg(sdk().join("lib64"));
    compiler
}
