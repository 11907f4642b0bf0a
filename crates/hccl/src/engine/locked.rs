//! An engine's state while a thread holds it.

use std::ops::{Deref, DerefMut};
use std::sync::MutexGuard;
use std::thread;

use super::State;

/// If a panic begins while this is held, the state may be half changed. So every communicator of
/// the engine then fails, on every rank, before the unwinding frees memory that calls have lent.
pub(crate) struct Locked<'a> {
    state: MutexGuard<'a, State>,
    was_panicking: bool,
}

impl<'a> Locked<'a> {
    #[inline(always)]
    pub(super) fn new(state: MutexGuard<'a, State>) -> Self {
        Self { state, was_panicking: thread::panicking() }
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Locked<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if thread::panicking() && !self.was_panicking {
            self.state.abort_all("panicked inside hccl");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use crate::{Communicator, Config, ErrorKind};

    #[test]
    fn a_panic_under_the_lock_fails_every_communicator_on_every_rank() {
        let worlds = Communicator::for_threads(2, &Config::new()).unwrap();
        let subsets = worlds.iter().map(|world| world.subset(&[0, 1], &Config::new()).unwrap());
        let all = [subsets.collect(), worlds.clone()].concat();
        let fault = || worlds[1].with_state::<()>(|_, _| panic!("a fault in the engine"));
        assert!(catch_unwind(AssertUnwindSafe(fault)).is_err());
        for communicator in all {
            let error = communicator.barrier().unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Aborted, &[1][..]), "{error}");
        }
    }
}
