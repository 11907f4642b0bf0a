//! The writing end of an open connection.

use std::io;
use std::ops::Range;

use crate::link::net::channel::{Channel, Payload, Shared};
use crate::secure::Cipher;
use crate::secure::record::{HEADER_BYTES, MAX_PAYLOAD, TAG_BYTES};
use crate::sys::span::{Span, SpanMut};
use crate::sys::tcp::Connection;
use crate::wire::MAX_MESSAGE;

/// How much is sealed for one system call. It stays in the cache between the two. The longest
/// message takes two, with its header and tags.
pub(super) const BATCH: usize = 8 * RECORD;
/// A receiver can use nothing of a record until it has all.
const RECORD: usize = 17 << 10;
const _: () = assert!(RECORD <= MAX_PAYLOAD && MAX_MESSAGE < 2 * BATCH);

/// Up to this length, joining spans costs less than the kernel's walk through a list of them.
const MOST_JOINED: usize = 1 << 10;

pub(super) struct Sender {
    pub connection: Connection,
    cipher: Option<Cipher>,
    /// Sealed records, and the part of them that the kernel has yet to take.
    sealed: Option<Payload>,
    unwritten: Range<usize>,
    /// How many of the stream's bytes have been sealed, and how many of those the kernel has.
    taken: u64,
    written: u64,
}

impl Sender {
    pub fn new(connection: Connection, cipher: Option<Cipher>) -> Self {
        Self { connection, cipher, sealed: None, unwritten: 0..0, taken: 0, written: 0 }
    }

    pub fn has_output(&self) -> bool {
        !self.unwritten.is_empty()
    }

    /// Gives the kernel as much of a channel's stream as it has room for.
    pub fn send(
        &mut self,
        channel: &mut Channel,
        stream: usize,
        shared: &mut Shared,
    ) -> io::Result<()> {
        let mut result = Ok(());
        if self.cipher.is_none() {
            channel.write(stream, shared, |spans| {
                write(&self.connection, spans).map_err(|error| result = Err(error)).unwrap_or(0)
            });
            channel.confirm(stream, u64::MAX);
            return result;
        }
        let before = self.written;
        let mut buffer = self.sealed.take().unwrap_or_else(|| shared.pool.take(BATCH));
        result = self.flush(&buffer);
        channel.write(stream, shared, |spans| {
            let (start, mut source) = (self.taken, (Span::EMPTY, spans.iter()));
            while !self.has_output() && result.is_ok() && self.seal(&mut source, &mut buffer) {
                result = self.flush(&buffer);
            }
            (self.taken - start) as usize
        });
        match self.has_output() {
            true => self.sealed = Some(buffer),
            false => shared.pool.give(buffer),
        }
        shared.moved |= self.written > before;
        channel.confirm(stream, self.written);
        result
    }

    /// Fills the `buffer` with records from what is left of a span and those after it, and tells
    /// whether there were any bytes.
    fn seal<'a>(
        &mut self,
        (span, later): &mut (Span<'a>, std::slice::Iter<'_, Span<'a>>),
        buffer: &mut [u8],
    ) -> bool {
        let Some(cipher) = &mut self.cipher else { return false };
        self.unwritten = 0..0;
        for record in buffer.chunks_exact_mut(RECORD) {
            let room = SpanMut::from(&mut record[HEADER_BYTES..RECORD - TAG_BYTES]);
            let most = room.len();
            let (source, len) = match span.len() >= most {
                true => (Some(std::mem::replace(span, span.skip(most))), most),
                false => (None, room.gather(span, later)),
            };
            if len > 0 {
                cipher.seal(&mut record[..HEADER_BYTES + len + TAG_BYTES], source);
                self.unwritten.end += HEADER_BYTES + len + TAG_BYTES;
                self.taken += len as u64;
            }
            if len < most {
                break;
            }
        }
        !self.unwritten.is_empty()
    }

    fn flush(&mut self, buffer: &[u8]) -> io::Result<()> {
        if self.has_output() {
            self.unwritten.start +=
                self.connection.write(&[buffer[self.unwritten.clone()].into()])?;
        }
        if !self.has_output() {
            self.written = self.taken;
        }
        Ok(())
    }
}

fn write(connection: &Connection, spans: &[Span<'_>]) -> io::Result<usize> {
    if spans.iter().map(|span| span.len()).sum::<usize>() > MOST_JOINED {
        return connection.write(spans);
    }
    let mut joined = [0; MOST_JOINED];
    let len = SpanMut::from(&mut joined[..]).gather(&mut { Span::EMPTY }, &mut spans.iter());
    connection.write(&[joined[..len].into()])
}
