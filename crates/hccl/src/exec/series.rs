//! How many calls each lane has had, so that both ends give the next the same number.
//!
//! A count can never be forgotten, since the other end may use its lane again. But programs that
//! keep taking new tags count upward, and a run of lanes with equal counts takes one entry.

use rangemap::RangeInclusiveMap;
use rustc_hash::FxHashMap;

use crate::call::Pattern;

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

/// A lane, and a pattern's [code](Pattern::code).
type Key = (u64, u64);

#[derive(Default)]
pub(super) struct SeriesTable {
    /// The collectives of lane 0.
    main: Series,
    recent: FxHashMap<Key, Series>,
    /// By code, and then by lane.
    older: FxHashMap<u64, RangeInclusiveMap<u64, Series>>,
}

impl SeriesTable {
    pub fn get(&self, lane: u64, pattern: Pattern) -> Series {
        match (lane, pattern.code()) {
            (0, 0) => self.main,
            key => self.recent.get(&key).copied().unwrap_or_else(|| older(&self.older, key)),
        }
    }

    #[inline(always)]
    pub fn get_mut(&mut self, lane: u64, pattern: Pattern) -> &mut Series {
        match (lane, pattern.code()) {
            (0, 0) => &mut self.main,
            key => self.make_recent(key),
        }
    }

    #[inline(never)]
    fn make_recent(&mut self, key: Key) -> &mut Series {
        if self.recent.len() > RECENT {
            for ((lane, code), series) in self.recent.drain() {
                self.older.entry(code).or_default().insert(lane..=lane, series);
            }
        }
        self.recent.entry(key).or_insert_with(|| older(&self.older, key))
    }
}

fn older(all: &FxHashMap<u64, RangeInclusiveMap<u64, Series>>, (lane, code): Key) -> Series {
    all.get(&code).and_then(|lanes| lanes.get(&lane)).copied().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEND: Pattern = Pattern::Send { to: 1 };

    #[test]
    fn tags_that_count_upward_take_no_room_and_none_is_forgotten() {
        let (mut table, lanes) = (SeriesTable::default(), (0..50_000).chain([u64::MAX]));
        for lane in lanes.clone().chain([7, 7]) {
            table.get_mut(lane, SEND).calls += 1;
        }
        assert!(table.recent.len() <= RECENT + 1 && table.older[&SEND.code()].len() <= 4);
        for lane in lanes {
            assert_eq!(table.get(lane, Pattern::Recv { from: 1 }).calls, 0);
            assert_eq!(table.get_mut(lane, SEND).calls, if lane == 7 { 3 } else { 1 });
        }
        assert_eq!(table.get(50_000, SEND).calls, 0);
    }
}
