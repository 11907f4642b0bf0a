//! What the links to other servers need done for all of them together.

use std::time::Instant;

use super::{Endpoint, Link};
use crate::link::Fault;
use crate::link::net::NetLink;
use crate::log::{self, Level};

impl Endpoint {
    /// Why the link to `rank` has [broken](crate::Notice::Broken), if it has.
    pub fn fault(&self, rank: usize) -> Option<&Fault> {
        let Link::Net(link) = self.links.get(rank)?.as_ref()? else { return None };
        link.fault()
    }

    /// Asks the ranks on other servers to acknowledge what they have been sent. Until they have, a
    /// connection that breaks can be healed only by this endpoint.
    pub fn start_closing(&mut self) {
        self.for_each_link(|link| {
            if let Link::Net((link, _)) = link {
                link.start_closing();
            }
        });
        self.flush();
    }

    /// Whether they all have, or are lost.
    pub fn may_close(&self) -> bool {
        self.net_links().all(NetLink::may_close)
    }

    /// Those that are kept from that by the network, rather than by being stopped.
    pub fn obstructed(&self) -> impl Iterator<Item = usize> {
        let waiting = self.net_links().filter(|link| !link.may_close());
        waiting.filter(|link| link.tcp.is_obstructed()).map(|link| link.channel.peer)
    }

    fn net_links(&self) -> impl Iterator<Item = &NetLink> {
        self.linked.iter().filter_map(|&rank| match &self.links[rank] {
            Some(Link::Net(link)) => Some(&**link),
            _ => None,
        })
    }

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

    /// Tells the user what has happened to the connections to `peer`.
    pub(super) fn warn_of(&mut self, peer: usize, events: Vec<String>) {
        for event in events.into_iter().filter(|_| log::enabled(Level::Error)) {
            let Some(more) = self.network.warnings.allow(Instant::now()) else { continue };
            let (rank, host) = (self.network.rank, self.roster.host(peer));
            let line =
                format!("rank {rank}: the connection to rank {peer} (host {host}) {event}{more}");
            log::write(Level::Warning, line);
        }
    }
}
