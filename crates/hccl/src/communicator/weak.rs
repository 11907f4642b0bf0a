//! How a graph knows a communicator without keeping it open.

use std::sync::{Arc, Weak};

use super::{Communicator, Member};
use crate::engine::Engine;
use crate::graph::Seat;

#[derive(Clone)]
pub(crate) struct WeakCommunicator(Weak<Member>);

impl WeakCommunicator {
    #[inline]
    pub fn upgrade(&self) -> Option<Communicator> {
        self.0.upgrade().map(|member| Communicator { member, lane: 0 })
    }

    pub fn is_same_rank(&self, other: &Communicator) -> bool {
        self.0.as_ptr() == Arc::as_ptr(&other.member)
    }
}

impl Communicator {
    #[inline]
    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.member.runtime.engine
    }

    pub(crate) fn seat(&self) -> Seat {
        let (handle, group) = (WeakCommunicator(Arc::downgrade(&self.member)), self.member.group);
        let (seating, spans_servers) = self.engine().lock().seating(group);
        Seat { handle, engine: Arc::downgrade(self.engine()), group, seating, spans_servers }
    }
}
