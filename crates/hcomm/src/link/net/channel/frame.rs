//! What travels on a stream: frames, with all numbers little-endian.
//!
//! | Bytes | Field |
//! |---|---|
//! | 4 | the kind |
//! | 4 | the payload's length |
//! | 4 | a message's whole length |
//! | 8 | the frame's number |
//! | 8 | how many of the other direction's frames have been taken |
//! | 24 | the [`Key`] |
//! | 16 | the [`Fingerprint`] |
//! | the rest | the payload |

use bytemuck::{Pod, Zeroable};

use crate::wire::{Fingerprint, Key, MAX_CONTROL, MAX_MESSAGE};

const _: () = assert!(cfg!(target_endian = "little"));

pub(super) const HEADER_BYTES: usize = size_of::<Layout>();

/// How many bytes a receiver keeps for messages that it has not asked for.
pub(super) const CREDIT: u64 = 4 << 20;

/// What a message takes of the credit. Even an empty one costs its receiver some memory.
pub(super) fn charge(len: usize) -> u64 {
    len as u64 + 256
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Frame {
    /// The first `len` bytes of a message. The next frames are the fragments of any rest.
    Message {
        key: Key,
        fingerprint: Fingerprint,
        len: usize,
        whole: usize,
    },
    Fragment {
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
    /// It is to be acknowledged at once.
    Flush,
    /// It alone has no number. Bit `i` tells that the `i`th frame after those taken has come early.
    Ack(u128),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Header {
    pub frame: Frame,
    pub number: u64,
    pub acked: u64,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, packed(4))]
struct Layout {
    kind: u32,
    len: u32,
    whole: u32,
    number: u64,
    acked: u64,
    key: Key,
    words: Fingerprint,
}

impl Header {
    pub fn encode(self) -> [u8; HEADER_BYTES] {
        let Self { frame, number, acked } = self;
        let blank = Layout { len: frame.payload_len() as u32, number, acked, ..Layout::default() };
        bytemuck::cast(match frame {
            Frame::Message { key, fingerprint, whole, .. } => {
                Layout { kind: 0, whole: whole as u32, key, words: fingerprint, ..blank }
            }
            Frame::Control { .. } => Layout { kind: 1, ..blank },
            Frame::Credit(freed) => Layout { kind: 2, words: [freed, 0], ..blank },
            Frame::Want(key) => Layout { kind: 3, key, ..blank },
            Frame::Got(key) => Layout { kind: 4, key, ..blank },
            Frame::Note { .. } => Layout { kind: 5, ..blank },
            Frame::Fragment { .. } => Layout { kind: 6, ..blank },
            Frame::Flush => Layout { kind: 7, ..blank },
            Frame::Ack(early) => Layout { kind: 8, words: bytemuck::cast(early), ..blank },
        })
    }

    /// `None` if no sender writes such a header.
    pub fn decode(bytes: &[u8; HEADER_BYTES]) -> Option<Self> {
        let Layout { kind, len, whole, number, acked, key, words } = bytemuck::cast(*bytes);
        let frame = match (kind, len as usize, whole as usize) {
            (0, len, whole @ ..=MAX_MESSAGE) if len <= whole => {
                Frame::Message { key, fingerprint: words, len, whole }
            }
            (1, len @ ..=MAX_CONTROL, 0) => Frame::Control { len },
            (2, 0, 0) => Frame::Credit(words[0]),
            (3, 0, 0) => Frame::Want(key),
            (4, 0, 0) => Frame::Got(key),
            (5, len @ ..=MAX_CONTROL, 0) => Frame::Note { len },
            (6, len @ ..=MAX_MESSAGE, 0) => Frame::Fragment { len },
            (7, 0, 0) => Frame::Flush,
            (8, 0, 0) => Frame::Ack(bytemuck::cast(words)),
            _ => return None,
        };
        Some(Self { frame, number, acked })
    }
}

impl Frame {
    pub fn payload_len(self) -> usize {
        match self {
            Self::Message { len, .. }
            | Self::Fragment { len }
            | Self::Control { len }
            | Self::Note { len } => len,
            Self::Credit(_) | Self::Want(_) | Self::Got(_) | Self::Flush | Self::Ack(_) => 0,
        }
    }

    /// How much room its receiver sets aside.
    pub fn room(self) -> usize {
        if let Self::Message { whole, .. } = self { whole } else { self.payload_len() }
    }
}

#[test]
fn frames_are_as_recorded_and_lengths_are_bounded() {
    let key = Key { context: 1, lane: 2, sequence: 3, step: 4 };
    let message = |len, whole| Frame::Message { key, fingerprint: [5, 6], len, whole };
    let header = |frame| Header { frame, number: 13, acked: 14 };
    let frames = [
        ("message", message(7, 18)),
        ("control", Frame::Control { len: 8 }),
        ("credit", Frame::Credit(9)),
        ("want", Frame::Want(key)),
        ("got", Frame::Got(key)),
        ("note", Frame::Note { len: 10 }),
        ("fragment", Frame::Fragment { len: 11 }),
        ("flush", Frame::Flush),
        ("ack", Frame::Ack(12)),
    ];
    let samples = frames.map(|(label, frame)| (label, header(frame).encode().to_vec()));
    test_golden::bytes("tcp-frame", samples);
    let decoded = |frame| Header::decode(&header(frame).encode());
    for frame in frames.map(|it| it.1).into_iter().chain([message(MAX_MESSAGE, MAX_MESSAGE)]) {
        assert_eq!(decoded(frame), Some(header(frame)));
    }
    for frame in [
        message(1, MAX_MESSAGE + 1),
        message(2, 1),
        Frame::Control { len: MAX_CONTROL + 1 },
        Frame::Fragment { len: MAX_MESSAGE + 1 },
    ] {
        assert_eq!(decoded(frame), None);
    }
    assert_eq!(Header::decode(&[0xff; HEADER_BYTES]), None);
}
