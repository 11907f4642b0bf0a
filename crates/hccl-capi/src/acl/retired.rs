//! Memory that was freed or unmapped while queued work might still use it.
//!
//! Waiting for that work could deadlock: it may need a call that the freeing thread has yet to
//! make. So the memory is kept until every stream that was busy has got past that point.

use std::sync::Mutex;
use std::time::Duration;

use hccl::Pending;
use hcomm::fork::PerProcess;

use super::context;
use super::device::Device;
use super::stream::STREAMS;
use crate::address_map::Span;
use crate::lock;

struct Retired {
    span: Span,
    /// The device of the thread that let go of it.
    device: Option<Device>,
    /// The end of each stream that was busy.
    fences: Vec<(Device, Pending)>,
    _memory: Box<dyn Send>,
}

static RETIRED: PerProcess<Mutex<Vec<Retired>>> = PerProcess::new(Mutex::default);

/// Drops `memory`, which lies at `span`, once all that is queued now has finished.
pub fn add(span: Span, memory: impl Send + 'static) {
    let mut fences = Vec::new();
    for (_, stream) in STREAMS.iter() {
        // Asking also has a busy stream go on in the background.
        let busy = stream.queues().filter(|queue| !queue.is_idle());
        fences.extend(busy.map(|queue| (stream.device, queue.pending())));
    }
    lock(&RETIRED).push(Retired {
        span,
        device: context::device().ok(),
        fences,
        _memory: Box::new(memory),
    });
    sweep();
}

/// Drops what no work can use any more, and returns the bytes that remain.
pub fn sweep() -> usize {
    let mut retired = lock(&RETIRED);
    retired.retain_mut(|Retired { fences, .. }| {
        fences.retain(|(_, fence)| !fence.is_finished());
        !fences.is_empty()
    });
    retired.iter().map(|retired| retired.span.len()).sum()
}

/// Frees the addresses of `span` for a new mapping. It waits only for `device` and for the one
/// that unmapped them, since the streams of other ranks in this process may be waiting for the caller.
pub fn evict(span: Span, device: Device) {
    let in_the_way: Vec<_> =
        lock(&RETIRED).extract_if(.., |retired| retired.span.overlaps(span)).collect();
    for retired in in_the_way {
        for (owner, fence) in &retired.fences {
            if *owner == device || Some(*owner) == retired.device {
                // A failure stays with its stream, which reports it.
                _ = fence.wait_within(Duration::MAX);
            }
        }
    }
}
