//! The addresses that lead to memory which other ranks reach through pointers too.

use std::ops::Range;
use std::sync::{Arc, Weak};

use hcomm::sys::fork::PerProcess;

use crate::base::Lock;

static ALL: PerProcess<Lock<Vec<Weak<Range<usize>>>>> = PerProcess::new(Lock::default);

/// While it lasts, a captured copy or fill that touches its addresses keeps its place in its
/// stream: any call may be what tells a peer that it has ended, or tells it to begin.
pub(crate) struct Exposed {
    _addresses: Arc<Range<usize>>,
}

impl Exposed {
    pub fn new(start: usize, len: usize) -> Self {
        let (addresses, mut all) = (Arc::new(start..start + len), ALL.lock());
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&addresses));
        Self { _addresses: addresses }
    }
}

pub(super) fn is_exposed(range: &Range<usize>) -> bool {
    let overlaps = |it: Arc<Range<usize>>| it.start.max(range.start) < it.end.min(range.end);
    ALL.lock().iter().filter_map(Weak::upgrade).any(overlaps)
}
