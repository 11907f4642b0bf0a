//! How this processor copies best, found by timing it when a process first needs to know.
//!
//! That takes about a millisecond. It decides only how bytes are stored, so ranks may differ in
//! it, and noise can cost only time.

use std::array::from_fn;
use std::time::{Duration, Instant};

use super::Store;
use super::copy::{move_string, move_vectors};
use crate::sys::fork::PerProcess;
use crate::sys::mapping::Mapping;

/// Long enough for the processor's prefetchers to get going.
const BYTES: usize = 128 << 10;
const PAGE: usize = 4 << 10;

/// Interruptions only ever add time, so the least of so many counts.
const TRIALS: usize = 4;

/// Whether streaming stores are slower than ordinary ones whose lines are asked for ahead, for
/// bytes that no cache has. That is so on Xeons from Skylake to Cooper Lake.
#[inline]
pub(super) fn streams_slowly() -> bool {
    static FOUND: PerProcess<bool> = PerProcess::new(|| {
        let Some(bench) = Bench::new() else { return false };
        let [streaming, prefetched] = least(|way| {
            bench.evict();
            bench.time(Way::Vectors([Store::Streaming, Store::Prefetched][way]), 0, BYTES)
        });
        streaming > prefetched
    });
    *FOUND
}

/// Whether `rep movsb` clearly beats a loop of vectors within the cache, as on Zen 5. On other
/// processors it is ten times slower when the target lies just beyond the source in its page.
#[inline]
pub(super) fn moves_strings_fast() -> bool {
    static FOUND: PerProcess<bool> = PerProcess::new(|| {
        let Some(bench) = Bench::new() else { return false };
        let [string, vectors] = least(|way| {
            let way = [Way::String, Way::Vectors(Store::Cached)][way];
            [0, 16, 96, PAGE - 16].map(|skew| bench.time(way, skew, BYTES / 2)).iter().sum()
        });
        string < vectors.mul_f32(0.9)
    });
    cfg!(target_arch = "x86_64") && *FOUND
}

/// The least time of each of two ways, which take turns.
fn least(mut time: impl FnMut(usize) -> Duration) -> [Duration; 2] {
    (0..TRIALS).fold([Duration::MAX; 2], |least, _| from_fn(|way| least[way].min(time(way))))
}

#[derive(Clone, Copy)]
enum Way {
    String,
    Vectors(Store),
}

/// Three areas of `BYTES` and a page: a source, a target, and a spare. `malloc` might keep them.
struct Bench(Mapping);

impl Bench {
    const AREA: usize = BYTES + PAGE;

    fn new() -> Option<Self> {
        let mapping = Mapping::anonymous(3 * Self::AREA, false)?;
        // SAFETY: the mapping is new, and this long. Until they are written, all pages are one.
        unsafe { mapping.start().write_bytes(1, mapping.len()) };
        Some(Self(mapping))
    }

    /// Copies to `skew` bytes into the target.
    fn time(&self, way: Way, skew: usize, bytes: usize) -> Duration {
        let start = Instant::now();
        self.copy(way, (Self::AREA + skew, 0), bytes);
        start.elapsed()
    }

    /// Streaming stores take their lines out of every cache.
    fn evict(&self) {
        for area in [0, Self::AREA] {
            self.copy(Way::Vectors(Store::Streaming), (area, 2 * Self::AREA), BYTES);
        }
    }

    fn copy(&self, way: Way, (into, from): (usize, usize), bytes: usize) {
        assert!(into.max(from) + bytes <= self.0.len() && into.abs_diff(from) >= bytes);
        // SAFETY: the assertion keeps both within the mapping, and apart.
        unsafe {
            let (dst, src) = (self.0.start().add(into), self.0.start().add(from));
            match way {
                Way::String => move_string(dst, src, bytes),
                Way::Vectors(store) => move_vectors(dst, src, bytes, store),
            }
        }
    }
}
