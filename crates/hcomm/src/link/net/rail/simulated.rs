//! A rail for tests, which delays and splits its bytes as a seed says, and may be reset.

use std::sync::{Arc, Mutex};

use fastrand::Rng;

use super::Rail;
use crate::error::Result;
use crate::link::net::channel::{Channel, Shared, Sought};
use crate::sys::span::{Span, SpanMut};

/// How many bytes may have been written and not read.
const WINDOW: usize = 1 << 20;

/// One direction: its unread bytes, and how many in all have been read and have arrived.
#[derive(Default)]
struct Wire {
    unread: Vec<u8>,
    read: usize,
    arrived: usize,
}

pub(crate) struct Simulated {
    stream: usize,
    output: Arc<Mutex<Wire>>,
    input: Arc<Mutex<Wire>>,
    random: Rng,
    /// It is reset when this many bytes have arrived at either end.
    reset_at: usize,
}

impl Simulated {
    /// A rail between two channels, which carries their messages from now on.
    pub fn between(channels: [&mut Channel; 2], seed: u64, reset_at: usize) -> [Self; 2] {
        let (mut wires, mut random) = (<[Arc<_>; 2]>::default(), Rng::with_seed(seed));
        channels.map(|channel| {
            wires.reverse();
            let [output, input] = wires.clone();
            Self { stream: channel.add_stream(), output, input, random: random.fork(), reset_at }
        })
    }

    /// Writes, lets some bytes arrive, and reads. Tells why it is broken, if it is.
    pub fn turn(
        &mut self,
        channel: &mut Channel,
        sought: Option<&Sought<'_>>,
        shared: &mut Shared,
    ) -> Result<Option<String>> {
        self.send(channel, shared);
        if !self.is_reset() {
            let (piece, mut wire) = (self.piece(), self.output.lock().unwrap());
            wire.arrived = (wire.arrived + piece).min(wire.read + wire.unread.len());
            wire.arrived = wire.arrived.min(self.reset_at);
        }
        let has_more = self.receive(channel, sought, shared)?;
        Ok((self.is_reset() && !has_more).then(|| "the simulated rail was reset".into()))
    }

    fn is_reset(&self) -> bool {
        [&self.output, &self.input].iter().any(|it| it.lock().unwrap().arrived == self.reset_at)
    }

    /// A number of bytes, of any magnitude.
    fn piece(&mut self) -> usize {
        let most = 1 << self.random.u32(..=WINDOW.ilog2());
        self.random.usize(..=most)
    }
}

impl Rail for Simulated {
    fn stream(&self) -> usize {
        self.stream
    }

    fn write(&mut self, spans: &[Span<'_>]) -> usize {
        let (piece, unread) = (self.piece(), &mut self.output.lock().unwrap().unread);
        let (before, most) = (unread.len(), WINDOW.min(unread.len() + piece));
        for &span in spans {
            let start = unread.len();
            unread.resize(most.min(start + span.len()), 0);
            SpanMut::from(&mut unread[start..]).copy_from(span);
        }
        unread.len() - before
    }

    fn read(&mut self, spans: &[SpanMut<'_>]) -> usize {
        let Wire { unread, read, arrived } = &mut *self.input.lock().unwrap();
        let count = Span::from(&unread[..*arrived - *read]).scatter(spans);
        unread.drain(..count);
        *read += count;
        count
    }

    fn acknowledge(&mut self, _: usize) -> u64 {
        self.output.lock().unwrap().arrived as u64
    }
}
