//! What custom operators need of a communicator's insides.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Communicator;
use crate::call::Step;
use crate::engine::{GroupId, State};
use crate::error::{Error, Result};
use crate::storage;
use crate::stream::Queue;

impl Communicator {
    /// Runs `action` under the engine's lock.
    pub(crate) fn with_state<T>(
        &self,
        action: impl FnOnce(&mut State, GroupId) -> Result<T>,
    ) -> Result<T> {
        self.check_maker()?;
        action(&mut self.member.runtime.engine.lock(), self.member.group)
    }

    pub(crate) fn run_steps(&self, steps: &[Step]) -> Result<()> {
        self.member.runtime.engine.run_steps(self.member.group, steps)
    }

    /// Every call of the data plane is queued through this. The steps are part of an operator that
    /// writes `output_bytes` outside the windows.
    pub(crate) fn enqueue_steps(
        &self,
        queue: &Arc<Queue>,
        steps: &[Step],
        output_bytes: usize,
    ) -> Result<()> {
        self.check_maker()?;
        if queue.is_abandoned.load(Ordering::Relaxed) {
            let gone = Error::invalid("the thread's stream is gone; make a thread on another");
            return Err(gone.met_by(self.rank(), "queueing a step"));
        }
        if queue.capturing.is_active() {
            return queue.capture_steps(self, steps, output_bytes);
        }
        let (engine, group) = (&self.member.runtime.engine, self.member.group);
        let push = || queue.push_steps(engine, group, steps, output_bytes);
        // SAFETY: steps touch memory only under their engine's lock.
        unsafe { storage::as_cohort_of(Arc::as_ptr(&self.member).cast(), push) }
    }
}
