//! Cutting a stream of bytes into frames.

use super::frame::{Frame, HEADER_BYTES, Header};
use super::pool::{Payload, Pool};
use crate::sys::span::SpanMut;

/// One read takes many short frames, or the start of a long one.
pub(super) const READ_AHEAD: usize = 8 << 10;

/// The stream has a header that no sender writes.
pub(super) struct Damaged;

pub(crate) struct Reader {
    ahead: Box<[u8; READ_AHEAD]>,
    /// The part of `ahead` that is read and not yet used.
    unused: std::ops::Range<usize>,
    /// The frame whose payload is coming, and how much of it has.
    partial: Option<(Header, Payload, usize)>,
}

impl Default for Reader {
    fn default() -> Self {
        Self { ahead: Box::new([0; READ_AHEAD]), unused: 0..0, partial: None }
    }
}

impl Reader {
    /// The next whole frame among the bytes read so far.
    pub(super) fn next(&mut self, pool: &mut Pool) -> Result<Option<(Header, Payload)>, Damaged> {
        if self.partial.is_none() {
            let Some(header) = self.ahead[self.unused.clone()].first_chunk() else {
                return Ok(None);
            };
            let header = Header::decode(header).ok_or(Damaged)?;
            let (start, mut payload) =
                (self.unused.start + HEADER_BYTES, pool.take(header.frame.room()));
            let here = header.frame.payload_len().min(self.unused.end - start);
            payload[..here].copy_from_slice(&self.ahead[start..start + here]);
            self.unused.start = start + here;
            self.partial = Some((header, payload, here));
        }
        let whole = self.partial.take_if(|(it, _, filled)| *filled == it.frame.payload_len());
        Ok(whole.map(|(header, payload, _)| (header, payload)))
    }

    /// Reads once, when [`next`](Self::next) has nothing, and tells whether more may be waiting.
    /// `landing` tells where a frame's payload is to go, if a receiver is waiting for it.
    pub(super) fn fill<'a>(
        &mut self,
        landing: impl FnOnce(Frame) -> Option<SpanMut<'a>>,
        read: impl FnOnce(&[SpanMut<'_>]) -> usize,
    ) -> bool {
        self.ahead.copy_within(self.unused.clone(), 0);
        self.unused = 0..self.unused.len();
        let ahead = SpanMut::from(&mut self.ahead[self.unused.end..]);
        let further = match &mut self.partial {
            None => read(&[ahead]),
            Some((Header { frame, .. }, payload, filled)) => {
                let destination = landing(*frame);
                destination.inspect(|&destination| payload.land(destination, *filled));
                let rest = destination.unwrap_or((&mut **payload).into());
                let rest = rest.take(frame.payload_len()).skip(*filled);
                let (count, missing) = (read(&[rest, ahead]), rest.len());
                *filled += count.min(missing);
                if destination.is_some() {
                    payload.landed = *filled;
                }
                count.saturating_sub(missing)
            }
        };
        self.unused.end += further;
        self.unused.end == READ_AHEAD
    }
}
