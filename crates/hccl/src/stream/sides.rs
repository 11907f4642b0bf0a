//! Running jobs of several communicators side by side at one point of a stream.

use std::sync::Arc;

use super::task::{After, Finished, Task};
use super::{Queue, QueuedTask, Stream};
use crate::Communicator;
use crate::call::Request;
use crate::engine::{Effort, Progress};
use crate::error::Result;

/// Sends and receives of one communicator, which make one job.
pub(crate) struct Batch<'a> {
    pub communicator: &'a Communicator,
    pub requests: Vec<Request<'a>>,
}

impl Queue {
    /// Queues the first batch here and each other one on a hidden stream, between a fork and a
    /// join. One that cannot start does not keep back the rest.
    pub(crate) fn push_together(self: &Arc<Self>, batches: &[Batch<'_>]) -> Result<()> {
        let (first, others) = match batches {
            [] => return Ok(()),
            [only] => return only.communicator.enqueue(self, &only.requests),
            _ if self.capturing.is_active() => {
                return batches
                    .iter()
                    .try_for_each(|it| it.communicator.enqueue(self, &it.requests));
            }
            [first, others @ ..] => (first, others),
        };
        self.check_maker()?;
        let mut sides = self.sides.lock();
        let enough = sides.len().max(others.len());
        sides.resize_with(enough, Stream::new);

        let fork = self.push_local(Finished(Ok(())), &[])?;
        let mut result = first.communicator.enqueue(self, &first.requests);
        for (batch, Stream { queue: side, .. }) in others.iter().zip(sides.iter()) {
            side.push_local(After::new(fork.clone()), &[])?;
            result = result.and(batch.communicator.enqueue(side, &batch.requests));
            let end = side.end();
            side.send_for_worker(end.ticket);
            self.push_local(Join(end), &[])?;
        }
        // The joins move the sides' failures here, so this is where a buffer's guard must look.
        let requests = others.iter().flat_map(|batch| &batch.requests);
        let uses: Vec<_> = requests.flat_map(|request| request.storage).flatten().collect();
        result.and(self.push_local(Finished(Ok(())), &uses).map(drop))
    }
}

/// Holds a stream until a side's job is over, and takes over its failure.
struct Join(QueuedTask);

impl Task for Join {
    fn poll(&mut self, effort: Effort) -> Progress<Result<()>> {
        match After::new(self.0.clone()).poll(effort) {
            Progress::Done(_) => Progress::Done(self.0.queue.take_failure()),
            unfinished => unfinished,
        }
    }
}

impl Drop for Join {
    /// A stopped stream's memory is its user's again, so the side must stop too, and must keep no
    /// failure for the next group to find.
    fn drop(&mut self) {
        let QueuedTask { queue, ticket } = &self.0;
        if !queue.has_finished(*ticket) {
            queue.cancel();
        }
        drop(queue.take_failure());
    }
}
