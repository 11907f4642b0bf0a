//! The frames that wait for room on one rail.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use super::frame::HEADER_BYTES;
use super::pool::{Payload, Pool};
use crate::sys::span::Span;
use crate::wire::Key;

/// Frames in one write.
const BATCH: usize = 32;

pub(crate) enum Bytes {
    Owned(Payload),
    /// The caller's, until the message is sent or its context is purged.
    Lent(Span<'static>),
}

// SAFETY: the caller of `Endpoint::send` keeps lent bytes readable whichever thread reads them.
unsafe impl Send for Bytes {}

impl Bytes {
    pub fn span(&self) -> Span<'_> {
        match self {
            Self::Owned(payload) => Span::from(&**payload),
            Self::Lent(span) => *span,
        }
    }

    pub fn recycle(self, pool: &mut Pool) {
        if let Self::Owned(payload) = self {
            pool.give(payload);
        }
    }
}

pub(super) struct Queued {
    pub header: [u8; HEADER_BYTES],
    pub bytes: Bytes,
    /// The serial number and the key of the message that it delivers.
    pub message: Option<(u64, Key)>,
}

pub(super) struct Writer {
    /// In the order of the wire.
    pub queue: VecDeque<Queued>,
    /// Positions in the stream: where the first frame starts, how far the rail has taken it, and
    /// how far it would survive this process.
    front: u64,
    written: u64,
    confirmed: u64,
    /// The messages between the last two, each with the position of its end.
    pub unconfirmed: VecDeque<(u64, (u64, Key))>,
}

impl Writer {
    pub fn new(confirmed: u64) -> Self {
        let (queue, unconfirmed) = Default::default();
        Self { queue, front: 0, written: 0, confirmed, unconfirmed }
    }

    /// Goes on without the frame that has been partly written.
    pub fn restart(&mut self) {
        if std::mem::replace(&mut self.front, self.written) < self.written {
            self.queue.pop_front();
        }
    }

    /// Offers the queue to `write` until that takes less than all, and tells if it took anything.
    pub fn write(
        &mut self,
        (unsent, pool): (&mut FxHashSet<u64>, &mut Pool),
        mut write: impl FnMut(&[Span<'_>]) -> usize,
    ) -> bool {
        let (before, mut has_room) = (self.written, true);
        while has_room && !self.queue.is_empty() {
            let mut spans = [[Span::EMPTY; 2]; BATCH];
            let (mut skipped, mut offered) = ((self.written - self.front) as usize, 0);
            for (pair, Queued { header, bytes, .. }) in spans.iter_mut().zip(&self.queue) {
                let payload = bytes.span().skip(skipped.saturating_sub(HEADER_BYTES));
                *pair = [Span::from(&header[..]).skip(std::mem::take(&mut skipped)), payload];
                offered += pair[0].len() + pair[1].len();
            }
            let taken = write(spans[..self.queue.len().min(BATCH)].as_flattened());
            (self.written, has_room) = (self.written + taken as u64, taken == offered);
            while let Some(first) = self.queue.front()
                && let end = self.front + (HEADER_BYTES + first.bytes.span().len()) as u64
                && end <= self.written
                && let Some(Queued { bytes, message, .. }) = self.queue.pop_front()
            {
                self.front = end;
                match message {
                    Some((serial, _)) if end <= self.confirmed => drop(unsent.remove(&serial)),
                    Some(message) => self.unconfirmed.push_back((end, message)),
                    None => {}
                }
                bytes.recycle(pool);
            }
        }
        self.written > before
    }

    pub fn confirm(&mut self, position: u64, unsent: &mut FxHashSet<u64>) {
        self.confirmed = position;
        while let Some(&(_, (serial, _))) = self.unconfirmed.front().filter(|it| it.0 <= position) {
            self.unconfirmed.pop_front();
            unsent.remove(&serial);
        }
    }
}
