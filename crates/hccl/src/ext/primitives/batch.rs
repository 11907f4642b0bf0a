//! Holding steps back, to queue them together.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::Arc;

use scopeguard::ScopeGuard;

use crate::api::Communicator;
use crate::base::{Claims, Error, Result};
use crate::call::Step;
use crate::graph::StreamState;

/// Steps that follow one another on a stream, and so make one job.
struct Run {
    communicator: Communicator,
    stream: Arc<StreamState>,
    steps: Vec<Step>,
}

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    /// Never destroyed, since a C program may make a batch in a static destructor.
    static HELD: RefCell<ManuallyDrop<Vec<Run>>> = RefCell::default();
}

/// Holds back the steps that `calls` gives to any [`Thread`](super::Thread), from the calling
/// thread of the system. They are checked at once.
///
/// Batches nest, and the end of the outermost queues the steps. None is queued if its `calls` fail,
/// or if a guard of one of their buffers is in the way.
///
/// A batch costs less than its steps would alone. It shows how much an operator writes, so that an
/// output too large for the cache can go past it. And two copies of one source that stand side by
/// side, into a window and elsewhere, take one pass.
pub fn batch<T>(calls: impl FnOnce() -> Result<T>) -> Result<T> {
    batch_start();
    let on_failure = scopeguard::guard((), |()| drop(leave()));
    let value = calls()?;
    ScopeGuard::into_inner(on_failure);
    batch_end().map(|()| value)
}

/// Opens a [`batch()`] on the calling thread of the system.
pub fn batch_start() {
    DEPTH.set(DEPTH.get() + 1);
}

/// Closes the innermost [`batch()`].
pub fn batch_end() -> Result<()> {
    let runs = leave()?;
    let steps = || runs.iter().flat_map(|run| &run.steps);
    drop(Claims::lock(steps().flat_map(Step::uses))?);
    let output_bytes = steps().map(Step::output_bytes).fold(0, usize::saturating_add);
    // Every thread gets its steps whatever happens to the others, which may be waiting for it.
    let queue =
        |run: &Run| run.stream.enqueue_steps(&run.communicator.member, &run.steps, output_bytes);
    runs.iter().map(queue).reduce(Result::and).unwrap_or(Ok(()))
}

/// What was held back, if that was the outermost batch.
fn leave() -> Result<Vec<Run>> {
    let unopened = || Error::invalid("this thread has no batch to end; start one first");
    DEPTH.set(DEPTH.get().checked_sub(1).ok_or_else(unopened)?);
    Ok(if DEPTH.get() == 0 { ManuallyDrop::into_inner(HELD.take()) } else { Vec::new() })
}

/// Queues a step now, or at the end of the open batch.
pub(super) fn submit(
    communicator: &Communicator,
    stream: &Arc<StreamState>,
    step: Step,
) -> Result<()> {
    if DEPTH.get() == 0 {
        let output_bytes = step.output_bytes();
        return stream.enqueue_steps(&communicator.member, &[step], output_bytes);
    }
    HELD.with_borrow_mut(|runs| {
        let last = runs.iter_mut().rfind(|run| Arc::ptr_eq(&run.stream, stream));
        match last.filter(|run| run.communicator.is_same_rank(communicator)) {
            Some(run) => run.steps.push(step),
            None => {
                let (communicator, stream) = (communicator.clone(), stream.clone());
                runs.push(Run { communicator, stream, steps: vec![step] });
            }
        }
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::primitives::{Channel, Thread};
    use crate::{Buffer, Config, Reduction, Stream};

    /// Each replay adds the other rank's current number to `total`, on a second thread.
    fn record_and_replay(world: &Communicator) -> Result<u32> {
        let (channel, stream) = (&Channel::open(world, &[1 - world.rank()])?[0], Stream::new());
        let (main, helper) = (Thread::on_stream(world, &stream), Thread::new(world));
        let (number, total) = (Buffer::<u32>::zeroed(1)?, Buffer::<u32>::zeroed(1)?);
        batch_start();
        main.copy(&number, &world.window::<u32>()?.slice(0..1)?)?;
        main.notify_peer(channel, 0)?;
        helper.wait_for_peer(channel, 0, Duration::MAX)?;
        helper.read_reduce(
            channel,
            &channel.window::<u32>().slice(0..1)?,
            &total,
            Reduction::Sum,
        )?;
        helper.notify_peer(channel, 1)?;
        helper.notify(&main, 0)?;
        main.wait(0, Duration::MAX)?;
        main.wait_for_peer(channel, 1, Duration::MAX)?;
        let runs = leave()?;
        for value in [1, 10, 100] {
            number.write()?[0] = value + world.rank() as u32;
            runs.iter()
                .try_for_each(|run| run.stream.enqueue_steps(&world.member, &run.steps, 0))?;
            stream.synchronize()?;
        }
        Ok(total.read()?[0])
    }

    #[test]
    fn steps_that_were_kept_can_be_queued_again() {
        let ranks = Communicator::for_threads(2, &Config::new()).unwrap();
        let totals = std::thread::scope(|scope| {
            let other = scope.spawn(|| record_and_replay(&ranks[1]));
            [record_and_replay(&ranks[0]), other.join().unwrap()]
        });
        assert_eq!(totals, [Ok(114), Ok(111)]);
    }
}
