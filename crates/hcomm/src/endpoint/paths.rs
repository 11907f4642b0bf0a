//! The ways over TCP to the ranks on other servers, as users see and steer them.

use super::Endpoint;

impl Endpoint {
    /// Moves what this rank sends by way of `rank`'s main address to that rank's backup address, or
    /// without one to its other addresses, or moves it back. `rank` may be this one. Tells whether
    /// it has any spare address; if not, nothing changes.
    pub fn use_backup(&mut self, rank: usize, is_used: bool) -> bool {
        self.network.paths.use_backup(rank, is_used)
    }

    /// A line for each path to `rank`, which has none if it is on this server.
    pub fn paths(&self, rank: usize) -> Vec<String> {
        self.network.paths.describe(rank)
    }
}
