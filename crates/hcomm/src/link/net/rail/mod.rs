//! A rail carries one of a channel's streams, and may break.

pub mod rdma;
#[cfg(test)]
pub(crate) mod simulated;
pub(crate) mod tcp;

use super::channel::{Channel, Shared, Sought};
use crate::error::Result;
use crate::sys::span::{Span, SpanMut};

/// Bytes in order, each way. Nothing blocks. A rail that breaks moves no more, and tells its owner
/// why in its own terms.
pub(crate) trait Rail {
    /// The channel's stream that it carries.
    fn stream(&self) -> usize;

    /// Takes as many bytes as it has room for, and tells how many.
    fn write(&mut self, spans: &[Span<'_>]) -> usize;

    /// Fills `spans` in order, and tells how far. Less than all means that it has no more.
    fn read(&mut self, spans: &[SpanMut<'_>]) -> usize;

    /// Ends a run of reads that has brought this many frames. Tells how many of the bytes that it
    /// has written would survive this process's exit.
    fn acknowledge(&mut self, frames: usize) -> u64;

    /// Moves what it can of the channel's output.
    fn send(&mut self, channel: &mut Channel, shared: &mut Shared) {
        channel.write(self.stream(), shared, |spans| self.write(spans));
    }

    /// Gives the channel what has come, up to the `sought` message, and tells if there may be more.
    fn receive(
        &mut self,
        channel: &mut Channel,
        sought: Option<&Sought<'_>>,
        shared: &mut Shared,
    ) -> Result<bool> {
        let stream = self.stream();
        let (frames, has_more) = channel.read(stream, sought, shared, |spans| self.read(spans))?;
        channel.confirm(stream, self.acknowledge(frames));
        Ok(has_more)
    }
}
