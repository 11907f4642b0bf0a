//! Messages between two endpoints: by shared memory within a server, and by the network between
//! servers. Each kind of link has a part for each peer, and a part that all of them share.

pub(crate) mod net;
mod notice;
pub(crate) mod shm;

pub use notice::{Fault, Notice};
use serde::{Deserialize, Serialize};

use crate::secure::Secret;

/// What endpoints tell each other beside their messages.
#[derive(Serialize, Deserialize)]
pub(crate) enum Packet {
    /// The first packet within a server, which brings the sender's outbox and heap.
    Hello {
        secret: Secret,
        rank: usize,
    },
    Wake,
    Control(Vec<u8>),
    Announcement {
        context: u64,
        bytes: Vec<u8>,
    },
    /// It brings a segment for this context.
    Offer(u64),
    /// In place of `Hello`. It brings a stream socket, on which an observer begins the handshake.
    Observer,
}

/// A token in the poller is one of these kinds, plus an unauthenticated connection's number, or
/// a rank and the number of one of its rails.
pub(crate) mod token {
    pub const KINDS: u64 = 7 << 60;
    pub const LOCAL: u64 = 0;
    pub const LOCAL_LISTENER: u64 = 1 << 60;
    pub const LOCAL_UNAUTHENTICATED: u64 = 2 << 60;
    pub const LISTENER: u64 = 3 << 60;
    pub const UNAUTHENTICATED: u64 = 4 << 60;
    pub const INCOMING: u64 = 5 << 60;
    pub const OUTGOING: u64 = 6 << 60;
    pub const COMPLETIONS: u64 = 7 << 60;
    /// The events of the RDMA devices. No link has a rail of this number.
    pub const PORTS: u64 = COMPLETIONS + (0xffff << 32);

    pub fn of_rail(kind: u64, rail: usize, peer: usize) -> u64 {
        kind + ((rail as u64) << 32) + peer as u64
    }

    /// Its kind and rail, and its rank.
    pub fn parts(token: u64) -> ((u64, usize), usize) {
        ((token & KINDS, ((token & !KINDS) >> 32) as usize), token as u32 as usize)
    }
}

#[test]
fn packets_are_as_recorded() {
    test_golden::postcard::<Packet>("packet");
}
