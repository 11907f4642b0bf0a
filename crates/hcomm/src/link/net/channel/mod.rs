//! A reliable stream of frames to one peer and back: framing, matching by key, and credit.
//!
//! It does no I/O and reads no clock. It has a stream of bytes for each rail, which its owner
//! [writes](Channel::write) and [reads](Channel::read). Frames keep their order within a stream,
//! and mean the same on any.

mod frame;
#[cfg(test)]
mod fuzz;
mod pool;
mod reader;
mod receive;
mod send;
#[cfg(test)]
mod tests;
mod writer;

use rustc_hash::FxHashSet;

pub(crate) use self::pool::{Payload, Pool};
use self::reader::Reader;
use self::receive::Receiving;
pub(crate) use self::receive::Sought;
pub(crate) use self::send::Message;
use self::send::Sending;
pub(crate) use self::writer::Bytes;
use self::writer::Writer;

/// The number of the stream that every channel has. It carries the control packets.
pub(crate) const FIRST: usize = 0;

/// What all of an endpoint's channels share.
#[derive(Default)]
pub(crate) struct Shared {
    pub pool: Pool,
    /// Contexts whose messages are dropped.
    pub closed: FxHashSet<u64>,
    /// Control packets that have come, with their senders.
    pub mail: Vec<(usize, Vec<u8>)>,
    /// Set when something happens that a sleeping thread may be waiting for.
    pub moved: bool,
}

struct Stream {
    writer: Writer,
    reader: Reader,
}

pub(crate) struct Channel {
    pub peer: usize,
    streams: Vec<Stream>,
    /// The stream that messages and their credit go by.
    route: usize,
    sending: Sending,
    receiving: Receiving,
    /// What the peer's rails have told ours, for the owner to take.
    pub notes: Vec<Vec<u8>>,
}

impl Channel {
    /// A message is sent as soon as the first stream's rail has taken it.
    pub fn new(peer: usize) -> Self {
        let streams = vec![Stream { writer: Writer::new(u64::MAX), reader: Reader::new() }];
        let (sending, receiving, notes) = Default::default();
        Self { peer, streams, route: FIRST, sending, receiving, notes }
    }

    /// Adds a stream for later messages, and returns its number. On it, a message is sent only once
    /// its bytes are [confirmed](Self::confirm).
    pub fn add_stream(&mut self) -> usize {
        self.route = self.streams.len();
        self.streams.push(Stream { writer: Writer::new(0), reader: Reader::new() });
        self.route
    }

    /// Gives up the added stream, of which nothing has been written, for the first.
    pub fn fall_back(&mut self) {
        let mut queue = std::mem::take(&mut self.streams[self.route].writer.queue);
        self.route = FIRST;
        self.streams[FIRST].writer.queue.append(&mut queue);
    }

    /// Drops what has come for a context that has closed, and stops using its memory.
    pub fn purge(&mut self, context: u64, pool: &mut Pool) {
        self.withdraw(context, pool);
        self.discard(context, pool);
    }
}
