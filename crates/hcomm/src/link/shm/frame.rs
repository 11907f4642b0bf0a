//! What a cell of the ring holds.
//!
//! | Bytes | Field |
//! |---|---|
//! | 4 | the ring's lap (4 bits), the kind (4) and the payload's length (24) |
//! | 24 | the [`Key`] |
//! | 16 | the [`Fingerprint`] |
//! | the rest | a short payload itself, or a [`Lent`] that says where it lies |

use super::outbox::Lease;
use crate::wire::{Envelope, Fingerprint, Key, MAX_MESSAGE, Wanted};

/// The longest payload that travels in its cell, and in its cell or that cell's spill.
pub(crate) const CELL_BYTES: usize = 596;
pub(crate) const INLINE_BYTES: usize = 4 << 10;

/// What comes before the payload in a cell.
pub(super) const HEADER_BYTES: usize = size_of::<u32>() + size_of::<Body>() - CELL_BYTES;

const KIND_BITS: u32 = 4;
const INLINE: u32 = 0;
const LENT: u32 = 1;
const RETURN: u32 = 2;
const REFUSAL: u32 = 3;

#[repr(C, packed(4))]
pub(super) struct Body {
    key: Key,
    fingerprint: Fingerprint,
    payload: [u8; CELL_BYTES],
}

/// Where a frame lies.
#[derive(Clone, Copy)]
pub(super) struct Cell {
    pub body: *mut Body,
    pub spill: *mut u8,
}

impl Cell {
    /// Where an inline payload of `len` bytes lies.
    #[inline(always)]
    fn payload(self, len: usize) -> *mut u8 {
        let own = self.body.cast::<u8>().wrapping_add(std::mem::offset_of!(Body, payload));
        if len <= CELL_BYTES { own } else { self.spill }
    }

    /// One for frames that need no spill.
    #[cfg(test)]
    pub fn of(body: &mut [u32; size_of::<Body>() / 4]) -> Self {
        Self { body: body.as_mut_ptr().cast(), spill: std::ptr::null_mut() }
    }
}

/// Bytes in the sender's memory, which the reader gives back by their serial number.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub(crate) struct Lent {
    /// Into the heap or the slots, or else an address. The flags below are added to it.
    pub offset: u64,
    pub serial: u32,
    /// The user's buffer is lent under a lease. A slot of the outbox needs none.
    pub lease: Lease,
}

impl Lent {
    /// Marks memory that the reader has not mapped, and must pull.
    pub const PRIVATE: u64 = 1 << 63;
    /// Asks the reader how long it takes.
    pub const TIMED: u64 = 1 << 62;

    #[inline]
    pub fn has(self, flag: u64) -> bool {
        self.offset & flag != 0
    }

    /// Without the flags.
    #[inline]
    pub fn start(self) -> usize {
        (self.offset % Self::TIMED) as usize
    }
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
    /// The reader has finished with this loan, in so many nanoseconds, or 0 if it was not timed.
    Return([u32; 2]),
    /// The reader cannot pull this loan, and waits for a copy.
    Refusal(u32),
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
            Self::Refusal(_) => (REFUSAL, 0),
        };
        (len as u32) << KIND_BITS | kind
    }

    /// # Safety
    /// The `cell` is writable. An inline payload is readable, and at most [`INLINE_BYTES`] long.
    #[inline(always)]
    pub(super) unsafe fn write(&self, cell: Cell) {
        // SAFETY: the caller keeps the cell writable, and an inline payload readable and within it.
        // A `Lent` is shorter than `CELL_BYTES` too.
        unsafe {
            let (body, rest) = (cell.body, cell.payload(0));
            let (key, fingerprint, len, place) = match *self {
                Self::Message { key, fingerprint, len, place } => (key, fingerprint, len, place),
                Self::Return(words) => return rest.cast::<[u32; 2]>().write_unaligned(words),
                Self::Refusal(serial) => return rest.cast::<u32>().write_unaligned(serial),
            };
            match place {
                Location::Inline(source) => copy_payload(cell.payload(len), source, len),
                Location::Lent(lent) => rest.cast::<Lent>().write_unaligned(lent),
            }
            // Last, since the reader polls this line and would take it back between two writes.
            (*body).key = key;
            (*body).fingerprint = fingerprint;
        }
    }

    /// The payload, if the cell holds exactly this inline message. Quicker than decoding it.
    ///
    /// # Safety
    /// The `cell` is readable.
    #[inline(always)]
    pub(super) unsafe fn inline_match(
        tag: u32,
        cell: Cell,
        wanted: &Wanted<'_>,
    ) -> Option<*const u8> {
        let Wanted { envelope, step, len } = *wanted;
        // SAFETY: the caller keeps the body readable. Its fields are integers, valid with any bits,
        // and are copied without a reference to them.
        unsafe {
            let matches = len <= INLINE_BYTES
                && tag == (len as u32) << KIND_BITS | INLINE
                && { (*cell.body).key } == envelope.key_at(step)
                && { (*cell.body).fingerprint } == envelope.fingerprint;
            matches.then(|| cell.payload(len).cast_const())
        }
    }

    /// Decodes a peer's cell, or returns `None` if it is damaged.
    ///
    /// # Safety
    /// The `cell` is readable.
    #[inline]
    pub(super) unsafe fn read(tag: u32, cell: Cell) -> Option<Self> {
        let len = (tag >> KIND_BITS) as usize;
        // SAFETY: the caller keeps the body readable. Its fields are integers, valid with any bits,
        // and are copied without a reference to them.
        unsafe {
            let (body, rest) = (cell.body, cell.payload(0));
            let place = match tag & ((1 << KIND_BITS) - 1) {
                INLINE if len <= INLINE_BYTES => Location::Inline(cell.payload(len)),
                LENT if len <= MAX_MESSAGE => Location::Lent(rest.cast::<Lent>().read_unaligned()),
                RETURN => return Some(Self::Return(rest.cast::<[u32; 2]>().read_unaligned())),
                REFUSAL => return Some(Self::Refusal(rest.cast::<u32>().read_unaligned())),
                _ => return None,
            };
            Some(Self::Message { key: (*body).key, fingerprint: (*body).fingerprint, len, place })
        }
    }
}

/// One or two numbers are the usual short payload, and not worth a call.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
unsafe fn copy_payload(into: *mut u8, from: *const u8, len: usize) {
    // SAFETY: each arm copies `len` bytes, for which the caller vouches.
    unsafe {
        match len {
            4 => into.copy_from_nonoverlapping(from, 4),
            8 => into.copy_from_nonoverlapping(from, 8),
            _ => into.copy_from_nonoverlapping(from, len),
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
            ("return", Frame::Return([11, 12])),
            ("refusal", Frame::Refusal(13)),
        ];
        let cell = |(label, frame): (_, Frame)| {
            let mut body = [0_u32; size_of::<Body>() / 4];
            // SAFETY: the array has a body's size and alignment, and the payload is two bytes.
            unsafe { frame.write(Cell::of(&mut body)) };
            (label, bytemuck::cast_slice(&[&[frame.tag()], &body[..15]].concat()).to_vec())
        };
        test_golden::bytes("shm-cell", frames.map(cell));
    }

    #[test]
    fn lengths_and_kinds_that_no_writer_makes_are_refused() {
        let mut body = [0; size_of::<Body>() / 4];
        let cell = Cell::of(&mut body);
        // SAFETY: `body` is a local that outlives the closure.
        let reads = |kind, len: usize| unsafe {
            Frame::read((len as u32) << KIND_BITS | kind, cell).is_some()
        };
        assert!(reads(INLINE, INLINE_BYTES) && !reads(INLINE, INLINE_BYTES + 1));
        assert!(reads(LENT, MAX_MESSAGE) && !reads(LENT, MAX_MESSAGE + 1));
        assert!(!reads(REFUSAL + 1, 0));
    }
}
