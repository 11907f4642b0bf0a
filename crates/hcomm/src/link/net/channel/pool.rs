//! Room for payloads, reused so that it is in the cache and need not be cleared.

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use crate::kernel::{self, Store};
use crate::sys::span::{Span, SpanMut};
use crate::wire::MAX_MESSAGE;

const SIZES: usize = MAX_MESSAGE.ilog2() as usize + 1;

/// How many spare payloads of each size are kept.
const SPARES: usize = 16;

#[derive(Default)]
pub(crate) struct Payload {
    room: Box<[u8]>,
    len: usize,
    /// How many of the first bytes are not here, but at their destination.
    pub(super) landed: usize,
}

impl Payload {
    /// Copies to `destination` those of the first `len` bytes that are not there yet.
    pub(super) fn land(&mut self, destination: SpanMut<'_>, len: usize) {
        destination.skip(self.landed).copy_from(Span::from(&self[self.landed..len]));
        self.landed = len;
    }
}

impl Deref for Payload {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.room[..self.len]
    }
}

impl DerefMut for Payload {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.room[..self.len]
    }
}

/// What an outgoing frame carries.
pub(crate) enum Bytes {
    Owned(Payload),
    /// A part of a payload that several frames share.
    Part(Arc<Payload>, Range<usize>),
    /// The caller's, until the message is reclaimed or acknowledged, or its context is purged.
    Lent(Span<'static>),
}

// SAFETY: the caller of `Endpoint::send` keeps lent bytes readable whichever thread reads them.
unsafe impl Send for Bytes {}

impl Bytes {
    pub const NONE: Self = Self::Lent(Span::EMPTY);

    pub fn span(&self) -> Span<'_> {
        match self {
            Self::Owned(payload) => Span::from(&**payload),
            Self::Part(payload, range) => Span::from(&payload[range.clone()]),
            Self::Lent(span) => *span,
        }
    }

    /// The first `len` bytes, and the rest.
    pub(super) fn split(self, len: usize) -> [Self; 2] {
        let end = self.span().len();
        match self {
            Self::Owned(payload) => Self::Part(Arc::new(payload), 0..end).split(len),
            Self::Part(payload, Range { start, end }) => {
                [start..start + len, start + len..end].map(|it| Self::Part(payload.clone(), it))
            }
            Self::Lent(span) => [span.take(len), span.skip(len)].map(Self::Lent),
        }
    }

    pub fn recycle(self, pool: &mut Pool) {
        match self {
            Self::Owned(payload) => pool.give(payload),
            Self::Part(payload, _) => pool.give(Arc::into_inner(payload).unwrap_or_default()),
            Self::Lent(_) => {}
        }
    }
}

/// By powers of two.
#[derive(Default)]
pub(crate) struct Pool([Vec<Box<[u8]>>; SIZES]);

impl Pool {
    /// `len` stale bytes, at most [`MAX_MESSAGE`].
    pub fn take(&mut self, len: usize) -> Payload {
        let size = len.next_power_of_two();
        let room = self.0[size.ilog2() as usize].pop().unwrap_or_else(|| vec![0; size].into());
        Payload { room, len, landed: 0 }
    }

    pub fn copy(&mut self, bytes: Span<'_>) -> Payload {
        let mut payload = self.take(bytes.len());
        // Not the C library's copy: on Zen 3 that takes ten times as long from a page's start to
        // 16 bytes past one, which is where a large allocation begins.
        // SAFETY: a span's maker keeps its bytes readable, and the payload is as long and unshared.
        unsafe { kernel::copy(payload.as_mut_ptr(), bytes.start(), bytes.len(), Store::Cached) };
        payload
    }

    pub fn give(&mut self, Payload { room, .. }: Payload) {
        if let Some(size) = room.len().checked_ilog2()
            && self.0[size as usize].len() < SPARES
        {
            self.0[size as usize].push(room);
        }
    }
}
