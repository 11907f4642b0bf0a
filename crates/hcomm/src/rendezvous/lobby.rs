//! Connections that are only passing through, of which a party holds few at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::party::{Line, Route, Wires};

const PLACES: usize = 56;

/// How long a silent connection keeps its place in a full lobby. A rank that loses it comes again.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Lobby {
    /// Those that have said nothing yet, oldest first.
    strangers: BTreeMap<Line, (Duration, Option<Route>)>,
    /// Ranks that will soon hang up.
    pub visitors: BTreeSet<Line>,
}

impl Lobby {
    pub fn has_room(&self) -> bool {
        self.strangers.len() + self.visitors.len() < PLACES
    }

    pub fn enter(&mut self, line: Line, route: Option<Route>, now: Duration) {
        self.strangers.insert(line, (now, route));
    }

    /// How `line` came, if it was a stranger until now.
    pub fn leave(&mut self, line: Line) -> Option<Option<Route>> {
        self.strangers.remove(&line).map(|(_, route)| route)
    }

    /// Drops the oldest stranger of a full lobby, or returns when that will be due.
    pub fn make_room(&mut self, now: Duration, wires: &mut impl Wires) -> Duration {
        match self.strangers.first_key_value().filter(|_| !self.has_room()) {
            Some((_, (since, _))) if now < *since + PATIENCE => *since + PATIENCE,
            Some((&line, _)) => {
                self.strangers.remove(&line);
                wires.close(line);
                Duration::MAX
            }
            None => Duration::MAX,
        }
    }
}
