//! How many calls each lane has had, so that both ends give the next the same number.
//!
//! A count can never be forgotten, since the other end may use its lane again. But programs that
//! keep taking new tags count upward, and a run of lanes with equal counts takes one entry.

use hcomm::wire::hash_words;
use hcomm::{Envelope, Key};
use rangemap::RangeInclusiveMap;
use rustc_hash::FxHashMap;

use crate::call::Summary;
use crate::call::lane::PAIRWISE;

/// How many series are kept where a call finds them fastest.
const RECENT: usize = 1024;

/// The calls that both ends number alike: a lane's collectives, or its sends to one rank, or its
/// receives from one.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Series {
    pub calls: u32,
    /// A hash of its collectives' fingerprints, so that a mismatch that slipped by shows in the next
    /// call. None can slip by a receive.
    pub digest: u32,
}

/// A lane, and a pattern's [code](crate::call::Pattern::code).
type Name = (u64, u64);

#[derive(Default)]
pub(super) struct SeriesTable {
    /// The collectives of lane 0.
    main: Series,
    recent: FxHashMap<Name, Series>,
    /// By code, and then by lane.
    older: FxHashMap<u64, RangeInclusiveMap<u64, Series>>,
}

impl Series {
    /// That of its next call, in the communicator with this `context` and digest of `settings`.
    #[inline(always)]
    fn envelope(self, (context, settings): (u64, u64), call: &Summary) -> Envelope {
        let kind = if call.shape.is_collective() { 0 } else { PAIRWISE };
        let hash = hash_words([settings ^ u64::from(self.digest) ^ call.shared_counts]);
        let key =
            Key { context, lane: call.lane, sequence: self.calls & !PAIRWISE | kind, step: 0 };
        Envelope { key, fingerprint: call.shape.fingerprint(hash as u32) }
    }
}

impl SeriesTable {
    /// Gives a call its place in its series. `group` is as for [`Series::envelope`].
    #[inline(always)]
    pub fn number(&mut self, group: (u64, u64), call: &Summary) -> Envelope {
        let series = self.get_mut(call.lane, call.shape.pattern);
        let envelope = series.envelope(group, call);
        series.calls = series.calls.wrapping_add(1);
        if call.shape.is_collective() {
            series.digest = hash_words(envelope.fingerprint) as u32;
        }
        envelope
    }

    /// The envelope that a call would get if it were numbered now.
    pub fn foresee(&self, group: (u64, u64), call: &Summary) -> Envelope {
        self.get(call.lane, call.shape.pattern).envelope(group, call)
    }

    pub fn get(&self, lane: u64, pattern: u64) -> Series {
        match (lane, pattern) {
            (0, 0) => self.main,
            key => self.recent.get(&key).copied().unwrap_or_else(|| older(&self.older, key)),
        }
    }

    #[inline(always)]
    fn get_mut(&mut self, lane: u64, pattern: u64) -> &mut Series {
        match (lane, pattern) {
            (0, 0) => &mut self.main,
            key => self.make_recent(key),
        }
    }

    #[inline(never)]
    fn make_recent(&mut self, key: Name) -> &mut Series {
        if self.recent.len() > RECENT {
            for ((lane, code), series) in self.recent.drain() {
                self.older.entry(code).or_default().insert(lane..=lane, series);
            }
        }
        self.recent.entry(key).or_insert_with(|| older(&self.older, key))
    }
}

fn older(all: &FxHashMap<u64, RangeInclusiveMap<u64, Series>>, (lane, code): Name) -> Series {
    all.get(&code).and_then(|lanes| lanes.get(&lane)).copied().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEND: u64 = 5;
    const RECEIVE: u64 = 6;

    #[test]
    fn tags_that_count_upward_take_no_room_and_none_is_forgotten() {
        let (mut table, lanes) = (SeriesTable::default(), (0..50_000).chain([u64::MAX]));
        for lane in lanes.clone().chain([7, 7]) {
            table.get_mut(lane, SEND).calls += 1;
        }
        assert!(table.recent.len() <= RECENT + 1 && table.older[&SEND].len() <= 4);
        for lane in lanes {
            assert_eq!(table.get(lane, RECEIVE).calls, 0);
            assert_eq!(table.get_mut(lane, SEND).calls, if lane == 7 { 3 } else { 1 });
        }
        assert_eq!(table.get(50_000, SEND).calls, 0);
    }
}
