//! Events' records on a GPU.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hcomm::cuda::Event;

use super::OnGpu;
use crate::base::Result;
use crate::exec::cuda::from_driver;
use crate::sched::gpu::GpuStream;

/// One record, once it has been submitted. Each has an event of the driver's to itself, since a wait
/// for it may be submitted after the next.
#[derive(Clone, Default)]
pub(crate) struct GpuMark(Arc<OnceLock<(Event, GpuStream)>>);

impl GpuMark {
    /// After a failure it is.
    pub fn is_reached(&self) -> bool {
        self.event().is_none_or(|event| event.is_reached().unwrap_or(true))
    }

    /// Fails if a call on its stream may have been cut short.
    pub fn synchronize(&self) -> Result<()> {
        let Some((event, gpu)) = self.0.get() else { return Ok(()) };
        event.synchronize().map_err(from_driver).and_then(|()| gpu.check_calls())
    }

    /// By the GPU's clock, if both are a GPU's.
    pub fn since(&self, earlier: &Self) -> Option<Result<Duration>> {
        let milliseconds = self.event()?.milliseconds_since(earlier.event()?).map_err(from_driver);
        Some(milliseconds.map(|it| Duration::try_from_secs_f32(it / 1e3).unwrap_or_default()))
    }

    fn event(&self) -> Option<&Event> {
        self.0.get().map(|(event, _)| event)
    }
}

impl OnGpu {
    pub fn push_record(&self, mark: &GpuMark) -> Result<()> {
        let mark = mark.clone();
        self.submit(move |gpu| {
            let event = Event::timed(gpu.stream.device()).map_err(from_driver)?;
            gpu.stream.record(&event).map_err(from_driver)?;
            mark.0.get_or_init(|| (event, gpu.clone()));
            Ok(())
        })
    }

    /// An earlier task has waited until the record was submitted, or dropped.
    pub fn push_wait(&self, mark: &GpuMark) -> Result<()> {
        let mark = mark.clone();
        self.submit(move |gpu| {
            mark.event().map_or(Ok(()), |event| gpu.stream.wait(event).map_err(from_driver))
        })
    }
}
