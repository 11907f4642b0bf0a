//! How messages are named, on any link.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

/// The most bytes in a control message or an announcement, with its wrapping.
pub(crate) const MAX_CONTROL: usize = 16 << 10;

/// The most bytes in one message. Longer data is sent in pieces.
pub const MAX_MESSAGE: usize = 256 << 10;

/// Describes the call that a message belongs to. This crate only compares it.
pub type Fingerprint = [u64; 2];

/// Tells one message apart from all others between the same two endpoints.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable, Serialize, Deserialize,
)]
#[repr(C, packed(4))]
pub struct Key {
    /// The communicator.
    pub context: u64,
    /// The series of calls. Lanes never wait for one another.
    pub lane: u64,
    /// The call within its lane.
    pub sequence: u32,
    /// The message within its call.
    pub step: u32,
}

/// What all the messages of one call have in common.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Envelope {
    /// The key, but for its step.
    pub key: Key,
    /// What the receiver must agree on before it may use the data.
    pub fingerprint: Fingerprint,
}

impl Envelope {
    #[inline]
    pub(crate) fn key_at(&self, step: u32) -> Key {
        Key { step, ..self.key }
    }
}

/// A message that a receiver is ready for.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    pub envelope: &'a Envelope,
    pub step: u32,
    pub len: usize,
}
