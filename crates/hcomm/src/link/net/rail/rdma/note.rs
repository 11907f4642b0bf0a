//! What the two ends of a link tell each other about RDMA. Notes are frames of the channel, so none
//! is lost, and they come in order with the messages, whichever rail brings them.

use serde::{Deserialize, Serialize};

use super::direct::Grant;
use super::pairing::Summary;
use super::verbs::{Address, KeyedAddress};
use crate::wire::Key;

/// One attempt at a rail between a pair of ports, and the rail if that succeeds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RailId {
    pub pair: usize,
    pub attempt: u32,
}

/// Why a rail has ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Trouble {
    pub why: String,
    /// The longest packet that passed, if a longer one did not.
    pub mtu: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    /// The sender's ports. This is each end's first note, or else the next one is.
    Ports(Vec<Summary>),
    /// Why the sender has none.
    Refusal(String),
    /// Why the sender gives up the whole link.
    Failure(String),
    /// The sender's end of a pipe. The follower answers with its own once that is connected.
    Offer { rail: RailId, address: Address, ring: KeyedAddress },
    /// The sender's probe has been acknowledged. The leader probes first.
    Proven(RailId),
    /// The sender has dropped its end, or could not make it.
    Closed(RailId, Trouble),
    /// The sender has dropped its pair for direct writes, and made this one if it could.
    Renewal { rail: RailId, generation: u64, address: Option<Address> },
    /// Some messages may be written straight to their destination.
    Grant(Grant),
    /// The grant whose last message has this key is over.
    Release(Key),
    /// This message is at its destination.
    Placed(Key),
}

impl Note {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }
}

#[test]
fn notes_are_as_recorded() {
    test_golden::postcard::<Note>("rdma-note");
}
