//! Memory that was freed or unmapped while queued work might still use it.
//!
//! Waiting for that work could deadlock: it may need a call that the freeing thread has yet to
//! make. So the memory is kept until every stream that was busy has got past that point.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use hccl::internal::{Pending, StreamExt};
use hcomm::sys::fork::PerProcess;

use super::context;
use super::device::Device;
use super::stream::STREAMS;
use crate::address_map::{AddressMap, Region, Span};
use crate::lock;

struct Retired {
    /// The device of the thread that let go of it.
    device: Option<Device>,
    /// The end of each stream that was busy.
    fences: Vec<(Device, Pending)>,
    _memory: Box<dyn Send>,
}

struct Backlog {
    memory: AddressMap<Retired>,
    /// Oldest first, with those that were evicted. A stream that holds one up was busy for every
    /// later one too, so only the first can be the next to go.
    order: VecDeque<Region>,
    bytes: usize,
}

static BACKLOG: PerProcess<Mutex<Backlog>> = PerProcess::new(|| {
    Mutex::new(Backlog { memory: AddressMap::new(), order: VecDeque::new(), bytes: 0 })
});

impl Backlog {
    fn remove(&mut self, region: Region) -> Option<Retired> {
        let (_, retired) = self.memory.remove(region.span.start)?;
        self.bytes -= region.span.len();
        Some(retired)
    }

    fn remove_overlapping(&mut self, span: Span) -> Option<Retired> {
        self.remove(self.memory.overlapping(span)?.0)
    }
}

/// Drops `memory`, which lies at `span`, once all that is queued now has finished.
pub fn add(span: Span, memory: impl Send + 'static) {
    let mut fences = Vec::new();
    for (_, stream) in STREAMS.iter() {
        for queue in stream.queues().filter(|queue| !queue.pending().is_finished()) {
            // A query would start the clock of a posted receive.
            queue.start();
            fences.push((stream.device, queue.pending()));
        }
    }
    let retired = Retired { device: context::device().ok(), fences, _memory: Box::new(memory) };
    if !retired.fences.is_empty() {
        let mut backlog = lock(&BACKLOG);
        let region = backlog.memory.insert(span, retired);
        backlog.order.push_back(region);
        backlog.bytes += span.len();
    }
    sweep();
}

/// Drops what no work can use any more, and returns the bytes that remain.
pub fn sweep() -> usize {
    let mut backlog = lock(&BACKLOG);
    while let Some(&oldest) = backlog.order.front() {
        let entry = backlog.memory.starting_at(oldest.span.start);
        if let Some((_, retired)) = entry.filter(|(region, _)| *region == oldest) {
            if !retired.fences.iter().all(|(_, fence)| fence.is_finished()) {
                break;
            }
            backlog.remove(oldest);
        }
        backlog.order.pop_front();
    }
    backlog.bytes
}

/// Frees the addresses of `span` for a new mapping. It waits only for `device` and for the one
/// that unmapped them, since the streams of other ranks in this process may be waiting for the caller.
pub fn evict(span: Span, device: Device) {
    for retired in std::iter::from_fn(|| lock(&BACKLOG).remove_overlapping(span)) {
        for (owner, fence) in &retired.fences {
            if *owner == device || Some(*owner) == retired.device {
                // A failure stays with its stream, which reports it.
                _ = fence.wait_within(Duration::MAX);
            }
        }
    }
}
