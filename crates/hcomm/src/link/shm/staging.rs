//! How to get private memory to a peer: staged through the cache or past it, or pulled by the peer.
//!
//! Between cores that share a cache, cached stores are about three times as fast as streaming ones.
//! Between dies or sockets they are half as fast, since each line must first be taken back from the
//! core that read it last. A pull saves a copy, but pays for pinning each page. A virtual machine
//! hides which holds, and changes it, so all are timed: the sender's part and the reader's.

/// A shorter copy is over before its stores are, so its time says nothing.
pub(super) const TIMED_FROM: usize = 4 << 10;

/// The first messages take each way in turn, and then one in so many takes another than the best.
const FIRST_TRIALS: usize = 6;
const TRY_OTHER_EVERY: usize = 32;
/// Reading the clock at both ends costs a tenth of a short copy.
const TIME_EVERY: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Way {
    #[default]
    Cached,
    Streaming,
    Pulled,
}

/// With what each one's time is multiplied. The others must win clearly: streaming evicts, and a
/// pull makes the sender wait, and take its lines back when it next writes them.
const WAYS: [(Way, f32); 3] = [(Way::Cached, 1.0), (Way::Streaming, 1.2), (Way::Pulled, 1.2)];

/// What messages of about one size have cost lately.
#[derive(Clone, Copy, Default)]
pub(super) struct Stager {
    /// For each way, in nanoseconds per byte, or 0 if it has not been tried.
    costs: [f32; WAYS.len()],
    best: Way,
    messages: usize,
}

impl Stager {
    /// The way for the next message. It stays the same until that is [counted](Self::count).
    #[inline]
    pub fn choose(&self, may_pull: bool) -> Way {
        let ways = if may_pull { WAYS.len() } else { WAYS.len() - 1 };
        let index = match self.messages {
            ..FIRST_TRIALS => self.messages,
            count if count.is_multiple_of(TRY_OTHER_EVERY) => {
                self.best as usize + 1 + count / TRY_OTHER_EVERY % (ways - 1)
            }
            _ => return self.best,
        };
        WAYS[index % ways].0
    }

    /// Whether the next message is to be timed. All that try a way are.
    #[inline]
    pub fn is_timed(&self) -> bool {
        self.messages < FIRST_TRIALS || self.messages.is_multiple_of(TIME_EVERY)
    }

    #[inline]
    pub fn count(&mut self) {
        self.messages = self.messages.wrapping_add(1);
    }

    /// Page faults and interruptions only ever add time, so a lower cost is believed at once, and
    /// a higher one by degrees.
    pub fn learn(&mut self, way: Way, nanoseconds: u32, len: usize) {
        let sample = WAYS[way as usize].1 * nanoseconds as f32 / len as f32;
        let cost = &mut self.costs[way as usize];
        *cost = if *cost == 0.0 { sample } else { sample.min(1.25 * *cost) };
        let tried = WAYS.iter().zip(self.costs).filter(|&(_, cost)| cost > 0.0);
        self.best = tried.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(way, |(best, _)| best.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 320 messages take each way, when each takes this many microseconds.
    fn taken(stager: &mut Stager, may_pull: bool, micros: [u32; 3]) -> [usize; 3] {
        let mut counts = [0; 3];
        for _ in 0..320 {
            let way = stager.choose(may_pull);
            stager.count();
            stager.learn(way, 1000 * micros[way as usize], 65536);
            counts[way as usize] += 1;
        }
        counts
    }

    #[test]
    fn the_choice_follows_the_cores_as_they_move() {
        let stager = &mut Stager::default();
        assert_eq!(taken(stager, true, [3, 7, 9]), [307, 6, 7]);
        assert!(taken(stager, true, [16, 7, 9])[1] > 290);
        assert!(taken(stager, true, [16, 14, 9])[2] > 290);
        assert!(taken(stager, true, [3, 14, 9])[0] > 240);
    }

    #[test]
    fn what_may_not_be_pulled_never_is() {
        assert_eq!(taken(&mut Stager::default(), false, [9, 7, 1]), [12, 308, 0]);
    }

    #[test]
    fn one_interrupted_copy_changes_nothing() {
        let stager = &mut Stager::default();
        taken(stager, true, [3, 7, 9]);
        stager.learn(Way::Cached, 4_000_000, 65536);
        assert_eq!(taken(stager, true, [3, 7, 9]), [310, 5, 5]);
    }
}
