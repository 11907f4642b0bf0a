//! A connection that the peer has dialled, and writes.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::ops::Range;

use super::opening::Opening;
use super::sender::BATCH;
use crate::error::Result;
use crate::link::net::channel::{Channel, Payload, Reader, Shared, Sought};
use crate::secure::Cipher;
use crate::secure::record::{HEADER_BYTES, MAX_PAYLOAD, TAG_BYTES};
use crate::sys::span::{Span, SpanMut};
use crate::sys::tcp::Connection;

/// An incoming connection has no replies for TCP's acknowledgements to ride on, so Linux would send
/// one for each message, which makes a short message take up to half as long again. They are held
/// back for fewer frames than the ten packets that a sender starts with. One whose window has
/// shrunk is answered when we come to wait for it.
const MOST_UNACKNOWLEDGED: usize = 8;

/// Linux also acknowledges every second short packet, but only as a read empties its queue. So
/// messages up to this length are peeked at, and read for good when they are acknowledged. Two
/// longer ones would be acknowledged anyway, as a full packet's worth.
const PEEK_UP_TO: usize = 256;
const MOST_PEEKED: usize = 2 << 10;

const _: () = assert!(HEADER_BYTES + MAX_PAYLOAD + TAG_BYTES <= BATCH);

pub(super) struct Incoming {
    /// Which of the peer's paths it is.
    pub path: u8,
    pub from: Option<IpAddr>,
    pub is_watched: bool,
    reader: Reader,
    pub source: Source,
    /// How many frames have been read since TCP last acknowledged any.
    unacknowledged: usize,
}

/// A connection's bytes, as they were before they were sealed.
pub(super) struct Source {
    pub connection: Connection,
    /// Why it has ended. A record that has been changed gives [`ErrorKind::InvalidData`].
    pub end: Option<io::Error>,
    /// How many bytes the kernel has given.
    pub received: u64,
    cipher: Option<Cipher>,
    /// It is the pool's unless it holds a part of a record.
    buffer: Payload,
    /// In the buffer: what has been opened and not yet used, and what is still sealed.
    opened: Range<usize>,
    sealed: Range<usize>,
    /// Whether the kernel may have more.
    may_read: bool,
    /// Whether reads are to leave their bytes in the kernel's queue, and how many they have left.
    peeks: bool,
    peeked: usize,
}

impl Incoming {
    pub fn new(opening: Opening, path: u8) -> Self {
        let (connection, ciphers) = opening.finish();
        let from = connection.peer();
        let source = Source {
            connection,
            end: None,
            received: 0,
            cipher: ciphers.map(|it| it.receiving),
            buffer: Payload::default(),
            opened: 0..0,
            sealed: 0..0,
            may_read: false,
            peeks: false,
            peeked: 0,
        };
        Self { path, from, is_watched: false, reader: Reader::default(), source, unacknowledged: 0 }
    }

    /// Gives the channel what has come, up to the `sought` message. Tells how many frames that was,
    /// and whether there may be more.
    pub fn receive(
        &mut self,
        channel: &mut Channel,
        sought: Option<&Sought<'_>>,
        shared: &mut Shared,
    ) -> Result<(usize, bool)> {
        let Self { reader, source, .. } = self;
        source.peeks = sought.is_some_and(|sought| sought.wanted.len <= PEEK_UP_TO);
        let (frames, has_more) = if source.cipher.is_none() {
            channel.read(reader, sought, shared, |spans| source.read_kernel(spans))?
        } else {
            if source.buffer.is_empty() {
                source.buffer = shared.pool.take(BATCH);
            }
            source.may_read = true;
            let (mut frames, mut is_cut_short) =
                channel.read(reader, sought, shared, |spans| source.read_opened(spans))?;
            // No poller would report what is left in the buffer.
            let has_more = std::mem::take(&mut source.may_read);
            while is_cut_short {
                let rest = channel.read(reader, None, shared, |spans| source.read_opened(spans))?;
                (frames, is_cut_short) = (frames + rest.0, rest.1);
            }
            if source.sealed.is_empty() {
                shared.pool.give(std::mem::take(&mut source.buffer));
            }
            (frames, has_more)
        };
        self.unacknowledged += frames;
        if self.unacknowledged >= MOST_UNACKNOWLEDGED {
            self.acknowledge_now();
        }
        Ok((frames, has_more))
    }

    /// Has TCP acknowledge the frames that have been read, in case the peer waits for that.
    pub fn acknowledge_now(&mut self) {
        if std::mem::take(&mut self.unacknowledged) > 0 {
            self.source.drop_peeked();
            self.source.connection.acknowledge();
        }
    }
}

impl Source {
    fn read_kernel(&mut self, spans: &[SpanMut<'_>]) -> usize {
        let peeked = if let (true, None, [span]) = (self.peeks, &self.end, spans) {
            self.peek(*span)
        } else {
            None
        };
        let count = peeked.unwrap_or_else(|| {
            self.drop_peeked();
            if self.end.is_some() { Ok(0) } else { self.connection.read(spans) }
        });
        let count = count.map_err(|it| self.end = Some(it)).unwrap_or(0);
        self.received += count as u64;
        count
    }

    /// Gives the bytes after those that have been peeked at, unless too many are waiting.
    fn peek(&mut self, into: SpanMut<'_>) -> Option<io::Result<usize>> {
        let mut all = [0; MOST_PEEKED];
        let new = match self.connection.peek(all.as_mut_slice().into()) {
            Ok(MOST_PEEKED) => return None,
            Ok(count) => all.get(self.peeked..count).unwrap_or_default(),
            Err(error) => return Some(Err(error)),
        };
        let count = into.copy_from(Span::from(new));
        self.peeked += count;
        Some(Ok(count))
    }

    /// If they are not all there, nothing after them could be told apart, so the connection ends.
    fn drop_peeked(&mut self) {
        if let count @ 1.. = std::mem::take(&mut self.peeked) {
            let dropped = self.connection.read(&[(&mut [0; MOST_PEEKED][..count]).into()]);
            if dropped.as_ref().ok() != Some(&count) {
                self.end = Some(dropped.err().unwrap_or(ErrorKind::UnexpectedEof.into()));
            }
        }
    }

    fn read_opened(&mut self, spans: &[SpanMut<'_>]) -> usize {
        let mut count = 0;
        for mut room in spans.iter().copied() {
            while room.len() > 0 {
                if self.opened.is_empty() && !self.open_next() {
                    return count;
                }
                let len = room.copy_from(Span::from(&self.buffer[self.opened.clone()]));
                (room, count, self.opened.start) =
                    (room.skip(len), count + len, self.opened.start + len);
            }
        }
        count
    }

    /// Tells whether another record has come.
    fn open_next(&mut self) -> bool {
        while let (Some(cipher), None) = (&mut self.cipher, &self.end) {
            match cipher.open(&mut self.buffer[self.sealed.clone()]) {
                Ok(Some(len)) => {
                    let start = self.sealed.start + HEADER_BYTES;
                    (self.opened, self.sealed.start) =
                        (start..start + len, start + len + TAG_BYTES);
                    return true;
                }
                Ok(None) if self.may_read => {
                    let mut buffer = std::mem::take(&mut self.buffer);
                    if self.sealed.start > 0 {
                        buffer.copy_within(self.sealed.clone(), 0);
                    }
                    let end = self.sealed.len();
                    self.sealed = 0..end + self.read_kernel(&[(&mut buffer[end..]).into()]);
                    (self.may_read, self.buffer) = (self.sealed.end == buffer.len(), buffer);
                }
                Ok(None) => break,
                Err(_) => self.end = Some(ErrorKind::InvalidData.into()),
            }
        }
        false
    }
}
