//! The lock that callers take on a communicator by its name.

use std::ffi::c_int;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use crate::comm::communicator::{COMMUNICATORS, named};
use crate::failure::{Result, hccl_call, require};
use crate::lock;
use crate::pointers::In;

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Free,
    HeldBy(libc::pthread_t),
    Closed,
}

#[derive(Default)]
pub(super) struct Exclusion {
    state: Mutex<State>,
    changed: Condvar,
}

impl Exclusion {
    pub fn close(&self) {
        *lock(&self.state) = State::Closed;
        self.changed.notify_all();
    }
}

/// Its own handle, so that a waiter does not keep the communicator from being destroyed.
fn find(name: &In<u8>) -> Result<(Arc<Exclusion>, State)> {
    let exclusion = COMMUNICATORS.get(named("commId", name)?)?.resources.exclusion.clone();
    // SAFETY: POSIX lets any thread call it, and it takes no arguments.
    Ok((exclusion, State::HeldBy(unsafe { libc::pthread_self() })))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcommAcquireComm(name: In<u8>) -> c_int {
    hccl_call("HcommAcquireComm", || {
        let (exclusion, ours) = find(&name)?;
        let state = lock(&exclusion.state);
        require!(*state != ours, "this thread holds the communicator already; release it first");
        let is_held = |state: &mut State| matches!(state, State::HeldBy(_));
        let mut state =
            exclusion.changed.wait_while(state, is_held).unwrap_or_else(PoisonError::into_inner);
        require!(*state == State::Free, "the communicator was destroyed meanwhile");
        *state = ours;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcommReleaseComm(name: In<u8>) -> c_int {
    hccl_call("HcommReleaseComm", || {
        let (exclusion, ours) = find(&name)?;
        let mut state = lock(&exclusion.state);
        require!(*state == ours, "this thread does not hold the communicator; acquire it first");
        *state = State::Free;
        exclusion.changed.notify_one();
        Ok(())
    })
}
