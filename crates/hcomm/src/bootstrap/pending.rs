//! Connections that are only passing through, of which the root or a peer holds few at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::io::{ConnId, Io};
use crate::sys::stream::Route;

const CAPACITY: usize = 56;

/// How long a silent connection stays when there is no room. A rank that is dropped dials again.
const SILENCE_LIMIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Pending {
    /// Those that have said nothing yet, oldest first.
    unauthenticated: BTreeMap<ConnId, (Duration, Option<Route>)>,
    /// Ranks that will soon hang up.
    pub transient: BTreeSet<ConnId>,
}

impl Pending {
    pub fn has_room(&self) -> bool {
        self.unauthenticated.len() + self.transient.len() < CAPACITY
    }

    pub fn enter(&mut self, conn: ConnId, route: Option<Route>, now: Duration) {
        self.unauthenticated.insert(conn, (now, route));
    }

    /// How `conn` came, if it was unauthenticated until now.
    pub fn leave(&mut self, conn: ConnId) -> Option<Option<Route>> {
        self.unauthenticated.remove(&conn).map(|(_, route)| route)
    }

    /// If there is no room, drops the oldest unauthenticated connection or returns when that is
    /// due.
    pub fn make_room(&mut self, now: Duration, io: &mut impl Io) -> Duration {
        match self.unauthenticated.first_key_value().filter(|_| !self.has_room()) {
            Some((_, (since, _))) if now < *since + SILENCE_LIMIT => *since + SILENCE_LIMIT,
            Some((&conn, _)) => {
                self.unauthenticated.remove(&conn);
                io.close(conn);
                Duration::MAX
            }
            None => Duration::MAX,
        }
    }
}
