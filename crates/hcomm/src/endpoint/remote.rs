//! What the links to other servers need done for all of them together.

use super::{Endpoint, Link};
use crate::error::Result;
use crate::link::token;

impl Endpoint {
    /// Writes what has been queued. Until then, a round's messages to one peer can share a packet.
    #[inline(never)]
    pub(super) fn write_remote(&mut self) {
        let mut listed = std::mem::take(&mut self.network.listed);
        listed.retain(|&rank| match &mut self.links[rank] {
            Some(Link::Net(link)) => link.flush(&mut self.network),
            _ => false,
        });
        self.network.listed = listed;
    }

    /// Ends a burst of transfers.
    #[inline(never)]
    pub(super) fn flush_remote(&mut self) {
        self.write_remote();
        for index in 0..self.network.listed.len() {
            if let Some(Link::Net(link)) = &mut self.links[self.network.listed[index]] {
                link.watch_for_room(&mut self.network);
            }
        }
        self.network.end_burst();
    }

    /// Goes on finding out why connections have ended.
    pub(super) fn look_into_ends(&mut self) -> Result<()> {
        let has_ended =
            |&rank: &usize| matches!(&self.links[rank], Some(Link::Net(it)) if it.needs_search());
        let ended: Vec<_> = self.linked.iter().copied().filter(has_ended).collect();
        if !ended.is_empty() {
            self.search(token::LISTENER)?;
        }
        for rank in ended {
            if let Link::Net((link, network)) = self.link(rank)? {
                link.end_search(network)?;
            }
        }
        self.try_each_link(|link| match link {
            Link::Shm(_) => Ok(()),
            Link::Net((link, network)) => link.look_into_end(network),
        })
    }
}
