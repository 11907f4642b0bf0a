//! A stream that stands for a GPU's, as the C interface's do.
//!
//! A call on a GPU waits for its peers before it is queued there, but queueing on a stream must not.
//! So the stream's tasks only *submit* work to the GPU, in order, on a thread of their own. Latches,
//! callbacks and halts stay on the host, where they hold up no hardware queue.

mod calls;
mod mark;
mod stand_in;

use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use hcomm::cuda::{Address, Device, Stream};

pub(crate) use mark::GpuMark;

use crate::base::{Error, Lock, Point, Result};
use crate::exec::Stop;
use crate::exec::cuda::from_driver;
use crate::sched::gpu::GpuStream;
use crate::sched::{Bytes, Callbacks, Queue, Write};

/// The driver has no wait with a time limit.
const NAP: Duration = Duration::from_micros(100);

pub(crate) struct OnGpu {
    queue: Arc<Queue>,
    gpu: GpuStream,
    submitter: Callbacks,
}

impl OnGpu {
    pub fn new(queue: Arc<Queue>, device: Device) -> Result<Self> {
        let gpu = GpuStream::new(Stream::new(device).map_err(from_driver)?);
        Ok(Self { queue, gpu, submitter: Callbacks::default() })
    }

    /// Waits for what has been submitted.
    #[cold]
    pub fn synchronize(&self) -> Result<()> {
        self.gpu.synchronize()
    }

    /// Whether what has been submitted is over by the `deadline`. After a failure it is.
    pub fn ends_by(&self, deadline: Option<Instant>) -> bool {
        while !self.gpu.stream.is_idle().unwrap_or(true) {
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return false;
            }
            thread::sleep(NAP);
        }
        true
    }

    pub fn is_idle(&self) -> bool {
        self.queue.check_maker().is_err()
            || self.queue.query(self.queue.end().ticket) && self.ends_by(Some(Instant::now()))
    }

    /// Holds up the host's later tasks until the GPU has got this far.
    pub fn push_wait_for_gpu(&self) -> Result<()> {
        self.submit_later(GpuStream::synchronize, |_| ()).map(drop)
    }

    #[cold]
    pub fn push_write(&self, write: Write) -> Result<()> {
        self.check_room("source", &write.reads())?;
        self.check_room("target", &write.writes())?;
        self.submit(move |gpu| submit_write(&gpu.stream, write).map_err(from_driver))
    }

    /// An access past an allocation's end would end every stream of the process.
    fn check_room(&self, name: &str, range: &Range<usize>) -> Result<()> {
        let (start, bytes) = (range.start, range.len());
        let room = || self.gpu.stream.device().room_at(start as Address).map_err(from_driver);
        match if bytes > 0 { room()? } else { None } {
            Some(room) if room < bytes => Err(Error::invalid(format!(
                "the {name} buffer needs {bytes} bytes at {start:#x}, but its allocation ends \
                 after {room}; check the count, and whether it is in elements or bytes"
            ))),
            _ => Ok(()),
        }
    }

    /// Submits `work`, which needs no peer: now if it is next, and else in its turn.
    fn submit(&self, work: impl FnOnce(&GpuStream) -> Result<()> + Send + 'static) -> Result<()> {
        drop(self.queue.open()?);
        match self.queue.end().has_finished() {
            true => work(&self.gpu),
            false => self.submit_later(work, |_| ()).map(drop),
        }
    }

    /// If the stream drops the task, `interrupt` must end `work`'s waits for peers.
    fn submit_later(
        &self,
        work: impl FnOnce(&GpuStream) -> Result<()> + Send + 'static,
        interrupt: impl Fn(Stop<'_>) + Send + 'static,
    ) -> Result<Point<Queue>> {
        // Held meanwhile, so that nothing is submitted once the task counts as over.
        let is_dropped = Arc::new(Lock::new(false));
        let (gpu, seen) = (self.gpu.clone(), is_dropped.clone());
        let run = move || {
            let is_dropped = seen.lock();
            if *is_dropped { Ok(()) } else { work(&gpu) }
        };
        let on_stop = move |stop: Stop<'_>| {
            interrupt(stop);
            *is_dropped.lock() = true;
        };
        self.submitter.push_stoppable(&self.queue, Box::new(run), Some(Box::new(on_stop)))
    }
}

fn submit_write(stream: &Stream, Write { into, bytes, left }: Write) -> hcomm::cuda::Result<()> {
    let address = |pointer: *const u8| pointer.expose_provenance() as Address;
    let into = address(into);
    // SAFETY: whoever queues a `Write` keeps its memory valid and apart until the stream is past it.
    unsafe {
        match bytes {
            Bytes::From(from) => stream.copy_anywhere(into, address(from), left),
            Bytes::Rows { from, width, gaps } => {
                let from = (address(from), width + gaps.0);
                stream.copy_rows((into, width + gaps.1), from, (width, left / width))
            }
            Bytes::Repeated(value) if stream.device().owns(into)? => stream.fill(into, value, left),
            // The driver fills only the device's own memory, but copies to any.
            Bytes::Repeated(value) => {
                let values = vec![value; left];
                stream.copy_anywhere(into, address(values.as_ptr()), left)?;
                stream.synchronize()
            }
        }
    }
}
