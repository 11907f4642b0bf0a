//! Sends whose ops have ended before their data was received.
//!
//! Eager code and `tf.function` start an op only when the one before it is done. If a send waited
//! for its receive, tags could not match out of order, nor two ranks send to each other first.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hccl::Operands;
use hcomm::sys::fork::PerProcess;

use crate::error::{Error, Result};
use crate::framework::{Run, Start, Tensor};
use crate::groups::Group;

/// While earlier sends hold more than this, a further one waits for its receive.
const ROOM: usize = 256 << 20;

#[derive(Default)]
struct Outbox {
    sends: usize,
    bytes: usize,
    /// The first one that no op has reported.
    failure: Option<Error>,
}

static EMPTIED: PerProcess<Condvar> = PerProcess::new(Condvar::new);

fn outbox() -> MutexGuard<'static, Outbox> {
    static OUTBOX: PerProcess<Mutex<Outbox>> = PerProcess::new(Mutex::default);
    OUTBOX.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Sends a copy of `tensor`, which later ops are then free to change.
pub(crate) fn send(group: Group, tag: u64, destination: usize, tensor: &Tensor) -> Result<Start> {
    let (copy, count, data_type) = (tensor.to_buffer()?, tensor.len(), tensor.data_type());
    Ok(Box::new(move |run| {
        let (lane, start) = (group.communicator.lane(tag), copy.as_ptr());
        let has_room = admit(copy.len());
        // It goes to the first to come for it: the send's end, or this thread.
        let run = Arc::new(Mutex::new(Some(run)));
        let take = |run: &Mutex<Option<Run>>| run.lock().ok()?.take();
        let (unfinished, handle) = (run.clone(), lane.clone());
        group.dispatcher.start(
            |stream| {
                // SAFETY: the copy has `count` elements, and is kept untouched until the send's end.
                let data = unsafe { Operands::raw(start, start, count, data_type, Some(stream)) };
                lane.send(data, destination)
            },
            move |result| {
                let (result, run) = (result.map_err(Error::from), take(&unfinished));
                release(copy.len(), result.clone().err().filter(|_| run.is_none()));
                drop((copy, handle));
                if let Some(run) = run {
                    run.finish(result);
                }
            },
        );
        if has_room && let Some(run) = take(&run) {
            run.finish(Ok(()));
        }
    }))
}

fn admit(bytes: usize) -> bool {
    let mut outbox = outbox();
    let has_room = outbox.bytes <= ROOM;
    outbox.sends += 1;
    outbox.bytes += bytes;
    has_room
}

fn release(bytes: usize, unreported: Option<Error>) {
    let mut outbox = outbox();
    outbox.sends -= 1;
    outbox.bytes -= bytes;
    outbox.failure = outbox.failure.take().or(unreported);
    if outbox.sends == 0 {
        EMPTIED.notify_all();
    }
}

/// Waits at most `timeout` until every send would survive this process's exit, and tells if so.
pub fn wait_until_empty(timeout: Duration) -> bool {
    let waited = EMPTIED.wait_timeout_while(outbox(), timeout, |outbox| outbox.sends > 0);
    !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
}

/// The first failure of a send after its op had ended, since the last time.
pub fn take_failure() -> Result<()> {
    outbox().failure.take().map_or(Ok(()), Err)
}
