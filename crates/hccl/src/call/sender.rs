//! The answer of a receive from any rank.

use std::sync::{Arc, OnceLock};

/// Who has sent what [`recv_any`](crate::Communicator::recv_any) receives.
#[derive(Clone, Debug)]
pub struct Sender(Arc<OnceLock<usize>>);

impl Sender {
    pub(crate) fn unknown() -> Self {
        Self(Arc::default())
    }

    pub(crate) fn set(&self, rank: usize) {
        self.0.get_or_init(|| rank);
    }

    /// The sender's rank. It is known by the time that the receive has succeeded.
    pub fn rank(&self) -> Option<usize> {
        self.0.get().copied()
    }
}
