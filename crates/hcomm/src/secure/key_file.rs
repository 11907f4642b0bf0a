//! The user's key: the secret of a job on several servers that has no other.
//!
//! It is a file in the home folder, which a cluster with shared homes has on every server.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::sys::machine::random;

const NAME: &str = ".hccl_key";

/// A shorter key could be guessed, and a longer file is something else.
const LENGTHS: std::ops::RangeInclusive<usize> = 32..=4096;

/// The key, as `HCCL_TOKEN` would give it, and its file. An error says what to do.
pub(crate) fn users_key() -> Result<(String, PathBuf), String> {
    let advice = "or set HCCL_TOKEN to the same long random value on every rank";
    let home = std::env::home_dir().filter(|home| home.is_absolute());
    let path = home.ok_or_else(|| format!("the user has no home for a key; set HOME, {advice}"))?;
    let path = path.join(NAME);
    match read_or_make(&path) {
        Ok(key) => Ok((key, path)),
        Err(error) => Err(format!("the key {path:?} cannot be used: {error}; mend that, {advice}")),
    }
}

fn read_or_make(path: &Path) -> io::Result<String> {
    if !fs::exists(path)? {
        make(path)?;
    }
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a file"));
    }
    if metadata.permissions().mode() & 0o077 != 0 {
        return Err(io::Error::other("other users have access to it, so it needs `chmod 600`"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(2 * *LENGTHS.end() as u64).read_to_end(&mut bytes)?;
    let key = encoding_rs::UTF_8.decode(&bytes).0.trim().to_owned();
    match LENGTHS.contains(&key.len()) {
        true => Ok(key),
        false => Err(io::Error::other(format!(
            "it must hold {} to {} characters; a new one is made if it is deleted",
            LENGTHS.start(),
            LENGTHS.end()
        ))),
    }
}

/// The file gets its name only when it is whole, and never replaces another. So ranks that race
/// all read the first one. NFS has no rename that spares an existing file, but its links are atomic.
fn make(path: &Path) -> io::Result<()> {
    let mut new = tempfile::Builder::new().prefix(NAME).tempfile_in(path.with_file_name(""))?;
    let halves = [random(), random()].map(|it| it.map(u128::from_ne_bytes));
    let [high, low] = halves.map(|it| it.map_err(|error| io::Error::other(error.to_string())));
    writeln!(new, "{:032x}{:032x}", high?, low?)?;
    new.as_file().sync_all()?;
    match new.persist_noclobber(path) {
        Err(refusal) if refusal.error.kind() != ErrorKind::AlreadyExists => Err(refusal.error),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::fs::Permissions;
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    #[test]
    fn ranks_that_race_get_one_private_key_and_leave_nothing_else() {
        let keys = [(); 2].map(|()| {
            let home = tempfile::tempdir().unwrap();
            let (path, start) = (home.path().join(NAME), Barrier::new(16));
            let race = || (start.wait(), read_or_make(&path).unwrap()).1;
            let keys = thread::scope(|all| {
                [(); 16].map(|()| all.spawn(race)).map(|it| it.join().unwrap())
            });
            assert!(keys.iter().all(|key| *key == keys[0] && key.len() == 64));
            assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
            assert_eq!(fs::read_dir(home.path()).unwrap().count(), 1);
            keys[0].clone()
        });
        assert_ne!(keys[0], keys[1]);
    }

    #[test]
    fn a_key_is_read_as_editors_save_it_and_a_weak_one_is_refused_and_kept() {
        let (home, key) = (tempfile::tempdir().unwrap(), "k".repeat(40));
        let path = home.path().join(NAME);
        let read = |bytes: &[u8], mode| {
            fs::write(&path, bytes).unwrap();
            fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
            let outcome = read_or_make(&path).map_err(|error| error.to_string());
            assert_eq!(fs::read(&path).unwrap(), bytes);
            outcome
        };
        let wide = format!("\u{feff}{key}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in [key.clone().into_bytes(), format!("\u{feff} {key}\r\n").into_bytes(), wide] {
            assert_eq!(read(&saved, 0o600), Ok(key.clone()));
        }
        for weak in ["", "sesame", &" ".repeat(64), &key.repeat(1000)] {
            assert!(read(weak.as_bytes(), 0o600).unwrap_err().contains("32 to 4096"));
        }
        assert!(read(key.as_bytes(), 0o640).unwrap_err().contains("chmod 600"));
        assert!(read_or_make(home.path()).unwrap_err().to_string().contains("not a file"));
    }
}
