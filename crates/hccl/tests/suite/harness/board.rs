//! Notes that ranks leave for one another, without using the library under test.

use std::fs;
use std::path::PathBuf;

use super::eventually;

/// A directory with a file for each note.
#[derive(Clone)]
pub struct Board(pub PathBuf);

impl Board {
    pub fn post(&self, name: &str, bytes: &[u8]) {
        // Renamed into place, so that nobody reads half of it.
        let draft = self.0.join(format!("{name}.draft"));
        fs::write(&draft, bytes).unwrap();
        fs::rename(draft, self.0.join(name)).unwrap();
    }

    pub fn read(&self, name: &str) -> Option<Vec<u8>> {
        fs::read(self.0.join(name)).ok()
    }

    pub fn wait_for(&self, name: &str) -> Vec<u8> {
        eventually(name, || self.0.join(name).exists());
        self.read(name).unwrap()
    }
}
