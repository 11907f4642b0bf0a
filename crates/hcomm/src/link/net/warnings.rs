//! A limit on warnings about connections: when a NIC fails, so does one to every peer.

use std::time::{Duration, Instant};

const MOST: u32 = 8;
const PERIOD: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Warnings {
    /// When the period began, and how many it has had.
    period: Option<(Instant, u32)>,
}

impl Warnings {
    /// What to add to a warning, unless it is to be left out.
    pub fn allow(&mut self, now: Instant) -> Option<&'static str> {
        let (start, count) = self.period.filter(|it| now < it.0 + PERIOD).unwrap_or((now, 0));
        self.period = Some((start, count.saturating_add(1)));
        match count {
            MOST.. => None,
            _ if count + 1 == MOST => Some("; more such warnings are left out for 10 s"),
            _ => Some(""),
        }
    }
}

#[test]
fn a_flood_is_cut_short_for_a_while() {
    let (mut warnings, now) = (Warnings::default(), Instant::now());
    let given = Vec::from_iter((0..100).filter_map(|_| warnings.allow(now)));
    assert!(given.len() == MOST as usize && given[0].is_empty() && given[7].contains("left out"));
    assert_eq!(warnings.allow(now + PERIOD), Some(""));
}
