//! A timeline of every call, which [Perfetto](https://ui.perfetto.dev) opens.
//!
//! `HCCL_TRACE=DIR` starts it with a process's first communicator. All ranks that name one folder
//! add to its `hccl-trace.json`, with their clocks aligned, and `hccl trace` merges the files of
//! folders that are not shared. Each call is a slice on its rank's track, divided into transfers
//! and waits, and a wait names the rank that it is for: a straggler is the rank that the others
//! wait for.

use std::path::Path;

pub use crate::base::trace::{mark, stop};
use crate::base::{Result, trace};
use crate::sched::clock;

/// Records this process's calls from now on, into `folder`, which is made if need be.
///
/// The first time, it aligns this process's clock with the other ranks'. They need not call it, but
/// a stopped one can hold it up for 5 s.
pub fn start(folder: impl AsRef<Path>) -> Result<()> {
    clock::align();
    trace::start(folder.as_ref())
}
