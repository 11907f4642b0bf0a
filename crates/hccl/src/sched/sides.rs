//! Running jobs of several communicators side by side at one point of a stream.

use std::sync::Arc;

use super::member::Member;
use super::queue::Queue;
use super::task::{After, Local, Task};
use crate::base::{Effort, Error, Point, Progress, Result};
use crate::call::Request;
use crate::exec::Stop;

/// Sends and receives of one communicator, which make one job.
pub(crate) struct Batch<'a> {
    pub member: &'a Arc<Member>,
    pub requests: Vec<Request<'a>>,
}

impl Queue {
    /// Queues the `first` batch here and each other one on a hidden stream, between a fork and a
    /// join. One that cannot start does not keep back the rest.
    pub fn push_together(self: &Arc<Self>, first: &Batch<'_>, others: &[Batch<'_>]) -> Result<()> {
        self.check_maker()?;
        let mut sides = self.sides.lock();
        let enough = sides.len().max(others.len());
        sides.resize_with(enough, Arc::default);

        let fork = self.push_local(Task::Over(Ok(())), &[])?;
        let mut result = self.push_calls(first.member, &first.requests);
        for (batch, side) in others.iter().zip(sides.iter()) {
            side.push_local(Task::local(After::task(fork.clone())), &[])?;
            result = result.and(side.push_calls(batch.member, &batch.requests));
            let end = side.end();
            side.send_for_worker(end.ticket);
            let join = Task::local(Join(end));
            self.open().inspect_err(|cause| side.stop_for(cause))?.push(join, Vec::new(), 0);
        }
        // The joins move the sides' failures here, so this is where a buffer's guard must look.
        let requests = others.iter().flat_map(|batch| &batch.requests);
        let uses: Vec<_> = requests.flat_map(|request| request.storage).flatten().collect();
        result.and(self.push_local(Task::Over(Ok(())), &uses).map(drop))
    }
}

/// Holds a stream until a side's job is over, and takes over its failure.
struct Join(Point<Queue>);

impl Local for Join {
    fn poll(&mut self, effort: Effort) -> Progress<Result<()>> {
        match After::task(self.0.clone()).poll(effort) {
            Progress::Done(_) => Progress::Done(self.0.queue.take_failure(0)),
            unfinished => unfinished,
        }
    }

    fn stop_side(&self, stop: Stop<'_>, error: &Error) {
        self.0.queue.stop(stop, error);
    }
}

impl Drop for Join {
    /// A stopped stream's memory is its user's again, so the side must stop too, and must keep no
    /// failure for the next group to find.
    fn drop(&mut self) {
        if !self.0.has_finished() {
            self.0.queue.cancel();
        }
        drop(self.0.queue.take_failure(0));
    }
}
