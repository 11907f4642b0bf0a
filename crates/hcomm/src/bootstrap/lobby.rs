//! Connections that are only passing through, of which a party holds few at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::party::{Line, Route, Wires};

const PLACES: usize = 56;

/// How long a silent connection keeps its place in a full lobby. A rank that loses it comes again.
const SILENCE_LIMIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Lobby {
    /// Those that have said nothing yet, oldest first.
    unauthenticated: BTreeMap<Line, (Duration, Option<Route>)>,
    /// Ranks that will soon hang up.
    pub visitors: BTreeSet<Line>,
}

impl Lobby {
    pub fn has_room(&self) -> bool {
        self.unauthenticated.len() + self.visitors.len() < PLACES
    }

    pub fn enter(&mut self, line: Line, route: Option<Route>, now: Duration) {
        self.unauthenticated.insert(line, (now, route));
    }

    /// How `line` came, if it was unauthenticated until now.
    pub fn leave(&mut self, line: Line) -> Option<Option<Route>> {
        self.unauthenticated.remove(&line).map(|(_, route)| route)
    }

    /// Drops a full lobby's oldest unauthenticated connection, or returns when that will be due.
    pub fn make_room(&mut self, now: Duration, wires: &mut impl Wires) -> Duration {
        match self.unauthenticated.first_key_value().filter(|_| !self.has_room()) {
            Some((_, (since, _))) if now < *since + SILENCE_LIMIT => *since + SILENCE_LIMIT,
            Some((&line, _)) => {
                self.unauthenticated.remove(&line);
                wires.close(line);
                Duration::MAX
            }
            None => Duration::MAX,
        }
    }
}
