//! A rail for tests, which delays and splits its bytes as a seed says, and may break and return.

use std::sync::{Arc, Mutex};

use fastrand::Rng;

use crate::error::Result;
use crate::link::net::channel::{Channel, Class, Reader, Shared, Sought};
use crate::sys::span::{Span, SpanMut};

/// How many bytes may have been written and not read.
const WINDOW: usize = 1 << 20;

/// One connection: its unread bytes, and how many in all have been read and have arrived.
#[derive(Default)]
struct Wire {
    unread: Vec<u8>,
    read: usize,
    arrived: usize,
    /// Nothing beyond this many bytes ever arrives.
    breaks_at: usize,
    reader: Reader,
}

/// The connections of one direction, the newest last. The receiver may still read the others.
type Wires = Arc<Mutex<Vec<Wire>>>;

pub(crate) struct Simulated {
    stream: usize,
    is_open: bool,
    output: Wires,
    input: Wires,
    random: Rng,
    /// The bytes after which its next connections break, last first. After those, none does.
    pub breaks: Vec<usize>,
}

impl Simulated {
    /// A rail between two channels, which carries their frames in place of any TCP.
    pub fn between(channels: [&mut Channel; 2], seed: u64) -> [Self; 2] {
        let (mut wires, mut random) = (<[Wires; 2]>::default(), Rng::with_seed(seed));
        channels.map(|channel| {
            wires.reverse();
            let ([output, input], random) = (wires.clone(), random.fork());
            let stream = channel.add_stream(Class::Rdma, None);
            channel.require(Class::Rdma);
            Self { stream, is_open: false, output, input, random, breaks: Vec::new() }
        })
    }

    /// Writes, lets some bytes arrive, and reads. A break is noticed and mended only after a while.
    pub fn turn(
        &mut self,
        channel: &mut Channel,
        sought: Option<&Sought<'_>>,
        shared: &mut Shared,
    ) -> Result<()> {
        let (output, input) = (self.output.clone(), self.input.clone());
        let mut output = output.lock().unwrap();
        if !self.is_open && self.random.bool() {
            output.push(Wire {
                breaks_at: self.breaks.pop().unwrap_or(usize::MAX),
                ..Wire::default()
            });
            channel.open_stream(self.stream);
            self.is_open = true;
        }
        if let Some(wire) = output.last_mut().filter(|_| self.is_open) {
            channel.write(self.stream, shared, |spans| wire.write(spans, self.piece()));
            wire.arrived = (wire.arrived + self.piece()).min(wire.read + wire.unread.len());
            wire.arrived = wire.arrived.min(wire.breaks_at);
            channel.confirm(self.stream, wire.arrived as u64);
            if wire.arrived == wire.breaks_at && self.random.u8(..4) == 0 {
                channel.close_stream(self.stream);
                self.is_open = false;
            }
        }
        drop(output);
        let mut input = input.lock().unwrap();
        let skipped = self.random.usize(..input.len().max(1));
        for Wire { unread, read, arrived, reader, .. } in input.iter_mut().skip(skipped) {
            channel.read(reader, sought, shared, |spans| {
                let count = Span::from(&unread[..*arrived - *read]).scatter(spans);
                unread.drain(..count);
                *read += count;
                count
            })?;
        }
        Ok(())
    }

    /// A number of bytes, of any magnitude.
    fn piece(&mut self) -> usize {
        let most = 1 << self.random.u32(..=WINDOW.ilog2());
        self.random.usize(..=most)
    }
}

impl Wire {
    fn write(&mut self, spans: &[Span<'_>], most: usize) -> usize {
        let start = self.unread.len();
        let offered = spans.iter().map(|span| span.len()).sum::<usize>();
        self.unread.resize(WINDOW.min(start + most.min(offered)), 0);
        SpanMut::from(&mut self.unread[start..]).gather(&mut { Span::EMPTY }, &mut spans.iter())
    }
}
