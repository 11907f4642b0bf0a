//! Cutting a stream of bytes into frames.

use super::frame::{Frame, HEADER_BYTES};
use super::pool::{Payload, Pool};
use crate::sys::span::SpanMut;

/// One read takes many short frames, or the start of a long one.
pub(super) const READ_AHEAD: usize = 8 << 10;

/// The stream has a header that no sender writes.
pub(super) struct Damaged;

pub(super) struct Reader {
    ahead: Box<[u8; READ_AHEAD]>,
    /// The part of `ahead` that is read and not yet used.
    unused: std::ops::Range<usize>,
    /// The frame whose payload is coming, and how much of it has.
    partial: Option<(Frame, Payload, usize)>,
}

impl Reader {
    pub fn new() -> Self {
        Self { ahead: Box::new([0; READ_AHEAD]), unused: 0..0, partial: None }
    }

    /// The next whole frame among the bytes read so far.
    pub fn next(&mut self, pool: &mut Pool) -> Result<Option<(Frame, Payload)>, Damaged> {
        if self.partial.is_none() {
            let Some(header) = self.ahead[self.unused.clone()].first_chunk() else {
                return Ok(None);
            };
            let frame = Frame::decode(header).ok_or(Damaged)?;
            let (start, mut payload) =
                (self.unused.start + HEADER_BYTES, pool.take(frame.payload_len()));
            let here = payload.len().min(self.unused.end - start);
            payload[..here].copy_from_slice(&self.ahead[start..start + here]);
            self.unused.start = start + here;
            self.partial = Some((frame, payload, here));
        }
        let whole = self.partial.take_if(|(_, payload, filled)| *filled == payload.len());
        Ok(whole.map(|(frame, payload, _)| (frame, payload)))
    }

    /// Reads once, when [`next`](Self::next) has nothing, and tells whether more may be waiting.
    /// `landing` is the frame that a receiver is waiting for, and where its payload is to go.
    pub fn fill(
        &mut self,
        landing: Option<(Frame, SpanMut<'_>)>,
        read: impl FnOnce(&[SpanMut<'_>]) -> usize,
    ) -> bool {
        self.ahead.copy_within(self.unused.clone(), 0);
        self.unused = 0..self.unused.len();
        let ahead = SpanMut::from(&mut self.ahead[self.unused.end..]);
        let further = match &mut self.partial {
            None => read(&[ahead]),
            Some((frame, payload, filled)) => {
                let destination = landing.filter(|it| it.0 == *frame).map(|it| it.1);
                destination.inspect(|&destination| payload.land(destination, *filled));
                let rest = destination.unwrap_or((&mut **payload).into()).skip(*filled);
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
