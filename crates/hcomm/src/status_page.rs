//! A page on which a rank shows what it is doing.
//!
//! Readers find it among the descriptors in `/proc`. So they need nothing from the rank, which may
//! even be stopped, and the page goes with its process. Only one who may look into that process
//! can read it, so it can hold a secret.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::sys::mapping::{Access, Mapping, Segment};
use crate::sys::process;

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
            let _ = self.segment.write(TEXT, format!("{text}\0").as_bytes());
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
    let start = Instant::now();
    let processes = process::of_this_user().take_while(|_| start.elapsed() < within);
    let pages = processes.flat_map(|id| process::segments_of(id, NAME).map(move |page| (id, page)));
    let read = |(id, page): (u32, PathBuf)| {
        (0..3).filter_map(|_| read(id, &page)).find(|reading| is_whole(&reading.text))
    };
    pages.filter_map(read).collect()
}

fn read(process: u32, page: &Path) -> Option<Reading> {
    let bytes = process::read_segment(page, LEN)?;
    let (words, text) = bytes.split_at_checked(TEXT)?;
    Some(Reading {
        process,
        is_stopped: process::is_stopped(process)?,
        words: bytemuck::pod_read_unaligned(words),
        text: text.split(|&byte| byte == 0).next()?.to_vec(),
    })
}
