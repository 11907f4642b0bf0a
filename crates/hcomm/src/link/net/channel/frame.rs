//! What travels on a stream: frames, with all numbers little-endian.
//!
//! | Bytes | Field |
//! |---|---|
//! | 4 | the kind |
//! | 4 | the payload's length |
//! | 24 | the [`Key`] |
//! | 16 | the [`Fingerprint`] |
//! | the rest | the payload |

use bytemuck::{Pod, Zeroable};

use crate::wire::{Fingerprint, Key, MAX_CONTROL, MAX_MESSAGE};

const _: () = assert!(cfg!(target_endian = "little"));

pub(super) const HEADER_BYTES: usize = size_of::<Header>();

/// How many bytes a receiver keeps for messages that it has not asked for.
pub(super) const CREDIT: u64 = 4 << 20;

/// What a message takes of the credit. Even an empty one costs its receiver some memory.
pub(super) fn charge(len: usize) -> u64 {
    len as u64 + 256
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Frame {
    Message {
        key: Key,
        fingerprint: Fingerprint,
        len: usize,
    },
    /// A packet for the endpoint itself.
    Control {
        len: usize,
    },
    /// The charges of all the messages that the receiver has finished with.
    Credit(u64),
    /// The receiver is waiting for this message, which may come without credit.
    Want(Key),
    /// A wanted message has come, perhaps having crossed the request for it.
    Got(Key),
    /// A note from one end of a rail to the other.
    Note {
        len: usize,
    },
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Header {
    kind: u32,
    len: u32,
    key: Key,
    words: Fingerprint,
}

impl Frame {
    pub fn encode(self) -> [u8; HEADER_BYTES] {
        let blank = Header::default();
        bytemuck::cast(match self {
            Self::Message { key, fingerprint, len } => {
                Header { kind: 0, len: len as u32, key, words: fingerprint }
            }
            Self::Control { len } => Header { kind: 1, len: len as u32, ..blank },
            Self::Credit(freed) => Header { kind: 2, words: [freed, 0], ..blank },
            Self::Want(key) => Header { kind: 3, key, ..blank },
            Self::Got(key) => Header { kind: 4, key, ..blank },
            Self::Note { len } => Header { kind: 5, len: len as u32, ..blank },
        })
    }

    /// `None` if no sender writes such a header.
    pub fn decode(bytes: &[u8; HEADER_BYTES]) -> Option<Self> {
        let Header { kind, len, key, words } = bytemuck::pod_read_unaligned(bytes);
        match (kind, len as usize) {
            (0, len @ ..=MAX_MESSAGE) => Some(Self::Message { key, fingerprint: words, len }),
            (1, len @ ..=MAX_CONTROL) => Some(Self::Control { len }),
            (2, 0) => Some(Self::Credit(words[0])),
            (3, 0) => Some(Self::Want(key)),
            (4, 0) => Some(Self::Got(key)),
            (5, len @ ..=MAX_CONTROL) => Some(Self::Note { len }),
            _ => None,
        }
    }

    pub fn payload_len(self) -> usize {
        match self {
            Self::Message { len, .. } | Self::Control { len } | Self::Note { len } => len,
            Self::Credit(_) | Self::Want(_) | Self::Got(_) => 0,
        }
    }
}

#[test]
fn frames_are_as_recorded_and_lengths_are_bounded() {
    let key = Key { context: 1, lane: 2, sequence: 3, step: 4 };
    let message = |len| Frame::Message { key, fingerprint: [5, 6], len };
    let frames = [
        ("message", message(7)),
        ("control", Frame::Control { len: 8 }),
        ("credit", Frame::Credit(9)),
        ("want", Frame::Want(key)),
        ("got", Frame::Got(key)),
        ("note", Frame::Note { len: 10 }),
    ];
    test_golden::bytes("tcp-frame", frames.map(|(label, frame)| (label, frame.encode().to_vec())));
    for frame in frames.map(|(_, frame)| frame).into_iter().chain([message(MAX_MESSAGE)]) {
        assert_eq!(Frame::decode(&frame.encode()), Some(frame));
    }
    assert_eq!(Frame::decode(&message(MAX_MESSAGE + 1).encode()), None);
    assert_eq!(Frame::decode(&Frame::Control { len: MAX_CONTROL + 1 }.encode()), None);
    assert_eq!(Frame::decode(&[0xff; HEADER_BYTES]), None);
}
