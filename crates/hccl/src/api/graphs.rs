//! Capturing, replaying and fusing a stream's calls.

use super::stream::Stream;
use crate::base::Result;
use crate::graph::{Capture, Graph};

impl Stream {
    /// Records the calls and copies that `calls` gives this stream, without running them or waiting
    /// for any peer. See [`Graph`].
    pub fn capture(&self, calls: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let capture = self.begin_capture()?;
        calls().and_then(|()| capture.end())
    }

    /// As [`capture`](Self::capture), for all that this stream is given until [`Capture::end`].
    ///
    /// Synchronizing the stream meanwhile is an error, and so is then the capture's end.
    pub fn begin_capture(&self) -> Result<Capture> {
        Capture::begin(&self.state)
    }

    /// Whether what this stream is given is being captured.
    #[inline]
    pub fn is_capturing(&self) -> bool {
        self.state.is_capturing()
    }

    /// Queues a run of `graph`. It need not be the stream that captured it, and the runs of one
    /// graph follow one another.
    ///
    /// Every rank that the graph's calls involve replays a matching graph, at the same place among
    /// its other calls. The first replay checks that, and fails the graph's communicators if the
    /// graphs differ or would deadlock.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        graph.replay_on(&self.state)
    }

    /// Queues the collectives that `calls` gives this stream, with those of one kind and lane as a
    /// single call. That costs two more copies of their data, so it suits small ones.
    ///
    /// It is a [`Graph`]'s fusion for calls whose buffers change each time. All ranks
    /// fuse the same calls, and none may write what another uses.
    ///
    /// ```
    /// # use hccl::{Buffer, Reduction::Sum};
    /// # let (world, stream) = (hccl::Communicator::from_env()?, hccl::Stream::new());
    /// let layers = [Buffer::from_slice(&[1.0_f32; 3])?, Buffer::from_slice(&[2.0; 5])?];
    /// stream.fuse(|| layers.iter().try_for_each(|it| world.all_reduce(stream.with(it), Sum)))?;
    /// assert_eq!(layers[1].read()?[4], 2.0 * world.size() as f32);
    /// # Ok::<(), hccl::Error>(())
    /// ```
    pub fn fuse(&self, calls: impl FnOnce() -> Result<()>) -> Result<()> {
        let capture = self.begin_capture()?;
        calls().and_then(|()| capture.fuse_on(&self.state))
    }
}
