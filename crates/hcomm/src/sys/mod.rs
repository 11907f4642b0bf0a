//! Every call to Linux, and every read of `/proc` and `/sys`.

pub mod fork;
pub(crate) mod interface;
pub(crate) mod limits;
pub mod machine;
pub(crate) mod mapping;
pub(crate) mod poller;
pub mod process;
pub(crate) mod pull;
pub(crate) mod rdma;
pub(crate) mod socket;
pub(crate) mod span;
pub(crate) mod stream;
pub(crate) mod tcp;
pub(crate) mod view;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Ignores poisoning: a panic on one thread must not make every later call panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
