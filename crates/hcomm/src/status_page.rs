//! A page on which a rank shows what it is doing.
//!
//! Readers find it among the descriptors in `/proc`. So they need nothing from the rank, which may
//! even be stopped, and the page goes with its process.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::memory::{Access, Mapping, Segment};

/// It ends in the version of the page's contents.
const NAME: &str = "hccl-status-1";
const LEN: usize = 64 << 10;

/// How many [`StatusPage::words`] there are.
const WORDS: usize = 8;
const TEXT: usize = WORDS * size_of::<u64>();

/// A few words that are cheap to change, and a text.
pub struct StatusPage {
    segment: Segment,
    words: Mapping,
}

impl StatusPage {
    /// A page of zeroes.
    pub fn new() -> Result<Self> {
        let segment = Segment::new(NAME, LEN)?;
        Ok(Self { words: segment.map(0, TEXT, Access::Write)?, segment })
    }

    /// A reader may see some changed and others not yet.
    #[inline(always)]
    pub fn words(&self) -> &[AtomicU64; WORDS] {
        // SAFETY: the mapping is page-aligned, writable, this long, and lives as long as `self`.
        // This process reaches it only as atomics.
        unsafe { &*self.words.start().cast() }
    }

    /// Replaces the text, unless the new one is too long. A reader may see part of each.
    pub fn set_text(&self, text: &str) {
        if TEXT + text.len() < self.segment.len() {
            // The page is a courtesy, so no call fails for it.
            let _ = rustix::io::pwrite(&self.segment, format!("{text}\0").as_bytes(), TEXT as u64);
        }
    }
}

/// A copy of a [`StatusPage`].
#[allow(missing_docs)]
pub struct Reading {
    pub process: u32,
    pub is_stopped: bool,
    pub words: [u64; WORDS],
    pub text: Vec<u8>,
}

/// The status pages of this user's processes, as many as are found `within` that time. Those that
/// `is_whole` rejects are read again.
pub fn read_all(within: Duration, is_whole: impl Fn(&[u8]) -> bool) -> Vec<Reading> {
    let (user, target) = (rustix::process::geteuid().as_raw(), format!("/memfd:{NAME} (deleted)"));
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let (start, mut readings) = (Instant::now(), Vec::new());
    for entry in entries("/proc".as_ref()).take_while(|_| start.elapsed() < within) {
        let process = entry.file_name().to_str().and_then(|name| name.parse().ok());
        let is_ours = |_: &u32| entry.metadata().is_ok_and(|about| about.uid() == user);
        let Some(process) = process.filter(is_ours) else { continue };
        for file in entries(&entry.path().join("fd")).map(|file| file.path()) {
            if fs::read_link(&file).is_ok_and(|link| link == Path::new(&target)) {
                let attempts = (0..3).filter_map(|_| read(process, &file));
                readings.extend(attempts.filter(|reading| is_whole(&reading.text)).take(1));
            }
        }
    }
    readings
}

fn read(process: u32, path: &Path) -> Option<Reading> {
    // By now the descriptor may be another, such as a pipe.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let mut bytes = Vec::new();
    file.metadata().ok().filter(fs::Metadata::is_file)?;
    file.take(LEN as u64).read_to_end(&mut bytes).ok()?;
    let (words, text) = bytes.split_at_checked(TEXT)?;
    let status = fs::read(format!("/proc/{process}/status")).ok()?;
    Some(Reading {
        process,
        is_stopped: String::from_utf8_lossy(&status).to_lowercase().contains("\nstate:\tt"),
        words: bytemuck::pod_read_unaligned(words),
        text: text.split(|&byte| byte == 0).next()?.to_vec(),
    })
}
