//! Graph mode: calls and copies that are recorded once, compiled, and replayed.
//!
//! A [`capture`] hands them to a [`recorder`], which finds what each must follow. As the first
//! replay's first step, the ranks swap [`outline`]s of their graphs in an [`agreement`]. From
//! those, each derives the same [`order`], and makes its own [`program`] of steps, some of which
//! are a [`fusion`].

mod agreement;
mod capture;
mod dag;
mod exposed;
mod fusion;
#[cfg(test)]
mod fuzz;
mod hazards;
mod in_flight;
mod node;
#[cfg(feature = "cuda")]
mod on_gpu;
mod order;
mod outline;
mod program;
mod recorder;
mod replay;
mod stream;

use std::sync::Arc;

pub use capture::Capture;
pub(crate) use capture::CapturePoint;
pub(crate) use exposed::Exposed;
#[cfg(feature = "cuda")]
pub(crate) use on_gpu::{GpuMark, OnGpu};
pub(crate) use stream::StreamState;

use self::replay::Shared;
use crate::base::Result;

/// Calls and copies that have been [captured](crate::Stream::capture), to be
/// [replayed](crate::Stream::replay) on whatever their buffers hold by then.
///
/// A replay gives what the calls would, but keeps their order only where they share memory or a
/// barrier lies between them. Small calls of one kind travel as one, and independent ones overlap.
///
/// The graph keeps its [`Buffer`](crate::Buffer)s alive, but not its communicators. Raw memory
/// must be valid during each replay, as for a call.
///
/// ```
/// use hccl::{Buffer, Communicator, Reduction, Stream};
///
/// let (world, stream) = (Communicator::from_env()?, Stream::new());
/// let layers = [Buffer::<f32>::zeroed(64)?, Buffer::zeroed(100)?];
/// let step = stream.capture(|| {
///     layers.iter().try_for_each(|layer| world.all_reduce(stream.with(layer), Reduction::Sum))
/// })?;
/// for value in [1.0, 2.0] {
///     layers[1].write()?.fill(value);
///     stream.replay(&step)?;
///     assert_eq!(layers[1].read()?[0], value * world.size() as f32);
/// }
/// # Ok::<(), hccl::Error>(())
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("Graph {{ captured: {}, .. }}", self.captured())]
pub struct Graph(Arc<Shared>);

impl Graph {
    /// The number of calls and copies that were captured.
    pub fn captured(&self) -> usize {
        self.0.nodes.len()
    }

    /// The number of calls and copies that a replay makes, once the first has fused them.
    pub fn steps(&self) -> Option<usize> {
        self.0.steps()
    }

    pub(crate) fn replay_on(&self, stream: &StreamState) -> Result<()> {
        stream.refuse_in_capture("a replay")?;
        self.0.queue_replay(&stream.queue)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if !self.0.maker.is_this_process() {
            std::mem::forget(self.0.clone());
        }
    }
}
