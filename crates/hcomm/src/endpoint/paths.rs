//! The ways over TCP to the ranks on other servers, as users see and steer them.

use super::{Endpoint, Link};

impl Endpoint {
    /// Moves what this rank sends by way of `rank`'s main address to that rank's backup address, or
    /// without one to its other addresses, or moves it back. `rank` may be this one. Tells whether
    /// it has any spare address; if not, nothing changes.
    pub fn use_backup(&mut self, rank: usize, is_used: bool) -> bool {
        let has_spares = self.network.paths.use_backup(rank, is_used);
        // Even a link that only receives sends acknowledgements and credit.
        let peers = if rank == self.network.rank { &self.linked[..] } else { &[rank] };
        for &peer in peers {
            if let Some(Some(Link::Net(link))) = self.links.get_mut(peer) {
                link.tcp.rank_paths(&mut link.channel, &self.network.paths);
            }
        }
        has_spares
    }

    /// A line for each path to `rank`, which has none if it is on this server.
    pub fn paths(&self, rank: usize) -> Vec<String> {
        self.network.paths.describe(rank)
    }
}
