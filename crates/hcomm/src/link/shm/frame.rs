//! What a cell of the ring holds.
//!
//! | Bytes | Field |
//! |---|---|
//! | 4 | the ring's lap (4 bits), the kind (4) and the payload's length (24) |
//! | 24 | the [`Key`] |
//! | 16 | the [`Fingerprint`] |
//! | the rest | the payload itself, or a [`Lent`] that says where it lies |

use super::outbox::Lease;
use crate::wire::{Envelope, Fingerprint, Key, MAX_MESSAGE, Wanted};

/// The longest payload that travels in its cell.
pub(crate) const INLINE_BYTES: usize = 596;

const KIND_BITS: u32 = 4;
const INLINE: u32 = 0;
const LENT: u32 = 1;
const RETURN: u32 = 2;

#[repr(C, packed(4))]
pub(super) struct Body {
    key: Key,
    fingerprint: Fingerprint,
    payload: [u8; INLINE_BYTES],
}

/// Bytes in the sender's memory, which the reader gives back by their serial number.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub(crate) struct Lent {
    pub offset: u64,
    pub serial: u32,
    /// The user's buffer, in the heap, is lent under a lease. A slot of the outbox needs none.
    pub lease: Lease,
}

/// Where a message's bytes lie.
#[derive(Clone, Copy)]
pub(crate) enum Location {
    /// Here: at the source when writing, and in the cell when reading.
    Inline(*const u8),
    Lent(Lent),
}

impl Location {
    #[inline]
    pub fn lent(self) -> Option<Lent> {
        match self {
            Self::Inline(_) => None,
            Self::Lent(lent) => Some(lent),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Frame {
    Message {
        key: Key,
        fingerprint: Fingerprint,
        len: usize,
        place: Location,
    },
    /// The reader has finished with this loan.
    Return(u32),
}

impl Frame {
    #[inline(always)]
    pub fn message((envelope, step): (&Envelope, u32), len: usize, place: Location) -> Self {
        Self::Message { key: envelope.key_at(step), fingerprint: envelope.fingerprint, len, place }
    }

    /// The ring's tag for this frame.
    #[inline]
    pub(super) fn tag(&self) -> u32 {
        let (kind, len) = match *self {
            Self::Message { len, place: Location::Inline(_), .. } => (INLINE, len),
            Self::Message { len, place: Location::Lent(_), .. } => (LENT, len),
            Self::Return(_) => (RETURN, 0),
        };
        (len as u32) << KIND_BITS | kind
    }

    /// # Safety
    /// `body` is writable. An inline payload is readable, and at most [`INLINE_BYTES`] long.
    #[inline(always)]
    pub(super) unsafe fn write(&self, body: *mut Body) {
        // SAFETY: the caller keeps `body` writable, and an inline payload readable and within it.
        // A `Lent` is shorter than `INLINE_BYTES` too.
        unsafe {
            let payload = (&raw mut (*body).payload).cast::<u8>();
            let (key, fingerprint, len, place) = match *self {
                Self::Message { key, fingerprint, len, place } => (key, fingerprint, len, place),
                Self::Return(serial) => return payload.cast::<u32>().write_unaligned(serial),
            };
            match place {
                Location::Inline(source) => payload.copy_from_nonoverlapping(source, len),
                Location::Lent(lent) => payload.cast::<Lent>().write_unaligned(lent),
            }
            // Last, since the reader polls this line and would take it back between two writes.
            (*body).key = key;
            (*body).fingerprint = fingerprint;
        }
    }

    /// The payload, if the cell holds exactly this inline message. Quicker than decoding it.
    ///
    /// # Safety
    /// `body` is readable.
    #[inline(always)]
    pub(super) unsafe fn inline_match(
        tag: u32,
        body: *const Body,
        wanted: &Wanted<'_>,
    ) -> Option<*const u8> {
        let Wanted { envelope, step, len } = *wanted;
        // SAFETY: the caller keeps `body` readable. Its fields are integers, valid with any bits,
        // and are copied without a reference to them.
        unsafe {
            let matches = len <= INLINE_BYTES
                && tag == (len as u32) << KIND_BITS | INLINE
                && { (*body).key } == envelope.key_at(step)
                && { (*body).fingerprint } == envelope.fingerprint;
            matches.then_some((&raw const (*body).payload).cast())
        }
    }

    /// Decodes a peer's cell, or returns `None` if it is damaged.
    ///
    /// # Safety
    /// `body` is readable.
    #[inline]
    pub(super) unsafe fn read(tag: u32, body: *const Body) -> Option<Self> {
        let len = (tag >> KIND_BITS) as usize;
        // SAFETY: the caller keeps `body` readable. Its fields are integers, valid with any bits,
        // and are copied without a reference to them.
        unsafe {
            let payload = (&raw const (*body).payload).cast::<u8>();
            let place = match tag & ((1 << KIND_BITS) - 1) {
                INLINE if len <= INLINE_BYTES => Location::Inline(payload),
                LENT if len <= MAX_MESSAGE => {
                    Location::Lent(payload.cast::<Lent>().read_unaligned())
                }
                RETURN => return Some(Self::Return(payload.cast::<u32>().read_unaligned())),
                _ => return None,
            };
            Some(Self::Message { key: (*body).key, fingerprint: (*body).fingerprint, len, place })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_are_as_recorded() {
        let key = Key { context: 1, lane: 2, sequence: 3, step: 4 };
        let message = |place| Frame::Message { key, fingerprint: [5, 6], len: 2, place };
        let lent = Lent { offset: 7, serial: 8, lease: Lease { token: 9, promise: 10 } };
        let frames = [
            ("inline", message(Location::Inline(b"ab".as_ptr()))),
            ("lent", message(Location::Lent(lent))),
            ("return", Frame::Return(11)),
        ];
        let cell = |(label, frame): (_, Frame)| {
            let mut body = [0_u32; size_of::<Body>() / 4];
            // SAFETY: the array has a body's size and alignment, and the payload is two bytes.
            unsafe { frame.write(body.as_mut_ptr().cast()) };
            (label, bytemuck::cast_slice(&[&[frame.tag()], &body[..15]].concat()).to_vec())
        };
        test_golden::bytes("shm-cell", frames.map(cell));
    }

    #[test]
    fn lengths_and_kinds_that_no_writer_makes_are_refused() {
        let body = Body { key: Key::default(), fingerprint: [0; 2], payload: [0; INLINE_BYTES] };
        // SAFETY: `body` is a local that outlives the closure.
        let reads = |kind, len: usize| unsafe {
            Frame::read((len as u32) << KIND_BITS | kind, &body).is_some()
        };
        assert!(reads(INLINE, INLINE_BYTES) && !reads(INLINE, INLINE_BYTES + 1));
        assert!(reads(LENT, MAX_MESSAGE) && !reads(LENT, MAX_MESSAGE + 1));
        assert!(!reads(RETURN + 1, 0));
    }
}
