//! What the two ends of a rail tell each other.

use serde::{Deserialize, Serialize};

use super::direct::Grant;
use super::verbs::{Address, KeyedAddress};
use crate::wire::Key;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    /// The sender's end of the pipe. This and the next three go over TCP, in this order.
    Offer { address: Address, ring: KeyedAddress },
    /// That end is connected.
    Ready,
    /// A write from it has been acknowledged.
    Proven,
    /// Why the sender will not use RDMA after all.
    Refusal(String),
    /// The sender has dropped its pair for direct writes, and made this one if it could.
    Renewal { generation: u64, address: Option<Address> },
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
