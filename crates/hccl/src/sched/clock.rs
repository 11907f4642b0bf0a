//! Waiting for this process's clock to be aligned with its run's, before it traces.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::runtime::Runtime;
use crate::base::{Lock, PerProcess, trace};

/// A runtime, and how many ranks its job has.
type Joined = (Weak<Runtime>, usize);

/// Those of more than one rank.
static JOINED: PerProcess<Lock<Vec<Joined>>> = PerProcess::new(Lock::default);

const RECHECK: Duration = Duration::from_millis(10);

/// Call it once the progress thread runs.
pub(super) fn note_join(runtime: &Arc<Runtime>, ranks: usize) {
    if ranks > 1 && trace::run().is_none() {
        let mut joined = JOINED.lock();
        joined.retain(|(runtime, _)| runtime.strong_count() > 0);
        joined.push((Arc::downgrade(runtime), ranks));
        drop(joined);
        if trace::is_recording() {
            align_through(runtime);
            trace::flush();
        }
    }
}

/// Through the first of the largest jobs that this process is in. Without any, it does nothing.
pub(crate) fn align() {
    let alive = |(runtime, ranks): &Joined| Some((runtime.upgrade()?, *ranks));
    let largest = JOINED.lock().iter().rev().filter_map(alive).max_by_key(|&(_, ranks)| ranks);
    largest.inspect(|(runtime, _)| align_through(runtime));
}

fn align_through(runtime: &Runtime) {
    runtime.lock().state.begin_alignment();
    runtime.poller.wake();
    loop {
        let seen = runtime.news.count();
        // The progress thread may have ended, so this one keeps the time too.
        if runtime.lock().state.align().is_none() {
            return;
        }
        runtime.news.wait(seen, RECHECK);
    }
}
