//! A buffer in a forked child, which may read it if nothing was writing it at the fork.
//!
//! The child gets no write guard and queues no call on it, so its readers need not be counted.

use super::{Access, Storage, Users};
use crate::base::PerProcess;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::sync::Lock;

impl Storage {
    #[cold]
    pub(super) fn check_snapshot(&self) -> Result<()> {
        let Some(snapshot) = self.allocation.snapshot() else {
            let message = "this buffer was made before a fork, and could not be copied for this \
                           process; free memory, or raise the limits on it";
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        };
        let is_whole = self.with_inherited_users(|users| {
            let mut claims = users.streams.iter();
            !users.host_writes
                && users.written_during != Some(snapshot)
                && claims.all(|claim| claim.done().succeeded_before(claim.last.written, snapshot))
        });
        let message = "this buffer was in use at the fork, so its copy may be incomplete; \
                       synchronize its streams and drop its write guard before forking";
        is_whole.filter(|&it| it).map(drop).ok_or_else(|| Error::new(ErrorKind::Busy, message))
    }

    /// For a guard that the forking thread held.
    #[cold]
    pub(super) fn release_inherited(&self, access: Access) {
        if access == Access::Write {
            self.with_inherited_users(|users| users.host_writes = false);
        }
    }

    /// `None` if a thread of the parent held the lock, which then stays held.
    fn with_inherited_users<T>(&self, visit: impl FnOnce(&mut Users) -> T) -> Option<T> {
        static TURN: PerProcess<Lock<()>> = PerProcess::new(Lock::default);
        let _turn = TURN.lock();
        self.users.try_lock().map(|mut users| visit(&mut users))
    }
}
