//! A GPU's stream, and the communicators whose calls it holds.

use std::sync::Arc;

use hcomm::cuda::Stream;

use super::calls::GpuCalls;
use super::watchdog::gpu_of;
use crate::base::{Lock, Maker, Result, check_maker};
use crate::call::Request;
use crate::exec::cuda::from_driver;
use crate::sched::member::Member;

#[derive(Clone, derive_more::Deref)]
pub(crate) struct GpuStream(Arc<Shared>);

pub(crate) struct Shared {
    pub stream: Stream,
    /// Those whose calls it has had since it was last synchronized.
    users: Lock<Vec<Arc<Member>>>,
    maker: Maker,
}

impl GpuStream {
    pub fn new(stream: Stream) -> Self {
        Self(Arc::new(Shared { stream, users: Lock::default(), maker: Maker::default() }))
    }

    /// Returns once all the work of `requests` is on the stream.
    #[cold]
    pub fn enqueue(&self, member: &Arc<Member>, requests: &[Request<'_>]) -> Result<()> {
        let mut calls = GpuCalls::default();
        requests.iter().try_for_each(|request| calls.add(member, self, request))?;
        calls.check().and_then(|()| calls.run())
    }

    pub(super) fn note_user(&self, member: &Arc<Member>) {
        let mut users = self.users.lock();
        if !users.iter().any(|user| Arc::ptr_eq(user, member)) {
            users.push(member.clone());
        }
    }

    /// Fails as `synchronize` would for the calls that are over, and leaves that to it too.
    pub fn check_calls(&self) -> Result<()> {
        let users = self.users.lock().clone();
        users.iter().try_for_each(|user| gpu_of(user)?.conclude(&Ok(())))
    }

    pub fn synchronize(&self) -> Result<()> {
        check_maker(self.maker, "stream")?;
        let users = std::mem::take(&mut *self.users.lock());
        let finished = self.stream.synchronize().map_err(from_driver);
        let outcomes = users.iter().map(|user| {
            let outcome = gpu_of(user).and_then(|rank| rank.conclude(&finished));
            outcome.map_err(|it| it.met_by(user.position.rank, "synchronizing a GPU's stream"))
        });
        outcomes.fold(Ok(()), Result::and).and(finished)
    }
}
