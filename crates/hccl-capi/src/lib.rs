//! `libhccl.so`: converts C arguments and errors to and from the `hccl` crate.
//!
//! The headers in `include/` document each function, and what its pointers must be. That is the
//! safety contract of every exported function here.
#![allow(non_snake_case, clippy::missing_safety_doc)]

/// Returns the value of the expression, if the runtime's devices are GPUs.
macro_rules! on_gpus {
    ($value:expr) => {
        #[cfg(feature = "cuda")]
        if crate::gpu::is_chosen() {
            return $value;
        }
    };
}

mod acl;
mod address_map;
mod comm;
mod failure;
#[cfg(feature = "cuda")]
mod gpu;
mod handles;
mod operators;
mod pointers;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic fails one call, so it must not fail all later ones through a poisoned lock.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
