//! A reliable, ordered series of frames to one peer and back, over rails that may break.
//!
//! It does no I/O and reads no clock. Each outgoing rail has a *stream* of bytes, which the owner
//! [opens](Channel::open_stream), [writes](Channel::write) and [closes](Channel::close_stream).
//! Each incoming one has a [`Reader`], which the owner [fills](Channel::read).
//!
//! | File | Job |
//! |---|---|
//! | `send`, `receive` | messages: matching by key, and credit |
//! | `writer`, `order` | frames: numbering, acknowledging, sending again, and dropping repeats |
//! | `rates` | each stream's share of a long message |
//! | `frame`, `reader` | the bytes |

mod frame;
#[cfg(test)]
mod fuzz;
mod order;
mod pool;
mod rates;
mod reader;
mod receive;
mod send;
#[cfg(test)]
mod tests;
mod writer;

use std::time::Duration;

use rustc_hash::FxHashSet;

use self::frame::Frame;
use self::order::Order;
pub(crate) use self::pool::{Bytes, Payload, Pool};
pub(crate) use self::reader::Reader;
use self::receive::Receiving;
pub(crate) use self::receive::Sought;
pub(crate) use self::send::Message;
use self::send::Sending;
pub(crate) use self::writer::Class;
use self::writer::Writer;
use crate::sys::span::Span;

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

#[derive(Default)]
pub(crate) struct Channel {
    pub peer: usize,
    sending: Sending,
    writer: Writer,
    order: Order,
    receiving: Receiving,
    has_peer_exited: bool,
    /// What the peer's rails have told ours, for the owner to take.
    pub notes: Vec<Vec<u8>>,
    /// The owner keeps it current while the channel [is striping](Self::is_striping).
    pub now: Duration,
}

impl Channel {
    pub fn new(peer: usize) -> Self {
        Self { peer, ..Self::default() }
    }

    /// Adds a closed stream, and returns its number. `speed` is what its rail claims, in Mbit/s.
    pub fn add_stream(&mut self, class: Class, speed: Option<u32>) -> usize {
        self.writer.add(class, speed)
    }

    /// Only the open streams of the highest class are given new frames.
    pub fn set_class(&mut self, stream: usize, class: Class) {
        self.writer.set_class(stream, class);
    }

    /// Starts a stream from its first byte. Its rail has proved that it leads to the peer.
    pub fn open_stream(&mut self, stream: usize) {
        self.writer.open(stream);
        self.admit_held();
    }

    /// Moves a stream's unacknowledged frames to the others, or to the next that opens.
    pub fn close_stream(&mut self, stream: usize) {
        self.writer.close(stream);
        self.order.repeat_ack();
    }

    /// Whether long messages are shared among several streams.
    pub fn is_striping(&self) -> bool {
        self.writer.is_striping()
    }

    pub fn has_output(&self, stream: usize) -> bool {
        self.writer.has_output(stream) || self.order.owes_ack() && self.writer.is_home(stream)
    }

    /// Offers a stream's next bytes to `write`, which tells how many it took, until it is full.
    pub fn write(
        &mut self,
        stream: usize,
        shared: &mut Shared,
        write: impl FnMut(&[Span<'_>]) -> usize,
    ) {
        if self.order.owes_ack() && self.writer.takes_ack(stream) {
            self.writer.push_ack(stream, self.order.ack());
        }
        shared.moved |= self.writer.write(stream, write);
    }

    /// Notes that a stream's bytes up to this position would survive this process's exit.
    pub fn confirm(&mut self, stream: usize, position: u64) {
        self.writer.confirm(stream, position);
    }

    /// Has the peer acknowledge all frames so far as soon as it has them, and tells how many they are.
    pub fn ask_for_ack(&mut self) -> u64 {
        self.signal(Frame::Flush);
        self.writer.next_number()
    }

    /// How many frames the peer has acknowledged.
    pub fn acknowledged(&self) -> u64 {
        self.writer.acked
    }

    /// Whether the peer has acknowledged every frame.
    pub fn is_settled(&self) -> bool {
        self.writer.acked == self.writer.next_number()
    }

    /// Drops what has come for a context that has closed, and stops using its memory.
    pub fn purge(&mut self, context: u64, pool: &mut Pool) {
        self.withdraw(context, pool);
        self.discard(context, pool);
    }
}
